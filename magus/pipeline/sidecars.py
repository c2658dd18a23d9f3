"""The subtitle files that lie beside a recording."""

import os
import re
from bisect import bisect_left
from contextlib import suppress
from functools import lru_cache
from itertools import takewhile
from pathlib import Path

from magus_engines.storage.files import is_settled
from magus_runtime.index.ownership import is_upload
from magus_runtime.media import MediaError, MediaPath, media_kind
from magus_runtime.media.subtitles import SUFFIXES


def subtitles_beside(path: MediaPath, language: str | None = None) -> list[Path]:
    """For talk.mp4, talk.srt; or else those like talk.en.srt, as players look for them.

    Of several, only those that are named for the `language`, if any is.
    """
    video = Path(path)
    found = [] if is_upload(video) else _starting_with(video.parent, f"{video.stem}.")
    by_stem = {file.stem: file for file in reversed(found) if file.suffix.lower() in SUFFIXES}
    if exact := by_stem.get(video.name) or by_stem.get(video.stem):
        return [exact]
    if not by_stem:
        return []
    # talk.final.srt is that of talk.final.mp4, if there is one.
    others = tuple(f"{f.stem}." for f in found if f.stem != video.stem and _is_recording(f))
    tagged = re.compile(rf"{re.escape(video.stem)}({re.escape(video.suffix)})?\.\D+")
    own = sorted(
        file
        for stem, file in by_stem.items()
        if tagged.fullmatch(stem) and not file.name.startswith(others)
    )
    tags = {file: re.split("[._-]", file.stem[len(video.stem) :].lower()) for file in own}
    own = [file for file in own if "forced" not in tags[file]]  # those leave most speech out
    return [file for file in own if language in tags[file]] or own


def _starting_with(folder: Path, prefix: str) -> list[Path]:
    try:
        stat = folder.stat()
        list_names = _names if is_settled(stat) else _names.__wrapped__
        names = list_names(folder.absolute(), (stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns))
    except OSError:
        return []
    places = range(bisect_left(names, prefix), len(names))
    return [folder / names[i] for i in takewhile(lambda i: names[i].startswith(prefix), places)]


@lru_cache(32)
def _names(folder: Path, state: object) -> list[str]:
    """Once for each `state`, since a batch asks about one large folder in every row."""
    return sorted(os.listdir(folder))  # noqa: PTH208


def _is_recording(path: Path) -> bool:
    with suppress(MediaError):
        return media_kind(path) in ("video", "audio")
    return False
