"""Throughput, the caches, a pool that is too small, and a short question beside long work."""

import asyncio
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import httpx2

from bench.serving.launch import launched, metric, wait_for
from magus.benchmark import endpoint
from magus.benchmark.local import forget_indexes
from magus.benchmark.traffic import Trial
from magus.benchmark.workloads import WORKLOADS, BenchPlan, Load
from magus.profiles import load_profile
from magus_engines.storage.cache import cache_dir
from magus_runtime.llm.messages import Message, Prompt

_DECODE_BOUND = BenchPlan(workload="decode", loads=[Load(2, clients=1), Load(16, clients=8)] * 3)
_CROWD = 50
_CROWDED = BenchPlan(workload="decode", loads=[Load(_CROWD, _CROWD)], tokens=64, prompt_words=96)
_QUESTIONS = ("What is in the picture?", "Which colour stands out most?")
_NUM_SHORT, _SHORT_TOKENS = 9, 8


def under_load(url: str, plan: BenchPlan) -> dict[str, Any]:
    (result,) = asyncio.run(endpoint.measure(url, None, None, load_profile("small"), [plan]))
    return result


def throughput(photos: Sequence[Path]) -> dict[str, Any]:
    with launched() as server:
        report = under_load(server.url, _DECODE_BOUND)
        times_s = [_ask(server.url, photo, text)[0] for photo in photos for text in _QUESTIONS]
    rates = [[run["tokens_per_s"] for run in report["warm"][first::2]] for first in (0, 1)]
    new_s, seen_s = statistics.median(times_s[::2]), statistics.median(times_s[1::2])
    return report | {
        "images": {"new_s": new_s, "seen_s": seen_s},
        "times_the_throughput": statistics.median(rates[1]) / statistics.median(rates[0]),
        "times_sooner": new_s / seen_s,
    }


def small_pool(scratch: Path) -> dict[str, Any]:
    pool_tokens = _CROWD * (_CROWDED.prompt_words + _CROWDED.tokens) // 4
    (profile := scratch / "pool.toml").write_text(f"runtime.kv_pool_tokens = {pool_tokens}")
    with launched("--profile", profile) as server:
        report = under_load(server.url, _CROWDED)
        after = {
            name: metric(server.url, f"magus_{name}")
            for name in ("preemptions_total", "pinned_tokens")
        }
    return report | after | {"pool_tokens": pool_tokens}


def beside_long_work(photos: Sequence[Path], video: Path, scratch: Path) -> dict[str, Any]:
    """`video` must have no index yet. Each question is on a new photo."""
    (profile := scratch / "scan.toml").write_text(
        'long_video.full_scan = true\nserve.preload = ["retrieval"]'
    )
    unseen = iter(photos)
    with launched("--profile", profile) as server, httpx2.Client(base_url=server.url) as http:
        times_s = {"idle": _short_questions(server.url, unseen)}
        with video.open("rb") as file:
            id_ = http.post("/v1/files", files={"file": file}, timeout=None).json()["id"]

        def is_indexed() -> bool:
            return http.get(f"/v1/files/{id_}").json()["status"] != "uploaded"

        times_s["indexing"] = _short_questions(server.url, unseen)
        if is_indexed():
            raise SystemExit("the indexing ended before the questions did")
        wait_for(is_indexed, timeout_s=3600)

        scan = {"question": "When does the tractor appear?", "media": [id_], "stream": True}
        before = metric(server.url, "magus_encoded_pieces_total")
        with http.stream("POST", "/v1/ask", json=scan, timeout=None):
            wait_for(lambda: metric(server.url, "magus_encoded_pieces_total") > before + 16)
            before = metric(server.url, "magus_encoded_pieces_total")
            times_s["scan"] = _short_questions(server.url, unseen)
            num_scanned = metric(server.url, "magus_encoded_pieces_total") - before - _NUM_SHORT
            if not metric(server.url, "magus_running_requests"):
                raise SystemExit("the scan ended before the questions did")
        http.delete(f"/v1/files/{id_}")
    forget_indexes([cache_dir() / "uploads" / id_])  # or the next run would find it
    medians_s = {name: statistics.median(times) for name, times in times_s.items()}
    return {"times_s": times_s, "median_s": medians_s, "frames_scanned_meanwhile": num_scanned}


def _short_questions(url: str, photos: Iterator[Path]) -> list[float]:
    times_s = []
    for number in range(_NUM_SHORT):
        time.sleep(1 + number / _NUM_SHORT)  # to meet the long steps at any point
        times_s.append(_ask(url, next(photos), _QUESTIONS[0])[1])
    return times_s


def _ask(url: str, photo: Path, text: str) -> tuple[float, float]:
    """The seconds to the first token of a short reply, and to its end."""
    trial = Trial(WORKLOADS["answer"], text, photo, _SHORT_TOKENS)
    prompt = Prompt([Message("user", [endpoint.picture_of(trial), text])])

    async def ask() -> None:
        async with endpoint.connect(url) as http:
            server = endpoint.EndpointTarget(http, "magus-base", load_profile("small"))
            trial.arrived_at = time.perf_counter()
            await server.complete(trial, prompt, trial.tokens)
            trial.ended_at = time.perf_counter()

    asyncio.run(ask())
    return trial.first_token_s, trial.total_s
