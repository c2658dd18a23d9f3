"""Indexes on disk, private to the account. docs/formats.md describes the format."""

import json
import os
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from magus_engines.errors import MagusError, first_line, lack_of_room
from magus_engines.storage.cache import FolderCache, cache_dir, size_of
from magus_engines.storage.files import exclusively, make_private, write_whole
from magus_runtime.index.ownership import UNKNOWN_CONTENT, Claims, is_upload, recorded_digest
from magus_runtime.media import MediaPath

FORMAT = 1
_ABOUT_FILE = "index.json"
_TOTAL_FILE = "size_bytes"  # a running total, so that a new index need not measure all the others

About = dict[str, Any]


class BrokenIndexError(MagusError):
    """One file's index cannot be read or written."""


class IndexStore(FolderCache):
    mode = 0o700

    def __init__(self, limit_bytes: int) -> None:
        super().__init__(limit_bytes, cache_dir() / "indexes")
        self.claims = Claims()
        make_private(self.root)

    @contextmanager
    def entry(
        self,
        key: str,
        source: MediaPath,
        content: str,
        build: Callable[[Path], About],
        check: Callable[[], None],
    ) -> Iterator[tuple[Path, About]]:
        """The folder, and what `build` returned. A build finds the parts of an interrupted one."""
        origin = {"source": str(Path(source).absolute())}

        def finish(folder: Path) -> None:
            if is_upload(source):
                self.claims.add(content, key)
            if not (folder / _ABOUT_FILE).exists():
                _write_about(folder, {"format": FORMAT} | origin | build(folder))
            for part in folder.glob("part*"):
                part.unlink()
            for path in folder.iterdir():
                path.chmod(0o600)

        try:
            with self.use(key, finish, resumes=True, check=check) as folder:
                about = json.loads((folder / _ABOUT_FILE).read_bytes())
                if about["format"] > FORMAT:
                    raise BrokenIndexError(
                        f"the index {folder} has format {about['format']}, newer than {FORMAT}; "
                        "upgrade magus"
                    )
                if is_upload(about["source"]) and not is_upload(source):
                    _write_about(folder, about | origin)
                yield folder, about
        except (OSError, json.JSONDecodeError, KeyError, SafetensorError, sqlite3.Error) as error:
            remedy = "free some space" if lack_of_room(error) else "run `magus cache clear indexes`"
            raise BrokenIndexError(
                f"cannot use the index {self.root / key} ({first_line(error)}); {remedy}"
            ) from error

    def peek(self, key: str, name: str = "") -> tuple[About, bytes] | None:
        """One of the user's entries, and a file of it. None if `entry` would have more to do."""
        folder = f"{self.root}/{key}"  # pathlib would double the time
        with suppress(OSError, ValueError, KeyError):
            about = json.loads(_read(f"{folder}/{_ABOUT_FILE}"))
            if about["format"] == FORMAT and not is_upload(about["source"]):
                os.utime(folder)
                return about, _read(f"{folder}/{name}") if name else b""
        return None

    def erase_claimed(self, content: str, key: str) -> bool:
        """Unless it has become the user's. False if it is in use, and the claim stays."""

        def is_an_uploads() -> bool:
            source = describe(self.root / key)["source"]
            return source is None or is_upload(source)

        if self.root.exists() and not self.remove(key, is_unwanted=is_an_uploads):
            return False
        self.claims.drop(content, key)
        if is_begun_anew := (self.root / f"{key}.use").exists() and is_an_uploads():
            self.claims.add(content, key)
        return not is_begun_anew

    def claim_unclaimed(self) -> None:
        """Migrates the uploads' indexes that were stored before there were claims."""
        claimed = {key for keys in self.claims.keys_by_content().values() for key in keys}
        for folder in self.root.glob("*/"):
            source = None if folder.stem in claimed else describe(folder)["source"]
            if source and is_upload(source):
                upload = self.root.with_name("uploads") / Path(source).name
                self.claims.add(recorded_digest(upload) or UNKNOWN_CONTENT, folder.stem)

    def clear(self) -> None:
        super().clear()
        (self.root / _TOTAL_FILE).unlink(missing_ok=True)
        for content, keys in self.claims.keys_by_content().items():
            for key in keys:
                self.erase_claimed(content, key)

    def _make_room_for(self, entry: Path) -> None:
        """Removals leave the total too high, which only brings the next count forward."""
        path = self.root / _TOTAL_FILE
        with exclusively(path.with_suffix(".lock")):
            total_bytes = self.limit_bytes + 1
            with suppress(OSError, ValueError):
                total_bytes = int(path.read_bytes()) + size_of(entry)
            if total_bytes > self.limit_bytes:
                total_bytes = self.evict(self.limit_bytes)
            write_whole(path, str(total_bytes).encode(), is_private=True)


def describe(folder: Path) -> About:
    """Its `kind`, `source` and `model`, as far as it has them yet."""
    with suppress(OSError, ValueError):
        about = json.loads((folder / _ABOUT_FILE).read_bytes())
        return {key: about.get(key) for key in ("kind", "source", "model")}
    return {"kind": "unfinished", "source": None, "model": None}


def _write_about(folder: Path, about: About) -> None:
    write_whole(folder / _ABOUT_FILE, json.dumps(about).encode(), is_private=True)


def _read(path: str) -> bytes:
    """In half the system calls of a file object."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, os.fstat(descriptor).st_size)
    finally:
        os.close(descriptor)
