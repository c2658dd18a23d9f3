"""Who owns which state of a recurrent model's pool. The tensors themselves stay in the engine.

A state is what the model holds after one token, so it hangs on that token's slot in the prefix
tree. A call pins the state that it will go on from. Unpinned ones stay until their room is needed:
first go those that a call merely left behind, and then forks, the least recently used first.
"""

from collections.abc import Container
from dataclasses import dataclass
from itertools import count

import numpy as np

from magus_engines.layers.step import NO_SLOT, Indices
from magus_kernels.delta_net import NO_STATE


@dataclass(slots=True)
class _Entry:
    slot: int = NO_SLOT
    pins: int = 0
    is_fork: bool = False
    last_used: int = 0


class StateCache:
    def __init__(self, num_states: int, pool_tokens: int) -> None:
        self._entries = [_Entry() for _ in range(num_states)]
        # A slot that the tree evicts keeps its entry, unreachable, until `forget` or its turn.
        self.state_of_slot = np.full(pool_tokens, NO_STATE, np.int32)
        self._clock = count(1)

    @property
    def num_pinned(self) -> int:
        return sum(entry.pins > 0 for entry in self._entries)

    def pin(self, state: int) -> None:
        if state != NO_STATE:
            self._entries[state].pins += 1

    def unpin(self, state: int) -> None:
        if state != NO_STATE:
            self._entries[state].pins -= 1
            self._entries[state].last_used = next(self._clock)

    def successor(self, source: int, being_read: Container[int]) -> int:
        """Where a call that pins `source` can write its next state, or NO_STATE if it must wait.

        That is `source` itself if nobody else has a use for it, so that decoding copies nothing.
        """
        is_alone = source != NO_STATE and self._entries[source].pins == 1
        may_overwrite = is_alone and source not in being_read
        if may_overwrite and not self._entries[source].is_fork:
            return source
        idle = (
            (entry.is_fork, entry.slot != NO_SLOT, entry.last_used, state)
            for state, entry in enumerate(self._entries)
            if entry.pins == 0 and state not in being_read
        )
        return min(idle, default=(source if may_overwrite else NO_STATE,))[-1]

    def attach(self, state: int, slot: int, is_fork: bool) -> None:
        """The state will be written for that slot, and is no longer what it was."""
        self.drop(state)
        self._entries[state].slot, self._entries[state].is_fork = slot, is_fork
        self.state_of_slot[slot] = state

    def drop(self, state: int) -> None:
        entry = self._entries[state]
        if entry.slot != NO_SLOT:
            self.state_of_slot[entry.slot] = NO_STATE
        entry.slot, entry.is_fork = NO_SLOT, False

    def drop_if_passed(self, state: int) -> None:
        """As decoding in place would, so that a long reply does not flush the other states."""
        if not (self._entries[state].pins or self._entries[state].is_fork):
            self.drop(state)

    def forget(self, slots: Indices) -> None:
        """These slots have just been given to other tokens."""
        states = self.state_of_slot[slots]
        for state in states[states != NO_STATE].tolist():
            self.drop(state)
