"""The settings of a profile: which models run, how, and how the search behaves."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypedDict, get_args

from pydantic import BaseModel, ConfigDict, Field, HttpUrl, JsonValue, model_validator

from magus.validation import unknown, validate
from magus_engines.errors import InputError

# The agents, each of which a profile can give to a remote model.
Role = Literal[
    "planner", "perceiver", "speaker",  # cognition
    "answer", "expert", "selector", "prompter", "judger", "scorer",  # the searches
    "planning", "grounding", "perception", "caption", "reflection",  # Symphony
]  # fmt: skip

FORMAT = 1
# The section and key that name each model.
MODEL_KEYS = {
    "main": ("model", "name"),
    "retrieval": ("long_video", "retrieval"),
    **{key: ("hearing", key) for key in ("speech", "sound")},
    **{section: (section, "name") for section in ("image", "video", "audio")},
}
# The numbers that a file may give as "auto". They then follow from the model and the device.
AUTO_KEYS = {
    "model": ("image_tokens", "media_tokens", "video_frames"),
    "reading": ("pages", "text_tokens", "detail_tokens"),
    "long_video": ("frame_budget", "grade_frames", "look_frames"),
    "runtime": ("kv_pool_tokens", "recurrent_states", "step_tokens", "encoder_cache_mib"),
}


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    def replaced(self, changes: Mapping[str, Any]) -> Self:
        """With the changes that are not None, checked."""
        given = {key: value for key, value in changes.items() if value is not None}
        return validate(type(self), self.model_dump() | given)


class ModelSettings(_Section):
    name: str = Field(min_length=1)
    backend: Literal["auto", "native", "torch", "onnx", "tensorrt"]
    device: str
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8", "fp8", "int4"]
    image_tokens: int = Field(ge=1, le=16_384)  # Qwen2.5-Omni's own limit
    media_tokens: int = Field(ge=1)
    video_frames: int = Field(ge=1, le=1024)
    thinking_tokens: int = Field(0, ge=0)


class HearingSettings(_Section):
    speech: str = Field(min_length=1)
    sound: str = Field(min_length=1)
    max_s: float = Field(gt=0)


class ReadingSettings(_Section):
    pages: int = Field(ge=1, le=64)
    text_tokens: int = Field(ge=1)
    detail_tokens: int = Field(ge=1)


class LongVideoSettings(_Section):
    over_s: float = Field(ge=0)
    retrieval: str = Field(min_length=1)
    precision: Literal["auto", "fp32", "bf16", "fp16", "int8"]
    gap_s: float = Field(ge=0.2, le=60)
    frame_budget: int = Field(ge=1)
    full_scan: bool
    segment_s: Annotated[float, Field(ge=1)] | None = None
    grade_frames: int = Field(ge=1, le=1024)
    look_frames: int = Field(ge=1, le=1024)
    transcript_pages: int = Field(ge=1)
    agents: list[Literal["grounding", "perception", "caption", "reflection"]]
    max_actions: int = Field(ge=1, le=256)
    reflections: int = Field(ge=0, le=16)


class _GeneratorSettings(_Section):
    name: str = Field(min_length=1)
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    steps: int = Field(ge=1, le=1000)
    guidance: float = Field(ge=0)


class ImageSettings(_GeneratorSettings):
    width: int = Field(ge=1, le=8192)
    height: int = Field(ge=1, le=8192)
    strength: float = Field(gt=0, le=1)


class VideoSettings(_GeneratorSettings):
    width: int = Field(ge=1, le=8192)
    height: int = Field(ge=1, le=8192)
    frames: int = Field(ge=1, le=1024)
    frames_per_s: float = Field(gt=0, le=240)


class AudioSettings(_GeneratorSettings):
    duration_s: float = Field(gt=0, le=600)


class ExpertSettings(_Section):
    task: Literal["understand", "generate"] = "understand"
    modality: Literal["image", "video", "audio"] | None = None
    skill: str = Field(min_length=1)
    instruction: str = Field(min_length=1)


class SearchSettings(_Section):
    task: Literal["auto", "answer", "long-video", "image", "video", "audio"]
    plan_only: bool = False
    policy: Literal["auto", "model", "guided"]
    max_remote_calls: int = Field(ge=1)
    max_plan_steps: int = Field(ge=1, le=64)
    agreement_samples: int = Field(ge=1, le=64)
    plan_revisions: int = Field(ge=0, le=8)
    threshold: float = Field(ge=0, le=1)
    generation_threshold: float = Field(ge=0, le=1)
    beam: int = Field(ge=1, le=64)
    depth: int = Field(ge=0, le=64)
    expansion: Literal["auto", "selector", "all"]
    detail: Literal["auto", "low", "high"]
    actions: list[str] | None = None
    augmenters: bool
    advice_tokens: int = Field(ge=1)
    answer_tokens: int = Field(ge=1)
    rewrite_tokens: int = Field(ge=1)
    finding_tokens: int = Field(ge=0)
    deadline: Annotated[float, Field(ge=0)] | None = None
    temperature: float = Field(ge=0)
    top_p: float = Field(ge=0, le=1)
    seed: int
    encoding: str | None = None
    language: str | None = None
    prompt_order: Literal["media_first", "role_first"]
    closed_confidence: Literal["normalised", "raw"]


class SearchOptions(TypedDict, total=False):
    """The search settings that one question may change. None keeps the profile's value."""

    threshold: float | None
    beam: int | None
    depth: int | None
    expansion: str | None
    detail: str | None
    actions: list[str] | None
    advice_tokens: int | None
    deadline: float | None
    seed: int | None
    encoding: str | None
    language: str | None
    task: str | None
    plan_only: bool | None


