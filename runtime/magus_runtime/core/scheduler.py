"""Decides what each step computes. It keeps books only: no tensor and no thread is in here.

A running call pins the tip of its path in the prefix tree. Planning first follows the tree as far
as it goes, through slots that a sibling reserved a moment ago too, and only then reserves new ones.
So a token that several calls need is computed once, even when they arrive together.

The pool cannot deadlock. Before each step, calls are preempted until the tokens that the running
ones owe fit. A lone call always fits, and a preempted one keeps its tokens and loses only its pin.

A call that does not fit is blocked, and smaller ones overtake it. They cannot starve it: once the
calls that were running before it have ended, those that overtook it are preempted to make room.

A step may be planned while the one before it still runs. A call that is `anticipate`d then decodes
a placeholder, a key that matches no other, and `accept` puts the sampled token in its place.

A step with rows to spare also computes *drafts*, which are only branches of the tree. Tokens are
still picked one by one, so a grammar and a seed act as without them. For as long as a pick is the
draft's next token, `verify` has logits for the one after. A wrong draft needs no undoing.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from magus_engines.layers.step import Indices
from magus_runtime._core import ROOT, PrefixTree
from magus_runtime.core.call import Call, R, RequestUsage
from magus_runtime.core.prompt_lookup import MAX_DRAFT_TOKENS, look_up
from magus_runtime.multimodal.pieces import Span

AnyCall = Call[Any]

_LONG_PREFILL_STEPS = 4


class Chunk(NamedTuple):
    """Tokens [start, stop) of a call, to be computed in this step."""

    call: AnyCall
    start: int
    stop: int
    is_stored: bool  # False if the pool has the KV already, and only the logits are missing


class Guess(NamedTuple):
    """A token of a draft."""

    token: int
    row: int


@dataclass
class ScheduledBatch:
    chunks: list[Chunk] = field(default_factory=list)  # their tokens, end to end, are the rows
    row_of_slot: dict[int, int] = field(default_factory=dict)
    calls: dict[AnyCall, None] = field(default_factory=dict)  # all that fail if the step fails
    ready: dict[AnyCall, int] = field(default_factory=dict)  # the rows of those that get logits
    new_pieces: set[bytes] = field(default_factory=set)
    states: list[tuple[int, int]] = field(default_factory=list)  # as `Step.states`
    num_reserved: int = 0
    has_bulk: bool = False  # prompt tokens of a bulk request
    drafts: dict[AnyCall, list[Guess]] = field(default_factory=dict)
    draft_rows: range = range(0)  # all that have logits, if there are drafts

    def logit_rows(self) -> list[int]:
        return list(self.draft_rows) or sorted(set(self.ready.values()))

    def add(self, call: AnyCall, num_tokens: int, is_stored: bool = True) -> None:
        """Gives rows to the last `num_tokens` slots of the call's path."""
        start = call.num_slots - num_tokens
        self.chunks.append(Chunk(call, start, call.num_slots, is_stored))
        for slot in call.path[start:].tolist():
            self.row_of_slot[slot] = len(self.row_of_slot)
        self.num_reserved += num_tokens * is_stored
        self.has_bulk |= call.usage.is_bulk and start < call.prompt_length
        call.num_prefilled += max(0, min(call.num_slots, call.prompt_length) - start)


