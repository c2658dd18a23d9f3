"""The scheduler of a model with recurrent layers, whose state cannot be rewound.

Cached KV is of use only up to a token whose state is kept. So a call's path always ends at a state,
which it pins, and each chunk leads from one state to the next. A chunk is cut short wherever other
calls will leave its path, so that the state is saved at exactly that token:

    media ─●─ question ─●┬─ expert 1 ──○        ● a fork: kept, and copied by those who leave it
                         └─ expert 2 ──○        ○ one call's own: updated in place

Tokens that have KV but lie past the last state are computed again, and their KV is not stored. No
chunk reads a state that its own step writes, so a kernel can run all of a step's chunks at once.
"""

from collections.abc import Callable
from itertools import count

import numpy as np

from magus_engines.layers.step import Indices
from magus_kernels.delta_net import NO_STATE
from magus_runtime._core import ROOT
from magus_runtime.core.scheduler import AnyCall, Chunk, ScheduledBatch, Scheduler
from magus_runtime.core.state_cache import StateCache
from magus_runtime.multimodal.pieces import Span

_NO_SLOTS = np.empty(0, np.int32)


class RecurrentScheduler(Scheduler):
    _MIN_MATCH_TOKENS = 8  # a wrong draft costs a step, to compute the state where it went wrong

    def __init__(
        self,
        pool_tokens: int,
        step_tokens: int,
        step_pieces: int,
        is_encoded: Callable[[Span], bool],
        batching: bool = True,
        speculative_rows: int = 0,
        *,
        num_states: int,
    ) -> None:
        super().__init__(
            pool_tokens, step_tokens, step_pieces, is_encoded, batching, speculative_rows
        )
        self.states = StateCache(num_states, pool_tokens)
        # A call pins one state. The rest are for forks, and with one spare some call can always go.
        self._max_running = min(self._max_running, num_states - max(1, num_states // 4))
        self._uncommitted: list[int] = []  # what each chunk of the steps in flight writes
        self._being_read = set[int]()  # by the step that is being planned

    def plan(self, defers_bulk: bool = False) -> ScheduledBatch:
        self._being_read.clear()
        plan = super().plan(defers_bulk)
        for call in self.running:  # those who got no turn still go along with their siblings
            if call not in plan.calls and call not in self._sampling:
                self._catch_up(plan, call)
        self._uncommitted += [written for _, written in plan.states]
        return plan

    def commit(self, plan: ScheduledBatch) -> None:
        super().commit(plan)
        del self._uncommitted[: len(plan.states)]

    def roll_back(self, plan: ScheduledBatch) -> None:
        """All other calls start again, from the states that are left."""
        for call in self.running[::-1]:
            if call not in plan.calls:
                self._preempt(call)
        super().roll_back(plan)
        for state in set(self._uncommitted) - {NO_STATE}:
            self.states.drop(state)
        self._uncommitted.clear()

    def _skip_cached(self, call: AnyCall) -> None:
        self._catch_up(ScheduledBatch(), call)

    def _catch_up(self, plan: ScheduledBatch, call: AnyCall) -> Indices:
        """Moves the call to the last state on its way. Returns the cached slots past that."""
        cached = self.tree.match(call.tip, call.pending_keys)
        has_state = self.states.state_of_slot[cached] != NO_STATE
        if len(cached) == call.num_pending and cached[-1] not in plan.row_of_slot:
            has_state[-1] = False  # logits come only from computing the last token
        if not has_state.any():
            return cached
        skipped = has_state.nonzero()[0][-1] + 1
        self._move(call, cached[:skipped], self._state_of(call))
        if call.tip in plan.row_of_slot:
            self._join(plan, call)
        return cached[skipped:]

    def _decode(self, plan: ScheduledBatch, calls: list[AnyCall]) -> None:
        for call in calls:
            self._prefill(plan, call, 1)

    def _speculate(self, plan: ScheduledBatch, call: AnyCall, stop: int) -> bool:
        """As one chunk, into a state of its own: the call's is needed again if it is wrong."""
        start, source = call.num_slots, self._state_of(call)
        target = self.states.successor(source, {source, *self._being_read})
        if target == NO_STATE or len(self.tree.match(call.tip, call.pending_keys)):
            return False
        self.states.forget(slots := self.tree.fork(call.tip, call.keys[start:stop]))
        self.states.attach(target, tip := int(slots[-1]), is_fork=False)
        self.tree.pin(tip)
        call.slots[start:stop] = slots
        self._being_read |= {source, target}  # no one pins the target
        plan.row_of_slot.update(zip(slots.tolist(), count(len(plan.row_of_slot))))
        plan.chunks.append(Chunk(call, start, stop, True))
        plan.num_reserved += len(slots)
        plan.states.append((source, target))
        return True

    def _leave_draft(self, call: AnyCall) -> None:
        source = self._state_of(call)
        self._skip_cached(call)
        self.states.drop_if_passed(source)

    def _prefill(self, plan: ScheduledBatch, call: AnyCall, allowance: int) -> bool:
        """A call gets one chunk in a step."""
        cached = _NO_SLOTS if call in plan.calls else self._catch_up(plan, call)
        if call in plan.calls or any(slot in plan.row_of_slot for slot in cached.tolist()):
            return False
        source = self._state_of(call)
        if (target := self.states.successor(source, self._being_read)) == NO_STATE:
            return False

        start, most = call.num_slots, min(allowance, len(cached) or call.num_pending)
        fork = self._next_fork(call, start + most, start + len(cached))
        if not (num_tokens := self._encodable(plan, call, fork - start if fork else most)):
            return False
        slots = cached[:num_tokens]
        if not len(cached):
            self.states.forget(slots := self.tree.fork(call.tip, call.pending_keys[:num_tokens]))
        if self.states.state_of_slot[slots[-1]] == NO_STATE:
            self.states.attach(target, int(slots[-1]), is_fork=start + num_tokens == fork)
        else:  # only its logits were missing
            target = NO_STATE
        self._move(call, slots, source)
        self._being_read.add(source)
        plan.add(call, num_tokens, is_stored=not len(cached))
        plan.states.append((source, target))
        self._join(plan, call)
        call.usage.last_served = next(self._clock)
        return False

    def _next_fork(self, call: AnyCall, stop: int, num_cached: int) -> int | None:
        """The first length of its path, up to `stop`, at which another call wants the state."""
        start = call.num_slots
        if start >= call.prompt_length:
            return None
        forks = [*call.forks, num_cached] if num_cached < call.length else [*call.forks]
        for other in (*self.running, *self.waiting):
            if other.length <= start or other.keys[start, 0] != call.keys[start, 0]:
                continue
            length = min(call.length, other.length, stop + 1)
            differs = (call.keys[:length] != other.keys[:length]).any(axis=1)
            common = int(differs.argmax()) if differs.any() else length
            forks += [fork for fork in other.forks if fork <= common]
            goes_along = other.num_slots == start and other in self.running
            if not goes_along:  # it has to compute its own last token
                forks.append(min(common, other.length - 1))
            elif not common == call.length == other.length:
                forks.append(common)
        return min((fork for fork in forks if start < fork <= stop), default=None)

    def _join(self, plan: ScheduledBatch, call: AnyCall) -> None:
        """Its tip is computed in this step."""
        plan.calls[call] = None
        if call.num_pending == 0:
            plan.ready[call] = plan.row_of_slot[call.tip]

    def _state_of(self, call: AnyCall) -> int:
        return NO_STATE if call.tip == ROOT else int(self.states.state_of_slot[call.tip])

    def _move(self, call: AnyCall, slots: Indices, pinned: int) -> None:
        self._extend(call, slots)
        self.states.pin(self._state_of(call))
        self.states.unpin(pinned)

    def _release(self, call: AnyCall) -> None:
        self.states.unpin(self._state_of(call))
        super()._release(call)
