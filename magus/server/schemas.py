"""The bodies of requests. What changes nothing is let through, and what is not built is refused."""

import json
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetPydanticSchema,
    model_validator,
)
from pydantic_core import CoreSchema, from_json

from magus.pipeline.question import LETTERS
from magus.profile import SearchOptions, ServeSettings
from magus.server.errors import refused
from magus.server.json_body import SPARE_CHARS
from magus_runtime.llm.messages import Message, ToolCall
from magus_runtime.llm.tools.formats import TOOL_NAME

_MAX_FIELDS, _MAX_PARTS, MAX_MESSAGES = 128, 4096, 1024  # checking more would hold up the loop

Text = Annotated[str, Field(min_length=0)]  # with a constraint, pydantic checks that it is Unicode
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
FileId = Annotated[str, Field(pattern="^file-")]
ToolName = Annotated[str, Field(pattern=f"^{TOOL_NAME}$")]


def one_of(*supported: str) -> AfterValidator:
    """Unlike a `Literal`, it names what it refuses."""

    def check(given: str) -> str:
        if given not in supported:
            raise ValueError(f"{given!r:.80} is not supported; use {' or '.join(supported)}")
        return given

    return AfterValidator(check)


def json_object(text: str) -> str:
    """Valid Unicode, with finite numbers, and not nested so deeply that walking it would fail."""
    try:
        is_object = isinstance(from_json(text := text.strip() or "{}", allow_inf_nan=False), dict)
    except ValueError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None
    if not is_object:
        raise ValueError("it is not a JSON object")
    return text


Arguments = Annotated[Text, AfterValidator(json_object)]
FunctionType = Annotated[str, one_of("function")]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)

    ignored: ClassVar[tuple[str, ...]] = ()
    neutral: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_the_idle(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if len(data) > _MAX_FIELDS:
            raise ValueError(f"it has more than {_MAX_FIELDS} fields")
        if any(len(str(data[name])) > SPARE_CHARS for name in data.keys() & cls.ignored):
            raise ValueError(f"a field that is not used may have {SPARE_CHARS:,} characters")
        given = {k: v for k, v in data.items() if v is not None and k not in cls.ignored}
        for name in cls.neutral.keys() & given.keys():
            if given.pop(name) not in cls.neutral[name]:
                raise ValueError(f"{name} can only be {json.dumps(cls.neutral[name][0])} here")
        return given


class Link(Body):
    ignored = ("format",)
    url: Text
    detail: Literal["auto", "low", "high"] = "auto"


def _as_link(link: object) -> object:
    return {"url": link} if isinstance(link, str) else link


AnyLink = Annotated[
    Link | None, BeforeValidator(_as_link, json_schema_input_type=str | Link | None)
]


class Audio(Body):
    ignored = ("format",)  # a file is read by its content
    data: Text


class FilePart(Body):
    ignored = ("filename",)
    file_id: FileId | None = None
    file_data: Text | None = None


class ContentPart(Body):
    ignored = ("cache_control", "uuid")  # other servers' hints for their caches
    type: Literal["text", "image_url", "video_url", "audio_url", "input_audio", "file"]
    text: Text | None = None
    image_url: AnyLink = None
    video_url: AnyLink = None
    audio_url: AnyLink = None
    input_audio: Audio | None = None
    file: FilePart | None = None
    _param: str = ""

    @model_validator(mode="after")
    def _has_its_field(self) -> "ContentPart":
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"a part of this type has the field {self.type}, and no other")
        if self.file and len(self.file.model_fields_set) != 1:
            raise ValueError("a file has either file_id or file_data")
        return self

    def named(self, param: str) -> "ContentPart":
        """For a request that has it elsewhere than in a list of messages."""
        self._param = param
        return self

    @property
    def param(self) -> str:
        return self._param

    @property
    def source(self) -> str | None:
        """A URL or a file's id, unless it is text."""
        if link := self.image_url or self.video_url or self.audio_url:
            return link.url
        file = self.file or FilePart()
        if file.file_id:
            return file.file_id
        data = self.input_audio.data if self.input_audio else file.file_data
        return data if data is None or data.startswith("data:") else f"data:;base64,{data}"


def _as_parts(content: object) -> object:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Called(Body):
    ignored = ("parsed_arguments",)
    name: ToolName
    arguments: Arguments = "{}"


class _CallJson(Body):
    ignored = ("index",)
    type: FunctionType = "function"
    id: Annotated[str, Field(max_length=256)]
    function: _Called


