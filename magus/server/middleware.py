"""What every request passes first: an id, the key, the limits. Then it is logged."""

import asyncio
import logging
import re
import secrets
import time
from contextvars import ContextVar
from ipaddress import ip_address

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from magus.server.errors import ApiError, as_api_error, log
from magus.server.gateway import Gateway
from magus.server.json_body import read_form_body, read_json_body, replaying
from magus.server.responses import error_response, event

request_id = ContextVar("request_id", default="-")

_OPEN = re.compile(r"/(health|ready|static/[\w.]+)?")
_QUIET = ("/health", "/ready", "/metrics")
_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)
_BODY_SILENCE_S = 60
_CLIENT_GONE = 499  # as nginx logs it
_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # or a browser's copy of an upload would outlast it
    # With Trusted Types and no policy, a browser refuses to parse any string as HTML.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self' blob:; media-src 'self' blob:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
    ),
}


class Guard:
    def __init__(self, app: ASGIApp, gateway: Gateway, api_key: str | None, is_local: bool) -> None:
        self._app, self._gateway, self._api_key, self._is_local = app, gateway, api_key, is_local
        self._limits = gateway.profile.serve

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, status, began_at = Headers(scope=scope), None, time.perf_counter()
        given_id = headers.get("x-request-id", "")
        request_id.set(given_id if _ID.fullmatch(given_id) else secrets.token_hex(8))

        async def send_marked(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update(_HEADERS | {"X-Request-Id": request_id.get()})
            await send(message)

        try:
            if not _OPEN.fullmatch(scope["path"]):
                self._authorise(headers)
            if scope["method"] != "POST":
                return await self._app(scope, receive, send_marked)
            self._gateway.require_ready()
            receive = _impatient(receive)
            if scope["path"] == "/v1/files":
                return await self._app(scope, receive, send_marked)
            self._gateway.require_a_place()  # rather than after a large body
            read = read_form_body if scope["path"] == "/v1/audio/transcriptions" else read_json_body
            with self._gateway.arrival() as hold:
                chunks = await read(receive, headers, self._limits, hold)
            with self._gateway.admission():
                await self._app(scope, replaying(chunks, receive), send_marked)
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:  # by uvicorn, when the time to drain is over
            ending = ApiError(503, "the server is shutting down; try again", "shutting_down")
            if status is None:
                await error_response(ending)(scope, receive, send_marked)
            elif scope.get("is_streaming"):
                scope["outcome"], body = ending.status, event(ending.body, "error").encode()
                await send({"type": "http.response.body", "body": body})
        except Exception as error:
            if status is not None:
                raise
            await error_response(as_api_error(error))(scope, receive, send_marked)
        finally:
            # A stream that fails or is left has long sent its 200.
            status = scope.get("outcome", status) or _CLIENT_GONE
            route = getattr(scope.get("route"), "path", "other")
            self._gateway.metrics.responses.labels(route, status).inc()
            level = logging.DEBUG if route in _QUIET and status == 200 else logging.INFO
            elapsed_s = time.perf_counter() - began_at
            log.log(level, "%s %.200r %d %.3f s", scope["method"], scope["path"], status, elapsed_s)

    def _authorise(self, headers: Headers) -> None:
        if self._api_key:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                raise ApiError(401, "the API key is missing or wrong", "invalid_api_key")
            return
        # With no key, any site that the user visits could have the browser call this server.
        host, origin = headers.get("host", ""), headers.get("origin")
        is_rebound = self._is_local and not is_loopback(re.sub(r":\d+$", "", host))
        if is_rebound or (origin and origin.partition("://")[2] != host):
            raise ApiError(403, "another site or host name needs an API key; set MAGUS_API_KEY")


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def with_request_id(record: logging.LogRecord) -> bool:
    record.request_id = request_id.get()
    return True


def _impatient(receive: Receive) -> Receive:
    """A body that stalls would keep its connection, and the bytes that have come."""
    is_whole = False

    async def receive_in_time() -> Message:
        nonlocal is_whole
        try:
            async with asyncio.timeout(None if is_whole else _BODY_SILENCE_S):
                message = await receive()
        except TimeoutError as error:
            raise ApiError(408, f"the body stalled for {_BODY_SILENCE_S} s; try again") from error
        is_whole = not message.get("more_body")
        return message

    return receive_in_time
