"""The caches on disk: folders that are built once, published atomically and shared by processes.

    <key>/           a finished entry; its modification time is its last use
    <key>.partial/   being built or deleted; never read
    <key>.resumable/ being built, by a build that goes on from what it finds there
    <key>.use        locked shared by each user of the entry, exclusively to delete it
    <key>.build      locked by the one process that builds it

The kernel drops a dead process's locks, so a kill leaves at most a partial folder, which the next
build removes.
"""

import fcntl
import hashlib
import json
import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import platformdirs

from magus_engines.errors import MagusError, lack_of_room

_POLL_S = 0.05
_SMALL_BYTES = 2**22  # such a file is hashed sooner than its digest is looked up


def cache_dir() -> Path:
    return Path(os.environ.get("MAGUS_CACHE") or platformdirs.user_cache_dir("magus")).expanduser()


def digest_of(*parts: object) -> str:
    """SHA-256 of JSON values: the same in every process and on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_whole(path: Path, content: bytes) -> None:
    """A file that has its name has all its content, even after a power cut."""
    draft = path.with_name(f"part-{secrets.token_hex(8)}.tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Folder(NamedTuple):
    last_used_at: float
    size_bytes: int
    path: Path


class FolderCache:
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
        with self._lock(f"{key}.use", fcntl.LOCK_SH):
            if any(entry.with_suffix(begun).exists() for begun in (".partial", ".resumable")):
                print("magus: finishing a build that another process began", file=sys.stderr)
            with self._lock(f"{key}.build", fcntl.LOCK_EX, check):
                is_new = not entry.exists()
                if is_new:
                    self._publish(entry, build, resumes)
            os.utime(entry)
            if is_new:
                self.evict(self.limit_bytes)
            yield entry

    def size_bytes(self) -> int:
        return sum(folder.size_bytes for folder in self.folders())

    @contextmanager
    def _lock(
        self, name: str, mode: int, check: Callable[[], None] | None = None
    ) -> Iterator[None]:
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            file = (self.root / name).open("a")
        except OSError as error:
            raise MagusError(
                f"cannot write to the cache {self.root}: {error.strerror}; "
                "set MAGUS_CACHE to a writable folder"
            ) from error
        with file:
            while check:
                with suppress(BlockingIOError):
                    fcntl.flock(file, mode | fcntl.LOCK_NB)
                    break
                check()
                time.sleep(_POLL_S)
            fcntl.flock(file, mode)
            yield

    def _publish(self, entry: Path, build: Callable[[Path], object], resumes: bool) -> None:
        partial = entry.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        work = entry.with_suffix(".resumable") if resumes else partial
        try:
            work.mkdir(exist_ok=True)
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

    def folders(self) -> list[Folder]:
        """Least recently used first."""
        found = []
        for folder in self.root.glob("*/"):
            if not folder.with_suffix(".use").exists():
                continue  # MAGUS_CACHE may be a folder where the user keeps things too
            with suppress(FileNotFoundError):  # another process is renaming or deleting it
                size = sum(path.stat().st_size for path in folder.iterdir())
                found.append(Folder(folder.stat().st_mtime, size, folder))
        return sorted(found)

    def evict(self, limit_bytes: int) -> None:
        """Down to that size, as far as the entries in use allow."""
        folders = self.folders()
        excess_bytes = sum(folder.size_bytes for folder in folders) - limit_bytes
        for _, size, folder in folders:
            if excess_bytes <= 0 and folder.suffix != ".partial":
                continue
            with (
                suppress(BlockingIOError, FileNotFoundError),  # in use, or already gone
                self._lock(f"{folder.stem}.use", fcntl.LOCK_EX | fcntl.LOCK_NB),
            ):
                shutil.rmtree(folder.rename(folder.with_suffix(".partial")))
                excess_bytes -= size


class Bundled(NamedTuple):
    """What a bundle brings along, to be read in place."""

    engines: Path  # entries of an engine cache
    digests: Mapping[Path, str]  # of its checkpoints, by their folders


class EngineCache(FolderCache):
    def __init__(
        self, limit_bytes: int, root: Path | None = None, bundled: Bundled | None = None
    ) -> None:
        super().__init__(limit_bytes, root or cache_dir() / "engines")
        self.bundled = bundled

    def in_bundle(self, key: str) -> Path | None:
        entry = self.bundled.engines / key if self.bundled else None
        return entry if entry and entry.is_dir() else None

    def remembered(self, path: Path, digest: Callable[[Path], str], *context: object) -> str:
        """Hashing gigabytes takes seconds, so it is done once for each state of a file."""
        notes = FolderCache(2**20, self.root.with_name("notes"))  # apart, to evict no engine
        stat = path.stat()
        state = stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        key = digest_of(str(path.resolve()), state, *context)
        if stat.st_size > _SMALL_BYTES:
            with (
                suppress(MagusError, OSError),  # a full or read-only cache only costs the time
                notes.use(key, lambda entry: (entry / "digest").write_text(digest(path))) as entry,
            ):
                return (entry / "digest").read_text()
        return digest(path)
