"""The body of a request to /v1/responses, and the chat completion that it amounts to."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from magus.server.chat_body import (
    MAX_TOOLS,
    ChatBody,
    ChatTool,
    Effort,
    Function,
    JsonSchema,
    ReplyFields,
    ResponseFormat,
    Schema,
)
from magus.server.errors import refused
from magus.server.schemas import (
    MAX_MESSAGES,
    Arguments,
    Body,
    ContentPart,
    FileId,
    FunctionType,
    Text,
    ToolName,
    one_of,
    with_few_parts,
)
from magus_runtime.llm.messages import Message, ToolCall

_LOGPROBS = "message.output_text.logprobs"
_STATEFUL = ("previous_response_id", "conversation", "prompt", "background", "store")
_SOURCES = ("text", "image_url", "file_id", "file_url", "file_data")
_PARTS = {  # the fields of which each has one
    **dict.fromkeys(("input_text", "output_text", "reasoning_text"), ("text",)),
    "input_image": ("image_url", "file_id"),
    "input_file": ("file_id", "file_url", "file_data"),
}
_ITEMS = {  # the fields that each needs
    "message": ("role", "content"),
    "reasoning": (),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
}


class _Part(Body):
    ignored = ("annotations", "logprobs", "parsed", "filename", "prompt_cache_breakpoint")
    type: Annotated[str, one_of(*_PARTS)]
    text: Text | None = None
    image_url: Text | None = None
    file_id: FileId | None = None
    file_url: Text | None = None
    file_data: Text | None = None
    detail: Literal["auto", "low", "high", "original"] = "auto"

    @model_validator(mode="after")
    def _has_one_source(self) -> "_Part":
        given = self.model_fields_set.intersection(_SOURCES)
        if len(given) != 1 or given.isdisjoint(_PARTS[self.type]):
            raise ValueError(f"a part of this type has {' or '.join(_PARTS[self.type])}")
        return self

    def as_chat(self, param: str) -> ContentPart:
        if self.text is not None:
            return ContentPart(type="text", text=self.text)
        # A file is read by its content, so the type of its link does not matter.
        detail = "high" if self.detail == "original" else self.detail
        link = {"url": self.image_url or self.file_url or self.file_id or "", "detail": detail}
        fields: dict[str, Any] = {"type": "image_url", "image_url": link}
        if self.file_data is not None:
            fields = {"type": "file", "file": {"file_data": self.file_data}}
        return ContentPart(**fields).named(param)


def _as_parts(content: object) -> object:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


_Parts = Annotated[
    list[_Part], BeforeValidator(_as_parts, json_schema_input_type=str | list[_Part])
]


class _Item(Body):
    ignored = ("id", "status", "phase", "summary", "encrypted_content", "parsed_arguments")
    type: Annotated[str, one_of(*_ITEMS)] = "message"
    role: Literal["system", "developer", "user", "assistant"] = "assistant"
    content: _Parts = []
    call_id: Text = ""
    name: ToolName = ""
    arguments: Arguments = ""
    output: _Parts = []

    @model_validator(mode="after")
    def _has_its_fields(self) -> "_Item":
        if not self.model_fields_set.issuperset(needed := _ITEMS[self.type]):
            raise ValueError(f"an item of the type {self.type} needs {', '.join(needed)}")
        return self

    def as_message(self, param: str) -> Message[ContentPart]:
        if self.type == "function_call":
            return Message("assistant", [], [ToolCall(self.call_id, self.name, self.arguments)])
        if self.type == "reasoning":
            return Message("assistant", [], thoughts="".join(p.text or "" for p in self.content))
        key, given = (
            ("content", self.content) if self.type == "message" else ("output", self.output)
        )
        parts = [part.as_chat(f"{param}.{key}.{index}") for index, part in enumerate(given)]
        if self.type == "function_call_output":
            return Message("tool", parts, tool_call_id=self.call_id)
        return Message("system" if self.role == "developer" else self.role, parts)


def _as_items(given: object) -> object:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class _Typed(Body):
    type: FunctionType


class _Tool(Function, _Typed):
    """Its type is checked first, so that a built-in tool is refused for that."""

    neutral = {"defer_loading": (False,)}


class _Format(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Text | None = None
    description: Text | None = None
    strict: bool | None = None  # it always is
    definition: Schema | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _has_its_schema(self) -> "_Format":
        if self.type == "json_schema" and self.definition is None:
            raise ValueError("it has no schema")
        return self


class _TextOptions(Body):
    neutral = {"verbosity": ("medium",)}
    format: _Format = _Format()


class _Reasoning(Body):
    ignored = ("summary", "generate_summary")  # the reply has the thoughts themselves
    neutral = {"context": ("auto", "current_turn"), "mode": ("standard",)}
    effort: Effort | None = None


class ResponsesBody(ReplyFields):
    ignored = (*ReplyFields.ignored, "stream_options", "max_tool_calls")  # of built-in tools
    neutral = ReplyFields.neutral | {"n": (1,), "background": (False,), "truncation": ("disabled",)}
    input: Annotated[
        list[_Item],
        Field(min_length=1, max_length=MAX_MESSAGES),
        BeforeValidator(with_few_parts),
        BeforeValidator(_as_items, json_schema_input_type=str | list[_Item]),
    ]
    instructions: Text | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: list[_Tool] = Field([], max_length=MAX_TOOLS)
    text: _TextOptions = _TextOptions()
    reasoning: _Reasoning = _Reasoning()
    include: list[Annotated[str, one_of(_LOGPROBS, "reasoning.encrypted_content")]] = Field(
        [], max_length=16
    )
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] = (
        Field({}, max_length=16)
    )

    @model_validator(mode="before")
    @classmethod
    def _needs_no_state(cls, data: Any) -> Any:
        for name in (name for name in _STATEFUL if isinstance(data, dict) and data.get(name)):
            raise refused(name, "this server stores no responses; send all earlier items as input")
        return data

    def as_chat(self) -> ChatBody:
        shared = self.model_fields_set & ReplyFields.model_fields.keys()
        wanted = self.text.format
        schema = JsonSchema.model_construct(definition=wanted.definition)
        own: dict[str, Any] = {
            "messages": self._messages(),
            "max_tokens": self.max_output_tokens,
            "logprobs": _LOGPROBS in self.include or self.top_logprobs > 0,
            "response_format": ResponseFormat.model_construct(type=wanted.type, json_schema=schema),
            "reasoning_effort": self.reasoning.effort or self.reasoning_effort,
            "tools": [ChatTool.model_construct(function=tool) for tool in self.tools],
        }
        return ChatBody.model_construct(**{name: getattr(self, name) for name in shared} | own)

    def _messages(self) -> list[Message[ContentPart]]:
        """The items of one response become one message again."""
        messages: list[Message[ContentPart]] = []
        if self.instructions:
            messages.append(Message("system", [ContentPart(type="text", text=self.instructions)]))
        for index, item in enumerate(self.input):
            new = item.as_message(f"input.{index}")
            if messages and messages[-1].role == new.role == "assistant":
                last = messages.pop()
                calls, thoughts = [*last.tool_calls, *new.tool_calls], last.thoughts + new.thoughts
                new = Message("assistant", [*last.parts, *new.parts], calls, thoughts=thoughts)
            messages.append(new)
        return [each if each.tool_calls else replace(each, thoughts="") for each in messages]
