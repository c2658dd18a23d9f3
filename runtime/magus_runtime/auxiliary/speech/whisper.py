"""The words in a window of sound and their times, by Whisper."""

import zlib
from collections.abc import Iterable
from itertools import compress, pairwise, starmap
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from magus_engines.errors import InputError
from magus_engines.runners.whisper import NativeWhisper, TorchWhisper, WhisperRunner
from magus_engines.storage.cache import EngineCache
from magus_engines.weights.checkpoint import CheckpointFiles
from magus_runtime.auxiliary.audio_model import AudioModel
from magus_runtime.auxiliary.fifo_lock import FifoLock
from magus_runtime.auxiliary.model_pool import ModelPool
from magus_runtime.auxiliary.speech.decoding import STATES_PER_S, GreedyDecoder, Segment
from magus_runtime.auxiliary.speech.vad import RATE_HZ, SampleRange, SpeechWindow
from magus_runtime.core.memory_budget import encoder_bytes
from magus_runtime.media.clips import Cue

# Whisper puts words to rain and music, and is sure of them. Only its first token tells them apart.
_MAX_NO_SPEECH = 0.05  # where the detector has found no voice
_MAX_COMPRESSION = 2.4  # of a text that is no loop, by Whisper's paper
_SAME_LANGUAGE_LOG_ODDS = 2.0  # a few words alone are easily taken for another language
_OTHER_LANGUAGE = 0.05  # two voices that give each other's language less are heard apart
_SURE_LANGUAGE = 0.7  # a guess from a voice's states that is less sure is often wrong
_SAMPLES_PER_STATE = RATE_HZ // STATES_PER_S
_MIN_SHARED_S = 0.5  # less is the margin around a voice
_MIN_MISSED = 2 * RATE_HZ  # of a voice that cues cover in part; they end that far off


class Heard(NamedTuple):
    cues: list[Cue]
    language: str | None
    unclear_s: list[float]  # when each voice began whose words were not made out


class CueScores(NamedTuple):
    """Under the names that Whisper's own program gives them."""

    tokens: list[int]
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float  # of its window


class _WhisperFiles(CheckpointFiles):
    setting = "hearing.speech"


def language_code(language: str) -> str:
    """Whisper's, from one such as de, de-AT or German."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

    name = language.strip().lower()
    code = TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0]
    if code not in LANGUAGES:
        raise InputError(f"unknown --language {language!r:.40}; use one such as de or German")
    return code


def language_name(code: str) -> str:
    """In English and in lower case."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    return LANGUAGES.get(code, code)


