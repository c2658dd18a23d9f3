"""What the gateway asks of a worker. These are plain data, so that a replica can be sent them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from magus.pipeline.inputs import Turn
from magus.pipeline.trace import EventListener
from magus.profile import SearchOptions


@dataclass(frozen=True)
class CompletionRequest:
    """By the bare model. Its events are "token", and its reply has the rest of a chat choice."""

    turns: Sequence[Turn]
    max_tokens: int
    temperature: float
    top_p: float
    seed: int
    stop: Sequence[str]
    schema: dict[str, Any] | None
    num_alternatives: int | None  # None for no log-probabilities at all
    ignore_end: bool
    options: SearchOptions  # those that say how files are read
    is_tiled: bool = False  # pictures, for more detail


@dataclass(frozen=True)
class Search:
    """By the whole system. Its events are the journal's, and its reply is a `Result`."""

    text: str
    media: Sequence[Path]
    folder: Path  # for what is generated
    options: SearchOptions
    choices: Sequence[str] | None = None
    history: Sequence[Turn] = ()
    labels: Sequence[str] = ()  # the text before each of `media`, where text and media alternate
    sampling: dict[str, Any] = field(default_factory=dict)  # search settings that are no options
    schema: dict[str, Any] | None = None
    ignore_end: bool = False
    is_conversation: bool = False
    streams: bool = False


@dataclass(frozen=True)
class IndexRequest:
    path: Path


WorkerRequest = CompletionRequest | Search | IndexRequest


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
        self, order: WorkerRequest, listener: EventListener, affinity: str
    ) -> dict[str, Any]:
        """Orders of the same `affinity` are about the same media. Cancelling stops the work."""

    def gauges(self) -> dict[str, Gauges]:
        """By worker."""

    def trouble(self) -> str | None:
        """What only a new process can mend, if anything."""

    def abandon(self) -> None:
        """Undoes what the end of this process would not, even in the middle of `start`."""

    def close(self) -> None: ...
