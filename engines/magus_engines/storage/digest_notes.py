"""Digests of files, remembered by path, size and times, since hashing gigabytes takes seconds."""

import hashlib
import os
import sqlite3
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from magus_engines.storage.files import is_settled, make_private

FILE = "digests.sqlite"
_MAX_NOTES = 200_000  # about 30 MiB; the oldest go


class DigestNotes:
    """Any thread may use it. A full, read-only or damaged database only costs the time."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._database: sqlite3.Connection | None = None

    def digest(self, path: Path, compute: Callable[[Path], str], *context: object) -> str:
        """`context` is whatever else `compute` depends on."""
        real_path = os.path.realpath(path)
        if noted := self.find(real_path, *context):
            return noted
        can_note = is_settled(stat := path.stat())
        digest = compute(path)
        if can_note:
            self._run("REPLACE INTO notes VALUES (?, ?)", _key(real_path, stat, context), digest)
            self._run("DELETE FROM notes WHERE rowid <= last_insert_rowid() - ?", _MAX_NOTES)
        return digest

    def find(self, real_path: str, *context: object) -> str | None:
        key = _key(real_path, os.stat(real_path), context)  # noqa: PTH116
        return self._run("SELECT digest FROM notes WHERE key = ?", key)

    def _run(self, statement: str, *values: object) -> str | None:
        with self._lock, suppress(sqlite3.Error, OSError):
            self._database = self._database or self._connect()
            rows = self._database.execute(statement, values).fetchall()
            return rows[0][0] if rows else None
        return None

    def _connect(self) -> sqlite3.Connection:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        make_private(self._folder)
        path = self._folder / FILE
        database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        weakref.finalize(self, database.close)
        database.execute("CREATE TABLE IF NOT EXISTS notes(key BLOB UNIQUE, digest TEXT)")
        path.chmod(0o600)
        return database


def _key(real_path: str, stat: os.stat_result, context: object) -> bytes:
    state = real_path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, context
    return hashlib.sha256(ascii(state).encode()).digest()
