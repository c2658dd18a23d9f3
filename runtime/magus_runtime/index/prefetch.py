"""Running an iterator ahead of its consumer, on another thread."""

from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

T = TypeVar("T")


def prefetched(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """At most `depth` items ahead. No item may be None. Closing it stops the thread."""
    thread, context = ThreadPoolExecutor(1), copy_context()

    def advance() -> T | None:
        return context.run(lambda: next(items, None))

    try:
        ahead = deque(thread.submit(advance) for _ in range(depth))
        while (item := ahead.popleft().result()) is not None:
            ahead.append(thread.submit(advance))
            yield item
    finally:
        thread.shutdown(cancel_futures=True)
