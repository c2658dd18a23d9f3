"""magus against Transformers and llama.cpp, each with its best settings, in interleaved runs."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from bench import standard_search
from bench.forced import user_prompt
from bench.standard_search import Recorded, Side
from magus.benchmark.hardware import bandwidth_gb_s
from magus.benchmark.workloads import ADVICE_TOKENS, EXPERTS
from magus.service import Service
from magus_runtime.llm.local import LocalModel

_PREFIX_TOKENS, _STEPS, _RUNS = 256, 48, 5


def on_photos(service: Service, photos: Sequence[Path], workload: str) -> dict[str, Any]:
    """The first photo is for choosing the peers' settings, and the second for warming up."""
    from bench.peers import llama_cpp

    def rounds(calls: list[Recorded]) -> llama_cpp.Rounds:
        """As magus makes them: the root, then the advice, then each round's summaries."""
        root, *rest = (
            (service.model().encode(prompt).tokens, ADVICE_TOKENS * generates)
            for prompt, generates in calls
        )
        return [[root], *(rest[i : i + len(EXPERTS)] for i in range(0, len(rest), len(EXPERTS)))]

    trial, *fresh = photos
    _, calls = standard_search.search(service, trial, workload)
    transformers, dtype_trial_s = standard_search.fastest_reference(service, trial, calls)
    llama, llama_trial_s = llama_cpp.fastest(trial, rounds(calls))
    sides: dict[str, Side] = {
        "transformers": partial(standard_search.replay, transformers, service),
        "llama_cpp": lambda photo, calls: llama.run(photo, rounds(calls)),
    }
    with closing(llama):
        return standard_search.measure(service, sides, fresh, workload) | {
            "transformers": {"dtype": str(transformers.model.dtype), "trial_s": dtype_trial_s},
            "llama_cpp": llama.settings._asdict()
            | {"trial_s": llama_trial_s, "computed_tokens": llama.computed_tokens},
        }


def algorithm_1(service: Service, photos: Sequence[Path]) -> dict[str, Any]:
    trial, *fresh = photos
    _, calls = standard_search.search(service, trial)
    peer, _ = standard_search.fastest_reference(service, trial, calls)

    def literally(photo: Path, calls: list[Recorded]) -> None:
        standard_search.replay(peer, service, photo, standard_search.literal_algorithm_1(calls))

    return standard_search.measure(service, {"transformers": literally}, fresh)


def decoding(service: Service, branches: int) -> dict[str, Any]:
    """Tokens a second over all the branches, which share a prefix that is not timed."""
    from bench.peers import llama_cpp

    llama, trial_s = llama_cpp.fastest_at_decoding(branches)
    runs = defaultdict(list)
    with closing(llama):
        for run in range(_RUNS):
            runs["magus"].append(asyncio.run(decode_rate(service.model(), branches, run)))
            runs["read_gb_s"].append(bandwidth_gb_s(service.placement.device))
            runs["llama_cpp"].append(llama.decode_rate(branches, _PREFIX_TOKENS, _STEPS))
    return {
        "median": {name: median(rates) for name, rates in runs.items()},
        "runs": runs,
        "llama_cpp": llama.settings._asdict() | {"trial_s": trial_s},
    }


async def decode_rate(model: LocalModel, branches: int, run: int) -> float:
    """Through the whole runtime. The branches' own prompt tokens are in the time."""
    prefix, request = f"{run}{' word' * _PREFIX_TOKENS}", model.session()
    await request.generate(user_prompt(model, prefix), 1)
    prompts = [
        replace(user_prompt(model, prefix), reply_start=f"{branch}") for branch in range(branches)
    ]
    began_at = time.perf_counter()
    await asyncio.gather(*(request.generate(prompt, _STEPS, ignore_eos=True) for prompt in prompts))
    return branches * _STEPS / (time.perf_counter() - began_at)
