"""Prompts, and how they become tokens through a checkpoint's chat template."""

import json
import re
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np
from tokenizers import AddedToken, Tokenizer, normalizers
from tokenizers.decoders import DecodeStream

from magus_engines.errors import InputError
from magus_engines.layers.step import Indices
from magus_engines.weights.checkpoint import CheckpointFiles
from magus_runtime.core.call import EncodedPrompt
from magus_runtime.llm.chat_template import THOUGHT_MARKERS, ChatTemplate, Turn
from magus_runtime.multimodal.pieces import Media, Span

Part = str | Media
P = TypeVar("P", covariant=True)
Q = TypeVar("Q")

LONG_CHARS = 8000  # take milliseconds to tokenize, which other requests should not wait for

# Put inside each control token that a text spells. The normaliser takes it out again, which is
# after the tokenizer has looked for those tokens.
_GUARD = secrets.token_hex(16)
_TAG = re.compile(r"<\S+>|\[\S+\]")
_UNCLOSED_TAG = r"<[^<>]*\Z|\[[^\[\]]*\Z"  # a template may join it to the next text


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str  # a JSON object

    def openai_fields(self) -> dict[str, Any]:
        function = {"name": self.name, "arguments": self.arguments}
        return {"id": self.id, "type": "function", "function": function}


class Tool(NamedTuple):
    name: str
    description: str
    parameters: dict[str, Any]  # a JSON schema
    is_strict: bool = False  # so it is refused unless all of that can be enforced


@dataclass(frozen=True)
class Message(Generic[P]):
    """From an HTTP body to the template, only its parts change: to files, and then to `Media`."""

    role: Literal["system", "user", "assistant", "tool"]
    parts: Sequence[P]
    tool_calls: Sequence[ToolCall] = ()  # that the assistant made
    tool_call_id: str | None = None  # of the call that a tool answers
    thoughts: str = ""  # that led to the assistant's calls

    @property
    def text(self) -> str:
        return " ".join(part for part in self.parts if isinstance(part, str))

    def with_parts(self, parts: Sequence[Q]) -> "Message[Q]":
        return Message(self.role, parts, self.tool_calls, self.tool_call_id, self.thoughts)

    def openai_fields(self, content: object) -> dict[str, Any]:
        """Around that content. Chat templates take the same shape, with the arguments parsed."""
        calls = [call.openai_fields() for call in self.tool_calls]
        optional = {"tool_calls": calls, "tool_call_id": self.tool_call_id}
        return {"role": self.role, "content": content} | {k: v for k, v in optional.items() if v}


@dataclass(frozen=True)
class Prompt:
    messages: Sequence[Message[Part]]
    reply_start: str = ""  # words put in the model's mouth
    num_shared_parts: int = 0  # of the last message, that other calls of its search will start with
    thinks: bool = False  # the reply may open with a thought
    tools: Sequence[Tool] = ()  # for the chat template to show

    @property
    def num_chars(self) -> int:
        texts = [p for m in self.messages for p in (*m.parts, m.thoughts) if isinstance(p, str)]
        calls = [call for message in self.messages for call in message.tool_calls]
        return sum(map(len, [*texts, *map(str, [*calls, *self.tools])]))

    @property
    def media(self) -> list[Media]:
        parts = (part for message in self.messages for part in message.parts)
        return [part for part in parts if isinstance(part, Media)]


class ThoughtTokens(NamedTuple):
    opener: int
    closer: int
    label: list[int]
    breaks: list[int]  # of one line, and of two


