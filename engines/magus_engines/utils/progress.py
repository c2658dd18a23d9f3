"""Progress bars, on stderr so that stdout holds only results."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich import progress
from rich.console import Console

# One display for all threads: two would draw over each other.
_display = progress.Progress(
    progress.TextColumn("{task.description}", markup=False),
    progress.BarColumn(),
    progress.MofNCompleteColumn(),
    progress.TimeElapsedColumn(),
    progress.TimeRemainingColumn(),
    console=Console(stderr=True),
    redirect_stdout=False,
)
_lock = threading.Lock()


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
