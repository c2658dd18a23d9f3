"""Ctrl-C, which never shows a traceback. It is set up before any slow import, so it has none."""

import os
import signal
import sys
import threading
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

STATUS = 130

interrupted = threading.Event()  # a command that goes on afterwards clears it


def install() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # not in a background job
        signal.signal(signal.SIGINT, _interrupt)
        sys.unraisablehook = _unraisable


def leave() -> NoReturn:
    """At once: Python would wait for a thread that downloads or builds."""
    with suppress(Exception):
        sys.stdout.flush()
    if os.isatty(2):
        os.write(2, b"\x1b[?25h\n")  # a progress bar hides the cursor
    os._exit(STATUS)


def is_worth_logging(_: object) -> bool:
    """A filter for asyncio, which would report each task that Ctrl-C has cut short."""
    return not interrupted.is_set()


def _interrupt(_: int, frame: FrameType | None) -> None:
    """The first unwinds the command. But an extension that is being imported would abort on it."""
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    if frame or interrupted.is_set():
        leave()
    interrupted.set()
    raise KeyboardInterrupt


def _unraisable(report: Any) -> None:
    """Raised in a finalizer, it would be printed and then forgotten."""
    if isinstance(report.exc_value, KeyboardInterrupt):
        leave()
    if not interrupted.is_set():
        sys.__unraisablehook__(report)
