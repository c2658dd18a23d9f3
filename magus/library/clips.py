"""The ranges that a search found, as files."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from magus.library.hits import Hit
from magus.pipeline.trace import RequestTrace
from magus_runtime.media import Document, MediaError, MediaPath, Picture, Subtitles, open_media
from magus_runtime.media.clips import clock, clock_range

_STEM_CHARS = 48  # at 4 bytes each, within the 255 of a file name
_MIN_LENGTH_S = 0.1


def write_clips(hits: Sequence[Hit], folder: MediaPath, trace: RequestTrace) -> list[Hit]:
    """The same hits, with a `clip` where something plays. No file is replaced."""
    from magus_runtime.media.excerpts import save_excerpt  # it imports PyAV

    opened, folder = cache(open_media), Path(os.path.expanduser(folder))

    @cache  # two sources may find one range
    def clip_of(file: str, start_s: float, end_s: float) -> str | None:
        if isinstance(source := opened(file), Picture | Document | Subtitles):
            return None
        if start_s >= source.duration_s:
            raise MediaError(f"{file!r} ends before its subtitle at {clock(start_s)}")
        times = "-".join(clock_range(start_s, end_s)).replace(":", ".")
        stem = f"{Path(file).stem.lstrip('.')[:_STEM_CHARS]}_{times}"
        end_s = min(max(end_s, start_s + _MIN_LENGTH_S), source.duration_s)
        path = save_excerpt(source, start_s, end_s, folder, stem)
        trace.warn(*source.warnings)
        return str(path)

    def with_clip(hit: Hit) -> Hit:
        try:
            return hit if hit.page else replace(hit, clip=clip_of(hit.file, hit.start_s, hit.end_s))
        except MediaError as error:
            trace.warn(f"a clip was not written: {error}")
            return hit

    return list(map(with_clip, hits))