class Whisper(AudioModel):
    model_class, setting = "WhisperForConditionalGeneration", _WhisperFiles.setting

    def __init__(
        self, name: str, model_pool: ModelPool, device: torch.device, is_native: bool = False
    ) -> None:
        super().__init__(name, model_pool, device)
        self._lock, self._is_native = FifoLock(), is_native
        if is_native:
            self.backend = f"native {device} int8"

    def digest(self, cache: EngineCache) -> str:
        if (files := _WhisperFiles.local(self.name)) is None:
            self.require_room()
            files = _WhisperFiles.open(self.name)
        return files.digest(cache)

    def warm_up(self) -> None:
        self.hear(SpeechWindow(0, np.zeros(RATE_HZ, np.float32), []))

    def hear(
        self,
        window: SpeechWindow,
        language: str | None = None,
        last_language: str | None = None,
        scores: dict[Cue, CueScores] | None = None,
        prompt: str = "",
    ) -> Heard:
        """Without a `language`, in the one that is spoken. A skipped voice is tried again.

        `scores` is filled in for each cue. The model takes `prompt` for the words that came before.
        """
        cues, unclear_s = list[Cue](), list[float]()
        with self._lock.turn(), self._loaded() as runner:
            decoder = GreedyDecoder(runner)
            before = self._prompt_tokens(prompt, decoder.max_tokens // 2 - 1) if prompt else []

            def listen(part: SpeechWindow) -> tuple[list[Cue], str | None]:
                features = self._features(part)
                no_speech, spoken = _first_token(decoder, features, language, last_language)
                if not part.voiced and no_speech > _MAX_NO_SPEECH:
                    return [], last_language
                segments = decoder.segments(features, len(part.samples) / RATE_HZ, spoken, before)
                cues = self._cues(segments, part)
                if scores is not None:
                    scores.update({cue: _scored(cue, cues[cue], no_speech) for cue in cues})
                return [*cues], spoken

            for part in [window] if language else self._by_language(decoder, window):
                last_language = last_language if part.start_s == window.start_s else None
                heard, spoken = listen(part)
                last_language = spoken if heard else last_language
                for start, stop in _missed(part, heard):
                    again = part.cut(start, stop)
                    more = [] if stop - start == len(part.samples) else listen(again)[0]
                    if not more and stop - start >= _MIN_MISSED:
                        unclear_s.append(again.start_s)
                    cues += more
                cues += heard
        return Heard(sorted(cues), last_language, unclear_s)

    def _runner(self, module: Any) -> WhisperRunner:
        return NativeWhisper(module) if self._is_native else TorchWhisper(module)

    def _features(self, window: SpeechWindow) -> Tensor:
        inputs = self._processor(window.samples, sampling_rate=RATE_HZ, return_tensors="pt")
        return inputs.input_features[0]

    def _by_language(self, decoder: GreedyDecoder, window: SpeechWindow) -> list[SpeechWindow]:
        """Whisper hears a window in one language. A voice's own encoder states tell its own."""
        tokens = list(decoder.language_tokens.values())
        spans = [(start, stop) for start, stop in window.voiced if stop - start >= _MIN_MISSED]
        if len(spans) < 2 or not tokens:
            return [window]
        features = self._features(window)
        own = (slice(a // _SAMPLES_PER_STATE, b // _SAMPLES_PER_STATE) for a, b in spans)
        odds = [decoder.first_logits(features, states)[tokens].softmax(dim=0) for states in own]
        if any(starmap(_are_apart, pairwise(odds))):  # a needless cut costs words their context
            aside = GreedyDecoder(decoder.runner)  # so that the window stays encoded
            for at, span in enumerate(spans):
                if odds[at].max() < _SURE_LANGUAGE:
                    alone = aside.first_logits(self._features(window.cut(*span)))
                    odds[at] = alone[tokens].softmax(dim=0)
        cuts = compress((start for start, _ in spans[1:]), starmap(_are_apart, pairwise(odds)))
        return [window.cut(a, b) for a, b in pairwise([0, *cuts, len(window.samples)])]

    def _cues(self, segments: Iterable[Segment], window: SpeechWindow) -> dict[Cue, Segment]:
        cues, start_s, length_s = {}, window.start_s, len(window.samples) / RATE_HZ
        for segment in segments:
            from_s, to_s = segment.start_s, min(length_s, segment.end_s)
            text = self._processor.decode(
                segment.tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False
            ).strip()
            is_loop = _compression_ratio(text) > _MAX_COMPRESSION
            if from_s < to_s and any(map(str.isalnum, text)) and not is_loop:  # else it is padding
                cues[_without_pauses(Cue(start_s + from_s, start_s + to_s, text), window)] = segment
        return cues

    def _prompt_tokens(self, prompt: str, max_tokens: int) -> list[int]:
        """Of its end. No text becomes a marker or a time."""
        tokenizer, text = self._processor.tokenizer, " " + prompt.replace("<|", "< |")
        tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return [tokenizer.convert_tokens_to_ids("<|startofprev|>"), *tokens[-max_tokens:]]

    def _working_bytes(self, config: Any) -> int:
        heard, said = config.max_source_positions, config.max_target_positions
        kv_bytes = 4 * 2 * config.decoder_layers * (heard + said) * config.d_model
        return kv_bytes + encoder_bytes(heard, config.d_model, config.encoder_ffn_dim, 4)


def _first_token(
    decoder: GreedyDecoder, features: Tensor, language: str | None, last_language: str | None
) -> tuple[float, str | None]:
    """The probability of no speech, and the language, which is None if the model has only one."""
    log_odds, tokens = decoder.first_logits(features), decoder.language_tokens
    no_speech = decoder.no_speech(log_odds)
    if language and language not in (tokens or ["en"]):
        raise InputError(f"the model has no language {language!r}; change hearing.speech")
    if language or not tokens:
        return no_speech, language if tokens else None
    if last_language:
        log_odds[tokens[last_language]] += _SAME_LANGUAGE_LOG_ODDS
    return no_speech, list(tokens)[log_odds[list(tokens.values())].argmax()]


def _are_apart(odds: Tensor, others: Tensor) -> bool:
    return bool(odds[others.argmax()] * others[odds.argmax()] < _OTHER_LANGUAGE**2)


def _compression_ratio(text: str) -> float:
    return len(data := text.encode()) / len(zlib.compress(data))


def _scored(cue: Cue, segment: Segment, no_speech: float) -> CueScores:
    return CueScores(segment.tokens, segment.avg_logprob, _compression_ratio(cue.text), no_speech)


def _without_pauses(cue: Cue, window: SpeechWindow) -> Cue:
    """Whisper starts a cue where the last one ended, however long the pause between them."""
    spans_s = (
        (window.start_s + a / RATE_HZ, window.start_s + b / RATE_HZ) for a, b in window.voiced
    )
    shared_s = ((max(a, cue.start_s), min(b, cue.end_s)) for a, b in spans_s)
    inside_s = [(a, b) for a, b in shared_s if b - a > _MIN_SHARED_S] or [cue[:2]]
    return Cue(round(inside_s[0][0], 2), round(inside_s[-1][1], 2), cue.text)


def _missed(window: SpeechWindow, cues: list[Cue]) -> list[SampleRange]:
    """The voices, or their long ends, that no cue covers. Neighbours are joined."""
    covered = np.zeros(len(window.samples), bool)
    for cue in cues:
        start, stop = (max(0, round((time_s - window.start_s) * RATE_HZ)) for time_s in cue[:2])
        covered[start:stop] = True
    missed: list[SampleRange] = []
    for start, stop in window.voiced:
        if covered[start:stop].mean() > 0.3:
            start += int(np.flatnonzero(covered[start:stop])[-1])
            if stop - start < _MIN_MISSED:
                continue
        is_next = bool(missed) and not covered[missed[-1][1] : start].any() and bool(cues)
        missed.append((missed.pop()[0] if is_next else start, stop))
    return missed
