"""Sends a workload's requests to a target under each load, and sums up their times."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

import numpy as np

from magus.benchmark import samples
from magus.benchmark.workloads import WORKLOADS, BenchPlan, Load, Workload
from magus.pipeline.trace import merged
from magus.result import COUNTS
from magus.terminal import tell
from magus_engines.errors import InputError, MagusError, first_line

Figures = dict[str, Any]


@dataclass
class Trial:
    """One request. Its target adds to `usage`, and calls `note_output` whenever some arrives."""

    workload: Workload
    text: str
    media: Path | None
    tokens: int  # that the bare model is to write
    arrived_at: float = 0.0
    first_output_at: float | None = None
    ended_at: float = 0.0
    usage: Counter[str] = field(default_factory=Counter)
    stages_s: dict[str, float] = field(default_factory=dict)
    failure: Exception | None = None

    @property
    def first_token_s(self) -> float:
        return (self.first_output_at or self.ended_at) - self.arrived_at

    @property
    def total_s(self) -> float:
        return self.ended_at - self.arrived_at

    def note_output(self) -> None:
        self.first_output_at = self.first_output_at or time.perf_counter()

    def count(self, usage: dict[str, Any]) -> None:
        self.usage.update({key: usage.get(key) or 0 for key in COUNTS})


class Target(Protocol):
    async def ask(self, trial: Trial) -> None: ...

    def watching(self, trials: Sequence[Trial]) -> AbstractContextManager[Figures]:
        """Gives what only this target knows of a run, filled in when the block ends."""


async def measure(target: Target, plan: BenchPlan) -> Figures:
    """One cold request, and unless that fails, a warm run under each load."""
    sources = cycle(plan.inputs or [None])
    runs: list[Figures] = []
    for load in (Load(1, clients=1), *plan.loads):
        tell(f"{plan.workload}: {describe(load) if runs else 'cold'}")
        with (
            _fresh_trials(plan, load.requests, sources) as trials,
            target.watching(trials) as inner,
        ):
            await _send(target, trials, load)
        if not runs and trials[0].failure:
            return failed(trials[0].failure)
        runs.append(load._asdict() | _summary(trials) | inner)
    return {"cold": runs[0], "warm": runs[1:]}


def failed(error: Exception) -> Figures:
    return {"error": first_line(error), "is_bad_input": isinstance(error, InputError)}


def describe(load: Load) -> str:
    if load.clients is None:
        return f"{load.rate_per_s:g} a second"
    return f"{load.clients} client{'s' * (load.clients > 1)}"


def require_length(num_written: int, num_wanted: int) -> None:
    if num_written != num_wanted:
        raise MagusError(
            f"a reply had {num_written} tokens and not {num_wanted}; "
            "they must fit the context window, and a server must obey ignore_eos"
        )


def covered_s(intervals: Iterable[tuple[float, float]]) -> float:
    """The time for which at least one of them lasts."""
    return sum(end - start for start, end in merged(intervals))


@contextmanager
def _fresh_trials(
    plan: BenchPlan, count: int, sources: Iterator[str | None]
) -> Iterator[list[Trial]]:
    workload = WORKLOADS[plan.workload]
    make = samples.fresh_video if workload.media == "video" else samples.fresh_picture
    with TemporaryDirectory() as folder:
        paths = (
            make(next(sources), Path(folder, str(number))) if workload.media else None
            for number in range(count)
        )
        yield [
            Trial(workload, workload.fresh_text(plan.prompt_words), path, plan.tokens)
            for path in paths
        ]


async def _send(target: Target, trials: list[Trial], load: Load) -> None:
    async def attempt(trial: Trial, arrives_at: float) -> None:
        # Its time counts from when it was due, so a late sender cannot hide a slow target.
        trial.arrived_at = arrives_at
        if (wait_s := arrives_at - time.perf_counter()) > 0:
            await asyncio.sleep(wait_s)
        try:
            await target.ask(trial)
        except Exception as error:
            trial.failure = error
        trial.ended_at = time.perf_counter()

    async def ask_in_turn(own: list[Trial]) -> None:
        for trial in own:
            await attempt(trial, time.perf_counter())

    if clients := load.clients:
        await asyncio.gather(*(ask_in_turn(trials[first::clients]) for first in range(clients)))
    else:
        assert load.rate_per_s
        due_at = time.perf_counter() + np.arange(len(trials)) / load.rate_per_s
        await asyncio.gather(*map(attempt, trials, due_at.tolist()))


def _summary(trials: list[Trial]) -> Figures:
    done = [trial for trial in trials if trial.failure is None]
    elapsed_s = max(trial.ended_at for trial in trials) - trials[0].arrived_at
    usage = {key: sum(trial.usage[key] for trial in done) for key in COUNTS}
    stages = dict.fromkeys(stage for trial in done for stage in trial.stages_s)
    return {
        "finished": len(done),
        "failures": dict(Counter(first_line(t.failure) for t in trials if t.failure)),
        "first_token_s": _spread([trial.first_token_s for trial in done]),
        "total_s": _spread([trial.total_s for trial in done]),
        "requests_per_s": len(done) / elapsed_s,
        "tokens_per_s": usage["generated_tokens"] / elapsed_s,
        "usage": usage,
        "stages_s": {s: sum(t.stages_s.get(s, 0) for t in done) / len(done) for s in stages},
    }


def _spread(times_s: list[float]) -> Figures | None:
    if not times_s:
        return None
    return {f"p{p}": float(np.percentile(times_s, p)) for p in (50, 95, 99)} | {"all": times_s}
