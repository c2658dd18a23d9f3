"""Files that clients upload and that requests generate. docs/formats.md describes the format.

Each is `<id>` and, once it is whole, `<id>.json`. Whoever writes or reads one holds a shared lock
on it. So deleting is removing the JSON, and a sweep removes all that has neither JSON nor holder,
which covers what a killed process leaves too.
"""

import fcntl
import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from magus.profile import ServeSettings
from magus.server.errors import ApiError
from magus_engines.cache import cache_dir, write_whole

FORMAT = 1
_ID = re.compile(r"file-[0-9a-f]{32}")
_MIN_BYTES = 2**20  # what a file counts as at least, so that the quota bounds their number too

About = dict[str, Any]


class Uploads:
    """Its methods block briefly. Processes may share the folder."""

    def __init__(self, limits: ServeSettings) -> None:
        self.root, self._limits = (cache_dir() / "uploads").absolute(), limits
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)

    @contextmanager
    def draft(self) -> Iterator[BinaryIO]:
        """An empty file, which is gone afterwards unless it is published."""
        path = self.root / f"file-{time.time_ns():016x}{secrets.token_hex(8)}"  # so ids sort by age
        with self._locked():
            file = path.open("xb")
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
            path.mkdir()
            fcntl.flock(descriptor := os.open(path, os.O_RDONLY), fcntl.LOCK_SH)
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)
            os.close(descriptor)

    def reserve(self, draft: BinaryIO, size_bytes: int) -> None:
        """Gives it that length, which others then see as taken."""
        with self._locked():
            self.require_room(size_bytes, draft.name)
            draft.truncate(size_bytes)

    def require_room(self, size_bytes: int = 0, in_place_of: str = "") -> None:
        quota_gib, used_bytes = self._limits.upload_quota_gib, max(size_bytes, _MIN_BYTES)
        for path in self._contents():
            with suppress(FileNotFoundError):
                used_bytes += (str(path) != in_place_of) * max(path.stat().st_size, _MIN_BYTES)
        if used_bytes > quota_gib * 2**30:
            raise ApiError(
                413,
                f"the files would pass serve.upload_quota_gib ({quota_gib:g}); delete some",
                "quota_exceeded",
            )

    def publish(self, draft: BinaryIO, about: About, lifetime_s: float | None = None) -> About:
        """With what has been written. `about` has its name, purpose, kind, digest and status."""
        draft.truncate()
        os.fsync(draft)
        now = int(time.time())
        about = {"format": FORMAT, "id": Path(draft.name).name, "bytes": draft.tell()} | about
        expires_at = now + int(lifetime_s or self._limits.upload_days * 86_400)
        about |= {"created_at": now, "expires_at": expires_at}
        with self._locked():
            self._write(about)
        return about

    def about(self, id_: str) -> About:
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
        raise ApiError(404, f"there is no file {id_!r:.80}; it may have expired", "file_not_found")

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
            self._collect(self.root / id_)

    def update(self, id_: str, changes: About) -> None:
        with self._locked():
            self._write(self.about(id_) | changes)

    def delete(self, id_: str) -> None:
        with self._locked():
            self.about(id_)
            (self.root / f"{id_}.json").unlink()
        self._collect(self.root / id_)

    def sweep(self) -> None:
        for path in [*self._contents(), *self.root.glob("scratch-*")]:
            self._collect(path)

    def _collect(self, path: Path) -> None:
        with self._locked(), suppress(BlockingIOError, FileNotFoundError):  # in use, or gone
            try:
                self.about(path.name)
                return
            except ApiError as error:
                if error.status != 404:
                    return
            path.with_suffix(".json").unlink(missing_ok=True)
            descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                (shutil.rmtree if path.is_dir() else os.unlink)(path)
            finally:
                os.close(descriptor)

    def _contents(self) -> list[Path]:
        return [path for path in self.root.iterdir() if _ID.fullmatch(path.name)]

    def _write(self, about: About) -> None:
        write_whole(self.root / f"{about['id']}.json", json.dumps(about).encode())

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self.root / "lock").open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield
