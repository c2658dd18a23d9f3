"""Taking turns at a model that runs one call at a time."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from magus_runtime.concurrency import check_cancelled

_POLL_S = 0.1


class FifoLock:
    """Long work can take a plain lock again before a waiter wakes, and so keep it to the end."""

    def __init__(self) -> None:
        self._tickets, self._changed = deque[object](), threading.Condition()

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Blocks, until the caller is cancelled."""
        ticket = object()
        try:
            with self._changed:
                self._tickets.append(ticket)
                while not self._changed.wait_for(lambda: self._tickets[0] is ticket, _POLL_S):
                    check_cancelled()
            yield
        finally:
            with self._changed:
                self._tickets.remove(ticket)
                self._changed.notify_all()
