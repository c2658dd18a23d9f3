"""Going through files and folders, and telling how far that has come. A bad file fails alone."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from os.path import realpath

from magus.pipeline.trace import RequestTrace
from magus_engines.errors import InputError
from magus_runtime.concurrency import check_cancelled
from magus_runtime.index.indexer import IndexProgress, progress_listener
from magus_runtime.index.store import BrokenIndexError
from magus_runtime.media import MediaError, MediaPath, media_kind
from magus_runtime.media.files import unreadable
from magus_runtime.media.folders import files_in, is_among
from magus_runtime.media.subtitles import SUFFIXES

FILE_ERRORS = MediaError, BrokenIndexError

# Where each stage starts and ends, in shares of its file.
_STAGES = {"frames": (0, 0.4), "speech": (0.4, 0.8), "screen": (0.8, 0.99), "pages": (0, 0.99)}
_KIND_NAMES = {"audio": "sound", "image": "picture"}


class FileWalk:
    def __init__(self, names: Sequence[MediaPath]) -> None:
        self.paths: dict[str, str] = {}  # by the real ones, so that a file counts once
        self.done: set[str] = set()  # real paths
        self.errors: list[str] = []
        self._named: set[str] = set()
        self._folders: dict[str, dict[str, str]] = {}
        for name in map(os.path.expanduser, names):
            if "\0" in name or not name:
                raise InputError(f"{name!r} cannot name a file or a folder; check the path")
            if os.path.isdir(name):  # noqa: PTH112
                listed = self._folders[name] = {}
                for path, real_path in files_in(name, self.errors):
                    listed[real_path] = self.paths.setdefault(real_path, path)
            else:
                self._named.add(real_path := realpath(name))
                self.paths.setdefault(real_path, name)

    def visit(
        self,
        kinds: Collection[str],
        work: Callable[[str, str], object],
        trace: RequestTrace,
        shortcut: Callable[[str, str], bool] = lambda path, real_path: False,
    ) -> None:
        """`work` gets the path and the kind of each file that is not done by its turn.

        `shortcut` may do a file without opening it. It is asked before any work, so that progress
        counts only the other files, and again at the turn of each of those.
        """
        *others, last = (_KIND_NAMES.get(kind, kind) for kind in kinds)
        wanted, failed = f"{', '.join(others)} or {last}" if others else last, set[str]()

        def is_over(real_path: str, attempt: Callable[[str, str], bool]) -> bool:
            check_cancelled()
            try:
                if real_path not in self.done and not attempt(self.paths[real_path], real_path):
                    return False
                self.done.add(real_path)
            except FILE_ERRORS as error:
                failed.add(real_path)
                self.errors.append(str(error))
            return True

        def open_and_work(number: int, path: str, real_path: str) -> bool:
            if not (real_path in self._named or is_among(path, kinds)):
                return False
            with reporting(trace, path, number, len(due)):
                if (kind := media_kind(path)) not in kinds:
                    raise unreadable(path, f"its kind is {kind}; name a {wanted}")
                work(path, kind)
            return True

        # Subtitles come last, since their recordings may do them.
        subtitles = dict.fromkeys(
            r for r, path in self.paths.items() if path.lower().endswith(SUFFIXES)
        )
        due = [real for real in self.paths if real not in subtitles and not is_over(real, shortcut)]
        due += [real for real in subtitles if real not in self.done]
        for number, real_path in enumerate(due):
            if not is_over(real_path, shortcut):
                is_over(real_path, partial(open_and_work, number))
        for name, listed in self._folders.items():
            if self.done.isdisjoint(listed) and failed.isdisjoint(listed):
                self.errors.append(f"the folder {name!r} holds no {wanted}")


@contextmanager
def reporting(trace: RequestTrace, path: str, number: int = 0, total: int = 1) -> Iterator[None]:
    """The trace gets "progress" events in files, whose `done` only rises, for this file's work."""
    outer, told = progress_listener.get(), -1.0

    def tell(done: float, stage: str | None) -> None:
        nonlocal told
        if done > told:
            told = done
            trace.listener("progress", {"done": done, "total": total, "file": path, "stage": stage})

    def listen(progress: IndexProgress) -> None:
        start, end = _STAGES[progress.stage]
        share = start + (end - start) * progress.done / max(1, progress.total)
        tell(round(number + share, 3), progress.stage)
        if outer:
            outer(progress)

    tell(number, None)
    token = progress_listener.set(listen)
    try:
        yield
    finally:
        progress_listener.reset(token)
