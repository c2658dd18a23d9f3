"""Holding a reply's calls to their tools' schemas, and telling them from its text."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from magus_engines.errors import InputError, first_line
from magus_runtime.llm import json_schemas
from magus_runtime.llm.constraints import Constraint, Constraints, Grammar, Mask
from magus_runtime.llm.messages import ChatTokenizer, Tool, ToolCall
from magus_runtime.llm.tools.arguments import QUOTE, JsonArguments, literal
from magus_runtime.llm.tools.formats import PLAIN, TOOL_NAME, call_format


@dataclass(frozen=True)
class ToolUse:
    """What a request lets the model call."""

    shown: Sequence[Tool]
    allowed: Sequence[Tool]
    is_required: bool = False
    is_parallel: bool = True


class ToolGrammar:
    """For all replies to a request. `schema` is for one that calls nothing. It blocks."""

    def __init__(
        self,
        constraints: Constraints,
        tokenizer: ChatTokenizer,
        use: ToolUse,
        schema: Mapping[str, Any] | None = None,
    ) -> None:
        self.constraints, self.tokenizer, self.use = constraints, tokenizer, use
        self.form = form = call_format(tokenizer)
        self.opener, self.closer, self.quote = map(
            tokenizer.added_tokens.get, (form.opener, form.closer, form.quote)
        )
        self.warnings: list[str] = []
        self._schemas = {tool.name: self._enforceable(tool) for tool in use.allowed}
        self._arguments = {name: self._notation(i, name) for i, name in enumerate(self._schemas)}
        lead = form.lead or re.escape(form.before)
        self.start = re.compile(f"(?:{form.gap})?{lead}")
        after_name = f"{re.escape(form.between)}(.*){re.escape(form.after)}"
        self._call = re.compile(f"{self.start.pattern}({TOOL_NAME}){after_name}", re.DOTALL)
        before = f"/{form.lead}/" if form.lead else literal(form.before)
        self.first = self.later = self._compile(f"/{form.gap}/?", before)
        self.answer = None if schema is None else constraints.json(schema)
        if self.answer:  # whose spacing is fixed, so that any other would commit to a call
            self.first = self._compile("", literal(form.before))

    def reader(self) -> "CallReader":
        return CallReader(self)

    def text_of(self, tokens: Sequence[int]) -> str:
        """Of a call, without its opener and its closer."""
        marks = {self.opener: b"", self.closer: b"", self.quote: b"\xff"}
        spelled = (marks[t] if t in marks else self.constraints.bytes_of(t) for t in tokens)
        return QUOTE.join(run.decode(errors="replace") for run in b"".join(spelled).split(b"\xff"))

    def call_of(self, tokens: Sequence[int]) -> ToolCall:
        found = self._call.fullmatch(self.text_of(tokens))
        assert found
        name, schema = found[1], self._schemas[found[1]]
        arguments = self._arguments[name].as_json(found[2], self.constraints.fits)
        if json_schemas.wants_unique_items(schema):
            unique = json_schemas.without_repeats(json.loads(arguments), schema)
            arguments = json.dumps(unique, ensure_ascii=False)
        return ToolCall(f"call_{secrets.token_hex(12)}", name, arguments)

    def _enforceable(self, tool: Tool) -> dict[str, Any]:
        schema = {"type": "object"} | tool.parameters
        try:
            self.constraints.json(schema)
            if json_schemas.wants_several_unique_items(schema):
                raise InputError("uniqueItems cannot go with a minItems above 1")
        except InputError as error:
            if tool.is_strict:
                raise _refusal(tool.name, error) from error
            try:
                self.constraints.json(schema := json_schemas.outline(schema))
            except InputError:
                raise _refusal(tool.name, error) from error
            self.warnings.append(
                f"the tool {tool.name} is held only to its types, properties and enums ({error})"
            )
        return schema

    def _notation(self, index: int, name: str) -> JsonArguments:
        try:
            return self.form.notation(self._schemas[name], f"tool{index}", self.quote)
        except RecursionError as error:
            raise _refusal(name, InputError("its schema is defined by itself")) from error

    def _compile(self, gap: str, before: str) -> Grammar:
        form, tools = self.form, self._arguments
        opener = "" if self.opener is None else f"<[{self.opener}]>" + "?" * (not form.closer)
        closer = "" if self.closer is None else f"<[{self.closer}]>"
        calls = " | ".join(f"{literal(name + form.between)} {tools[name].start}" for name in tools)
        start = f"start: {gap} {opener} {before} ({calls}) {literal(form.after)} {closer}"
        rules = [rule for arguments in tools.values() for rule in arguments.rules]
        return self.constraints.lark("\n".join([start, *rules]))


class CallReader(Constraint):
    """One reply: an answer or words that lead up to calls, and then only calls.

    While tokens could still be either, both are followed, and the text is held back. Free text
    gets no mask, so it costs what it would without tools. After a call, anything but another one
    ends the reply: a mask there would make calls of whatever the model meant to say.
    """

    def __init__(self, grammar: ToolGrammar) -> None:
        self._grammar, self._decode = grammar, grammar.tokenizer.decoder()
        self._answer = grammar.answer.copy() if grammar.answer else Constraint()
        self._answer_mask: Mask | None = None
        self._may_answer = not grammar.use.is_required
        self._call: Grammar | None = grammar.first.copy()
        self._held: list[int] = []  # the tokens that `_call` has taken
        self._is_between_calls = False
        self._made = set[tuple[str, str]]()  # each call's name and arguments
        self._text, self._calls = "", list[ToolCall]()  # that have not been read

    def read(self) -> tuple[str, list[ToolCall]]:
        """The new text and the new calls. A call comes only once it is whole."""
        text, calls = self._text.rstrip(), self._calls  # space before a call is not text
        self._text, self._calls = self._text[len(text) :], []
        return text, calls

    def rest(self) -> str:
        """What was held back, once the reply has ended."""
        return self._text + "".join(map(self._decode, self._held)) if self._may_answer else ""

    def mask(self) -> Mask | None:
        if self._may_answer:
            mask = self._answer_mask = self._answer.mask()
            return mask if mask is None or not self._call else mask | self._call.mask()
        assert self._call
        return None if self._is_between_calls else self._call.mask()

    def advance(self, token: int) -> bool:
        grammar, is_whole = self._grammar, False
        if self._is_between_calls and self._call and not self._call.allows(token):
            return True
        if self._may_answer:
            mask = self._answer_mask
            if mask is None and token == grammar.opener:
                self._release(grammar.first)
            if token == grammar.opener or not (mask is None or mask[token // 32] >> token % 32 & 1):
                self._may_answer = False
            else:
                is_whole = self._answer.advance(token)
        self._held.append(token)
        if self._may_answer and not (self._call and self._call.allows(token)):
            self._release(None)
            if grammar.form is PLAIN and not grammar.answer and self._text.endswith("\n"):
                self._call = grammar.first.copy()  # its calls may start any line
            return is_whole
        assert self._call
        if self._call.advance(token):
            call = grammar.call_of(self._held)
            if grammar.form is PLAIN and call[1:] in self._made:  # untrained, it may never stop
                return True
            self._made.add(call[1:])
            self._calls.append(call)
            self._call, self._held = grammar.later.copy(), []
            self._may_answer, self._is_between_calls = False, True
            return not (grammar.use.is_parallel and grammar.form.is_parallel)
        is_open = self._is_between_calls or (self._may_answer and not grammar.answer)
        if is_open and (token == grammar.opener or self._has_begun_a_bare_call()):
            self._may_answer = self._is_between_calls = False
        return is_whole

    def _has_begun_a_bare_call(self) -> bool:
        grammar = self._grammar
        return not grammar.closer and bool(grammar.start.match(grammar.text_of(self._held)))

    def _release(self, call: Grammar | None) -> None:
        """What was held is text after all."""
        self._text += "".join(map(self._decode, self._held))
        self._call, self._held = call and call.copy(), []


def without_calls(constraints: Constraints, tokenizer: ChatTokenizer) -> Constraint:
    """For a model that may call nothing, though earlier calls tempt it to."""
    opener = tokenizer.added_tokens.get(call_format(tokenizer).opener)
    return Constraint() if opener is None else constraints.banning([opener])


def _refusal(name: str, error: Exception) -> InputError:
    return InputError(f"the tool {name}: {first_line(error)}")
