"""Running checks in another process, so that one that hangs or crashes costs only itself.

This module must not import torch: the process sets its variables first.
"""

import multiprocessing
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import NamedTuple

from magus_engines.errors import first_line

# Where magus and its libraries write. A fresh Triton cache also puts the compiler to the test.
_FOLDER_VARIABLES = (
    *("MAGUS_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH"),
    *("HF_HOME", "XDG_CACHE_HOME", "TMPDIR"),
)
_EXIT_S = 10


class Measurement(NamedTuple):
    error: float | None
    seconds: float
    failure: str | None = None  # why there is no error


class Sandbox:
    """One process serves check after check. After a failure, as CUDA's stick, another starts."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._log = folder, folder / "log"
        self._worker: tuple[BaseProcess, Connection] | None = None

    def measure(self, check: Callable[[], float], limit_s: float) -> Measurement:
        """`check` is pickled."""
        began_at = time.perf_counter()
        process, connection = self._worker = self._worker or self._start()
        self._log.write_bytes(b"")
        try:
            connection.send(check)
            if connection.poll(limit_s):
                measurement: Measurement = connection.recv()
                if measurement.failure:
                    self.close()
                return measurement
            process.kill()
            failure = f"it did not end within {limit_s:g} s"
        except (EOFError, ConnectionError):
            process.join(_EXIT_S)
            failure = self._epitaph(process.exitcode)
        except KeyboardInterrupt:
            process.kill()
            raise
        self.close()
        return Measurement(None, time.perf_counter() - began_at, failure)

    def close(self) -> None:
        if self._worker:
            (process, connection), self._worker = self._worker, None
            connection.close()  # which ends one that is idle
            process.join(_EXIT_S)
            process.kill()

    def _start(self) -> tuple[BaseProcess, Connection]:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._folder, self._log))
        # Ctrl-C is ours to obey. The process inherits this, and so is silent even as Python starts.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            with theirs:
                process.start()
        finally:
            signal.signal(signal.SIGINT, handler)
        return process, ours

    def _epitaph(self, status: int | None) -> str:
        cause = signal.strsignal(-status) if status and status < 0 else f"status {status}"
        last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        return f"its process ended ({cause})" + (f": {last_words}" if last_words else "")


def _serve(connection: Connection, folder: Path, log: Path) -> None:
    os.environ.update(dict.fromkeys(_FOLDER_VARIABLES, str(folder)), HF_HUB_OFFLINE="1")
    with log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    with suppress(EOFError, ConnectionError):
        while True:
            check = connection.recv()
            began_at, error, failure = time.perf_counter(), None, None
            try:
                error = check()
            except Exception as cause:
                failure = f"{type(cause).__name__}: {first_line(cause)}"
            connection.send(Measurement(error, time.perf_counter() - began_at, failure))