class ChatTokenizer:
    def __init__(self, checkpoint: CheckpointFiles, definition: str | None = None) -> None:
        self.definition = definition or checkpoint.text("tokenizer.json")
        self._template = template = ChatTemplate(checkpoint)
        try:
            self._tokenizer = Tokenizer.from_str(self.definition)
        except Exception as error:  # tokenizers raises nothing narrower
            raise checkpoint.damaged("tokenizer.json", error) from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.max_token_chars = max(map(len, vocabulary := self._tokenizer.get_vocab()))
        self.vocab_size = max(vocabulary.values()) + 1  # the model's may be larger or smaller

        added = self._tokenizer.get_added_tokens_decoder()
        ids = {token.content: id_ for id_, token in added.items()}
        known = [each for each in THOUGHT_MARKERS if {each.opener, each.closer} <= ids.keys()]
        markers = max(known, key=lambda each: each.closer in template.source, default=None)
        self.added_tokens = ids
        framing = markers[:2] if markers else ()
        self._unprinted = {i for i, t in added.items() if t.special or t.content in framing}
        named = {*template.named_tokens.values(), *framing}
        self._controls = [t for t in added.values() if t.content in named or self._is_control(t)]
        spellings = [token.content for token in self._controls]
        initials = re.escape("".join({"<", "[", *(spelling[0] for spelling in spellings)}))
        any_control = "|".join([*map(re.escape, spellings), _UNCLOSED_TAG])
        self._start_of_control = re.compile(f"(?=[{initials}])(?={any_control}).", re.DOTALL)
        self.protect(self._tokenizer)

        self.end_tokens = sorted(_end_tokens(checkpoint, ids.get(self.named("eos_token"))))
        self.thought_tokens = None
        if markers:
            breaks = [self.encode_text(text)[-1] for text in ("\n", "\n\n")]
            opener, closer = ids[markers.opener], ids[markers.closer]
            label = self.encode_text(markers.label)
            self.thought_tokens = ThoughtTokens(opener, closer, label, breaks)

    @property
    def backend(self) -> Tokenizer:
        return self._tokenizer

    def named(self, name: str) -> str:
        return self._template.named_tokens.get(name, "")

    def protect(self, tokenizer: Tokenizer) -> None:
        """Makes a tokenizer of this vocabulary fit to encode what `render` gives."""
        own = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.Replace(_GUARD, ""), *own])
        for token in (token for token in self._controls if token.normalized):
            options = {name: getattr(token, name) for name in ("lstrip", "rstrip", "special")}
            tokenizer.add_tokens([AddedToken(token.content, normalized=False, **options)])

    def encode(self, prompt: Prompt) -> EncodedPrompt:
        """Only the template and media yield control tokens. Text that spells one stays text."""
        return with_media(self.encode_markup(self.markup(prompt)), prompt.media)

    def markup(self, prompt: Prompt) -> str:
        rendered = self.render(prompt)
        for token, padding in {(m.placeholder, m.padding) for m in prompt.media if m.padding}:
            spelling = str(self._tokenizer.id_to_token(token))
            rendered = rendered.replace(spelling, f"{padding}{spelling}{padding}")
        return rendered

    def render(self, prompt: Prompt) -> str:
        def render(messages: Sequence[Message[Part]]) -> str:
            turns = list(map(self._for_template, messages))
            rendered = self._template.render(turns, prompt.thinks, tools)
            return rendered + self._guard(prompt.reply_start)

        tools = [
            {"type": "function", "function": self._guard_json(_declaration(tool))}
            for tool in prompt.tools
        ]
        # Some templates insist that roles alternate, and some know no system message.
        with suppress(InputError):
            return render(prompt.messages)
        ordered = sorted(prompt.messages, key=lambda message: message.role != "system")
        with suppress(InputError):
            return render(_merged(ordered))
        as_users = [replace(m, role="user") if m.role == "system" else m for m in ordered]
        return render(_merged(as_users))

    def encode_markup(self, text: str) -> list[int]:
        """The control tokens that it spells are taken as such, so it is not for users' text."""
        if len(text) > LONG_CHARS:  # only a batch releases the GIL
            return self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return self._tokenizer.encode(text, add_special_tokens=False).ids

    def encode_text(self, text: str) -> list[int]:
        return self.encode_markup(self._guard(text))

    def decode(self, tokens: Sequence[int]) -> str:
        printed = [token for token in tokens if token not in self._unprinted]
        return self._tokenizer.decode(printed, skip_special_tokens=False)

    def decoder(self) -> Callable[[int], str]:
        """Gives the text that each next token adds, which is none inside a character."""
        step = DecodeStream(skip_special_tokens=False).step
        return lambda token: "" if token in self._unprinted else step(self._tokenizer, token) or ""

    def _is_control(self, token: AddedToken) -> bool:
        """Not every such token is marked as special. But Gemma's `<table>` is only a word."""
        if token.special or not _TAG.fullmatch(text := token.content):
            return token.special
        return text in self._template.source or self._tokenizer.model.token_to_id(text) is None

    def _guard(self, text: str) -> str:
        return self._start_of_control.sub(rf"\g<0>{_GUARD}", text)

    def _guard_json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._guard(key): self._guard_json(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self._guard_json, value))
        return self._guard(value) if isinstance(value, str) else value

    def _for_template(self, message: Message[Part]) -> Turn:
        content: list[dict[str, str]] = []
        labelled = (
            [p] if isinstance(p, str) or not p.label else [p.label, p] for p in message.parts
        )
        for is_text, run in groupby(chain(*labelled), lambda part: isinstance(part, str)):
            if is_text:
                content.append({"type": "text", "text": self._guard("".join(map(str, run)))})
            else:
                content += [{"type": part.kind} for part in run if isinstance(part, Media)]
        turn = message.openai_fields(None)
        for call in turn.get("tool_calls", ()):  # parsed first, as an escape could spell a token
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        turn |= {"reasoning_content": message.thoughts} if message.thoughts else {}
        return self._guard_json(turn) | {"content": content}


