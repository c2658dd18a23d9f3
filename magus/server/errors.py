"""Failures, in the shape that OpenAI's clients read."""

import logging
from dataclasses import dataclass
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from magus_engines.errors import InputError, MagusError, ModelError, is_out_of_memory, lack_of_room
from magus_runtime.llm.client import PromptTooLongError, RemoteError

log = logging.getLogger("magus")

_RETRY_AFTER_S = 1


@dataclass(eq=False)
class ApiError(Exception):
    status: int
    message: str
    code: str | None = None
    param: str | None = None

    @property
    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        fields = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": fields}

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": str(_RETRY_AFTER_S)} if self.status in (429, 503) else {}


def refused(param: str, cause: str) -> ApiError:
    return ApiError(400, f"{param}: {cause}", param=param)


def require_model(model: str, known: tuple[str, ...]) -> None:
    if model not in known:
        message = f"there is no model {model!r:.80} here; use {' or '.join(known)}"
        raise ApiError(404, message, "model_not_found", "model")


def as_api_error(error: Exception) -> ApiError:
    """What the client may be told. The rest goes to the log."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestValidationError):
        # Of a union's complaints, the deepest is about the member that was meant.
        fault = max(error.errors(), key=lambda fault: len(fault["loc"]))
        keys = [str(key) for key in fault["loc"][1:] if "[" not in str(key)]
        name = "body" if fault["type"] == "json_invalid" else ".".join(keys) or "body"
        if isinstance(error.body, bytes):  # which FastAPI did not take for JSON
            return refused("body", "send JSON, with the header Content-Type: application/json")
        if fault["type"] == "extra_forbidden":
            return refused(name, "this is not supported; leave it out")
        return refused(name, fault["msg"].removeprefix("Value error, "))
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail)
    message = str(error)
    if lack_of_room(error):
        return ApiError(507, "the server's disk is full; delete some files")
    if isinstance(error, PromptTooLongError):
        return ApiError(400, message, "context_length_exceeded")
    if isinstance(error, InputError) and not isinstance(error, ModelError):
        return ApiError(400, message)
    log.error("a request failed", exc_info=error)
    if is_out_of_memory(error):
        return ApiError(503, "the server ran out of memory; try again", "out_of_memory")
    if isinstance(error, MagusError):
        return ApiError(502 if isinstance(error, RemoteError) else 500, message)
    return ApiError(500, "the server failed; its log has the cause, under this request's id")
