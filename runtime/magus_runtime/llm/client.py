"""What an agent sees of the model that plays it, local or remote."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol

from magus_engines.errors import InputError, MagusError

if TYPE_CHECKING:  # reading a profile takes `Role`, and should not take torch
    from magus_runtime.llm.calls import Choice, Generation
    from magus_runtime.llm.messages import Prompt

Role = Literal[
    "planner", "perceiver", "speaker",  # cognition
    "answer", "expert", "selector", "prompter", "judger", "scorer",  # the searches
    "planning", "grounding", "perception", "caption", "reflection",  # Symphony
]  # fmt: skip

# Is told the text of each token, on another thread, and ends the reply by returning True. A remote
# model's reply arrives whole, so there it is never called.
TextCallback = Callable[[str], bool]


class PromptTooLongError(InputError):
    """The call could never run, however long it waited."""


class RemoteError(MagusError):
    """An endpoint failed, after its retries."""


class NoChoiceError(RemoteError):
    """An endpoint's reply named no option."""


class ModelClient(Protocol):
    async def generate(
        self,
        prompt: Prompt,
        max_tokens: int,
        schema: Mapping[str, Any] | None = None,
        *,
        temperature: float = 0.0,
        top_p: float = 1.0,
        seed: int = 0,
        until: str = "",
        watch: TextCallback | None = None,
    ) -> Generation: ...

    async def choose(self, prompt: Prompt, options: Sequence[str]) -> Choice: ...
