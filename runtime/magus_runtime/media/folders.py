"""Finding the media in a folder."""

import os
from collections.abc import Collection, Iterator
from operator import attrgetter
from os.path import isdir, realpath
from pathlib import Path

from magus_runtime.media import MediaError, media_kind
from magus_runtime.media.subtitles import SUFFIXES

# In a folder, a file that cannot be read is passed over in silence unless it is named like these.
_SUFFIXES = {
    "video": (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mts", ".wmv", ".mpg", ".flv"),
    "audio": (".mp3", ".wav", ".flac", ".m4a", ".aac", ".ogg", ".opus", ".wma", ".aiff"),
    "image": (".jpg", ".jpeg", ".png", ".webp", ".heic", ".avif"),
    "document": (".pdf",),
    "subtitles": SUFFIXES,
}


def files_in(folder: str, errors: list[str]) -> Iterator[tuple[str, str]]:
    """Each path and its real one. In subfolders too, but for what is hidden."""
    try:
        with os.scandir(folder) as listed:
            entries = sorted((e for e in listed if e.name[0] != "."), key=attrgetter("name"))
    except OSError as error:
        errors.append(str(error))
        return
    real_folder = realpath(folder).rstrip("/")
    for entry in entries:
        if entry.is_dir(follow_symlinks=False):
            yield from files_in(entry.path, errors)
        elif not entry.is_symlink():
            yield entry.path.removeprefix("./"), f"{real_folder}/{entry.name}"
        elif not isdir(entry):  # noqa: PTH112
            yield entry.path.removeprefix("./"), realpath(entry)


def is_among(path: str, kinds: Collection[str]) -> bool:
    try:
        return media_kind(path) in kinds
    except MediaError:
        return any(Path(path).suffix.lower() in _SUFFIXES[kind] for kind in kinds)
