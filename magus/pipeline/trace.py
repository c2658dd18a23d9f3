"""What one request notes on its way: warnings, what ran where, and where the time went."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from magus.result import COUNTS, Usage
from magus_runtime.llm.local import ModelSession

EventListener = Callable[[str, dict[str, Any]], None]  # takes an event's name and its fields

current_step = ContextVar("step", default=0)  # of the plan; each runs in a task of its own


class TimedStage(NamedTuple):
    stage: str
    start_s: float
    end_s: float


class RequestTrace:
    def __init__(self, listener: EventListener = lambda name, fields: None) -> None:
        self.warnings: list[str] = []
        self.backends: dict[str, str] = {}
        self.spans: list[TimedStage] = []
        self.is_cut_off = False  # an answer, by a limit on tokens
        self.listener = listener
        self.paused_s = 0.0
        self._started_at = time.perf_counter()

    @property
    def elapsed_s(self) -> float:
        return time.perf_counter() - self._started_at - self.paused_s

    def usage(self, session: ModelSession) -> Usage:
        counts = {name: getattr(session.usage, name) for name in COUNTS}
        return Usage(**counts, seconds=self.elapsed_s, backends=session.backends | self.backends)

    def warn(self, *warnings: str) -> None:
        self.warnings = list(dict.fromkeys([*self.warnings, *warnings]))

    def warn_of(self, path: str | os.PathLike[str], warnings: Iterable[str]) -> None:
        name = os.fspath(path)
        self.warn(*(text if repr(name) in text else f"{name}: {text}" for text in warnings))

    def announce(self, name: str, fields: dict[str, Any]) -> None:
        self.listener(name, fields | {"step": current_step.get()})

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start_s = self.elapsed_s
        try:
            yield
        finally:
            self.spans.append(TimedStage(stage, start_s, self.elapsed_s))

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For time that counts neither in the request's usage nor to its deadline."""
        start_s = self.elapsed_s
        yield
        self.paused_s += self.elapsed_s - start_s
