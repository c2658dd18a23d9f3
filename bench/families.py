"""The standard search against Transformers, and its memory, on random weights of a real shape."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from bench import footprint, random_qwen, standard_search
from magus.benchmark.workloads import QUESTION
from magus.profiles import load_profile
from magus.service import Service
from magus_runtime.core.memory_budget import GIB

_TILE_PX = 512  # the standard search's one tile, so that neither side scales it
_POOL_TOKENS, _NUM_STATES = 4096, 16
_DTYPES = "float32", "bfloat16"  # in float16, one call took this peer minutes
_SENTENCE = "The house has a red roof. "


def measure(name: str, photos: Sequence[Path], scratch: Path) -> dict[str, Any]:
    """The first photo is for choosing the peer's dtype, and the second for warming up."""
    folder = random_qwen.save(scratch / "model", name)
    trial, *fresh = tiles = [scratch / f"tile{i}.png" for i in range(len(photos))]
    for photo, tile in zip(photos, tiles, strict=True):
        Image.open(photo).convert("RGB").resize((_TILE_PX, _TILE_PX)).save(tile)
    # Pools of a stated size, since room that is never touched would flatter the memory.
    (pools := scratch / "pools.toml").write_text(
        f"[runtime]\nkv_pool_tokens = {_POOL_TOKENS}\nrecurrent_states = {_NUM_STATES}\n"
    )

    with closing(Service(load_profile(pools, model=folder))) as service:
        _, calls = standard_search.search(service, trial)
        peer, dtype_trial = standard_search.fastest_reference(service, trial, calls, _DTYPES)
        sides = {"transformers": partial(standard_search.replay, peer, service)}
        with closing(peer):
            race = standard_search.measure(service, sides, fresh)
        figures = race | {
            "model": f"random weights at the shapes of {name}",
            "runs_on": str(service.placement),
            "transformers": dtype_trial,
        }
        sizes_bytes = service.fit.sizes_bytes
        room = _POOL_TOKENS - 2 * service.profile.model.image_tokens
        long_question = _SENTENCE * (room // service.model().count_tokens(_SENTENCE)) + QUESTION

    flags = "-i", trial, "--profile", pools, "--model", folder, "--task=answer"
    peaks_gib = {
        "standard_search": footprint.peak_gib("ask", QUESTION, *flags, *footprint.SEARCH_FLAGS),
        "full_pool": footprint.peak_gib(
            "ask", long_question, *flags, "--threshold=0", "--choice=yes", "--choice=no"
        ),
    }
    return figures | {
        "checkpoint_gib": sum(file.stat().st_size for file in folder.iterdir()) / GIB,
        "budget_gib": {part: size / GIB for part, size in sizes_bytes.items()},
        "peak_gib": peaks_gib,
    }
