"""Receiving a body, within limits that keep the parsing of JSON from holding up the event loop."""

import re
import string
from collections.abc import AsyncIterator, Callable

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive

from magus.profile import ServeSettings
from magus.server.errors import ApiError

SPARE_CHARS = 500_000  # that a body may have besides its media and `serve.max_text_chars`

# Base64 and its escapes, spacing, and the later bytes of a UTF-8 character. Each byte that is left
# is a character that is not media, and each value that parsing makes needs one.
_UNCOUNTED = f"{string.ascii_letters}{string.digits}+/-_=\\ \t\r\n".encode() + bytes(
    range(128, 192)
)
_NUMBER = re.compile(rb"[\[,:][\s-]*+(\d*+)")  # its digits count, since long ones are slow to parse


async def read_json_body(
    receive: Receive, headers: Headers, limits: ServeSettings, hold: Callable[[int], None]
) -> list[bytes]:
    """`hold` is told the size of each chunk."""
    chunks, num_chars = list[bytes](), 0
    opening = b""  # of a number that may go on in the next chunk
    async for chunk in _chunks(receive, headers, limits, hold):
        chunks.append(chunk)
        if (counted := chunk.translate(None, _UNCOUNTED)) or opening:
            num_chars += len(counted) + sum(map(len, _NUMBER.findall(opening + chunk)))
            opening = (opening + chunk).rstrip(b"0123456789- \t\r\n")[-1:]
            opening = opening if opening in b"[,:" else b""
        if num_chars > limits.max_text_chars + SPARE_CHARS:
            raise ApiError(
                413,
                f"besides its media, a body may have serve.max_text_chars "
                f"({limits.max_text_chars}) and {SPARE_CHARS:,} more characters; send less",
            )
    return chunks


async def read_form_body(
    receive: Receive, headers: Headers, limits: ServeSettings, hold: Callable[[int], None]
) -> list[bytes]:
    return [chunk async for chunk in _chunks(receive, headers, limits, hold)]


async def _chunks(
    receive: Receive, headers: Headers, limits: ServeSettings, hold: Callable[[int], None]
) -> AsyncIterator[bytes]:
    num_bytes, has_more = 0, True
    _require_small(int(headers.get("content-length", 0)), limits)
    while has_more:
        if (message := await receive())["type"] == "http.disconnect":
            raise ClientDisconnect
        chunk, has_more = message.get("body", b""), message.get("more_body", False)
        hold(len(chunk))
        _require_small(num_bytes := num_bytes + len(chunk), limits)
        yield chunk


def replaying(chunks: list[bytes], receive: Receive) -> Receive:
    async def receive_again() -> Message:
        if not chunks:
            return await receive()
        return {"type": "http.request", "body": chunks.pop(0), "more_body": bool(chunks)}

    return receive_again


def _require_small(size_bytes: int, limits: ServeSettings) -> None:
    if size_bytes > limits.max_body_mib * 2**20:
        raise ApiError(
            413,
            f"the body is larger than serve.max_body_mib ({limits.max_body_mib:g}); "
            "upload large files to /v1/files",
        )