def _declaration(tool: Tool) -> dict[str, Any]:
    return {"name": tool.name, "description": tool.description, "parameters": tool.parameters}


def _merged(messages: Sequence[Message[Part]]) -> list[Message[Part]]:
    """Neighbours of one role become one message."""
    merged: list[Message[Part]] = []
    for message in messages:
        if merged and merged[-1].with_parts(()) == message.with_parts(()):
            message = message.with_parts([*merged.pop().parts, "\n\n", *message.parts])
        merged.append(message)
    return merged


def _end_tokens(checkpoint: CheckpointFiles, named: int | None) -> set[int]:
    file, config = "generation_config.json", checkpoint.json("config.json")
    sources = [checkpoint.json(file) if checkpoint.has(file) else {}, config]
    sources.append(config.get("text_config") or {})
    listed = next((ids for s in sources if (ids := s.get("eos_token_id")) is not None), None)
    candidates = [named, *(listed if isinstance(listed, list) else [listed])]
    return {token for token in candidates if token is not None}


def with_media(outline: list[int], media: list[Media]) -> EncodedPrompt:
    """Puts each of the media in the place of its placeholder."""
    tokens: list[int] = []
    spans: list[Span] = []
    positions: list[Indices] = []
    num_axes = max((len(item.positions) for item in media), default=1)
    next_position = 0

    def add_text(text: list[int]) -> int:
        tokens.extend(text)
        line = np.arange(next_position, next_position + len(text), dtype=np.int32)
        positions.append(np.tile(line, (num_axes, 1)))
        return next_position + len(text)

    for item in media:
        if item.placeholder not in outline:
            raise InputError(f"the model's chat template has no place for the prompt's {item.kind}")
        index = outline.index(item.placeholder)
        origin, first = add_text(outline[:index]), len(tokens)
        spans += [replace(s, start=first + s.start, stop=first + s.stop) for s in item.spans]
        tokens += item.tokens
        positions.append(origin + item.positions)
        outline, next_position = outline[index + 1 :], origin + item.next_position
    add_text(outline)
    return EncodedPrompt(tokens, spans, np.hstack(positions))
