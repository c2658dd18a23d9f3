"""The reply of either model to a conversation, which the chat and responses routes put in shape."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fastapi import Request

from magus.pipeline.inputs import InputMessage, files_of
from magus.pipeline.outputs import Outputs
from magus.pipeline.request import AskRequest
from magus.profile import SearchSettings
from magus.server import conversation
from magus.server.chat_body import ChatBody
from magus.server.errors import refused, require_model
from magus.server.gateway import Gateway, RequestScope
from magus.server.responses import openai_usage
from magus.server.schemas import PlanFields
from magus.server.stop_strings import StopCutter, cut_at
from magus.server.worker_protocol import CompletionRequest
from magus_runtime.llm.messages import ToolCall

MODELS = ("magus", "magus-base")
_OF_ANY_MODEL = {"seed", "stream", "encoding", "language", "detail"}
_OF_THE_SEARCH = PlanFields.model_fields.keys() - _OF_ANY_MODEL
_EXTRAS = ("confidence", "plan", "artifacts", "evidence", "warnings")


class Delta(NamedTuple):
    """What is new in a choice."""

    thoughts: str = ""
    text: str = ""
    logprobs: Sequence[dict[str, Any]] = ()
    calls: Sequence[ToolCall] = ()


@dataclass
class ReplyChoice:
    """It is built from its deltas, so that a stream and a whole reply cannot differ."""

    index: int
    deltas: list[Delta] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    is_cut_off: bool = False

    @property
    def thoughts(self) -> str:
        return "".join(delta.thoughts for delta in self.deltas)

    @property
    def text(self) -> str:
        return "".join(delta.text for delta in self.deltas)

    @property
    def logprobs(self) -> list[dict[str, Any]]:
        return [entry for delta in self.deltas for entry in delta.logprobs]


DeltaListener = Callable[[ReplyChoice, Delta], None]  # the choice already has it


class Reply:
    """Making it checks the request. `param` is the client's name for the messages."""

    def __init__(self, body: ChatBody, gateway: Gateway, param: str = "messages") -> None:
        require_model(body.model, MODELS)
        self._body, self._gateway, self._param = body, gateway, param
        self._profile, self._is_searched = gateway.profile, body.model == "magus"
        self._settings, self._tool_use = self._search_settings(), body.tool_use()
        self._schema = body.response_format.wanted()
        self._check()
        self.choices = [ReplyChoice(index) for index in range(body.n)]
        self.usage: dict[str, Any] = {}  # so far
        self.extras: dict[str, Any] = {}  # magus's own fields, at the end

    async def write(self, request: Request, listener: DeltaListener) -> None:
        body, self._listener = self._body, listener
        async with self._gateway.turn(sum(part.type != "text" for part in body.parts)) as scope:
            turns = await conversation.turns_of(
                body.messages, self._param, scope.attachments, self._is_searched
            )
            if self._is_searched:
                result = await self._search(scope, turns, request)
            else:
                result = await self._complete(scope, turns)
        self.usage = result["usage"]
        result["warnings"] += self._warnings()
        self.extras = {key: result[key] for key in _EXTRAS if key in result}
        if (remote := self.usage["remote"])["calls"]:
            self.extras["remote_usage"] = {"calls": remote["calls"]} | openai_usage(remote)

    async def _complete(self, scope: RequestScope, turns: list[InputMessage]) -> dict[str, Any]:
        def listen(name: str, fields: dict[str, Any]) -> None:
            choice, text = self.choices[fields["index"]], fields["text"]
            self.usage = fields["usage"]
            if name == "thought":
                self._add(choice, Delta(thoughts=text))
                return
            logprobs = [fields["logprobs"]] if fields.get("logprobs") else []
            calls = [ToolCall(*call) for call in fields.get("tool_calls", ())]
            choice.is_cut_off = fields.get("is_cut_off", False)
            self._add(choice, Delta("", text, logprobs, calls))

        body, settings = self._body, self._settings
        max_tokens = (
            settings.answer_tokens if body.token_ceiling else self._profile.serve.max_tokens
        )
        work = CompletionRequest(
            messages=turns,
            settings=settings,
            max_tokens=max_tokens,
            sampling=body.sampling(settings, body.seed, max_tokens),
            stop=body.stops,
            schema=self._schema,
            num_alternatives=body.top_logprobs if body.logprobs else None,
            ignore_eos=body.ignore_eos,
            thinking_tokens=body.thinking_tokens(self._profile),
            n=body.n,
            tool_use=self._tool_use,
        )
        result = await scope.run(work, listen)
        return result | {"confidence": result["choices"][0]["confidence"]}

    async def _search(
        self, scope: RequestScope, turns: list[InputMessage], request: Request
    ) -> dict[str, Any]:
        (choice,), stops = self.choices, self._body.stops
        cutter = StopCutter(stops)  # a search knows of no stop strings

        def listen(name: str, fields: dict[str, Any]) -> None:
            if name in ("token", "thought"):
                text, self.usage = fields["text"], fields["usage"]
                self._add(
                    choice, Delta(text) if name == "thought" else Delta("", cutter.feed(text))
                )

        work = self._ask_request(turns, await scope.attachments.folder())
        result = await scope.search(work, listen, request)
        self.usage, text = result["usage"], cut_at(result["text"], stops)
        choice.is_cut_off = result["is_cut_off"] and text == result["text"]
        if thoughts := result["thoughts"].removeprefix(choice.thoughts):
            self._add(choice, Delta(thoughts))
        is_free = work.schema is None and not work.choices
        links = map(conversation.link_to, result["artifacts"] * is_free)
        self._add(choice, Delta("", "\n\n".join([text, *links]).removeprefix(choice.text)))
        return result

    def _add(self, choice: ReplyChoice, delta: Delta) -> None:
        """The first is sent even if it is empty, as it starts the stream."""
        if any(delta) or not choice.deltas:
            choice.deltas.append(delta)
            choice.calls += delta.calls
            self._listener(choice, delta)

    def _ask_request(self, turns: list[InputMessage], folder: Path) -> AskRequest:
        *history, last = turns
        return AskRequest(
            text=conversation.request_of(last),
            settings=self._settings,
            media=files_of([last]),
            choices=self._body.choices,
            outputs=Outputs(folder),
            streams=self._body.stream,
            history=history,
            labels=conversation.labels_of(last),
            is_conversation=True,
            thinking_tokens=self._body.thinking_tokens(self._profile),
            schema=self._schema,
        )

    def _search_settings(self) -> SearchSettings:
        body, limits = self._body, self._profile.serve
        options = body.options(limits)
        options["detail"] = body.wanted_detail
        if body.temperature and body.seed is None:  # who asks for chance wants another answer
            options["seed"] = secrets.randbits(63)
        answer_tokens = body.token_ceiling and min(body.token_ceiling, limits.max_tokens)
        own = {"temperature": body.temperature, "top_p": body.top_p, "answer_tokens": answer_tokens}
        return self._profile.search_with(options).replaced(own)

    def _check(self) -> None:
        body, use = self._body, self._tool_use
        body.require_short(body.texts(), self._profile.serve)
        if body.top_logprobs and not body.logprobs:
            raise refused("top_logprobs", "it needs logprobs to be true")
        for name in ("ignore_eos", "choices"):
            if self._schema is not None and getattr(body, name):
                raise refused(name, "it cannot go with a JSON format for the reply")
        if not self._is_searched:
            for name in body.model_fields_set & _OF_THE_SEARCH:
                raise refused(name, "magus-base does not search; use the model magus")
            if body.ignore_eos and use and use.is_required:
                raise refused("ignore_eos", "it cannot go with a tool_choice that demands a call")
            return
        body.require_searchable()
        if body.logprobs:
            raise refused(
                "logprobs", "a search has many answers; use magus-base, or read magus.confidence"
            )
        if use and use.is_required:
            raise refused("tool_choice", "the model magus calls no tools; use magus-base")
        if body.messages[-1].role != "user":
            raise refused(self._param, "the last message must be the user's")

    def _warnings(self) -> list[str]:
        body, limit, warnings = self._body, self._profile.serve.max_tokens, []
        if self._is_searched and self._tool_use and self._tool_use.allowed:
            warnings.append(
                "the model magus calls no tools and was not told of them; use magus-base"
            )
        if body.functions and body.function_call == "auto":
            warnings.append("the model was not told of the deprecated functions; use tools")
        if any(each.is_cut_off for each in self.choices) and (body.token_ceiling or 0) > limit:
            warnings.append(
                f"the reply was cut off, and serve.max_tokens allows no more than {limit}"
            )
        return warnings
