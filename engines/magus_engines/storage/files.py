"""Files that processes share: whole writes, locks, privacy, and telling that one has changed."""

import fcntl
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

_POLL_S = 0.05
_TICK_S, _COARSE_TICK_S = 0.02, 2  # of the clock that stamps files; FAT's is the coarsest

open_privately = partial(os.open, mode=0o600)  # an `opener` for `open`


def write_whole(path: Path, content: bytes, is_private: bool = False) -> None:
    """A file that has its name has all its content, even after a power cut."""
    draft = path.with_name(f"part-{secrets.token_hex(8)}.tmp")
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with open(draft, "xb", opener=open_privately if is_private else None) as file:
            file.write(content)
            file.flush()
            os.fsync(file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def make_private(folder: Path) -> None:
    """Closes it and all in it to other accounts, if it is there, is ours, and is still open."""
    with suppress(OSError):
        if folder.stat().st_mode & 0o077:
            folder.chmod(0o700)
            for path in (path for path in folder.rglob("*") if not path.is_symlink()):
                with suppress(OSError):
                    path.chmod(path.stat().st_mode & 0o700)


@contextmanager
def locked(path: Path, mode: int, check: Callable[[], None] | None = None) -> Iterator[None]:
    """`flock` on a file that its exclusive holder may delete. `check` may raise to stop waiting."""
    while True:
        with path.open("a") as file:
            while check:
                with suppress(BlockingIOError):
                    fcntl.flock(file, mode | fcntl.LOCK_NB)
                    break
                check()
                time.sleep(_POLL_S)
            fcntl.flock(file, mode)
            if _is_still_named(path, os.fstat(file.fileno())):
                yield
                return


@contextmanager
def exclusively(path: Path, check: Callable[[], None] | None = None) -> Iterator[None]:
    """A lock that leaves no file."""
    with locked(path, fcntl.LOCK_EX, check):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)


def is_settled(stat: os.stat_result) -> bool:
    """Whether its next change will move its times, which one within the same tick would not."""
    tick_s = _TICK_S if stat.st_ctime_ns % 10**7 else _COARSE_TICK_S
    return abs(time.time() - stat.st_ctime) > tick_s


def _is_still_named(path: Path, opened: os.stat_result) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(opened, path.stat())
    return False
