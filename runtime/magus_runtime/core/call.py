"""A call to the model while it is in flight: its tokens, its slots, and what it wants of logits."""

import math
import os
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from magus_engines.layers.step import Indices
from magus_runtime._core import KEY_WORDS, ROOT
from magus_runtime.core.sampling import Pick
from magus_runtime.multimodal.pieces import Span

R = TypeVar("R")

_BULK_PIECES = 8
_MAX_AXES = 3  # of a position, under M-RoPE


class EncodedPrompt(NamedTuple):
    tokens: Sequence[int]
    spans: Sequence[Span] = ()
    positions: Indices | None = None  # (1 or the decoder's axes, tokens); None counts from 0
    forks: Sequence[int] = ()  # lengths of the prefixes that later calls are likely to share


@dataclass(eq=False)
class RequestUsage:
    """What the calls of one request have used. Steps are shared fairly between requests."""

    calls: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    remote: Counter[str] = field(default_factory=Counter)  # the endpoints' share of those four
    remote_calls_left: float = math.inf
    last_served: int = 0  # on the scheduler's clock
    encoded_pieces: int = 0
    has_long_prefill: bool = False

    @property
    def is_bulk(self) -> bool:
        """Such as the scan of a video or a long prompt, which gives way to short requests."""
        return self.encoded_pieces > _BULK_PIECES or self.has_long_prefill

    def add_remote(self, **counts: int) -> None:
        self.remote.update(counts)
        for name, count in counts.items():
            setattr(self, name, getattr(self, name) + count)


class Call(ABC, Generic[R]):
    """Tokens [0, num_slots) have their KV in `slots`; [num_slots, length) still need it."""

    def __init__(self, usage: RequestUsage, prompt: EncodedPrompt, max_length: int) -> None:
        self.usage = usage
        self.future: Future[R] = Future()  # never marked as running, so it can always be cancelled
        self.is_over = False  # the future is done; asking that itself takes a lock
        self.future.add_done_callback(partial(_note_end, weakref.ref(self)))
        self.spans, self.forks = prompt.spans, prompt.forks
        self.length = self.prompt_length = len(prompt.tokens)
        positions = _positions(prompt, max_length)
        # (tokens, axes). Text alone has one axis, which stands for all.
        self.positions = np.ascontiguousarray(np.broadcast_to(positions.T, (max_length, _MAX_AXES)))
        # A key is the token, then its piece's digest mixed with how far its position is off its
        # index. So calls share KV only where they agree in tokens, media and positions.
        self.keys = np.zeros((max_length, KEY_WORDS), np.int64)
        self.keys[: self.length, 0] = prompt.tokens
        for span in self.spans:
            self.keys[span.start : span.stop, 1:] = np.frombuffer(span.piece.digest, np.int64)
        self.keys[:, 1 : 1 + len(positions)] ^= (positions - np.arange(max_length)).T
        self.slots = np.empty(max_length, np.int32)
        self.num_slots = 0
        self.tip = ROOT  # the last of them
        self.num_prefilled = 0  # prompt tokens computed for this call rather than found
        self.counts_prompt = True  # of the forks of one prompt, only one does
        self.takes_drafts = False
        # Its next token is still being sampled, and its last key is a placeholder for that.
        self.is_anticipated = False

    @property
    def path(self) -> NDArray[np.int32]:
        return self.slots[: self.num_slots]

    @property
    def pending_keys(self) -> NDArray[np.int64]:
        return self.keys[self.num_slots : self.length]

    @property
    def num_pending(self) -> int:
        return self.length - self.num_slots

    @property
    def may_feed_back(self) -> bool:
        """Whether `accept` appends the token of the first pick, unless that ends the call."""
        return False

    def isolate(self) -> None:
        """Makes the first key unique, so that no KV is shared with any other call."""
        self.keys[0, 1:] = np.frombuffer(os.urandom(32), np.int64)

    def finish(self, result: R) -> None:
        self.usage.calls += 1
        if self.counts_prompt:
            self.usage.prompt_tokens += self.prompt_length
            self.usage.cached_tokens += max(0, self.prompt_length - self.num_prefilled)
        with suppress(InvalidStateError):  # cancelled meanwhile
            self.future.set_result(result)

    def fail(self, error: Exception) -> None:
        with suppress(InvalidStateError):  # it has its result, or was cancelled
            self.future.set_exception(error)

    @abstractmethod
    def picks(self) -> list[Pick]:
        """What to read from the logits of the last token."""

    @abstractmethod
    def accept(self, tokens: list[int], log_probabilities: list[float]) -> R | None:
        """Takes the outcome of `picks`. Returns the result, or appends a token and returns None."""


def _note_end(reference: weakref.ref[Call[R]], _: Future[R]) -> None:
    """Weakly, or a finished call would keep its media on the device until a collection."""
    if call := reference():
        call.is_over = True


def _positions(prompt: EncodedPrompt, length: int) -> NDArray[np.int32]:
    """Of the prompt, and of a reply, which counts on from the prompt's last token."""
    if (given := prompt.positions) is None:
        return np.arange(length, dtype=np.int32)[None]
    steps = np.arange(1, length - given.shape[1] + 1, dtype=np.int32)
    return np.hstack([given, given[:, -1:] + steps])
