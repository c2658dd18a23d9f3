"""Files that clients upload and that requests generate. docs/formats.md describes the format.

Each is `<id>` and, once it is whole, `<id>.json`. Whoever writes or reads one holds a shared lock
on it. So deleting is removing the JSON, and a sweep removes all that has neither JSON nor holder,
which covers what a killed process leaves too. An index goes with the last upload of its content.
"""

import fcntl
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from magus.profile import ServeSettings
from magus.server.errors import ApiError
from magus_engines.storage.cache import cache_dir
from magus_engines.storage.files import exclusively, make_private, open_privately, write_whole
from magus_runtime.index.ownership import recorded_digest
from magus_runtime.index.store import IndexStore

FORMAT = 1
_ID = re.compile(r"file-[0-9a-f]{32}")
_MIN_BYTES = 2**20  # what a file counts as at least, so that the quota bounds their number too

About = dict[str, Any]


class Uploads:
    """Its methods block briefly. Processes may share the folder."""

    def __init__(self, limits: ServeSettings, has_key: bool = True) -> None:
        """Without a key, those that were stored under one do not show."""
        self.root, self._limits = (cache_dir() / "uploads").absolute(), limits
        self._has_key, self._indexes = has_key, IndexStore(0)
        self.is_full = False  # as of the last count
        self.has_leftovers = False  # indexes that should have gone, but were in use
        make_private(self.root)

    @contextmanager
    def draft(self) -> Iterator[BinaryIO]:
        """An empty file, which is gone afterwards unless it is published."""
        path = self.root / f"file-{time.time_ns():016x}{secrets.token_hex(8)}"  # so ids sort by age
        with self._locked():
            file = open(path, "xb", opener=open_privately)  # noqa: SIM115
            fcntl.flock(file, fcntl.LOCK_SH)
        try:
            with file:
                yield file
        finally:
            self._collect(path)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A folder for one request, which every replica sees."""
        path = self.root / f"scratch-{secrets.token_hex(12)}"
        with self._locked():
            path.mkdir(0o700)
            fcntl.flock(descriptor := os.open(path, os.O_RDONLY), fcntl.LOCK_SH)
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)
            os.close(descriptor)

    def require_room(self, size_bytes: int = 0, in_place_of: str = "") -> None:
        """Of a file on its way in, only what has arrived counts."""
        if not self._has_room(size_bytes, in_place_of):
            raise self.no_room()

    def no_room(self) -> ApiError:
        quota_gib = self._limits.upload_quota_gib
        message = f"the files would pass serve.upload_quota_gib ({quota_gib:g}); delete some"
        return ApiError(413, message, "quota_exceeded")

    def publish(self, draft: BinaryIO, about: About, lifetime_s: float | None = None) -> About:
        """With what has been written. `about` has its name, purpose, kind, digest and status."""
        draft.flush()
        os.fsync(draft)
        now = int(time.time())
        about = {"format": FORMAT, "id": Path(draft.name).name, "bytes": draft.tell()} | about
        expires_at = now + int(lifetime_s or self._limits.upload_days * 86_400)
        about |= {"created_at": now, "expires_at": expires_at, "needs_key": self._has_key}
        with self._locked():
            if about["purpose"] != "assistants_output":  # which took too long to make to refuse
                self.require_room(draft.tell(), draft.name)
            self._write(about)
            self._has_room()
        return about

    def about(self, id_: str) -> About:
        about = self._record(id_)
        if about is None or (about.get("needs_key") and not self._has_key):
            message = f"there is no file {id_!r:.80}; it may have expired"
            raise ApiError(404, message, "file_not_found")
        return about

    def all(self) -> list[About]:
        """The oldest first."""
        found = []
        for path in self._contents():
            with suppress(ApiError):
                found.append(self.about(path.name))
        return sorted(found, key=lambda about: about["id"])

    @contextmanager
    def using(self, id_: str) -> Iterator[tuple[Path, About]]:
        """Its content outlasts a deletion or its expiry until this ends."""
        with self._locked():
            about = self.about(id_)
            file = (self.root / id_).open("rb")
            fcntl.flock(file, fcntl.LOCK_SH)
        try:
            with file:
                yield self.root / id_, about
        finally:
            if self._collect(self.root / id_):
                self.erase_derived([about["sha256"]])

    def update(self, id_: str, changes: About) -> None:
        with self._locked():
            self._write(self.about(id_) | changes)

    def delete(self, id_: str) -> None:
        with self._locked():
            about = self.about(id_)
            (self.root / f"{id_}.json").unlink()
        self._collect(self.root / id_)
        self.erase_derived([about["sha256"]])
        if self.is_full:
            self._has_room()

    def erase_derived(self, contents: Collection[str] | None = None) -> None:
        """The indexes that were built for these digests, or for any, and that no upload has now."""
        claims = self._indexes.claims.keys_by_content()
        if contents is None:
            self.has_leftovers = False
        orphans = set(claims) if contents is None else claims.keys() & contents
        for path in self._contents() if orphans else ():
            if (content := recorded_digest(path)) in orphans and self._is_listed(path):
                orphans.remove(content)
        for content in orphans:
            for key in claims[content]:
                if not self._indexes.erase_claimed(content, key):
                    self.has_leftovers = True

    def migrate(self) -> None:
        self._indexes.claim_unclaimed()

    def sweep(self) -> None:
        for path in self.stored():
            self._collect(path)
        with self._locked():  # under which all records are written
            for path in self.root.glob("part-*.tmp"):
                path.unlink()
        self.erase_derived()
        self._has_room()

    def clear(self) -> None:
        """Requests that are using one can finish."""
        if self.root.exists():
            with self._locked():
                for path in self._contents():
                    path.with_suffix(".json").unlink(missing_ok=True)
            self.migrate()
            self.sweep()

    def stored(self) -> list[Path]:
        """Files, whole or not, and the folders of requests."""
        return sorted([*self._contents(), *self.root.glob("scratch-*")])

    def _record(self, id_: str) -> About | None:
        try:
            if _ID.fullmatch(id_):
                about = json.loads((self.root / f"{id_}.json").read_bytes())
                if about["format"] > FORMAT:
                    raise ApiError(409, f"{id_} was stored by a newer magus; upgrade this one")
                if time.time() < about["expires_at"]:
                    return about
        except FileNotFoundError:
            pass
        except (ValueError, KeyError, TypeError) as error:
            raise ApiError(409, f"the record of {id_} is damaged; upload it again") from error
        return None

    def _is_listed(self, path: Path) -> bool:
        """A record that cannot be read is left alone."""
        with suppress(ApiError):
            return self._record(path.name) is not None
        return True

    def _has_room(self, size_bytes: int = 0, in_place_of: str = "") -> bool:
        free_bytes, names = self._limits.upload_quota_gib * 2**30, set(self._names())
        for name in filter(_ID.fullmatch, names - {Path(in_place_of).name}):
            with suppress(FileNotFoundError):
                is_whole = f"{name}.json" in names
                free_bytes -= max((self.root / name).stat().st_size, _MIN_BYTES * is_whole)
        self.is_full = free_bytes < _MIN_BYTES
        return free_bytes >= max(size_bytes, _MIN_BYTES)

    def _collect(self, path: Path) -> bool:
        """False if it is still listed."""
        with self._locked(), suppress(BlockingIOError, FileNotFoundError):  # in use, or gone
            if self._is_listed(path):
                return False
            path.with_suffix(".json").unlink(missing_ok=True)
            descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                (shutil.rmtree if path.is_dir() else os.unlink)(path)
            finally:
                os.close(descriptor)
        return True

    def _names(self) -> list[str]:
        return os.listdir(self.root) if self.root.exists() else []  # noqa: PTH208

    def _contents(self) -> list[Path]:
        return [self.root / name for name in self._names() if _ID.fullmatch(name)]

    def _write(self, about: About) -> None:
        write_whole(self.root / f"{about['id']}.json", json.dumps(about).encode(), is_private=True)

    def _locked(self) -> AbstractContextManager[None]:
        self.root.mkdir(0o700, parents=True, exist_ok=True)
        return exclusively(self.root / "lock")
