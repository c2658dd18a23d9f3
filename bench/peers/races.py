"""magus against each installed peer with its best settings, in interleaved runs."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

from bench import standard_search
from bench.forced import user_prompt
from bench.peers import openvino, tiles, trials
from bench.peers.trials import PREFIX_TOKENS, STEPS, Entrant, Peer, Rounds
from bench.standard_search import Recorded, Side
from magus.benchmark.hardware import bandwidth_gb_s
from magus.benchmark.meter import bytes_per_step
from magus.benchmark.samples import fresh_picture
from magus.benchmark.workloads import ADVICE_TOKENS, EXPERTS
from magus.profile import Profile
from magus.profiles import load_profile
from magus.service import Service
from magus_engines.models.registry import Checkpoint
from magus_runtime.llm.local import LocalModel

_RUNS = 5
_TEN_TILES = '[model]\nimage_tokens = 640\n[search]\ndetail = "low"\n'


def _entrants(has_batches: bool) -> tuple[dict[str, Entrant], dict[str, str]]:
    """Those that are installed, and what each of the others needs."""
    entrants, absent = {}, {}
    if os.environ.get("MAGUS_TEST_DATA") and all(map(find_spec, ("llama_cpp", "gguf"))):
        from bench.peers import llama_cpp

        entrants["llama_cpp"] = llama_cpp.entrant(has_batches)
    else:
        absent["llama_cpp"] = "llama-cpp-python, gguf and MAGUS_TEST_DATA"
    if os.environ.get("MAGUS_OPENVINO"):
        entrants["openvino"] = openvino.entrant()
    else:
        absent["openvino"] = "MAGUS_OPENVINO, the Python of an environment with optimum-intel"
    for name, needs in absent.items():
        print(f"{name} does not take part: it needs {needs}", flush=True)
    return entrants, absent


def _described(entrant: Entrant, peer: Peer) -> dict[str, Any]:
    return {**entrant.settings, "trial_s": entrant.trial_s, "version": peer.version}


def on_photos(
    service: Service, photos: Sequence[Path], workload: str, tiles_per_side: int = 1
) -> dict[str, Any]:
    """The first photo is for choosing the peers' settings, and the second for warming up."""

    def rounds(calls: list[Recorded]) -> Rounds:
        """As magus makes them: the root, then the advice, then each round's summaries."""
        root, *rest = (
            (service.model().encode(prompt).tokens, ADVICE_TOKENS * generates)
            for prompt, generates in calls
        )
        return [[root], *(rest[i : i + len(EXPERTS)] for i in range(0, len(rest), len(EXPERTS)))]

    def run(peer: Peer, photo: Path, calls: list[Recorded]) -> None:
        peer.answer(peer.encode(tiles.cut(photo, tiles_per_side)), rounds(calls))

    trial, *fresh = photos
    _, calls = standard_search.search(service, trial, workload)
    entrants, absent = _entrants(has_batches=len(calls) > 1)
    reference, dtype_trial = standard_search.fastest_reference(
        service, trial, calls, tiles_per_side=tiles_per_side
    )
    sides: dict[str, Side] = {"transformers": partial(standard_search.replay, reference, service)}
    figures: dict[str, Any] = {
        "transformers": dtype_trial,
        "tiles": len(tiles.cut(trial, tiles_per_side)),
        "absent_peers": absent,
    }
    with closing(reference), ExitStack() as stack:
        peers = {}
        for name, entrant in entrants.items():
            entrant.fit_to(rounds(calls), figures["tiles"])
            peers[name] = stack.enter_context(closing(entrant.start(entrant.settings)))
            sides[name] = partial(run, peers[name])
        figures |= standard_search.measure(service, sides, fresh, workload)
        return figures | {
            name: _described(entrants[name], peer) | {"computed_tokens": peer.computed_tokens}
            for name, peer in peers.items()
        }


def on_pages(page: Path, scratch: Path, runs: int = _RUNS) -> dict[str, Any]:
    """The first token on nine tiles and the whole page. Faint noise makes each tile new."""
    (profile := scratch / "ten_tiles.toml").write_text(_TEN_TILES)
    pages = [fresh_picture(str(page), scratch / f"page{i}") for i in range(2 + runs)]
    with closing(Service(load_profile(profile))) as service:
        figures = on_photos(service, pages, "answer", tiles_per_side=3)
    return figures | {"pictures": f"{page.name} under noise"}


def algorithm_1(service: Service, photos: Sequence[Path]) -> dict[str, Any]:
    trial, *fresh = photos
    _, calls = standard_search.search(service, trial)
    peer, _ = standard_search.fastest_reference(service, trial, calls)

    def literally(photo: Path, calls: list[Recorded]) -> None:
        standard_search.replay(peer, service, photo, standard_search.literal_algorithm_1(calls))

    with closing(peer):
        return standard_search.measure(service, {"transformers": literally}, fresh)


def decoding(profile: Profile, branches: int) -> dict[str, Any]:
    """Tokens a second over all the branches, which share a prefix that is not timed.

    Speculation is off: a reply that echoed the filler would measure drafts, and not steps.
    """
    runtime = profile.runtime.replaced({"speculative_decoding": False})
    plain = profile.model_copy(update={"runtime": runtime})
    entrants, absent = _entrants(has_batches=False)
    runs = defaultdict(list)
    with closing(Service(plain)) as service, ExitStack() as stack:
        peers = {}
        for name, entrant in entrants.items():
            entrant.fit_to_decoding(branches)
            peers[name] = stack.enter_context(closing(entrant.start(entrant.settings)))
            trials.decode_rate(peers[name], branches, steps=2)  # warms up
        for run in range(_RUNS):
            runs["magus"].append(asyncio.run(decode_rate(service.model(), branches, run)))
            runs["read_gb_s"].append(bandwidth_gb_s(service.placement.device))
            for name, peer in peers.items():
                runs[name].append(trials.decode_rate(peer, branches))
        medians = {name: median(rates) for name, rates in runs.items()}
        step_gb = bytes_per_step(Checkpoint.open(profile.model.name), service.placement) / 1e9
        return {
            "median": medians,
            "step_gb": step_gb,
            "share_of_read_rate": medians["magus"] / branches * step_gb / medians["read_gb_s"],
            "runs": runs,
            "absent_peers": absent,
        } | {name: _described(entrants[name], peer) for name, peer in peers.items()}


async def decode_rate(model: LocalModel, branches: int, run: int) -> float:
    """Through the whole runtime. The branches' own prompt tokens are in the time."""
    prefix, request = f"{run}{' word' * PREFIX_TOKENS}", model.session()
    await request.generate(user_prompt(model, prefix), 1)
    prompts = [
        replace(user_prompt(model, prefix), reply_start=f"{branch}") for branch in range(branches)
    ]
    began_at = time.perf_counter()
    await asyncio.gather(*(request.generate(prompt, STEPS, ignore_eos=True) for prompt in prompts))
    return branches * STEPS / (time.perf_counter() - began_at)
