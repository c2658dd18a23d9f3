"""The one request that the CLI, Python, batch, eval and the server all send down."""

import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from magus.pipeline.inputs import InputMessage
from magus.pipeline.outputs import Outputs
from magus.profile import SearchSettings
from magus_engines.errors import InputError
from magus_runtime.llm.local import LocalModel, ModelSession
from magus_runtime.media import MediaPath

Confirm = Callable[[str], Awaitable[bool]]
# How far the work goes. The first two are the paper's baselines: one sample, which is not judged.
Effort = Literal["given", "extended", "searched"]


@dataclass(frozen=True)
class AskRequest:
    """Plain data, so that it can be sent to a replica."""

    text: str
    settings: SearchSettings
    media: Sequence[MediaPath] = ()
    choices: Sequence[str] | None = None
    outputs: Outputs = field(default_factory=Outputs)
    streams: bool = False  # an answer that is final as it is written is announced in tokens
    # Of a chat.
    history: Sequence[InputMessage] = ()
    labels: Sequence[str] = ()  # the text before each of `media`, where text and media alternate
    is_conversation: bool = False  # so "Is it red?" gets more than a yes or a no
    schema: dict[str, Any] | None = None  # that the reply must fit
    thinking_tokens: int | None = None  # in place of the profile's
    # Of a benchmark.
    ignore_eos: bool = False
    effort: Effort = "searched"
    is_bare: bool = False  # the text is a generator's prompt and no request, so it gets no reply
    assumed_kinds: Sequence[str] = ()  # of inputs that are planned for, and not given


@dataclass(frozen=True)
class RequestHooks:
    """How a caller in this process follows a request."""

    on_event: Callable[[str, dict[str, Any], ModelSession], None] = lambda name, fields, _: None
    on_saved: Callable[[Path], object] = lambda path: None
    confirm: Confirm | None = None  # asked before a step passes a limit
    new_session: Callable[[LocalModel, bool], ModelSession] = ModelSession


NO_HOOKS = RequestHooks()


def as_paths(media: object) -> list[MediaPath]:
    """From one path, several or None."""
    if isinstance(media, Iterable) and not isinstance(media, str | bytes):
        paths = list(media)
    else:
        paths = [] if media is None else [media]
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"a path cannot be {type(path).__name__}; name a file or a folder")
    return [os.path.expanduser(path) for path in paths]
