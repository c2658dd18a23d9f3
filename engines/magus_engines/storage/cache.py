"""The caches on disk: folders that are built once, published atomically and shared by processes.

    <key>/           a finished entry; its modification time is its last use
    <key>.partial/   being built or deleted; never read
    <key>.resumable/ being built, by a build that goes on from what it finds there
    <key>.use        marks these as ours; locked shared by each user, exclusively to delete them
    <key>.build      locked by the one process that builds the entry, and gone afterwards

The kernel drops a dead process's locks, so a kill leaves at most a partial folder, which the next
build removes.
"""

import fcntl
import hashlib
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from magus_engines.errors import MagusError, lack_of_room
from magus_engines.storage.digest_notes import DigestNotes
from magus_engines.storage.files import exclusively, locked

_STAGES = ("", ".resumable", ".partial")
_LOCK_NAME = re.compile(r"[0-9a-f]{64}\.(use|build)")
_SPARE_SHARE = 20  # a full cache frees one entry in so many, so that not each new one evicts

_begun_here = set[Path]()  # the unfinished entries that this process has worked on


def cache_dir() -> Path:
    return Path(os.environ.get("MAGUS_CACHE") or platformdirs.user_cache_dir("magus")).expanduser()


def digest_of(*parts: object) -> str:
    """SHA-256 of JSON values: the same in every process and on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


class Folder(NamedTuple):
    last_used_at: float
    size_bytes: int
    path: Path


class FolderCache:
    mode = 0o777  # of its folders, less the umask

    def __init__(self, limit_bytes: int, root: Path) -> None:
        self.limit_bytes, self.root = limit_bytes, root

    @contextmanager
    def use(
        self,
        key: str,
        build: Callable[[Path], object],
        resumes: bool = False,
        check: Callable[[], None] | None = None,
    ) -> Iterator[Path]:
        """The entry's folder, safe from eviction meanwhile. `build` fills it if it is missing.

        While another builds it, `check` is called, which may raise to give up.
        """
        entry = self.root / key
        try:
            with ExitStack() as locks:
                self._take(locks, locked(self.root / f"{key}.use", fcntl.LOCK_SH))
                is_new = not entry.exists() and self._build(entry, build, resumes, check)
                os.utime(entry)
                if is_new:
                    self._make_room_for(entry)
                yield entry
        finally:
            if not entry.exists():
                with suppress(OSError):
                    self.remove(key, stages=())

    def size_bytes(self) -> int:
        return sum(folder.size_bytes for folder in self.folders())

    def _make_room_for(self, entry: Path) -> None:
        self.evict(self.limit_bytes)

    def _take(self, locks: ExitStack, lock: AbstractContextManager[None]) -> None:
        try:
            self.root.mkdir(self.mode, parents=True, exist_ok=True)
            locks.enter_context(lock)
        except OSError as error:
            raise MagusError(
                f"cannot write to the cache {self.root}: {error.strerror}; "
                "set MAGUS_CACHE to a writable folder"
            ) from error

    def _build(
        self,
        entry: Path,
        build: Callable[[Path], object],
        resumes: bool,
        check: Callable[[], None] | None,
    ) -> bool:
        """False if another process has built it meanwhile."""
        is_begun = any(entry.with_suffix(stage).exists() for stage in (".partial", ".resumable"))
        if is_begun and entry not in _begun_here and not entry.exists():
            print("magus: finishing a build that another process began", file=sys.stderr)
        with ExitStack() as locks:
            self._take(locks, exclusively(entry.with_suffix(".build"), check))
            if is_missing := not entry.exists():
                self._publish(entry, build, resumes)
        return is_missing

    def _publish(self, entry: Path, build: Callable[[Path], object], resumes: bool) -> None:
        partial = entry.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        work = entry.with_suffix(".resumable") if resumes else partial
        _begun_here.add(entry)
        try:
            work.mkdir(self.mode, exist_ok=True)
            build(work)
            for path in work.iterdir():
                with path.open("rb") as file:
                    os.fsync(file)  # or a power cut could leave the name without the data
            work.rename(entry)
        except Exception as error:
            if not (cause := lack_of_room(error)):
                raise
            raise MagusError(
                f"cannot write to the cache {self.root}: {cause}; "
                "free some space, or set MAGUS_CACHE to a folder on another disk"
            ) from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            with suppress(OSError):
                work.rmdir()  # if there is nothing to resume from
            if not work.exists():
                _begun_here.discard(entry)

    def folders(self) -> list[Folder]:
        """Least recently used first."""
        found = []
        for folder in self.root.glob("*/"):
            if not folder.with_suffix(".use").exists():
                continue  # MAGUS_CACHE may be a folder where the user keeps things too
            with suppress(FileNotFoundError):  # another process is renaming or deleting it
                found.append(Folder(folder.stat().st_mtime, size_of(folder), folder))
        return sorted(found)

    def evict(self, limit_bytes: int) -> int:
        """Down to that size, as far as the entries in use allow. Gives the size that is left."""
        folders = self.folders()
        size_bytes = sum(folder.size_bytes for folder in folders)
        if size_bytes > limit_bytes:
            limit_bytes -= sum(f.size_bytes for f in folders[: len(folders) // _SPARE_SHARE])
        for _, own_bytes, folder in folders:
            if size_bytes > limit_bytes or folder.suffix == ".partial":
                size_bytes -= own_bytes * self.remove(folder.stem, stages=[folder.suffix])
        return size_bytes

    def clear(self) -> None:
        """All that is not in use, and the lock files that no entry needs."""
        self.evict(-1)  # empty entries too
        for path in self.root.glob("*.*"):
            if _LOCK_NAME.fullmatch(path.name):
                self.remove(path.stem, stages=())

    def remove(
        self,
        key: str,
        stages: Sequence[str] = _STAGES,
        is_unwanted: Callable[[], bool] = lambda: True,
    ) -> bool:
        """False if it is in use. `is_unwanted` is asked once nobody can start to use it."""
        entry = self.root / key
        marker, partial = entry.with_suffix(".use"), entry.with_suffix(".partial")
        with suppress(BlockingIOError), locked(marker, fcntl.LOCK_EX | fcntl.LOCK_NB):
            for stage in stages if is_unwanted() else ():
                shutil.rmtree(partial, ignore_errors=True)
                with suppress(FileNotFoundError):
                    shutil.rmtree(entry.with_suffix(stage).rename(partial))
            entry.with_suffix(".build").unlink(missing_ok=True)
            if not any(entry.with_suffix(stage).exists() for stage in _STAGES):
                marker.unlink()
            return True
        return False


class Bundled(NamedTuple):
    """What a bundle brings along, to be read in place."""

    engines: Path  # entries of an engine cache
    digests: Mapping[Path, str]  # of its checkpoints, by their folders


class EngineCache(FolderCache):
    def __init__(
        self, limit_bytes: int, root: Path | None = None, bundled: Bundled | None = None
    ) -> None:
        super().__init__(limit_bytes, root or cache_dir() / "engines")
        self.bundled, self.notes = bundled, DigestNotes(self.root.with_name("notes"))

    def in_bundle(self, key: str) -> Path | None:
        entry = self.bundled.engines / key if self.bundled else None
        return entry if entry and entry.is_dir() else None
