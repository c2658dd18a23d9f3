"""The body of a chat completion, to which that of a response is translated."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from magus.profile import Profile
from magus.server.errors import refused
from magus.server.sampling_fields import NEUTRAL, SamplingFields
from magus.server.schemas import (
    Body,
    ContentPart,
    FunctionType,
    Messages,
    PlanFields,
    StreamOptions,
    Text,
    ToolName,
    json_object,
    texts_of,
)
from magus_runtime.llm.messages import Tool
from magus_runtime.llm.tools.reader import ToolUse

MAX_TOOLS = 1024  # checking more would hold up the loop
_MAX_SCHEMA_CHARS = 32_000
# For each `reasoning_effort`. The greater ones get all that the server allows.
_EFFORT_TOKENS = {"none": 0, "minimal": 128, "low": 512, "medium": 2048}

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh"]


def _small(schema: dict[str, Any]) -> dict[str, Any]:
    if len(text := json.dumps(schema)) > _MAX_SCHEMA_CHARS:
        raise ValueError(f"a schema may have {_MAX_SCHEMA_CHARS:,} characters")
    json_object(text)
    return schema


Schema = Annotated[dict[str, Any], AfterValidator(_small)]


class JsonSchema(Body):
    ignored = ("name", "description", "strict")  # it always is strict
    definition: Schema = Field({}, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def wanted(self) -> dict[str, Any] | None:
        if self.type != "json_schema":
            return None if self.type == "text" else {"type": "object"}
        if self.json_schema is None:
            raise refused("response_format.json_schema", "it is missing")
        return self.json_schema.definition


class Function(Body):
    name: ToolName
    description: Text = ""
    parameters: Schema = {}
    strict: bool = False

    @model_validator(mode="after")
    def _takes_an_object(self) -> "Function":
        if self.parameters.get("type", "object") != "object":
            raise ValueError('its parameters must have the type "object"')
        return self

    def as_tool(self) -> Tool:
        parameters = self.parameters or {"type": "object", "properties": {}}
        return Tool(self.name, self.description, parameters, self.strict)


class ChatTool(Body):
    ignored = ("cache_control",)
    type: FunctionType
    function: Function


class ToolChoice(Body):
    mode: Literal["none", "auto", "required"] = "auto"
    names: Annotated[list[Text], Field(max_length=MAX_TOOLS)] | None = None  # None allows all
    is_single: bool = False


def _as_choice(choice: Any) -> object:
    """From the spellings of both chat completions and responses."""
    if isinstance(choice, str):
        return {"mode": choice}
    try:
        if choice["type"] == "function":
            name = choice.get("function", choice)["name"]
            return {"mode": "required", "names": [name], "is_single": True}
        allowed = {"allowed_tools": choice.get("allowed_tools", choice)}[choice["type"]]
        names = [tool.get("function", tool)["name"] for tool in allowed["tools"]]
        return {"mode": allowed["mode"], "names": names}
    except (LookupError, TypeError, AttributeError):
        raise ValueError("give none, auto, required, a function, or allowed_tools") from None


class TemplateOptions(Body):
    enable_thinking: bool | None = None


class ReplyFields(PlanFields, SamplingFields):
    """What chat completions and responses spell alike."""

    ignored: ClassVar[tuple[str, ...]] = (
        *("user", "safety_identifier", "service_tier", "cache_prompt"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )
    neutral = NEUTRAL | {"store": (False,)}
    model: Text
    top_logprobs: int = Field(0, ge=0, le=20)
    reasoning_effort: Effort | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    thinking_token_budget: Annotated[int, Field(ge=0)] | None = None
    tool_choice: Annotated[
        ToolChoice, BeforeValidator(_as_choice, json_schema_input_type=str | dict[str, Any])
    ] = ToolChoice.model_construct()
    parallel_tool_calls: bool = True

    def thinking_tokens(self, profile: Profile) -> int | None:
        """None leaves it to the profile. Of several fields, the most sparing counts."""
        own, is_on = profile.model.thinking_tokens, self.chat_template_kwargs.enable_thinking
        limit = max(own, profile.serve.max_tokens)
        effort = self.reasoning_effort and _EFFORT_TOKENS.get(self.reasoning_effort, limit)
        given = effort, self.thinking_token_budget, 0 if is_on is False else None
        if budgets := [budget for budget in given if budget is not None]:
            return min(limit, *budgets)
        return own or limit if is_on else None


def _demands_no_call(choice: object) -> object:
    if choice not in ("none", "auto"):
        raise ValueError("the deprecated functions are not called; use tools and tool_choice")
    return choice


class ChatBody(ReplyFields):
    ignored = (*ReplyFields.ignored, "metadata", "prediction")
    neutral = ReplyFields.neutral | {
        "modalities": (["text"],),
        "verbosity": ("medium",),
        # Those of vLLM.
        "add_generation_prompt": (True,),
        **dict.fromkeys(("echo", "continue_final_message"), (False,)),
    }
    messages: Messages = Field(min_length=1)
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool = False
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: list[ChatTool] = Field([], max_length=MAX_TOOLS)
    functions: list[dict[str, Any]] = Field([], max_length=MAX_TOOLS)
    function_call: Annotated[Literal["none", "auto"], BeforeValidator(_demands_no_call)] = "auto"

    @property
    def token_ceiling(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens

    @property
    def parts(self) -> list[ContentPart]:
        return [part for message in self.messages for part in message.parts]

    @property
    def wanted_detail(self) -> str | None:
        """The request's, or else the most that any of its images asks for."""
        asked = {part.image_url.detail for part in self.parts if part.image_url}
        return self.detail or ("high" if "high" in asked else "low" if asked == {"low"} else None)

    def texts(self) -> Iterator[str]:
        """All that the model may be shown."""
        yield from texts_of(self.messages)
        if self.model == "magus-base":
            yield from (json.dumps(t.function.as_tool(), ensure_ascii=False) for t in self.tools)

    def tool_use(self) -> ToolUse | None:
        choice, tools = self.tool_choice, [tool.function.as_tool() for tool in self.tools]
        by_name = {tool.name: tool for tool in tools}
        if len(by_name) < len(self.tools):
            raise refused("tools", "two of them have the same name")
        names = by_name if choice.names is None else dict.fromkeys(choice.names)
        for name in (name for name in names if name not in by_name):
            raise refused("tool_choice", f"{name!r:.80} is not among the tools")
        if choice.mode == "required" and not names:
            raise refused("tool_choice", "it demands a call, but there are no tools")
        if choice.mode == "none" or not names:
            return ToolUse((), ()) if self.tools else None
        is_parallel = self.parallel_tool_calls and not choice.is_single
        allowed = [by_name[name] for name in names]
        return ToolUse(tools, allowed, choice.mode == "required", is_parallel)
