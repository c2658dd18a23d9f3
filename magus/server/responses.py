"""Work that lasts as long as its client listens, as one reply or as a stream of events."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable, Coroutine
from contextlib import aclosing
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from magus.server.errors import ApiError, as_api_error
from magus_runtime.concurrency import cancel_all

T = TypeVar("T")
Work = Callable[[Callable[[T], None]], Coroutine[Any, Any, Any]]  # takes where to put its items

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
]


class AsciiJSONResponse(JSONResponse):
    """Which can echo any text, valid Unicode or not."""

    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()


def error_response(error: ApiError) -> Response:
    return AsciiJSONResponse(error.body, error.status, error.headers)


def event(data: object, name: str | None = None) -> str:
    return f"event: {name}\n" * bool(name) + f"data: {json.dumps(data)}\n\n"


def openai_usage(usage: dict[str, Any]) -> dict[str, Any]:
    thought = {"completion_tokens_details": {"reasoning_tokens": usage.get("thought_tokens")}}
    return {
        "prompt_tokens": usage["prompt_tokens"],
        "completion_tokens": usage["generated_tokens"],
        "total_tokens": usage["prompt_tokens"] + usage["generated_tokens"],
        "prompt_tokens_details": {"cached_tokens": usage["cached_tokens"]},
    } | (thought if usage.get("thought_tokens") else {})


async def items_of(
    work: Work[T], patience_s: float | None = None
) -> AsyncGenerator[T | None, None]:
    """None whenever `patience_s` passes without one. Closing this cancels the work."""
    items: asyncio.Queue[list[T]] = asyncio.Queue()
    task = asyncio.create_task(work(lambda item: items.put_nowait([item])))
    task.add_done_callback(lambda _: items.put_nowait([]))
    try:
        while True:
            try:
                async with asyncio.timeout(patience_s):
                    found = await items.get()
            except TimeoutError:
                yield None
                continue
            if not found:
                break
            yield found[0]
        task.result()
    finally:
        await cancel_all([task])


async def while_connected(work: Coroutine[Any, Any, T], receive: Receive) -> T:
    """Once the body has been read. Raises `ClientDisconnect`, when the work has stopped."""

    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working = asyncio.create_task(work)
    tasks: list[asyncio.Task[Any]] = [working, asyncio.create_task(disconnect())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        await cancel_all(tasks)


class CancellableResponse(Response):
    """With `keep_alive_s`, the work's items are events. Without, what it returns is the reply."""

    def __init__(self, work: Work[str], keep_alive_s: float | None = None) -> None:
        super().__init__()
        self._work, self._keep_alive_s = work, keep_alive_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def reply() -> None:
            await AsciiJSONResponse(await self._work(lambda _: None))(scope, receive, send)

        try:
            await while_connected(
                self._stream(scope, send) if self._keep_alive_s else reply(), receive
            )
        except ClientDisconnect:
            scope["outcome"] = None

    async def _stream(self, scope: Scope, send: Send) -> None:
        """The status waits for the first event, so that an early failure gets its own."""

        async def write(text: str) -> None:
            if "is_streaming" not in scope:
                headers = [*_STREAM_HEADERS]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            scope["is_streaming"], body = bool(text), text.encode()
            await send({"type": "http.response.body", "body": body, "more_body": bool(body)})

        try:
            async with aclosing(items_of(self._work, self._keep_alive_s)) as events:
                async for text in events:
                    await write(text or ": keep-alive\n\n")
        except Exception as error:
            if "is_streaming" not in scope:
                raise
            failure = as_api_error(error)
            scope["outcome"] = failure.status
            await write(event(failure.body, "error"))
        await write("")
