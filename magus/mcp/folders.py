"""The folders that are served, and the way from a name that an assistant gives to a file."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from os.path import abspath, exists, normpath, realpath
from pathlib import Path
from typing import get_args
from urllib.parse import unquote

from magus_engines.errors import InputError
from magus_runtime.concurrency import check_cancelled
from magus_runtime.media.files import OUTSIDE, Kind, is_under, unreadable
from magus_runtime.media.folders import files_in, is_among

_MAX_NAME_CHARS = 4096


class Folders:
    """Its methods block. A refusal is the same whether or not the file outside exists."""

    def __init__(self, names: Sequence[str]) -> None:
        names = list(map(os.path.expanduser, names))
        for name in names:
            if not os.path.isdir(name):  # noqa: PTH112, as Path("") is the current folder
                raise InputError(f"{name!r} is not a folder; name the folders to serve")
        self.roots = list(dict.fromkeys(Path(realpath(name)) for name in names))
        self._spellings = [*self.roots, *(Path(abspath(name)) for name in names)]  # noqa: PTH100

    def resolve(self, name: str) -> Path:
        """A file or a folder, by its absolute path or by its path from a served folder."""
        places = self._places(name)
        if not places or not all(map(self._holds, places)):
            raise unreadable(name, f"{OUTSIDE}; name one in {' or '.join(map(str, self.roots))}")
        if not (found := list(filter(exists, places))) and not name.isascii():
            shown = {_as_typed(Path(realpath(place))) for place in places}
            alike = (path for path in self._walk(self.roots, []) if _as_typed(path) in shown)
            found = list(filter(exists, alike))
        if not found:
            raise unreadable(name, "there is no such file; `find` without a query lists them")
        if len(set(map(realpath, found))) > 1:
            raise unreadable(name, f"it may be {' or '.join(map(str, found))}; give one of those")
        return found[0]

    def media(
        self, names: Sequence[str], errors: list[str], kinds: tuple[str, ...] = get_args(Kind)
    ) -> Iterator[Path]:
        """The files so named, and those of these kinds in the folders so named, or else in all."""
        seen = set[Path]()  # one folder may lie in another
        for place in list(map(self.resolve, names)) or self.roots:
            for path in self._walk([place], errors) if place.is_dir() else [place]:
                if path not in seen and (path == place or _is_among(path, kinds)):
                    seen.add(path)
                    yield path

    def _places(self, name: str) -> list[Path]:
        """Where it might be. `..` is undone by name, so that nothing outside is even looked up."""
        path = unquote(name.removeprefix("file://")) if name.startswith("file:///") else name
        if "://" in path:
            raise unreadable(name, "it is a URL; name a file in the folders that are served")
        if "\0" in path or len(path) > _MAX_NAME_CHARS:
            raise unreadable(name[:100], "no file can have that name")
        path = os.path.expanduser(path) if path.startswith("~/") else path
        # With the folder's own name or without it.
        starts = (start for root in self._spellings for start in (root, root.parent))
        places = dict.fromkeys(Path(normpath(start / path)) for start in starts)
        return [place for place in places if is_under(place, self._spellings)]

    def _holds(self, path: Path) -> bool:
        """Its folder counts too, since that is listed for subtitles."""
        steps = [path] if path in self._spellings else [path, path.parent]
        return all(is_under(Path(realpath(step)), self.roots) for step in steps)

    def _walk(self, folders: Sequence[Path], errors: list[str]) -> Iterator[Path]:
        for folder in folders:
            for path, real_path in files_in(str(folder), errors):
                check_cancelled()
                if is_under(Path(real_path), self.roots):
                    yield Path(path)


def printable(text: object) -> str:
    """As JSON can carry it. A file's name may be any bytes."""
    return os.fsencode(str(text)).decode(errors="replace")


def _as_typed(path: Path) -> str:
    """A model may compose the accents that macOS stored apart."""
    return unicodedata.normalize("NFC", printable(path))


def _is_among(path: Path, kinds: tuple[str, ...]) -> bool:
    with suppress(OSError):
        status = path.stat()
        return _is_among_while(str(path), kinds, (status.st_size, status.st_ctime_ns))
    return False


@lru_cache(100_000)
def _is_among_while(path: str, kinds: tuple[str, ...], state: object) -> bool:
    """Reading each file's headers would take longer than a search."""
    return is_among(path, kinds)
