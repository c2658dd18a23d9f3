"""Indexes on disk. docs/formats.md describes the format."""

import json
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from magus_engines.cache import FolderCache, cache_dir, write_whole
from magus_engines.errors import MagusError, first_line

FORMAT = 1
_ABOUT_FILE = "index.json"


class BrokenIndexError(MagusError):
    """One file's index cannot be read or written."""


class IndexStore(FolderCache):
    def __init__(self, limit_bytes: int) -> None:
        super().__init__(limit_bytes, cache_dir() / "indexes")

    @contextmanager
    def entry(
        self, key: str, build: Callable[[Path], dict[str, Any]], check: Callable[[], None]
    ) -> Iterator[tuple[Path, dict[str, Any]]]:
        """The folder, and what `build` returned. A build finds the parts of an interrupted one."""

        def finish(folder: Path) -> None:
            if not (folder / _ABOUT_FILE).exists():
                about = {"format": FORMAT} | build(folder)
                write_whole(folder / _ABOUT_FILE, json.dumps(about).encode())
            for part in folder.glob("part*"):
                part.unlink()

        try:
            with self.use(key, finish, resumes=True, check=check) as folder:
                about = json.loads((folder / _ABOUT_FILE).read_text("utf-8"))
                if about["format"] > FORMAT:
                    raise BrokenIndexError(
                        f"the index {folder} has format {about['format']}, newer than {FORMAT}; "
                        "upgrade magus"
                    )
                yield folder, about
        except (OSError, json.JSONDecodeError, KeyError, SafetensorError, sqlite3.Error) as error:
            raise BrokenIndexError(
                f"cannot use the index {self.root / key} ({first_line(error)}); "
                "run `magus cache clear indexes`"
            ) from error


def describe(folder: Path) -> dict[str, Any]:
    """Its `kind`, `source` and `model`, as far as it has them yet."""
    with suppress(OSError, ValueError):
        about = json.loads((folder / _ABOUT_FILE).read_text("utf-8"))
        return {key: about.get(key) for key in ("kind", "source", "model")}
    return {"kind": "unfinished", "source": None, "model": None}
