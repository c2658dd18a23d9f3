"""Running coroutines and threads so that none outlives its caller."""

import asyncio
import threading
from collections.abc import Callable, Coroutine, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_STOP_S = 3  # for a thread to reach its next check. A download or a build has none.

_cancelled: ContextVar[threading.Event | None] = ContextVar("cancelled", default=None)


def check_cancelled() -> None:
    """Blocking work calls this between its steps."""
    if (cancelled := _cancelled.get()) and cancelled.is_set():
        raise asyncio.CancelledError


async def in_thread(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """As `asyncio.to_thread`, but a cancellation reaches the thread, and waits for it to stop."""
    return await _run(None, partial(work, *args, **kwargs))


async def in_own_thread(work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """For work of minutes, which would keep one of the loop's few threads from other requests."""
    executor = ThreadPoolExecutor(1)
    try:
        return await _run(executor, partial(work, *args, **kwargs))
    finally:
        executor.shutdown(wait=False)


async def _run(executor: ThreadPoolExecutor | None, work: Callable[[], T]) -> T:
    cancelled = threading.Event()
    # Not in the loop's future: asyncio prints a traceback for an error there that nobody reads.
    outcome = Future[T]()

    def run() -> None:
        _cancelled.set(cancelled)
        try:
            check_cancelled()
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    thread = asyncio.get_running_loop().run_in_executor(executor, copy_context().run, run)
    try:
        await asyncio.wait([thread])
    except asyncio.CancelledError:
        cancelled.set()
        await asyncio.wait([thread], timeout=_STOP_S)
        raise
    thread.result()  # raises if the executor dropped it
    return outcome.result()


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """On a thread of its own, because this one may have a running loop, as a notebook's does."""
    with closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1) as thread:
        task = loop.create_task(coroutine)
        try:
            return thread.submit(loop.run_until_complete, task).result()
        finally:
            loop.call_soon_threadsafe(task.cancel)  # on Ctrl-C; a finished task ignores it


async def together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but when one fails the others stop too."""
    tasks = list(map(asyncio.create_task, work))
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)


async def at_once(*work: Coroutine[Any, Any, Any]) -> list[Any]:
    """`together`, for results of different types."""
    return await together(work)


async def cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Returns once none of the tasks runs, so that none outlives its caller."""
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
