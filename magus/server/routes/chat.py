"""/v1/models and /v1/chat/completions."""

import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

from fastapi import APIRouter, Request, Response

from magus.server.chat_body import ChatBody
from magus.server.errors import require_model
from magus.server.gateway import TheGateway
from magus.server.replies import MODELS, Delta, Reply, ReplyChoice
from magus.server.responses import CancellableResponse, event, openai_usage
from magus_runtime.llm.messages import Message

router = APIRouter(prefix="/v1")


@router.get("/models")
async def list_models(gateway: TheGateway) -> dict[str, Any]:
    return {"object": "list", "data": [await retrieve_model(name, gateway) for name in MODELS]}


@router.get("/models/{model}")
async def retrieve_model(model: str, gateway: TheGateway) -> dict[str, Any]:
    require_model(model, MODELS)
    return {"id": model, "object": "model", "created": gateway.started_at, "owned_by": "magus"}


@router.post("/chat/completions")
async def complete(body: ChatBody, request: Request, gateway: TheGateway) -> Response:
    reply = Reply(body, gateway)
    keep_alive_s = gateway.profile.serve.keep_alive_s if body.stream else None
    return CancellableResponse(
        lambda send: _Completion(body, reply, send).write(request), keep_alive_s
    )


class _Completion:
    """A reply as a chat completion, and as the chunks of one."""

    def __init__(self, body: ChatBody, reply: Reply, send: Callable[[str], None]) -> None:
        self._body, self._reply, self._send = body, reply, send
        self._head: dict[str, Any] = {
            "id": f"chatcmpl-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": body.model,
        }

    async def write(self, request: Request) -> dict[str, Any]:
        reply = self._reply
        await reply.write(request, self._add)
        usage, extras = {"usage": openai_usage(reply.usage)}, {"magus": reply.extras}
        for choice in reply.choices:
            end = {"index": choice.index, "delta": {}, "logprobs": None}
            self._chunk([end | {"finish_reason": _finish_reason(choice)}], extras)
        if self._body.stream_options.include_usage:
            self._chunk([], usage)
        self._send("data: [DONE]\n\n")
        choices = list(map(self._whole, reply.choices))
        return self._head | {"object": "chat.completion", "choices": choices} | usage | extras

    def _whole(self, choice: ReplyChoice) -> dict[str, Any]:
        content = (choice.text or None) if choice.calls else choice.text
        message = Message("assistant", (), choice.calls).openai_fields(content) | {"refusal": None}
        return {
            "index": choice.index,
            "message": message | _reasoning(choice.thoughts),
            "logprobs": _logprobs(choice.logprobs) if self._body.logprobs else None,
            "finish_reason": _finish_reason(choice),
        }

    def _add(self, choice: ReplyChoice, delta: Delta) -> None:
        fields: dict[str, Any] = {"role": "assistant"} if len(choice.deltas) == 1 else {}
        if delta.text or not (delta.thoughts or delta.calls):
            fields["content"] = delta.text
        if delta.calls:
            places = enumerate(delta.calls, len(choice.calls) - len(delta.calls))
            fields["tool_calls"] = [{"index": i} | call.openai_fields() for i, call in places]
        part = {
            "index": choice.index,
            "delta": fields | _reasoning(delta.thoughts),
            "logprobs": _logprobs(delta.logprobs) if delta.logprobs else None,
            "finish_reason": None,
        }
        self._chunk([part], {})

    def _chunk(self, choices: list[dict[str, Any]], fields: dict[str, Any]) -> None:
        if self._body.stream:
            chunk = self._head | {"object": "chat.completion.chunk", "choices": choices}
            if self._body.stream_options.continuous_usage_stats:
                chunk["usage"] = openai_usage(self._reply.usage)
            elif self._body.stream_options.include_usage:
                chunk["usage"] = None
            self._send(event(chunk | fields))


def _finish_reason(choice: ReplyChoice) -> str:
    return "length" if choice.is_cut_off else "tool_calls" if choice.calls else "stop"


def _reasoning(thoughts: str) -> dict[str, str]:
    return {"reasoning_content": thoughts} if thoughts else {}


def _logprobs(entries: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {"content": entries, "refusal": None}
