"""The step loop: one worker thread that batches whatever calls are in flight."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import InvalidStateError
from contextlib import contextmanager, suppress

from magus_engines.errors import MagusError, first_line
from magus_runtime.calls import Call, R
from magus_runtime.executor import Executor
from magus_runtime.precedence import Precedence, next_turn_at
from magus_runtime.scheduler import AnyCall, Plan, Scheduler

_POLL_S = 0.005


class StepLoop:
    """Only the worker touches the scheduler and the executor; callers touch only the inbox."""

    def __init__(self, scheduler: Scheduler, executor: Executor, precedence: Precedence) -> None:
        self.scheduler, self.executor, self._precedence = scheduler, executor, precedence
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
            while self._take_inbox():
                for call in self._in_flight:
                    if call.future.cancelled():
                        self.scheduler.remove(call)
                self._take_turn()
        except Exception as error:  # of the device or of the books: stop, but leave no one hanging
            with self._changed:
                self._end = self._fault = error
        self._precedence.claim(False)
        assert self._end is not None
        for call in self._in_flight + self._inbox:
            _fail(call, self._end)

    def _take_inbox(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._end or self._inbox or self._in_flight)
            while self._inbox:
                self.scheduler.add(self._inbox.pop(0))
            return self._end is None

    def _take_turn(self) -> None:
        self._precedence.claim(self._has_short_calls)
        defers_bulk = self._precedence.is_claimed and time.monotonic() < self._bulk_due_at
        if self._has_short_calls or (self._in_flight and not defers_bulk):
            self._step_began_at = time.monotonic()
            self._step(plan := self.scheduler.plan(defers_bulk))
            if plan.has_bulk:
                self._bulk_due_at = next_turn_at(self._step_began_at)
            self._step_began_at = None
            self._precedence.claim(self._has_short_calls)
        elif self._in_flight:
            time.sleep(_POLL_S)

    @property
    def _has_short_calls(self) -> bool:
        return not all(call.account.is_bulk for call in self._in_flight)

    def _step(self, plan: Plan) -> None:
        picks = {}
        for call in plan.ready:
            with _failing_alone(call):
                picks[call] = call.picks()
        try:
            outcomes = self.executor.run(plan, picks)
        except Exception as error:
            self.scheduler.roll_back(plan)
            for call in plan.calls:
                _fail(call, error)
            self.executor.check_device()
            return
        self.scheduler.commit()
        self.steps_by_size[len(plan.calls)] += 1

        results = {}
        for call, outcome in outcomes.items():
            with _failing_alone(call):
                if (result := call.accept(*outcome)) is not None:
                    results[call] = result
        for call in plan.ready:
            if call in results or call.future.done():
                self.scheduler.remove(call)
        for call, result in results.items():
            call.account.calls += 1
            call.account.prompt_tokens += call.prompt_length
            call.account.cached_tokens += max(0, call.prompt_length - call.num_prefilled)
            with suppress(InvalidStateError):  # cancelled meanwhile
                call.future.set_result(result)


def _fail(call: AnyCall, error: Exception) -> None:
    with suppress(InvalidStateError):
        call.future.set_exception(error)


@contextmanager
def _failing_alone(call: AnyCall) -> Iterator[None]:
    """A fault in one call's grammar is no reason to lose the step."""
    try:
        yield
    except Exception as error:
        _fail(call, error)
