"""The worker's side of a `CompletionRequest`: from the bare model's tokens to events."""

import asyncio
from dataclasses import asdict, replace
from typing import Any

from magus.pipeline.trace import EventListener, RequestTrace
from magus.server.stop_strings import StopCutter
from magus.server.worker_protocol import CompletionRequest
from magus.service import Service
from magus_engines.errors import InputError
from magus_runtime.concurrency import in_thread, together
from magus_runtime.llm.calls import TokenCallback
from magus_runtime.llm.constraints import Constraint
from magus_runtime.llm.local import LocalModel, ModelSession, ReplyStart
from magus_runtime.llm.raw_text import raw_decoder
from magus_runtime.llm.tools.prompts import with_tools
from magus_runtime.llm.tools.reader import CallReader, ToolGrammar, without_calls

_IMPOSSIBLE_LOGPROB = -9999.0  # JSON has no infinity


async def complete(
    service: Service, request: CompletionRequest, listener: EventListener
) -> dict[str, Any]:
    model = service.loaded_model or await asyncio.to_thread(service.model)
    session, trace = model.session(), RequestTrace()
    model.require_known(dict(request.sampling.logit_bias), "logit_bias")  # before any event
    if request.raw_prompts:
        trace.warn(*model.warnings)
        starts = await in_thread(_raw_starts, model, request, service.profile.serve.max_tokens)
    else:
        prompt = await in_thread(service.prompt, request.messages, request.settings, trace)
        tools = request.tool_use.shown if request.tool_use else ()
        prompt = await in_thread(with_tools, prompt, tools, model.tokenizer)
        trace.warn(*session.set_thinking(request.thinking_tokens))
        form = request.schema is not None, request.ignore_eos
        starts = [await session.start(prompt, request.max_tokens, *form)]
    writers = [
        _ChoiceWriter(session, request, starts[index // request.n], index, listener)
        for index in range(len(starts) * request.n)
    ]
    # All of them first, so that the choices reach the same step.
    constraints = await _constraints(model, request, len(writers), trace)
    if request.echo:
        await together(
            _echo(session, request, i, start, listener) for i, start in enumerate(starts)
        )
    choices = await together(map(_ChoiceWriter.write, writers, constraints))

    usage = asdict(trace.usage(session)) | {"thought_tokens": session.num_thought_tokens}
    usage["prompt_tokens"] = sum(len(start.prompt.tokens) for start in starts)
    if _scores_prompts(request):  # what it then found in the cache, it had computed itself
        usage["cached_tokens"] = 0
    return choices[0] | {"choices": choices, "warnings": trace.warnings, "usage": usage}


def usage_so_far(session: ModelSession) -> dict[str, int]:
    usage = session.usage
    return {
        "prompt_tokens": max(session.num_sent_tokens, usage.prompt_tokens),
        "cached_tokens": usage.cached_tokens,
        "generated_tokens": usage.generated_tokens,
    }


class _ChoiceWriter:
    def __init__(
        self,
        session: ModelSession,
        request: CompletionRequest,
        start: ReplyStart,
        index: int,
        listener: EventListener,
    ) -> None:
        self._session, self._request, self._start = session, request, start
        self._index, self._listener, self._loop = index, listener, asyncio.get_running_loop()
        tokenizer, self._is_raw = session.model.tokenizer, bool(request.raw_prompts)
        self._decode = (
            raw_decoder(tokenizer, start.prompt.tokens) if self._is_raw else tokenizer.decoder()
        )
        self._cutter, self._num_tokens, self._num_chars = StopCutter(request.stop), 0, 0
        self._reader: CallReader | None = None  # tells calls from text

    async def write(self, constraint: Constraint) -> dict[str, Any]:
        request, rest = self._request, ""
        self._reader = constraint if isinstance(constraint, CallReader) else None
        choice: dict[str, Any] = {"is_cut_off": True, "confidence": None, "thoughts": ""}
        if self._start.max_tokens:
            reply = await self._session.write(
                self._start,
                constraint,
                replace(request.sampling, seed=request.sampling.seed + self._index),
                TokenCallback(self._take, request.num_alternatives or 0),
                self._think,
                counts_prompt=self._index % request.n == 0,
            )
            if self._reader:
                rest = self._reader.rest().removeprefix("" if self._num_chars else " ")
            elif not self._is_raw:
                rest = reply.text[self._num_chars :]  # an unfinished character
            rest = self._cutter.feed(rest) + self._cutter.held
            choice = {
                "is_cut_off": not reply.is_complete,
                "confidence": reply.confidence,
                "thoughts": reply.thoughts,
            }
        self._listener("choice", self._event(choice := choice | {"text": rest}))
        return choice

    def _take(self, tokens: list[int], logprobs: list[float]) -> bool:
        """On the step loop's thread, as is `_think`."""
        text, calls = self._reader.read() if self._reader else (self._decode(tokens[0]), [])
        offset = self._num_chars
        self._num_tokens, self._num_chars = self._num_tokens + 1, offset + len(text)
        if not (offset or self._is_raw):
            # Templates end in "Assistant:", so a reply opens with a space that is not its own.
            text = text.removeprefix(" ")
        if self._num_tokens > self._request.sampling.min_tokens:
            text = self._cutter.feed(text)
        event = self._event({"text": text, "offset": offset, "logprobs": None, "tool_calls": calls})
        self._loop.call_soon_threadsafe(self._announce, event, tokens, logprobs)
        return self._cutter.is_stopped

    def _announce(self, event: dict[str, Any], tokens: list[int], logprobs: list[float]) -> None:
        if self._request.num_alternatives is not None:
            event["logprobs"] = _described(self._session.model, tokens, logprobs)
        self._listener("token", event)

    def _think(self, text: str) -> None:
        self._loop.call_soon_threadsafe(self._listener, "thought", self._event({"text": text}))

    def _event(self, fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"index": self._index, "usage": usage_so_far(self._session)}


async def _constraints(
    model: LocalModel, request: CompletionRequest, count: int, trace: RequestTrace
) -> list[Constraint]:
    if request.ignore_eos:
        return [model.constraints.endless()] * count
    use, schema = request.tool_use, request.schema
    if use and use.allowed:
        grammar = await in_thread(ToolGrammar, model.constraints, model.tokenizer, use, schema)
        trace.warn(*grammar.warnings)
        return [grammar.reader() for _ in range(count)]
    if schema is not None:
        answer = await in_thread(model.constraints.json, schema)
        return [answer.copy() for _ in range(count)]
    return [without_calls(model.constraints, model.tokenizer) if use else Constraint()] * count


def _raw_starts(
    model: LocalModel, request: CompletionRequest, max_scored_tokens: int
) -> list[ReplyStart]:
    prompts = list(map(model.encode_raw, request.raw_prompts))
    if _scores_prompts(request) and max(len(p.tokens) for p in prompts) > max_scored_tokens:
        raise InputError(
            "with echo and logprobs, a prompt may have no more tokens than "
            f"serve.max_tokens ({max_scored_tokens})"
        )
    return [ReplyStart(p, min(request.max_tokens, model.room_after(p))) for p in prompts]


def _scores_prompts(request: CompletionRequest) -> bool:
    return request.echo and request.num_alternatives is not None


async def _echo(
    session: ModelSession,
    request: CompletionRequest,
    place: int,
    start: ReplyStart,
    listener: EventListener,
) -> None:
    """Sends one prompt to each of its choices. Nothing predicts its first token."""
    model, tokens, given = session.model, start.prompt.tokens, request.raw_prompts[place]
    decode, outcomes = raw_decoder(model.tokenizer), []
    if _scores_prompts(request):
        outcomes = await session.score(tokens, request.num_alternatives or 0)
        outcomes.insert(0, ([tokens[0]], [0.0]))

    def described() -> dict[str, Any]:
        text = given if isinstance(given, str) else model.tokenizer.backend.decode(tokens)
        entries, offsets = [_described(model, *outcome) for outcome in outcomes], [0]
        for token, entry in zip(tokens, entries, strict=False):
            is_spelled = text.startswith(entry["token"], offsets[-1])  # as a control token may be
            offsets.append(offsets[-1] + len(decode(token) or entry["token"] * is_spelled))
        for entry in entries[:1]:
            entry["logprob"] = None
        return {"text": text, "logprobs": entries, "offsets": offsets[:-1]}

    event = await in_thread(described) | {"usage": usage_so_far(session)}
    for index in range(place * request.n, (place + 1) * request.n):
        listener("echo", event | {"index": index})


def _described(model: LocalModel, tokens: list[int], logprobs: list[float]) -> dict[str, Any]:
    """The first of the tokens, with the others as its alternatives."""

    def one(token: int, logprob: float) -> dict[str, Any]:
        data, logprob = model.constraints.bytes_of(token), max(logprob, _IMPOSSIBLE_LOGPROB)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": [*data]}

    picked, *likeliest = map(one, tokens, logprobs)
    return picked | {"top_logprobs": likeliest}