class RuntimeSettings(_Section):
    memory_gib: Annotated[float, Field(gt=0)] | None = None
    max_files: int = Field(ge=0)
    max_download_gib: float = Field(ge=0)
    max_generation_s: float = Field(ge=0)
    kv_pool_tokens: int = Field(ge=1, le=2**24)
    recurrent_states: int = Field(16, ge=2, le=4096)
    step_tokens: int = Field(ge=1)
    batching: bool
    speculative_decoding: bool = True
    fused_decoder: bool = True
    cuda_graphs: bool = True
    piecewise_graphs: bool = True
    tower_graphs: bool = True
    cascade_attention: bool = True
    overlap_scheduling: bool = True
    batched_sampling: bool = True
    stream_priority: bool = True
    repack_on_device: bool = True
    prefix_cache: bool
    encoder_cache_mib: int = Field(ge=0)
    engine_cache_gib: float = Field(ge=0)
    index_cache_gib: float = Field(ge=0)

    def require_few(self, num_files: int) -> None:
        if num_files > self.max_files:
            raise InputError(
                f"{num_files} files are more than the limit of {self.max_files}; "
                "give fewer, or raise runtime.max_files"
            )


class RemoteSettings(_Section):
    base_url: str = Field(pattern=r"^https?://\S+$")
    model: str = Field(min_length=1)
    roles: Annotated[list[Role], Field(min_length=1)] | None = None
    api_key_env: Annotated[str, Field(min_length=1)] | None = None
    timeout_s: float = Field(120, gt=0)
    retries: int = Field(2, ge=0, le=10)
    logprobs: bool | None = None
    thinking_tokens: int = Field(0, ge=0)
    media: list[Literal["image", "video", "audio"]] = ["image"]
    extra_body: dict[str, JsonValue] = {}
    drop_params: list[str] = []

    @model_validator(mode="after")
    def _leaves_the_call_whole(self) -> Self:
        for name in {*self.extra_body, *self.drop_params} & {"model", "messages", "stream"}:
            raise ValueError(f"extra_body and drop_params cannot name {name}; leave it out")
        for name in self.extra_body.keys() & self.drop_params:
            raise ValueError(f"{name} is in both extra_body and drop_params; keep one")
        return self

    @model_validator(mode="after")
    def _has_a_valid_address(self) -> Self:
        try:
            HttpUrl(self.base_url)
        except ValueError:
            raise ValueError(
                f"base_url {self.base_url!r} is no URL; check its host and port"
            ) from None
        return self


