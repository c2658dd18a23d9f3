"""Progress bars, on stderr so that stdout holds only results."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial, partialmethod
from typing import Any
from unittest.mock import patch

from rich import progress
from rich.console import Console
from rich.table import Column
from tqdm import tqdm

# One display for all threads: two would draw over each other.
_display = progress.Progress(
    progress.TextColumn("{task.description}", markup=False),
    progress.BarColumn(),
    progress.MofNCompleteColumn(table_column=Column(no_wrap=True)),
    progress.TimeElapsedColumn(table_column=Column(no_wrap=True)),
    progress.TimeRemainingColumn(table_column=Column(no_wrap=True)),
    console=Console(stderr=True),
    redirect_stdout=False,
)
_lock = threading.Lock()
_MIB = 2**20

_download = ContextVar["_Download | None"]("download", default=None)
_downloads: list["_Download"] = []  # of all threads. While there are any, `tqdm` is patched.
_patches = ExitStack()


@contextmanager
def progress_bar(description: str, total: int) -> Iterator[Callable[..., None]]:
    """Gives the bar's update, which takes `advance`, `completed`, `total` or `description`."""
    with _lock:
        task = _display.add_task(description, total=total)
        _display.start()
    try:
        yield partial(_display.update, task)
    finally:
        with _lock:
            if len(_display.tasks) == 1:  # the last one stays on the screen
                _display.stop()
            _display.remove_task(task)


@contextmanager
def own_progress(model: str) -> Iterator[None]:
    """Hides the bars that the hub, Transformers and diffusers make in this thread.

    What they download meanwhile gets one of ours. Their own switches are for the whole process.
    """
    with ExitStack() as stack:
        token = _download.set(download := _Download(model, stack))
        with _lock:
            if not _downloads:
                init = partialmethod(_hidden_if_ours, tqdm.__init__)
                _patches.enter_context(patch.object(tqdm, "__init__", init))
            _downloads.append(download)
        try:
            yield
        finally:
            _download.reset(token)
            with _lock:
                _downloads.remove(download)
                if not _downloads:
                    _patches.close()


def _hidden_if_ours(bar: Any, init: Callable[..., None], /, *args: Any, **options: Any) -> None:
    download = _download.get()
    init(bar, *args, **options | ({"disable": True} if download else {}))
    if download and options.get("unit") == "B":
        bar.update = partial(download.advance, bar)


class _Download:
    def __init__(self, model: str, stack: ExitStack) -> None:
        self._title, self._stack = f"Downloading {model.rpartition('/')[2]} (MiB)", stack
        self._update: Callable[..., None] | None = None
        self._furthest: Any = None
        self._lock = threading.Lock()

    def advance(self, bar: Any, num_bytes: float | None = 1) -> None:
        """The hub counts the same bytes in two bars: as they arrive, and as they are written."""
        with self._lock:
            bar.n += num_bytes or 0
            if (bar.total or 0) < _MIB or self not in _downloads:
                return
            self._update = self._update or self._stack.enter_context(progress_bar(self._title, 0))
            last = self._furthest
            if last is None or bar.n >= last.n or last.n >= last.total:
                self._furthest = bar
                self._update(completed=bar.n // _MIB, total=bar.total // _MIB)
