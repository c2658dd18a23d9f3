"""The kinds of call: generating text, choosing among options, and scoring given text."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from magus_runtime.core.call import Call, EncodedPrompt, RequestUsage
from magus_runtime.core.executor import Outcome
from magus_runtime.core.penalties import Penalties
from magus_runtime.core.sampling import Pick, SamplingParams
from magus_runtime.llm.constraints import Constraint, Mask
from magus_runtime.llm.messages import ChatTokenizer
from magus_runtime.llm.thoughts import Thought


@dataclass(frozen=True)
class Generation:
    text: str
    tokens: list[int]  # without the end token
    probabilities: list[float] | None  # raw: at temperature 1, before any mask
    is_complete: bool  # False if the token limit cut it off
    token_texts: Sequence[str] = ()  # one for each probability
    thoughts: str = ""  # came before the text, and have no part in the fields above

    @property
    def confidence(self) -> float | None:
        """The MAGUS paper's score: the mean of the tokens' probabilities, if they are known."""
        return None if self.probabilities is None else fmean(self.probabilities or [0.0])


class TokenCallback(NamedTuple):
    """Is told each token of the answer but the end token, on the step loop's thread."""

    # Takes the token and then the likeliest ones, and their log-probabilities. True ends the call.
    take: Callable[[list[int], list[float]], bool]
    num_alternatives: int = 0


class MinTokens(Constraint):
    """Bans the end tokens at first, unless the inner constraint allows nothing else."""

    def __init__(self, inner: Constraint, endless: Constraint, min_tokens: int) -> None:
        self._inner, self._all_but_the_end, self._left_tokens = inner, endless.mask(), min_tokens

    def mask(self) -> Mask | None:
        mask = self._inner.mask()
        if self._left_tokens <= 0 or self._all_but_the_end is None:
            return mask
        if mask is None:
            return self._all_but_the_end
        return both if (both := mask & self._all_but_the_end).any() else mask

    def advance(self, token: int) -> bool:
        self._left_tokens -= 1
        return self._inner.advance(token)


class GenerateCall(Call[Generation]):
    def __init__(
        self,
        usage: RequestUsage,
        prompt: EncodedPrompt,
        tokenizer: ChatTokenizer,
        max_tokens: int,
        constraint: Constraint,
        sampling: SamplingParams,
        on_token: TokenCallback | None = None,
        thought: Thought | None = None,
        spare_tokens: int = 0,
    ) -> None:
        """`spare_tokens` are room for the `thought`, beside the answer's `max_tokens`."""
        # The last token is never fed back, so it needs no slot.
        super().__init__(usage, prompt, len(prompt.tokens) + spare_tokens + max_tokens - 1)
        self._thought = thought
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._constraint = constraint
        self._sampling, self._on_token = sampling, on_token
        self._alternatives = [
            Pick(rank=i) for i in range(on_token.num_alternatives if on_token else 0)
        ]
        self._penalties = None
        if sampling.has_penalties:
            given = self.keys[: self.length, 0]
            self._penalties = Penalties(sampling, given, spare_tokens + max_tokens)
        self._seeds = random.Random(sampling.seed)
        self._tokens: list[int] = []
        self._probabilities: list[float] = []

    @property
    def may_feed_back(self) -> bool:
        return self.length < len(self.keys)

    def picks(self) -> list[Pick]:
        thought = None if self._tokens else self._thought
        if thought and thought.forced:
            return [Pick(given=thought.forced[0])]
        mask = thought.mask(self._constraint) if thought else self._constraint.mask()
        table = self._penalties.table if self._penalties else None
        return [self._sampling.pick(self._seeds.getrandbits(63), mask, table), *self._alternatives]

    def accept(self, tokens: list[int], log_probabilities: list[float]) -> Generation | None:
        token, is_complete = tokens[0], False
        if token in self._tokenizer.end_tokens:
            return self._result(is_complete=True)
        self.usage.generated_tokens += 1
        if self._penalties:
            self._penalties.add(token)
        if self._tokens or not (self._thought and self._thought.take(token)):
            self._tokens.append(token)
            self._probabilities.append(min(1.0, math.exp(log_probabilities[0])))
            is_complete = self._constraint.advance(token)
            if self._on_token and self._on_token.take(tokens, log_probabilities):
                is_complete = True
        if is_complete or len(self._tokens) == self._max_tokens or not self.may_feed_back:
            return self._result(is_complete)
        self.keys[self.length, 0] = token
        self.length += 1
        return None

    def _result(self, is_complete: bool) -> Generation:
        text, thoughts = self._tokenizer.decode(self._tokens), self._thought and self._thought.text
        return Generation(text, self._tokens, self._probabilities, is_complete, (), thoughts or "")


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


class ScoreCall(Call[list[Outcome]]):
    """Gives each token but the first with the likeliest in its place, and their log-probabilities.

    It takes a step for each, because a prefill has logits only for its last token.
    """

    def __init__(self, usage: RequestUsage, tokens: Sequence[int], num_alternatives: int) -> None:
        super().__init__(usage, EncodedPrompt(tokens[:1]), len(tokens) - 1)
        self._tokens, self._outcomes = tokens, list[Outcome]()
        self._alternatives = [Pick(rank=i) for i in range(num_alternatives)]

    @property
    def may_feed_back(self) -> bool:
        return self.length < len(self.keys)

    def picks(self) -> list[Pick]:
        return [Pick(given=self._tokens[self.length]), *self._alternatives]

    def accept(self, tokens: list[int], log_probabilities: list[float]) -> list[Outcome] | None:
        self._outcomes.append((tokens, log_probabilities))
        if not self.may_feed_back:
            return self._outcomes
        self.keys[self.length, 0] = tokens[0]
        self.length += 1
        return None