class _MessageJson(Body):
    """Only the check of its JSON. What the routes get is a `Message`."""

    ignored = ("name", "annotations", "parsed", "cache_control", "reasoning_details", "thinking")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[ContentPart],
        BeforeValidator(_as_parts, json_schema_input_type=str | list[ContentPart]),
    ] = []
    tool_calls: list[_CallJson] = []
    tool_call_id: Text | None = None
    reasoning_content: Text = ""
    reasoning: Text | dict[str, Any] | list[Any] = ""

    def as_message(self) -> Message[ContentPart]:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only the assistant's messages have tool_calls")
        if (self.tool_call_id is None) == (self.role == "tool"):
            raise ValueError("a tool's message has a tool_call_id, and no other has")
        calls = [ToolCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls]
        thoughts = self.reasoning_content or self.reasoning
        kept = thoughts if calls and isinstance(thoughts, str) else ""  # a model goes on from those
        role = "system" if self.role == "developer" else self.role
        return Message(role, self.content, calls, self.tool_call_id, kept)


def _from_json(_: object, schema_of: GetCoreSchemaHandler) -> CoreSchema:
    return schema_of(Annotated[_MessageJson, AfterValidator(_MessageJson.as_message)])


def with_few_parts(messages: object) -> object:
    if isinstance(messages, list):
        keys = ("content", "tool_calls", "output")
        contents = [each.get(key) for each in messages if isinstance(each, dict) for key in keys]
        if sum(len(content) for content in contents if isinstance(content, list)) > _MAX_PARTS:
            raise ValueError(f"they have more than {_MAX_PARTS} parts")
    return messages


Messages = Annotated[
    list[Annotated[Message[ContentPart], GetPydanticSchema(_from_json)]],
    Field(max_length=MAX_MESSAGES),
    BeforeValidator(with_few_parts),
]


def texts_of(messages: Iterable[Message[ContentPart]]) -> Iterator[str]:
    for message in messages:
        yield from (part.text or "" for part in message.parts)
        yield from (message.thoughts, *(call.arguments for call in message.tool_calls))


class StreamOptions(Body):
    ignored = ("include_obfuscation",)
    include_usage: bool = False
    continuous_usage_stats: bool = False


class SearchFields(Body):
    """The options of `magus ask`."""

    threshold: float | None = None
    beam: int | None = None
    depth: int | None = None
    expansion: Literal["auto", "selector", "all"] | None = None
    detail: Literal["auto", "low", "high"] | None = None
    actions: Annotated[list[Text], Field(max_length=64)] | None = None
    advice_tokens: int | None = None
    deadline: float | None = None
    seed: Seed | None = None
    encoding: Text | None = None
    language: Text | None = None

    def options(self, limits: ServeSettings) -> SearchOptions:
        for name, key in (
            ("beam", "max_beam"),
            ("depth", "max_depth"),
            ("advice_tokens", "max_tokens"),
        ):
            require_within(name, getattr(self, name), limits, key)
        return cast(SearchOptions, self.model_dump(include=set(SearchOptions.__annotations__)))


class PlanFields(SearchFields):
    task: Literal["auto", "answer", "long-video", "image", "video", "audio"] | None = None
    plan_only: bool | None = None
    choices: Annotated[list[Text], Field(max_length=len(LETTERS))] | None = None
    stream: bool = False

    def require_short(self, texts: Iterable[str], limits: ServeSettings) -> None:
        num_chars = sum(map(len, [*texts, *(self.choices or ())]))
        require_within("text", num_chars, limits, "max_text_chars")


class AskBody(PlanFields):
    ignored = ("user",)
    question: Text
    media: list[Text] = Field([], max_length=_MAX_PARTS)
    history: Messages = []
    conversational: bool = False
    markdown: bool = False
    ignore_eos: bool = False


class ImageBody(SearchFields):
    ignored = ("user", "safety_identifier")
    neutral = {
        "quality": ("auto", "standard"),
        "background": ("auto", "opaque"),
        "output_format": ("png",),
        "output_compression": (100,),
        "moderation": ("auto",),
        "partial_images": (0,),
        "stream": (False,),
    }
    model: Text = "magus"
    prompt: Text
    n: int = Field(1, ge=1, le=4)
    size: Text = "auto"
    response_format: Literal["b64_json", "url"] = "b64_json"


def require_within(name: str, value: int | None, limits: ServeSettings, key: str) -> None:
    if value is not None and value > (limit := getattr(limits, key)):
        raise refused(name, f"it is more than serve.{key} ({limit})")
