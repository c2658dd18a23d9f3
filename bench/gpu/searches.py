"""Many standard searches at once, each on a photo of its own."""

import asyncio
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, median

from bench.gpu.run import Figures, Run
from magus.benchmark.samples import fresh_picture
from magus.benchmark.workloads import QUESTION, STANDARD_SEARCH
from magus.pipeline.request import AskRequest
from magus.result import COUNTS, Result
from magus.service import Service

SEARCHES = 64
_POOL_TOKENS = 2**17  # twice the profile's, so that no search waits for room
_RUNS = 3


def measure(run: Run) -> Figures:
    """The clock runs from the files to the last answer. The first round warms up."""
    count, runs = (2, 1) if run.tiny else (SEARCHES, _RUNS)
    runs_s = []
    with run.service(kv_pool_tokens=_POOL_TOKENS) as service:
        for _ in range(1 + runs):
            photos = [fresh_picture(None, run.work / f"photo{i}") for i in range(count)]
            began_at = time.perf_counter()
            results = asyncio.run(_search_all(service, photos))
            runs_s.append(time.perf_counter() - began_at)
    yield {
        "searches": count,
        "warm_up_s": runs_s[0],
        "runs_s": runs_s[1:],
        "searches_per_s": count / median(runs_s[1:]),
        "mean_usage": {name: mean(getattr(r.usage, name) for r in results) for name in COUNTS},
    }


async def _search_all(service: Service, photos: Sequence[Path]) -> list[Result]:
    settings = service.settings(STANDARD_SEARCH)

    requests = (AskRequest(QUESTION, settings, [photo], ignore_eos=True) for photo in photos)
    return await asyncio.gather(*map(service.ask, requests))
