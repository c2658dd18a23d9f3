"""The progress notifications of one call."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import anyio
from mcp.server.mcpserver import Context

from magus.mcp.folders import printable

T = TypeVar("T")

_GAP_S = 0.2  # between two notifications
_HEARTBEAT_S = 5  # clients time a call out after a silence, as while a model loads
_NUDGE = 1e-6  # the protocol demands that each notification have more progress than the last

current_progress = ContextVar["Progress"]("current_progress")


class Progress:
    """Lays the stages of the work end to end, on one scale that only rises."""

    def __init__(self, context: Context[None, Any]) -> None:
        self._context, self._loop = context, asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._message, self._before, self._done, self._total = "Working", 0.0, 0.0, 0.0
        self._sent = 0.0

    def note(self, message: str, done: float, total: float) -> None:
        """From any thread. A `done` that falls starts a stage."""
        self._loop.call_soon_threadsafe(self._note, printable(message), done, total)

    async def follow(self, work: Coroutine[Any, Any, T]) -> T:
        current_progress.set(self)
        # A task of its own, since anyio would cancel again each await of the work's cleanup.
        task = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._changed.set())
        try:
            while True:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), _HEARTBEAT_S)
                self._changed.clear()
                if task.done():
                    return task.result()
                await self._send()
                await asyncio.wait([task], timeout=_GAP_S)
        finally:
            task.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait([task])

    def _note(self, message: str, done: float, total: float) -> None:
        if done < self._done:
            self._before += self._total
        self._message, self._done, self._total = message, done, total
        self._changed.set()

    async def _send(self) -> None:
        self._sent = max(self._before + self._done, self._sent + _NUDGE)
        total = self._before + self._total
        await self._context.report_progress(
            self._sent, total if self._sent <= total else None, self._message
        )
