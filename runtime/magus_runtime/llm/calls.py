"""A call to the model while it is in flight: its tokens, its slots, and what it wants of logits."""

import math
import os
import random
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from magus_kernels.picks import NO_TOKEN
from magus_runtime._core import KEY_WORDS, ROOT
from magus_runtime.llm.constraints import Constraint
from magus_runtime.llm.messages import ChatTokenizer, EncodedPrompt

R = TypeVar("R")

_BULK_PIECES = 8
_MAX_AXES = 3  # of a position, under M-RoPE


@dataclass(eq=False)
class RequestUsage:
    """What the calls of one request have used. Steps are shared fairly between accounts."""

    calls: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0
    last_served: int = 0  # on the scheduler's clock
    encoded_pieces: int = 0
    has_long_prefill: bool = False

    @property
    def is_bulk(self) -> bool:
        """Such as the scan of a video or a long prompt, which gives way to short requests."""
        return self.encoded_pieces > _BULK_PIECES or self.has_long_prefill


class Pick(NamedTuple):
    """One entry of `magus_kernels.confidence.Picks`."""

    given: int = NO_TOKEN
    temperature: float = 0.0
    seed: int = 0
    mask: NDArray[np.int32] | None = None
    top_p: float = 1.0
    rank: int | None = None  # in place of `given`: the token with that many likelier ones


class Call(ABC, Generic[R]):
    """Tokens [0, num_slots) have their KV in `slots`; [num_slots, length) still need it."""

    def __init__(self, usage: RequestUsage, prompt: EncodedPrompt, max_length: int) -> None:
        self.usage = usage
        self.future: Future[R] = Future()  # never marked as running, so it can always be cancelled
        self.is_over = False  # the future is done; asking that itself takes a lock
        self.future.add_done_callback(partial(_note_end, weakref.ref(self)))
        self.spans = prompt.spans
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


@dataclass(frozen=True)
class Generation:
    text: str
    tokens: list[int]  # without the end token
    probabilities: list[float] | None  # raw: at temperature 1, before any mask
    is_complete: bool  # False if the token limit cut it off
    token_texts: Sequence[str] = ()  # one for each probability

    @property
    def confidence(self) -> float | None:
        """The MAGUS paper's score: the mean of the tokens' probabilities, if they are known."""
        return None if self.probabilities is None else fmean(self.probabilities or [0.0])


class TokenCallback(NamedTuple):
    """Is told each token but the end token, on the step loop's thread."""

    # Takes the token and then the likeliest ones, and their log-probabilities. True ends the call.
    take: Callable[[list[int], list[float]], bool]
    num_alternatives: int = 0


class GenerateCall(Call[Generation]):
    def __init__(
        self,
        usage: RequestUsage,
        prompt: EncodedPrompt,
        tokenizer: ChatTokenizer,
        max_tokens: int,
        constraint: Constraint,
        temperature: float,
        seed: int,
        top_p: float = 1.0,
        tap: TokenCallback | None = None,
    ) -> None:
        # The last token is never fed back, so it needs no slot.
        super().__init__(usage, prompt, len(prompt.tokens) + max_tokens - 1)
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._constraint = constraint
        self._temperature, self._top_p, self._tap = temperature, top_p, tap
        self._alternatives = [Pick(rank=i) for i in range(tap.num_alternatives if tap else 0)]
        self._seeds = random.Random(seed)
        self._tokens: list[int] = []
        self._probabilities: list[float] = []

    @property
    def may_feed_back(self) -> bool:
        return self.length < len(self.keys)

    def picks(self) -> list[Pick]:
        seed = self._seeds.getrandbits(63)
        picked = Pick(NO_TOKEN, self._temperature, seed, self._constraint.mask(), self._top_p)
        return [picked, *self._alternatives]

    def accept(self, tokens: list[int], log_probabilities: list[float]) -> Generation | None:
        token, log_probability = tokens[0], log_probabilities[0]
        if token in self._tokenizer.end_tokens:
            return self._result(is_complete=True)
        self._tokens.append(token)
        self._probabilities.append(min(1.0, math.exp(log_probability)))
        self.usage.generated_tokens += 1
        is_complete = self._constraint.advance(token)
        if self._tap and self._tap.take(tokens, log_probabilities):
            is_complete = True
        if is_complete or len(self._tokens) == self._max_tokens:
            return self._result(is_complete)
        self.keys[self.length, 0] = token
        self.length += 1
        return None

    def _result(self, is_complete: bool) -> Generation:
        text = self._tokenizer.decode(self._tokens)
        return Generation(text, self._tokens, self._probabilities, is_complete)


@dataclass(frozen=True)
class Choice:
    probabilities: list[float]  # of each option, summed over its spellings; they add up to 1
    raw_probabilities: list[float]  # of each option's likeliest spelling, among all tokens
    is_scored: bool = True  # False if they only say which option a remote model wrote

    @property
    def ranking(self) -> list[int]:
        """The options from best to worst, ties going to the earlier."""
        return sorted(range(len(self.probabilities)), key=lambda i: -self.probabilities[i])


class ChooseCall(Call[Choice]):
    def __init__(
        self, usage: RequestUsage, prompt: EncodedPrompt, spellings: list[list[int]]
    ) -> None:
        super().__init__(usage, prompt, len(prompt.tokens))
        self._spellings = spellings  # for each option, the tokens that mean it

    def picks(self) -> list[Pick]:
        return [Pick(given=token) for tokens in self._spellings for token in tokens]

    def accept(self, tokens: list[int], log_probabilities: list[float]) -> Choice:
        by_token = dict(zip(tokens, log_probabilities, strict=True))
        by_option = [[by_token[token] for token in option] for option in self._spellings]
        peak = max(log_probabilities)
        masses = [sum(math.exp(value - peak) for value in option) for option in by_option]
        return Choice(
            [mass / sum(masses) for mass in masses],
            [min(1.0, math.exp(max(option))) for option in by_option],
        )
