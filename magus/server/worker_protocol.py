"""What the gateway asks of a worker. These are plain data, so that a replica can be sent them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from magus.pipeline.inputs import InputMessage
from magus.pipeline.request import AskRequest
from magus.pipeline.trace import EventListener
from magus.profile import SearchOptions, SearchSettings
from magus_runtime.core.sampling import SamplingParams
from magus_runtime.llm.tools.reader import ToolUse


@dataclass(frozen=True)
class CompletionRequest:
    """By the bare model, which writes `n` choices for each prompt.

    Its events have a choice's `index`. They are "echo", "thought", "token" and at last "choice".
    """

    messages: Sequence[InputMessage]
    settings: SearchSettings  # for how files are read
    max_tokens: int
    sampling: SamplingParams
    stop: Sequence[str]
    schema: dict[str, Any] | None
    num_alternatives: int | None  # None for no log-probabilities at all
    ignore_eos: bool
    thinking_tokens: int | None = None  # in place of the profile's
    n: int = 1
    raw_prompts: Sequence[str | Sequence[int]] = ()  # in place of `messages`
    echo: bool = False  # of a raw prompt
    tool_use: ToolUse | None = None


@dataclass(frozen=True)
class IndexRequest:
    """Its events are "progress"."""

    path: Path


@dataclass(frozen=True)
class TranscriptRequest:
    path: Path
    cues: slice
    options: SearchOptions  # for how files are read


@dataclass(frozen=True)
class FindRequest:
    """Its events are "progress"."""

    query: str | None
    like: Path | None  # a picture, in place of the query
    paths: list[Path]
    sources: Sequence[str]
    top: int
    options: SearchOptions  # for how files are read


@dataclass(frozen=True)
class TranscriptionRequest:
    """Of a file's speech alone. Its events are "cue"."""

    path: Path
    name: str  # as the client knows it
    language: str | None
    prompt: str


@dataclass(frozen=True)
class EmbeddingRequest:
    inputs: Sequence[str | Path]  # texts and pictures
    dimensions: int | None  # that the client expects


AuxiliaryRequest = TranscriptionRequest | EmbeddingRequest
LibraryRequest = IndexRequest | TranscriptRequest | FindRequest
WorkerRequest = CompletionRequest | AskRequest | LibraryRequest | AuxiliaryRequest


class Gauges(NamedTuple):
    steps_by_size: dict[int, int]
    running_calls: int
    waiting_calls: int
    pinned_tokens: int
    pool_tokens: int
    preemptions: int
    encoded_pieces: int


class Backend(Protocol):
    size: int  # in workers

    async def start(self) -> None:
        """Returns once the models are loaded and warm."""

    async def run(
        self, request: WorkerRequest, listener: EventListener, affinity: str
    ) -> dict[str, Any]:
        """Requests of the same `affinity` are about the same media. Cancelling stops the work."""

    def gauges(self) -> dict[str, Gauges]:
        """By worker."""

    def trouble(self) -> str | None:
        """What only a new process can mend, if anything."""

    def abandon(self) -> None:
        """Undoes what the end of this process would not, even in the middle of `start`."""

    def close(self) -> None: ...
