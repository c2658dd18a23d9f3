"""Whisper's greedy decoding, from a spectrogram to timed segments of tokens.

A text alternates between times and words: <0.00> words <2.40><2.40> words <5.00>. Decoding never
falls back on sampling, which would give another text each time.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from magus_engines.runners.whisper import Extend, WhisperRunner
from magus_runtime.concurrency import check_cancelled

STATES_PER_S = 50  # of the encoder. Each has a token for its time.
_FRAMES_PER_STATE = 2
_NO_SPEECH, _MIN_LOGPROB = 0.6, -1.0  # the thresholds of Whisper's paper


class Segment(NamedTuple):
    start_s: float
    end_s: float
    tokens: list[int]
    avg_logprob: float


class GreedyDecoder:
    """Keeps the encoding of the last spectrogram, since its language is asked before its words."""

    def __init__(self, runner: WhisperRunner) -> None:
        self.runner, config = runner, runner.generation_config
        self._config, self._first_time = config, config.no_timestamps_token_id + 1
        self._never = torch.tensor([*(config.suppress_tokens or ()), config.no_timestamps_token_id])
        languages = getattr(config, "lang_to_id", {})  # none if the model knows only English
        self.language_tokens = {name.strip("<|>"): token for name, token in languages.items()}
        self.max_tokens: int = runner.config.max_target_positions
        self._last: tuple[Tensor, Tensor] | None = None

    def first_logits(self, features: Tensor, states: slice = slice(None)) -> Tensor:
        """They tell the language, and whether anyone speaks."""
        return self._start(features, states)([self._config.decoder_start_token_id])

    def no_speech(self, first_logits: Tensor) -> float:
        return float(first_logits.softmax(dim=0)[self._config.no_timestamps_token_id - 1])

    def segments(
        self, features: Tensor, length_s: float, language: str | None, prompt: Sequence[int] = ()
    ) -> Iterator[Segment]:
        """Where the model leaves a segment open, it listens again from the end of the last one."""
        opening, first_state = [*prompt, self._config.decoder_start_token_id], 0
        if language:
            opening += self.language_tokens[language], self._config.task_to_id["transcribe"]
        while first_state < length_s * STATES_PER_S:
            skipped = first_state * _FRAMES_PER_STATE
            rest = F.pad(features[:, skipped:], (0, skipped))
            tokens, logprobs = self._generate(self._start(rest), opening)
            if fmean(logprobs) < _MIN_LOGPROB and (
                self.no_speech(self.first_logits(rest)) > _NO_SPEECH
            ):
                return
            if tokens[-1] == self._config.eos_token_id:
                tokens.pop()
            times = [token - self._first_time for token in tokens]  # negative for words
            cuts = [at for at in range(1, len(times)) if min(times[at - 1 : at + 1]) >= 0]
            is_open = bool(cuts) and not times[-2] < 0 <= times[-1]
            for first, stop in pairwise([0, *cuts] if is_open else [0, *cuts, len(tokens)]):
                start, end = times[first] if cuts else 0, max(times[first:stop])
                yield Segment(
                    (first_state + start) / STATES_PER_S,
                    (first_state + end) / STATES_PER_S if end > times[first] else length_s,
                    tokens[first:stop],
                    fmean(logprobs[first:stop]),
                )
            if not is_open:
                return
            first_state += times[cuts[-1] - 1]

    def _start(self, features: Tensor, states: slice = slice(None)) -> Extend:
        if not (self._last and torch.equal(self._last[0], features)):
            check_cancelled()
            self._last = None  # or two would be in memory
            self._last = features, self.runner.encode(features)
        return self.runner.decoder(self._last[1], states)

    def _generate(self, extend: Extend, opening: list[int]) -> tuple[list[int], list[float]]:
        """The tokens, and the log-probability of each among those that were allowed."""
        tokens, logprobs = list[int](), list[float]()
        for _ in range(self.max_tokens - len(opening)):
            logits = extend(tokens[-1:] or opening)
            self._forbid(logits, tokens)
            tokens.append(int(logits.numpy().argmax()))  # torch's takes ten times as long
            logprobs.append(float(logits.log_softmax(dim=0)[tokens[-1]]))
            if tokens[-1] == self._config.eos_token_id:
                break
        return tokens, logprobs

    def _forbid(self, logits: Tensor, tokens: list[int]) -> None:
        """In place, what may not follow `tokens`."""
        logits[self._never] = -math.inf
        words, times = logits[: self._first_time], logits[self._first_time :]
        given = [token - self._first_time for token in tokens if token >= self._first_time]
        if not tokens:
            words.fill_(-math.inf)
            if (latest := getattr(self._config, "max_initial_timestamp_index", None)) is not None:
                times[latest + 1 :] = -math.inf
        elif tokens[-1] < self._first_time:  # within a segment, which takes some time
            times[: given[-1] + 1] = -math.inf
        elif len(tokens) == 1 or tokens[-2] >= self._first_time:  # at its start
            times.fill_(-math.inf)
        else:  # after its end come the next one's start, or the text's end
            words[: self._config.eos_token_id] = times[: given[-1]] = -math.inf
        if times.logsumexp(dim=0) > words.max():  # many neighbouring times share the probability
            words.fill_(-math.inf)
