"""/v1/responses, with no stored state."""

import secrets
import time
from collections.abc import Callable
from itertools import count
from typing import Any

from fastapi import APIRouter, Request, Response

from magus.server.errors import ApiError
from magus.server.gateway import TheGateway
from magus.server.replies import Delta, Reply, ReplyChoice
from magus.server.responses import CancellableResponse, event
from magus.server.responses_body import ResponsesBody
from magus_runtime.llm.messages import ToolCall

router = APIRouter(prefix="/v1")

_ECHOED = {"instructions", "max_output_tokens", "metadata", "model", "parallel_tool_calls"}
_ECHOED |= {"reasoning", "temperature", "tools", "top_logprobs", "top_p"}
# The items that hold text: the prefix of their id, their own fields, and the type of their part.
_WRITTEN: dict[str, tuple[str, dict[str, Any], str]] = {
    "reasoning": ("rs", {"summary": []}, "reasoning_text"),
    "message": ("msg", {"role": "assistant"}, "output_text"),
}


@router.post("/responses")
async def respond(body: ResponsesBody, request: Request, gateway: TheGateway) -> Response:
    reply = Reply(body.as_chat(), gateway, "input")
    keep_alive_s = gateway.profile.serve.keep_alive_s if body.stream else None
    return CancellableResponse(lambda send: _Output(body, send).write(reply, request), keep_alive_s)


class _Output:
    """The response's items, of which the last may be open, and the events that build them."""

    def __init__(self, body: ResponsesBody, send: Callable[[str], None]) -> None:
        self._is_streamed, self._send, self._numbers = body.stream, send, count()
        self._items: list[dict[str, Any]] = []
        self._open: str | None = None  # the last item's type
        self._pieces: list[str] = []  # of its text
        self._logprobs: list[dict[str, Any]] = []
        self._has_begun = False
        self._response = body.model_dump(include=_ECHOED) | {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "output": self._items,
            "text": body.text.model_dump(by_alias=True, exclude_none=True),
            "tool_choice": _tool_choice(body),
            "store": False,
            "truncation": "disabled",
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        }

    async def write(self, reply: Reply, request: Request) -> dict[str, Any]:
        try:
            await reply.write(request, self._add)
        except ApiError as error:
            if self._has_begun:
                code = "invalid_prompt" if error.status < 500 else "server_error"
                self._end("failed", error={"code": code, "message": error.message})
            raise
        (choice,) = reply.choices
        status = "incomplete" if choice.is_cut_off else "completed"
        if not (choice.text or choice.calls or choice.is_cut_off):
            self._begin("message")
        self._close(status if self._open == "message" else "completed")
        details = {"reason": "max_output_tokens"} if choice.is_cut_off else None
        self._end(status, incomplete_details=details, usage=_usage(reply.usage), magus=reply.extras)
        return self._response

    def _add(self, _: ReplyChoice, delta: Delta) -> None:
        if not self._has_begun:  # only now, so that an early failure gets its own status
            self._has_begun = True
            self._emit("created", response=self._response)
            self._emit("in_progress", response=self._response)
        if delta.thoughts:
            self._write("reasoning", delta.thoughts)
        if delta.text:
            self._write("message", delta.text, logprobs=delta.logprobs)
        self._logprobs += delta.logprobs
        for call in delta.calls:
            self._call(call)

    def _write(self, kind: str, text: str, **fields: object) -> None:
        if self._open != kind:
            self._begin(kind)
        self._pieces.append(text)
        self._emit_part(f"{_WRITTEN[kind][2]}.delta", delta=text, **fields)

    def _begin(self, kind: str) -> None:
        prefix, own, _ = _WRITTEN[kind]
        self._add_item({"id": _new_id(prefix), "type": kind, "content": []} | own)
        self._open, self._pieces = kind, []
        self._emit_part("content_part.added", part=self._part(kind, []))

    def _close(self, status: str = "completed") -> None:
        if self._open:
            part = self._part(self._open, self._logprobs[:])
            self._items[-1]["content"].append(part)
            done = {key: part[key] for key in part.keys() & {"text", "logprobs"}}
            self._emit_part(f"{part['type']}.done", **done)
            self._emit_part("content_part.done", part=part)
            self._finish_item(status)
            self._open = None

    def _part(self, kind: str, logprobs: list[dict[str, Any]]) -> dict[str, Any]:
        own = {"annotations": [], "logprobs": logprobs} if kind == "message" else {}
        return {"type": _WRITTEN[kind][2], "text": "".join(self._pieces)} | own

    def _call(self, call: ToolCall) -> None:
        item = {"id": _new_id("fc"), "type": "function_call", "call_id": call.id, "name": call.name}
        self._add_item(item | {"arguments": ""})
        self._items[-1]["arguments"] = call.arguments
        self._emit_item("function_call_arguments.delta", delta=call.arguments)
        self._emit_item("function_call_arguments.done", name=call.name, arguments=call.arguments)
        self._finish_item("completed")

    def _add_item(self, item: dict[str, Any]) -> None:
        self._close()
        self._items.append(item | {"status": "in_progress"})
        self._emit("output_item.added", output_index=len(self._items) - 1, item=self._items[-1])

    def _finish_item(self, status: str) -> None:
        self._items[-1]["status"] = status
        self._emit("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _end(self, status: str, **fields: object) -> None:
        self._response |= {"status": status} | fields
        self._emit(status, response=self._response)

    def _emit_part(self, name: str, /, **fields: object) -> None:
        self._emit_item(name, content_index=0, **fields)

    def _emit_item(self, name: str, /, **fields: object) -> None:
        self._emit(name, item_id=self._items[-1]["id"], output_index=len(self._items) - 1, **fields)

    def _emit(self, name: str, /, **fields: object) -> None:
        if self._is_streamed:
            head = {"type": f"response.{name}", "sequence_number": next(self._numbers)}
            self._send(event(head | fields, f"response.{name}"))


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def _tool_choice(body: ResponsesBody) -> object:
    if (choice := body.tool_choice).names is None:
        return choice.mode
    tools = [{"type": "function", "name": name} for name in choice.names]
    allowed = {"type": "allowed_tools", "mode": choice.mode, "tools": tools}
    return tools[0] if choice.is_single else allowed


def _usage(usage: dict[str, Any]) -> dict[str, Any]:
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": {"cached_tokens": usage["cached_tokens"], "cache_write_tokens": 0},
        "output_tokens": usage["generated_tokens"],
        "output_tokens_details": {"reasoning_tokens": usage.get("thought_tokens", 0)},
        "total_tokens": usage["prompt_tokens"] + usage["generated_tokens"],
    }
