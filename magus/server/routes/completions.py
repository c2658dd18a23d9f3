"""/v1/completions: the bare model continues text that has no chat template around it."""

import secrets
import time
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import BeforeValidator, Field

from magus.profile import Profile
from magus.server.errors import refused, require_model
from magus.server.gateway import Gateway, TheGateway
from magus.server.responses import CancellableResponse, event, openai_usage
from magus.server.sampling_fields import MAX_CHOICES, NEUTRAL, SamplingFields
from magus.server.schemas import Body, Seed, StreamOptions, Text, require_within
from magus.server.worker_protocol import CompletionRequest

router = APIRouter(prefix="/v1")

_TokenIds = Annotated[list[Annotated[int, Field(ge=0)]], Field(fail_fast=True)]
_Prompts = list[Text | _TokenIds]


def _as_prompts(prompt: object) -> object:
    prompts = prompt if isinstance(prompt, list) else [prompt]
    if prompts is prompt and prompts and isinstance(prompts[0], int):
        return [prompts]
    if not all(isinstance(each, str | list) for each in prompts):
        raise ValueError("give a string, a list of token ids, or a list of either")
    return prompts


class CompletionBody(Body, SamplingFields):
    ignored = ("user", "cache_prompt")
    neutral = NEUTRAL | {"suffix": ("",), "add_special_tokens": (True,)}
    model: Text
    prompt: Annotated[
        _Prompts,
        Field(min_length=1, max_length=MAX_CHOICES),
        BeforeValidator(_as_prompts, json_schema_input_type=str | list[int] | _Prompts),
    ]
    max_tokens: int = Field(16, ge=0)
    seed: Seed | None = None
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


@router.post("/completions")
async def complete_text(body: CompletionBody, gateway: TheGateway) -> Response:
    work = _completion(body, gateway.profile)
    keep_alive_s = gateway.profile.serve.keep_alive_s if body.stream else None
    return CancellableResponse(lambda send: _Reply(body, send).write(gateway, work), keep_alive_s)


def _completion(body: CompletionBody, profile: Profile) -> CompletionRequest:
    require_model(body.model, ("magus-base",))
    require_within("prompt", sum(map(len, body.prompt)), profile.serve, "max_text_chars")
    if len(body.prompt) * body.n > MAX_CHOICES:
        raise refused("n", f"all prompts together may have {MAX_CHOICES} choices")
    if not (body.max_tokens or body.echo):
        raise refused("max_tokens", "it can be 0 only with echo")
    max_tokens = min(body.max_tokens, profile.serve.max_tokens)
    return CompletionRequest(
        messages=(),
        settings=profile.search,
        max_tokens=max_tokens,
        sampling=body.sampling(profile.search, body.seed, max_tokens),
        stop=body.stops,
        schema=None,
        num_alternatives=body.logprobs,
        ignore_eos=body.ignore_eos,
        n=body.n,
        raw_prompts=body.prompt,
        echo=body.echo,
    )


class _Reply:
    """It is built from its chunks, so that a stream and a whole reply cannot differ."""

    def __init__(self, body: CompletionBody, send: Callable[[str], None]) -> None:
        self._body, self._send = body, send
        self._head: dict[str, Any] = {
            "id": f"cmpl-{secrets.token_hex(12)}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": body.model,
        }
        self._choices = [self._choice(i, "", [], []) for i in range(len(body.prompt) * body.n)]
        self._echoed_chars = [0] * len(self._choices)

    async def write(self, gateway: Gateway, work: CompletionRequest) -> dict[str, Any]:
        async with gateway.turn(0) as scope:
            reply = await scope.run(work, self._listen)
        warnings, limit = reply["warnings"], work.max_tokens
        if self._body.max_tokens > limit and any(each["is_cut_off"] for each in reply["choices"]):
            warnings.append(f"a choice was cut off, and serve.max_tokens allows only {limit}")
        ending = {"usage": openai_usage(reply["usage"]), "magus": {"warnings": warnings}}
        if self._body.stream_options.include_usage:
            self._send(event(self._head | {"choices": []} | ending))
        self._send("data: [DONE]\n\n")
        return self._head | {"choices": self._choices} | ending

    def _listen(self, name: str, fields: dict[str, Any]) -> None:
        index, text = fields["index"], fields["text"]
        if name == "echo":
            self._echoed_chars[index] = len(text)
            part = self._choice(index, text, fields["logprobs"], fields["offsets"])
        elif name == "token":
            offset = self._echoed_chars[index] + fields["offset"]
            part = self._choice(index, text, [fields["logprobs"]], [offset])
        else:
            reason = "length" if fields["is_cut_off"] else "stop"
            part = self._choice(index, text, [], []) | {"finish_reason": reason}

        whole = self._choices[index]
        whole["text"] += text
        whole["finish_reason"] = part["finish_reason"]
        for key, values in (part["logprobs"] or {}).items():
            whole["logprobs"][key] += values
        if self._body.stream and (text or part["logprobs"] or part["finish_reason"]):
            chunk, options = self._head | {"choices": [part]}, self._body.stream_options
            if options.continuous_usage_stats:
                chunk["usage"] = openai_usage(fields["usage"])
            elif options.include_usage:
                chunk["usage"] = None
            self._send(event(chunk))

    def _choice(
        self, index: int, text: str, tokens: list[dict[str, Any]], offsets: list[int]
    ) -> dict[str, Any]:
        logprobs = None if self._body.logprobs is None else _logprobs(tokens, offsets)
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": None}


def _logprobs(tokens: list[dict[str, Any]], offsets: list[int]) -> dict[str, list[Any]]:
    def likeliest(token: dict[str, Any]) -> dict[str, float]:
        return {_spelled(each): each["logprob"] for each in [*token["top_logprobs"], token]}

    return {
        "tokens": list(map(_spelled, tokens)),
        "token_logprobs": [token["logprob"] for token in tokens],
        "top_logprobs": [None if t["logprob"] is None else likeliest(t) for t in tokens],
        "text_offset": offsets,
    }


def _spelled(token: dict[str, Any]) -> str:
    """As OpenAI spells a part of a character, since these are keys and must differ."""
    is_whole = token["token"].encode() == bytes(token["bytes"])
    return token["token"] if is_whole else "bytes:" + "".join(f"\\x{b:02x}" for b in token["bytes"])
