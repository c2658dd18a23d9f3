"""What an index costs, against the Symphony authors' way: 2 frames a second in Transformers."""

import os
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from transformers import AutoImageProcessor, AutoModel

from bench import footprint, report
from bench.library_scale import find_seen
from bench.peers.isolation import Isolated
from magus.benchmark.local import forget_indexes
from magus.service import Service
from magus_engines.models.clip_config import ClipCheckpoint
from magus_runtime.index.prefetch import prefetched
from magus_runtime.index.store import IndexStore

_PEER_FRAMES_PER_S = 2
_DTYPES, _BATCH_SIZES = (torch.float32, torch.bfloat16), (1, 8, 32)
_QUERY = "a tractor working in a field"


class _Transformers:
    def __init__(self, folder: Path) -> None:
        self._processor = AutoImageProcessor.from_pretrained(folder)
        self._models = {dtype: AutoModel.from_pretrained(folder, dtype=dtype) for dtype in _DTYPES}

    @torch.inference_mode()
    def index(self, video: Path, dtype: torch.dtype, batch_size: int, limit: int | None) -> None:
        with closing(prefetched(islice(_frames(video), limit), 2 * batch_size)) as frames:
            while batch := list(islice(frames, batch_size)):
                pixels = self._processor(images=batch, return_tensors="pt")["pixel_values"]
                self._models[dtype].get_image_features(pixel_values=pixels.to(dtype))


def speed(service: Service, video: Path) -> dict[str, Any]:
    """Both sides have their models loaded, and the peer its fastest dtype and batch."""
    folder = ClipCheckpoint.open(service.profile.long_video.retrieval).folder
    with closing(Isolated(_Transformers, folder)) as peer:
        peer_s = partial(report.seconds, peer.run, _Transformers.index, video)
        best = min(product(_DTYPES, _BATCH_SIZES), key=lambda settings: peer_s(*settings, 64))
        find_seen(service, _QUERY, video, top=1)
        ours_s, theirs_s = [], []
        for _ in range(3):
            ours_s.append(_index_s(service, video))
            theirs_s.append(peer_s(*best, None))
    finds_s = [report.seconds(find_seen, service, _QUERY, video, 5) for _ in range(5)]
    return {
        "magus_s": ours_s,
        "transformers_s": theirs_s,
        "transformers_dtype_and_batch": [str(best[0]), best[1]],
        "times_faster": float(np.median(theirs_s) / np.median(ours_s)),
        "frames": len(service.indexer.frames(video).times_s),
        "later_find_s": float(np.median(finds_s)),
    }


def growth(service: Service, short: Path, long: Path) -> dict[str, Any]:
    """Time in this process, and peak memory in one of its own, for each video."""
    figures = {}
    for video in (short, long):
        index_s = _index_s(service, video)
        finds_s = [report.seconds(find_seen, service, _QUERY, video, 5) for _ in range(5)]
        forget(video)
        figures[video.stem] = {
            "index_s": index_s,
            "later_find_s": float(np.median(finds_s)),
            "peak_gib": footprint.peak_gib("index", video),
        }
    return figures


def _frames(video: Path) -> Iterator[np.ndarray]:
    """Scaled while they are converted, as magus does."""
    with av.open(video) as container:
        container.streams.video[0].thread_type = "AUTO"
        num_taken = 0
        for frame in container.decode(video=0):
            if frame.time >= num_taken / _PEER_FRAMES_PER_S:
                num_taken += 1
                yield frame.to_ndarray(width=224, height=224, format="rgb24")


def _index_s(service: Service, video: Path) -> float:
    forget(video)
    before = {folder.path for folder in IndexStore(0).folders()}
    index_s = report.seconds(service.indexer.frames, video)
    if {folder.path for folder in IndexStore(0).folders()} <= before:
        raise SystemExit(f"a copy of {video} has an index; run `magus cache clear indexes`")
    return index_s


def forget(video: Path) -> None:
    """Its index, and its digest, which goes by the time of the file's last change."""
    os.utime(video)
    forget_indexes([video])
