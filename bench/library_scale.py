"""Costs that must not grow with a library: a new index, a row of a batch, and `find` per video."""

import os
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from magus.library import Hit, Library
from magus.pipeline.sidecars import subtitles_beside
from magus.pipeline.trace import RequestTrace
from magus.profiles import load_profile
from magus.service import Service
from magus_runtime.auxiliary.embedding import Embedder
from magus_runtime.media import save_media
from magus_runtime.media.clips import Video

_NUM_VIDEOS, _GROUP, _NUM_NEIGHBOURS = 10_000, 200, 100_000


def measure(scratch: Path) -> dict[str, Any]:
    """The frames' vectors are random, since embedding them takes as long in any library."""
    rng = np.random.default_rng(0)
    clip = save_media(Video(rng.integers(0, 256, (5, 32, 32, 3), np.uint8), 1), scratch, "clip")
    (folder := scratch / "videos").mkdir()
    for number, path in enumerate(paths := [folder / f"{n:05}.mp4" for n in range(_NUM_VIDEOS)]):
        path.write_bytes(clip.read_bytes() + (12).to_bytes(4) + b"free" + number.to_bytes(4))

    with (
        patch.dict(os.environ, MAGUS_CACHE=str(scratch / "cache")),
        closing(Service(load_profile("small"))) as service,
    ):
        library, settings = Library(service), service.settings({})
        embedder = service.indexer.embedder
        like = embedder.embed_texts(["a tractor"])

        def embed(_: Embedder, frames: list[Any]) -> Any:
            return like.new_empty(len(frames), like.shape[1]).normal_() / like.shape[1] ** 0.5

        with patch.object(Embedder, "embed_frames", embed):
            groups_s = [
                _seconds(library.index, paths[first : first + _GROUP], settings, RequestTrace())
                for first in range(0, _NUM_VIDEOS, _GROUP)
            ]
        search = library.find, "a red kite", [folder], settings, RequestTrace()
        finds_s = [_seconds(*search) for _ in range(5)]
        seen_s = [_seconds(find_seen, service, "a red kite", folder, 5) for _ in range(5)]

    alone_s = _seconds(lambda: list(map(subtitles_beside, paths[:100])))
    for number in range(_NUM_NEIGHBOURS - _NUM_VIDEOS):
        (folder / f"other{number}.jpg").touch()
    time.sleep(2)
    return {
        f"indexing_s_of_each_{_GROUP}": groups_s,
        "find_s": finds_s,
        "median_find_s": statistics.median(finds_s),
        "median_find_seen_s": statistics.median(seen_s),
        "sidecars_of_100_rows_s": {
            _NUM_VIDEOS: alone_s,
            _NUM_NEIGHBOURS: _seconds(lambda: list(map(subtitles_beside, paths[:100]))),
        },
    }


def find_seen(service: Service, query: str, path: Path, top: int) -> list[Hit]:
    """As `magus find --sources seen`."""
    settings, trace = service.settings({}), RequestTrace()
    return Library(service).find(query, [path], settings, trace, top=top, sources=["seen"]).hits


def _seconds(work: Callable[..., object], *arguments: object) -> float:
    began_at = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began_at