class ServeSettings(_Section):
    preload: list[Literal["retrieval", "speech", "image", "video", "audio"]]
    max_running: int = Field(ge=1, le=4096)
    max_queued: int = Field(ge=0)
    max_body_mib: float = Field(gt=0)
    max_text_chars: int = Field(ge=1)
    max_tokens: int = Field(ge=1)
    max_beam: int = Field(ge=1)
    max_depth: int = Field(ge=0)
    max_upload_gib: float = Field(ge=0)
    upload_quota_gib: float = Field(ge=0)
    upload_days: float = Field(gt=0, le=36_500)
    media_roots: list[Annotated[str, Field(pattern="^[/~]")]]
    media_hosts: list[Annotated[str, Field(pattern=r"^[^/@\s]+$")]]
    keep_alive_s: float = Field(gt=0)
    drain_s: int = Field(ge=1)
    stall_s: float = Field(gt=0)


class Profile(_Section):
    format: Literal[1]
    model: ModelSettings
    hearing: HearingSettings
    reading: ReadingSettings
    long_video: LongVideoSettings
    image: ImageSettings
    video: VideoSettings
    audio: AudioSettings
    search: SearchSettings
    runtime: RuntimeSettings
    serve: ServeSettings
    experts: dict[str, ExpertSettings] = {}
    remote: dict[str, RemoteSettings] = {}
    # These two are no keys of a file.
    bundle: str | None = None  # the verified folder that it came from
    # By section, the keys given as "auto". Until the model is known they hold what they extend.
    automatic: dict[str, list[str]] = {}

    @model_validator(mode="after")
    def _each_role_has_one_model(self) -> Self:
        roles = [role for remote in self.remote.values() for role in set(remote.roles or ())]
        if len(set(roles)) < len(roles):
            raise ValueError(f"two remote models play {max(roles, key=roles.count)}; keep one")
        if len(names := [name for name, remote in self.remote.items() if not remote.roles]) > 1:
            raise ValueError(f"remote.{names[0]} and remote.{names[1]} both lack roles; one may")
        return self

    @property
    def remote_roles(self) -> dict[str, str]:
        """Each role that is remote, and the name of its endpoint."""
        listed = {role: name for name, keys in self.remote.items() for role in keys.roles or ()}
        rest = [name for name, keys in self.remote.items() if not keys.roles]
        return {role: name for name in rest for role in get_args(Role)} | listed

    @property
    def is_all_remote(self) -> bool:
        return len(self.remote_roles) == len(get_args(Role))

    @property
    def generators(self) -> dict[str, dict[str, Any]]:
        return self.model_dump(include={"image", "video", "audio"})

    def with_sections(self, **changes: Mapping[str, Any]) -> Self:
        """With these keys of each named section `replaced`, and so no longer automatic."""
        sections = {name: getattr(self, name).replaced(keys) for name, keys in changes.items()}
        automatic = {
            name: left
            for name, keys in self.automatic.items()
            if (left := [key for key in keys if changes.get(name, {}).get(key) is None])
        }
        return self.model_copy(update=sections | {"automatic": automatic})

    def as_given(self, **options: Any) -> dict[str, Any]:
        """As `model_dump`, with "auto" for each key that has no number of its own yet."""
        data = self.model_dump(**options)
        for section, keys in data.pop("automatic").items():
            data[section] |= dict.fromkeys(keys, "auto")
        return data

    def long_over_s(self, task: str) -> float:
        """A recording that lasts longer is indexed and searched."""
        return -1 if task == "long-video" else self.long_video.over_s

    def search_with(self, options: SearchOptions) -> SearchSettings:
        for name in options.keys() - SearchOptions.__annotations__.keys():
            raise InputError(unknown("option", name, list(SearchOptions.__annotations__)))
        return self.search.replaced({**options, "generation_threshold": options.get("threshold")})
