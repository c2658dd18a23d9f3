"""Long work gives way to short calls between its steps, but keeps a share of the time."""

import math
import time
from collections.abc import Callable

from magus_runtime.concurrency import check_cancelled

_LINGER_S = 0.03  # a request's next call comes within this, and should not find a long step begun
_PAUSE_STEPS, _MAX_PAUSE_S = 3, 5  # so under constant load, long work has a quarter of the time
_POLL_S = 0.005


class PriorityGate:
    """The step loop says when short calls are in flight, and any thread may ask."""

    def __init__(self) -> None:
        self._claimed_until = 0.0

    @property
    def is_claimed(self) -> bool:
        return time.monotonic() < self._claimed_until

    def claim(self, is_busy: bool) -> None:
        lapses_at = min(self._claimed_until, time.monotonic() + _LINGER_S)
        self._claimed_until = math.inf if is_busy else lapses_at

    def yielder(self) -> Callable[[], None]:
        """For one piece of long work to call between its steps. It blocks."""
        began_at = time.monotonic()

        def give_way() -> None:
            nonlocal began_at
            due_at = next_turn_at(began_at)
            while self.is_claimed and time.monotonic() < due_at:
                check_cancelled()
                time.sleep(_POLL_S)
            began_at = time.monotonic()

        return give_way


def next_turn_at(began_at: float) -> float:
    """When long work may go on regardless, after a step that has just ended."""
    now = time.monotonic()
    return now + min(_MAX_PAUSE_S, _PAUSE_STEPS * (now - began_at))
