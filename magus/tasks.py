"""Running coroutines so that none outlives its caller."""

import asyncio
from collections.abc import Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, TypeVar

T = TypeVar("T")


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
