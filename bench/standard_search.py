"""The standard search, against Transformers making the same calls one after another."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from bench.reference import Reference
from bench.report import seconds
from magus.benchmark.workloads import ADVICE_TOKENS, EXPERTS, QUESTION, STANDARD_SEARCH
from magus.result import Result
from magus.service import Service
from magus_runtime.calls import Choice, Generation
from magus_runtime.model import Request
from magus_runtime.prompt import Prompt


class Recorded(NamedTuple):
    prompt: Prompt
    generates: bool


class _Recorder(Request):
    """Notes each call for the peer to repeat."""

    calls: list[Recorded]

    async def generate(self, prompt: Prompt, *args: Any, **options: Any) -> Generation:
        self.calls.append(Recorded(prompt, generates=True))
        return await super().generate(prompt, *args, **options)

    async def choose(self, prompt: Prompt, options: Sequence[str]) -> Choice:
        self.calls.append(Recorded(prompt, generates=False))
        return await super().choose(prompt, options)


def search(service: Service, photo: Path) -> tuple[Result, list[Recorded]]:
    job = service.prepare(QUESTION, photo, None, service.settings(STANDARD_SEARCH))
    job.request = recorder = _Recorder(job.model)
    recorder.calls, recorder.ignores_end = [], True
    return asyncio.run(job.run()), recorder.calls


class Peer(Protocol):
    def photo_inputs(self, photo: Path) -> dict[str, Tensor]: ...
    def logits(self, inputs: dict[str, Tensor]) -> Tensor: ...
    def generate(self, inputs: dict[str, Tensor], max_tokens: int, exact: bool) -> list[int]: ...


def replay(peer: Peer, service: Service, photo: Path, calls: list[Recorded]) -> None:
    """The peer reads and preprocesses the photo only once, and is handed the prompts' tokens."""
    pixels = peer.photo_inputs(photo)
    for prompt, generates in calls:
        inputs = pixels | {"input_ids": torch.tensor([service.model().encode(prompt).tokens])}
        if generates:
            peer.generate(inputs, ADVICE_TOKENS, exact=True)
        else:
            peer.logits(inputs).argmax().item()  # waits for the device


def literal_algorithm_1(calls: list[Recorded]) -> list[Recorded]:
    """It asks an expert and judges that one advice for each (node, unused action): 3 + 6 times."""
    root, first_round = calls[0], calls[1 : 1 + 2 * len(EXPERTS)]
    return [root, *first_round * 3]


def fastest_reference(service: Service, photo: Path) -> tuple[Reference, dict[str, float]]:
    """Transformers in the dtype that is fastest on a third of the search, and each dtype's time."""
    _, calls = search(service, photo)
    name, trial_s = service.profile.model.name, {}
    for dtype in ("float32", "bfloat16", "float16"):
        peer = Reference(name, getattr(torch, dtype))
        replay(peer, service, photo, calls[:1])
        trial_s[dtype] = seconds(replay, peer, service, photo, [*calls[:2], calls[4]])
    return Reference(name, getattr(torch, min(trial_s, key=lambda dtype: trial_s[dtype]))), trial_s


def measure(
    service: Service, peer: Peer, photos: Sequence[Path], with_algorithm_1: bool = True
) -> dict[str, Any]:
    """The first photo warms both sides up. The rest are timed."""
    warm_up, *fresh = photos
    replay(peer, service, warm_up, search(service, warm_up)[1][:2])

    runs_s: dict[str, list[float]] = defaultdict(list)
    usage = []
    for photo in fresh:
        started_at = time.perf_counter()
        result, calls = search(service, photo)
        runs_s["magus"].append(time.perf_counter() - started_at)
        runs_s["same_calls"].append(seconds(replay, peer, service, photo, calls))
        if with_algorithm_1:
            literal = literal_algorithm_1(calls)
            runs_s["algorithm_1"].append(seconds(replay, peer, service, photo, literal))
        usage.append(asdict(result.usage))
    median_s = {side: median(times) for side, times in runs_s.items()}
    return {
        "median_s": median_s,
        "speedup": {side: median_s[side] / median_s["magus"] for side in list(runs_s)[1:]},
        "runs_s": runs_s,
        "usage": usage,
    }