class Scheduler:
    _MIN_MATCH_TOKENS = 3  # for a draft

    def __init__(
        self,
        pool_tokens: int,
        step_tokens: int,
        step_pieces: int,
        is_encoded: Callable[[Span], bool],
        batching: bool = True,
        speculative_rows: int = 0,
    ) -> None:
        """Drafts fill a decode step up to `speculative_rows`."""
        self.tree = PrefixTree(pool_tokens)
        self.waiting: list[AnyCall] = []
        self.running: list[AnyCall] = []
        self.num_preemptions = 0
        self._step_tokens, self._step_pieces = step_tokens, step_pieces
        self._is_encoded, self._max_running = is_encoded, math.inf if batching else 1
        self._speculative_rows = min(speculative_rows, step_tokens)
        self._clock = count(1)
        self._placeholders = count(-1, -1)
        self._blocked: AnyCall | None = None
        self._overtakers: set[AnyCall] = set()  # admitted while that one waits
        self._sampling: set[AnyCall] = set()  # they have nothing to compute until `accept`

    def add(self, call: AnyCall) -> None:
        self.waiting.append(call)

    def remove(self, call: AnyCall) -> None:
        """If it is here. Its KV stays cached until the room is needed."""
        for calls in (self.running, self.waiting):
            if call in calls:
                calls.remove(call)
        self._sampling.discard(call)
        self._overtakers.discard(call)
        if call is self._blocked:
            self._blocked, self._overtakers = None, set()
        self._release(call)

    def plan(self, defers_bulk: bool = False) -> ScheduledBatch:
        """Reserves the next step's slots. `commit` or `roll_back` must follow, in order."""
        while self._spare_slots() < 0:
            load = Counter(call.usage for call in self.running)
            victims = [call for call in self.running if call in self._overtakers] or self.running
            youngest_of_greediest = max(reversed(victims), key=lambda call: load[call.usage])
            self._preempt(youngest_of_greediest)
        if self.waiting:
            self._admit()

        plan = ScheduledBatch()
        calls = [call for call in self.running if call not in self._sampling]
        if len(calls) <= self._step_tokens and all(map(_is_decoding, calls)):  # as most steps are
            self._decode_with_drafts(plan, calls)
            return plan

        queues: dict[RequestUsage, deque[AnyCall]] = {}
        if defers_bulk and not all(call.usage.is_bulk for call in self.running):
            calls = [call for call in calls if not call.usage.is_bulk or call.num_pending <= 1]
        for call in sorted(calls, key=lambda call: call.num_pending > 1):  # decoding first
            queues.setdefault(call.usage, deque()).append(call)

        # Equal shares for all requests, again and again, until what some left over is used up.
        while queues and (budget := self._step_tokens - len(plan.row_of_slot)) > 0:
            share = max(1, budget // len(queues))
            for usage in sorted(queues, key=lambda usage: usage.last_served)[:budget]:
                row_limit = min(len(plan.row_of_slot) + share, self._step_tokens)
                self._serve(plan, queues[usage], row_limit)
                if not queues[usage]:
                    del queues[usage]
        return plan

    def has_drafts(self, calls: Iterable[AnyCall]) -> bool:
        """Then the next step should wait for their tokens, which its drafts will follow."""
        has_rows = len(self.running) < self._speculative_rows
        return has_rows and any(self._look_up(call, 1) for call in calls)

    def verify(self, plan: ScheduledBatch) -> ScheduledBatch | None:
        """After `accept`: the calls that took their draft's token, as a step that is computed."""
        following = ScheduledBatch(draft_rows=plan.draft_rows)
        for call, draft in plan.drafts.items():
            if call.is_over:
                continue
            if draft and call.keys[call.length - 1, 0] == draft[0].token:
                following.calls[call], following.ready[call] = None, draft[0].row
                following.drafts[call] = draft[1:]
            else:
                self._leave_draft(call)
        return following if following.calls else None

    def anticipate(self, calls: Iterable[AnyCall]) -> None:
        """Lets the next step be planned while these calls' picks are still being made."""
        for call in calls:
            if call.may_feed_back:
                call.keys[call.length, 0] = next(self._placeholders)
                call.length += 1
                call.is_anticipated = True
            else:
                self._sampling.add(call)

    def accept(self, call: Call[R], tokens: list[int], log_probabilities: list[float]) -> R | None:
        """As the call's own `accept`."""
        if not call.is_anticipated:
            self._sampling.discard(call)
            return call.accept(tokens, log_probabilities)
        if call.num_slots == call.length:
            self.tree.rename(call.tip, tokens[0])
        call.length -= 1
        call.is_anticipated = False
        return call.accept(tokens, log_probabilities)

    def commit(self, plan: ScheduledBatch) -> None:
        self.tree.commit(plan.num_reserved)

    def roll_back(self, plan: ScheduledBatch) -> None:
        """Removes the step's calls, and forgets the KV that it and a later step would have written.

        Other calls that counted on that KV start again.
        """
        for call in plan.calls:
            self.remove(call)
        for call in self.running[::-1]:
            if self.tree.is_reserved(call.tip):
                self._preempt(call)
        self.tree.rollback()

    def _spare_slots(self) -> int:
        return self.tree.num_available - sum([c.length - c.num_slots for c in self.running])

    def _preempt(self, call: AnyCall) -> None:
        self.running.remove(call)
        self._release(call)
        self.waiting.insert(0, call)
        self.num_preemptions += 1

    def _admit(self) -> None:
        if blocked := self._blocked:
            while not self._start(blocked) and self._overtakers.issuperset(self.running):
                if not self.running:  # a step in flight still holds slots
                    return
                self._preempt(self.running[-1])
            if blocked in self.running:
                self._blocked, self._overtakers = None, set()

        load = Counter(call.usage for call in self.running)
        candidates = [call for call in self.waiting if call is not self._blocked]
        while len(self.running) < self._max_running:
            if self._blocked:  # by their whole length, which spares a walk of the tree for each
                spare_slots = self._spare_slots()
                candidates = [call for call in candidates if call.length <= spare_slots]
            if not candidates:
                return
            candidates.remove(call := min(candidates, key=lambda call: load[call.usage]))
            if not self._start(call):
                self._blocked = call
                continue
            load[call.usage] += 1
            if self._blocked:
                self._overtakers.add(call)

    def _start(self, call: AnyCall) -> bool:
        """If it fits."""
        self._skip_cached(call)
        is_long = call.prompt_length - call.num_slots > _LONG_PREFILL_STEPS * self._step_tokens
        call.usage.has_long_prefill |= is_long
        if call.num_pending > self._spare_slots() or len(self.running) == self._max_running:
            self._release(call)
            return False
        self.waiting.remove(call)
        self.running.append(call)
        return True

    def _serve(self, plan: ScheduledBatch, queue: deque[AnyCall], row_limit: int) -> None:
        """Gives rows to the queue's calls in turn, and drops those that can use no more."""
        while queue and (allowance := row_limit - len(plan.row_of_slot)) > 0:
            if _is_decoding(queue[0]):
                self._decode(plan, [queue.popleft()])
            elif not self._prefill(plan, queue[0], allowance):
                queue.popleft()

    def _skip_cached(self, call: AnyCall) -> None:
        self._extend(call, self.tree.match(call.tip, call.pending_keys))

    def _prefill(self, plan: ScheduledBatch, call: AnyCall, allowance: int) -> bool:
        """Gives the call about that many rows. True if it could use more in this step."""
        plan.calls[call] = None
        self._skip_cached(call)
        num_tokens = self._encodable(plan, call, _whole_images(call, allowance))
        if num_tokens:
            self._extend(call, self.tree.fork(call.tip, call.pending_keys[:num_tokens]))
            plan.add(call, num_tokens)
            call.usage.last_served = next(self._clock)
        if call.num_pending == 0:
            if call.tip not in plan.row_of_slot:
                plan.add(call, 1, is_stored=False)
            plan.ready[call] = plan.row_of_slot[call.tip]
        return call.num_pending > 0 and num_tokens >= allowance

    def _decode_with_drafts(self, plan: ScheduledBatch, calls: list[AnyCall]) -> None:
        spare_rows, tips = self._speculative_rows - len(calls), []
        if spare_rows > 0:
            spare_rows = min(spare_rows, self._spare_slots())
            drafts = [(call, draft) for call in calls if (draft := self._look_up(call, spare_rows))]
            for call, draft in drafts[:spare_rows]:
                draft = draft[: max(1, spare_rows // len(drafts))]
                call.keys[call.length : (stop := call.length + len(draft)), 0] = draft
                if self._speculate(plan, call, stop):
                    slots = call.slots[call.num_slots : stop].tolist()
                    row, *rows = (plan.row_of_slot[slot] for slot in slots)
                    plan.calls[call], plan.ready[call] = None, row
                    plan.drafts[call] = list(map(Guess, draft, rows))
                    call.usage.last_served = next(self._clock)
                    tips.append(slots[-1])
        self._decode(plan, [call for call in calls if call not in plan.drafts])
        if plan.drafts:
            plan.draft_rows = range(len(plan.row_of_slot))
        for tip in tips:  # nothing is evicted between here and the end of `verify`
            self.tree.unpin(tip)

    def _look_up(self, call: AnyCall, max_tokens: int) -> list[int]:
        max_tokens = min(max_tokens, MAX_DRAFT_TOKENS, len(call.keys) - call.length)
        if not call.takes_drafts or call.is_anticipated or max_tokens < 1:
            return []
        return look_up(call.keys[: call.length, 0], self._MIN_MATCH_TOKENS, max_tokens)

    def _speculate(self, plan: ScheduledBatch, call: AnyCall, stop: int) -> bool:
        """Gives rows to its keys up to `stop` if it can, and pins the last. The call stays put."""
        self.tree.pin(tip := call.tip)
        for place in range(call.num_slots, stop):
            tip, is_new = self.tree.advance(tip, call.keys, place)
            call.slots[place] = tip
            if tip not in plan.row_of_slot:
                plan.row_of_slot[tip] = len(plan.row_of_slot)
                plan.chunks.append(Chunk(call, place, place + 1, is_new))
                plan.num_reserved += is_new
        return True

    def _leave_draft(self, call: AnyCall) -> None:
        self._extend(call, self.tree.match(call.tip, call.pending_keys[:-1]))

    def _decode(self, plan: ScheduledBatch, calls: list[AnyCall]) -> None:
        """What `_prefill` does, for calls that each lack one generated token."""
        rows, advance, now = plan.row_of_slot, self.tree.advance, next(self._clock)
        for call in calls:
            start = call.num_slots
            slot, is_new = advance(call.tip, call.keys, start)
            call.slots[start] = call.tip = slot
            call.num_slots = start + 1
            if slot not in rows:
                rows[slot] = len(rows)
                plan.chunks.append(Chunk(call, start, start + 1, is_new))
                plan.num_reserved += is_new
            plan.calls[call], plan.ready[call] = None, rows[slot]
            call.usage.last_served = now

    def _encodable(self, plan: ScheduledBatch, call: AnyCall, num_tokens: int) -> int:
        """How many of the call's next tokens can have embeddings within the step's piece budget."""
        for span in call.spans:
            is_reached = span.start < call.num_slots + num_tokens and call.num_slots < span.stop
            is_missing = is_reached and not self._is_encoded(span)
            if is_missing and span.piece.digest not in plan.new_pieces:
                if len(plan.new_pieces) == self._step_pieces:
                    return max(0, span.start - call.num_slots)
                plan.new_pieces.add(span.piece.digest)
                call.usage.encoded_pieces += 1
        return num_tokens

    def _extend(self, call: AnyCall, slots: Indices) -> None:
        if len(slots):
            self.tree.pin(tip := int(slots[-1]))
            self.tree.unpin(call.tip)
            call.tip = tip
            call.slots[call.num_slots : call.num_slots + len(slots)] = slots
            call.num_slots += len(slots)

    def _release(self, call: AnyCall) -> None:
        self.tree.unpin(call.tip)
        call.num_slots, call.tip = 0, ROOT


def _is_decoding(call: AnyCall) -> bool:
    return call.prompt_length <= call.num_slots == call.length - 1


def _whole_images(call: AnyCall, allowance: int) -> int:
    """The length of its next chunk. Tokens that see each other must be computed together."""
    stop = call.num_slots + min(allowance, call.num_pending)
    cut = (span for span in call.spans if span.is_bidirectional and span.start < stop < span.stop)
    return next((span.stop for span in cut), stop) - call.num_slots
