"""The standard search, and the first token on a new photo, against peers making the same calls."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from bench.peers.isolation import Isolated
from bench.reference import Reference
from bench.report import seconds
from magus.benchmark.workloads import ADVICE_TOKENS, EXPERTS, QUESTION, WORKLOADS
from magus.pipeline.request import AskRequest, RequestHooks
from magus.result import Result
from magus.service import Service
from magus_runtime.llm.calls import Choice, Generation
from magus_runtime.llm.local import ModelSession
from magus_runtime.llm.messages import Prompt

# Where the processor emulates float16, a single call on a page takes minutes.
_DTYPES = ("bfloat16", "float32", *["float16"] * torch.ops.mkldnn._is_mkldnn_fp16_supported())


class Recorded(NamedTuple):
    prompt: Prompt
    generates: bool


Side = Callable[[Path, list[Recorded]], object]  # a peer's way of making the calls


class _Recorder(ModelSession):
    """Notes each call for the peer to repeat."""

    calls: list[Recorded]

    async def generate(self, prompt: Prompt, *args: Any, **options: Any) -> Generation:
        self.calls.append(Recorded(prompt, generates=True))
        return await super().generate(prompt, *args, **options)

    async def choose(self, prompt: Prompt, options: Sequence[str]) -> Choice:
        self.calls.append(Recorded(prompt, generates=False))
        return await super().choose(prompt, options)


def search(
    service: Service, photo: Path, workload: str = "search"
) -> tuple[Result, list[Recorded]]:
    request = AskRequest(QUESTION, service.settings(WORKLOADS[workload].options or {}), [photo])
    recorder = _Recorder(service.model(), ignore_eos=True)
    recorder.calls = []
    job = service.prepare(request, RequestHooks(new_session=lambda *_: recorder))
    return asyncio.run(job.run()), recorder.calls


class Peer(Protocol):
    def photo_inputs(self, photo: Path) -> dict[str, Tensor]: ...
    def logits(self, inputs: dict[str, Tensor]) -> Tensor: ...
    def generate(self, inputs: dict[str, Tensor], max_tokens: int, exact: bool) -> list[int]: ...


def replay(
    peer: Peer | Isolated[Reference], service: Service, photo: Path, calls: list[Recorded]
) -> None:
    """The peer reads and preprocesses the photo only once, and is handed the prompts' tokens."""
    encoded = [(service.model().encode(prompt).tokens, generates) for prompt, generates in calls]
    if isinstance(peer, Isolated):
        peer.run(_make_calls, photo, encoded)
    else:
        _make_calls(peer, photo, encoded)


def _make_calls(peer: Peer, photo: Path, calls: list[tuple[Sequence[int], bool]]) -> None:
    pixels = peer.photo_inputs(photo)
    for tokens, generates in calls:
        inputs = pixels | {"input_ids": torch.tensor([tokens])}
        if generates:
            peer.generate(inputs, ADVICE_TOKENS, exact=True)
        else:
            peer.logits(inputs).argmax().item()  # waits for the device


def literal_algorithm_1(calls: list[Recorded]) -> list[Recorded]:
    """It asks an expert and judges that one advice for each (node, unused action): 3 + 6 times."""
    root, first_round = calls[0], calls[1 : 1 + 2 * len(EXPERTS)]
    return [root, *first_round * 3]


def fastest_reference(
    service: Service,
    photo: Path,
    calls: list[Recorded],
    dtypes: Sequence[str] = _DTYPES,
    tiles_per_side: int = 1,
) -> tuple[Isolated[Reference], dict[str, Any]]:
    """Transformers in the dtype that is fastest on a third of the calls, and the trial."""

    def start(dtype: str) -> Isolated[Reference]:
        name = service.profile.model.name
        return Isolated(Reference, name, getattr(torch, dtype), tiles_per_side)

    first_call_s, trial_s = {}, {}
    for dtype in dtypes:
        with closing(start(dtype)) as peer:
            first_call_s[dtype] = seconds(replay, peer, service, photo, calls[:1])
            # A type that is this far behind has lost already, and could take many minutes more.
            if first_call_s[dtype] < 2 * min(first_call_s.values()):
                trial_s[dtype] = seconds(replay, peer, service, photo, [*calls[:2], *calls[4:5]])
    best = min(trial_s, key=lambda dtype: trial_s[dtype])
    trial_s |= {f"{dtype}, first call": time_s for dtype, time_s in first_call_s.items()}
    return start(best), {"dtype": best, "trial_s": trial_s}


def measure(
    service: Service, sides: Mapping[str, Side], photos: Sequence[Path], workload: str = "search"
) -> dict[str, Any]:
    """The first photo warms every side up. The rest are timed."""
    warm_up, *fresh = photos
    calls = search(service, warm_up, workload)[1]
    for side in sides.values():
        side(warm_up, calls[:2])

    runs_s: dict[str, list[float]] = defaultdict(list)
    usage = []
    for photo in fresh:
        started_at = time.perf_counter()
        result, calls = search(service, photo, workload)
        runs_s["magus"].append(time.perf_counter() - started_at)
        for name, side in sides.items():
            runs_s[name].append(seconds(side, photo, calls))
        usage.append(asdict(result.usage))
    median_s = {name: median(times) for name, times in runs_s.items()}
    return {
        "median_s": median_s,
        "speedup": {name: median_s[name] / median_s["magus"] for name in sides},
        "runs_s": runs_s,
        "usage": usage,
    }
