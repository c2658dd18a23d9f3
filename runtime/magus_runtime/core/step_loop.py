"""The step loop: one worker thread that batches whatever calls are in flight.

With overlap, the host works one step ahead, so that the device never waits for it:

    device   | forward N          | sample N | forward N+1                   | sample N+1 |
    host       plan N+1, launch it, wait for N | accept N, launch sample N+1, plan N+2, ...

Forward N+1 takes its tokens from sample N on the device. Sample N+1 is launched only once the calls
have accepted N, so a grammar's mask is exact. A call that ends in N wastes its row in N+1.
"""

import asyncio
import math
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from magus_engines.errors import MagusError, first_line
from magus_runtime.core.call import Call, R
from magus_runtime.core.executor import Executor, Sampled
from magus_runtime.core.priority import PriorityGate, next_turn_at
from magus_runtime.core.scheduler import AnyCall, ScheduledBatch, Scheduler

_POLL_S = 0.005


class _Launched(NamedTuple):
    plan: ScheduledBatch
    sampled: Sampled
    began_at: float


class StepLoop:
    """Only the worker touches the scheduler and the executor; callers touch only the inbox."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        priority: PriorityGate,
        overlaps: bool = False,
        on_stream: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.scheduler, self.executor, self._priority = scheduler, executor, priority
        self._overlaps, self._on_stream = overlaps, on_stream
        self._launched: _Launched | None = None  # and not yet waited for
        self.steps_by_size = Counter[int]()  # in calls
        self._step_began_at: float | None = None
        self._bulk_due_at = 0.0
        self._fault: Exception | None = None
        self._inbox: list[AnyCall] = []
        self._end: Exception | None = None  # why no more calls are taken
        self._changed = threading.Condition()
        self._worker = threading.Thread(target=self._work, name="magus-steps", daemon=True)
        self._worker.start()

    def trouble(self, stall_s: float) -> str | None:
        """What only a new process can mend, if anything."""
        if self._fault:
            return f"the step loop has failed: {first_line(self._fault)}"
        began_at = self._step_began_at
        is_stalled = began_at is not None and time.monotonic() - began_at > stall_s
        return f"a step has run for more than {stall_s:g} s" if is_stalled else None

    async def run(self, call: Call[R]) -> R:
        """Cancelling this frees the call's KV before the next step."""
        with self._changed:
            if self._end:
                raise self._end
            self._inbox.append(call)
        # Not at once: siblings that start in this turn of the event loop should share a step.
        asyncio.get_running_loop().call_soon(self._wake)
        return await asyncio.wrap_future(call.future)

    def close(self) -> None:
        """Waits for the current step. Calls still in flight fail."""
        with self._changed:
            self._end = self._end or MagusError("the model is closed")
        self._wake()
        self._worker.join()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify()

    @property
    def _in_flight(self) -> list[AnyCall]:
        return self.scheduler.running + self.scheduler.waiting

    def _work(self) -> None:
        try:
            with self._on_stream(), torch.inference_mode():
                while self._take_inbox():
                    self._take_turn()
                self._finish()
        except Exception as error:  # of the device or of the books: stop, but leave no one hanging
            with self._changed:
                self._end = self._fault = error
        self._priority.claim(False)
        assert self._end is not None
        for call in self._in_flight + self._inbox:
            call.fail(self._end)

    def _take_inbox(self) -> bool:
        with self._changed:
            if not self._launched:
                self._changed.wait_for(lambda: self._end or self._inbox or self._in_flight)
            while self._inbox:
                self.scheduler.add(self._inbox.pop(0))
            return self._end is None

    def _take_turn(self) -> None:
        for call in self._in_flight:
            if call.is_over:  # cancelled
                self.scheduler.remove(call)
        self._priority.claim(has_short_calls := self._has_short_calls)
        defers_bulk = self._priority.is_claimed and time.monotonic() < self._bulk_due_at
        self._step_began_at = time.monotonic()
        is_due = has_short_calls or not defers_bulk
        if is_due and (plan := self.scheduler.plan(defers_bulk)).chunks:
            self._step(plan, self._step_began_at)
        elif self._launched:
            self._finish()
        elif self._in_flight:
            time.sleep(_POLL_S)
        self._step_began_at = None
        self._priority.claim(self._has_short_calls)

    @property
    def _has_short_calls(self) -> bool:
        return not all(call.usage.is_bulk for call in self._in_flight)

    def _step(self, plan: ScheduledBatch, began_at: float) -> None:
        try:
            logits = self.executor.forward(plan, self._launched and self._launched.sampled)
        except Exception as error:
            if self._finish():
                self._fail_step(plan, error)
            return
        if not self._finish():  # this step was rolled back with that one
            return

        self._sample(plan, logits, began_at)
        if self._launched is None:
            return
        calls = self._launched.sampled.picks_of_call
        if self._overlaps and not (plan.drafts or self.scheduler.has_drafts(calls)):
            self.scheduler.anticipate(calls)
            if plan.has_bulk:
                self._bulk_due_at = math.inf  # until this step's time is known
            return
        while self._finish() and (following := self.scheduler.verify(plan)):
            self._sample(plan := following, logits, began_at)

    def _sample(self, plan: ScheduledBatch, logits: Tensor, began_at: float) -> None:
        """Launches the picks of the calls that are ready, or fails them."""
        picks = {}
        for call in plan.ready:
            try:
                if not call.is_over:
                    picks[call] = call.picks()
            except Exception as error:  # one call's grammar is no reason to lose the step
                self._end_call(call, error)
        try:
            self._launched = _Launched(plan, self.executor.sample(plan, logits, picks), began_at)
        except Exception as error:
            self._fail_step(plan, error)

    def _finish(self) -> bool:
        """Waits for any launched step, and hands out its tokens. False if it failed."""
        if self._launched is None:
            return True
        (plan, sampled, began_at), self._launched = self._launched, None
        try:
            outcomes = self.executor.outcomes(sampled)
        except Exception as error:
            self._fail_step(plan, error)
            return False
        finally:
            if plan.has_bulk:
                self._bulk_due_at = next_turn_at(began_at)
        self.scheduler.commit(plan)
        self.steps_by_size[len(plan.calls)] += bool(plan.chunks)

        results = {}
        for call, outcome in outcomes.items():
            try:
                if not call.is_over:
                    results[call] = self.scheduler.accept(call, *outcome)
            except Exception as error:
                self._end_call(call, error)
        # All are removed before any caller hears of its result.
        results = {call: result for call, result in results.items() if result is not None}
        for call in results:
            self.scheduler.remove(call)
        for call, result in results.items():
            call.finish(result)
        return True

    def _end_call(self, call: AnyCall, error: Exception) -> None:
        self.scheduler.remove(call)
        call.fail(error)

    def _fail_step(self, plan: ScheduledBatch, error: Exception) -> None:
        self.scheduler.roll_back(plan)
        for call in plan.calls:
            call.fail(error)
        self.executor.check_device()
