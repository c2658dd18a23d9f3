"""The words in a window of sound and their times, by Whisper."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from magus_engines.errors import InputError
from magus_engines.storage.cache import EngineCache
from magus_engines.weights.checkpoint import CheckpointFiles
from magus_runtime.auxiliary.audio_model import AudioModel
from magus_runtime.auxiliary.fifo_lock import FifoLock
from magus_runtime.auxiliary.model_pool import ModelPool
from magus_runtime.auxiliary.speech.vad import RATE_HZ, SampleRange, SpeechWindow
from magus_runtime.concurrency import check_cancelled
from magus_runtime.core.memory_budget import encoder_bytes
from magus_runtime.media.clips import Cue

# Whisper puts words to rain and music, and is sure of them. Only its first token tells them apart.
_MAX_NO_SPEECH = 0.05  # where the detector has found no voice
_NO_SPEECH, _MIN_LOGPROB, _MAX_COMPRESSION = 0.6, -1.0, 2.4  # the thresholds of Whisper's paper
_SAME_LANGUAGE_LOG_ODDS = 2.0  # a few words alone are easily taken for another language
_OTHER_LANGUAGE = 0.05  # two voices that give each other's language less are heard apart
_SAMPLES_PER_STATE = 320  # of the encoder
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

    def __init__(self, name: str, model_pool: ModelPool, device: torch.device) -> None:
        super().__init__(name, model_pool, device)
        self._lock = FifoLock()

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
        with self._lock.turn(), self._loaded() as model, _encoding_once(model.get_encoder()):

            def listen(part: SpeechWindow) -> tuple[list[Cue], str | None]:
                features = self._features(part)
                no_speech, spoken = _first_token(model, features, language, last_language)
                if not part.voiced and no_speech > _MAX_NO_SPEECH:
                    return [], last_language
                decoded = self._decode(model, features, spoken, part, prompt)
                cues = {_without_pauses(cue, part): segment for cue, segment in decoded.items()}
                if scores is not None:
                    scores.update({cue: _scored(cue, cues[cue], no_speech) for cue in cues})
                return [*cues], spoken

            for part in [window] if language else self._by_language(model, window):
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

    def _features(self, window: SpeechWindow) -> Tensor:
        check_cancelled()
        inputs = self._processor(window.samples, sampling_rate=RATE_HZ, return_tensors="pt")
        return inputs.input_features.to(self._device)

    def _by_language(self, model: Any, window: SpeechWindow) -> list[SpeechWindow]:
        """Whisper hears a window in one language. A voice's own encoder states tell its own."""
        tokens = list(getattr(model.generation_config, "lang_to_id", {}).values())
        spans = [(start, stop) for start, stop in window.voiced if stop - start >= _MIN_MISSED]
        if len(spans) < 2 or not tokens:
            return [window]
        states = model.get_encoder()(self._features(window)).last_hidden_state
        own = (states[:, a // _SAMPLES_PER_STATE : b // _SAMPLES_PER_STATE] for a, b in spans)
        odds = (_first_logits(model, each)[tokens].softmax(dim=0) for each in own)
        cuts = [
            start
            for (start, _), (one, other) in zip(spans[1:], pairwise(odds), strict=True)
            if one[other.argmax()] * other[one.argmax()] < _OTHER_LANGUAGE**2
        ]
        return [window.cut(a, b) for a, b in pairwise([0, *cuts, len(window.samples)])]

    def _decode(
        self, model: Any, features: Tensor, language: str | None, window: SpeechWindow, prompt: str
    ) -> dict[Cue, dict[str, Any]]:
        """With their segments. Transformers goes on from the last time stamp to the window's end.

        It stays greedy, since its fallback samples, and would give another text each time.
        """
        (segments,) = model.generate(
            features,
            attention_mask=features.new_ones(1, features.shape[-1], dtype=torch.long),
            **({"language": language, "task": "transcribe"} if language else {}),
            prompt_ids=self._prompt_ids(model, prompt) if prompt else None,
            return_timestamps=True,
            return_segments=True,
            temperature=0.0,
            no_speech_threshold=_NO_SPEECH,
            logprob_threshold=_MIN_LOGPROB,
        )["segments"]
        cues, start_s, length_s = {}, window.start_s, len(window.samples) / RATE_HZ
        for segment in segments:
            from_s, to_s = float(segment["start"]), min(length_s, float(segment["end"]))
            text = self._processor.decode(
                segment["tokens"], skip_special_tokens=True, clean_up_tokenization_spaces=False
            ).strip()
            is_loop = _compression_ratio(text) > _MAX_COMPRESSION
            if from_s < to_s and any(map(str.isalnum, text)) and not is_loop:  # else it is padding
                cues[Cue(start_s + from_s, start_s + to_s, text)] = segment
        return cues

    def _prompt_ids(self, model: Any, prompt: str) -> Tensor:
        """Of its end, which may fill half of the context. No text becomes a marker or a time."""
        tokenizer, room = self._processor.tokenizer, model.config.max_target_positions // 2 - 1
        text = " " + prompt.replace("<|", "< |")
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        opening = tokenizer.convert_tokens_to_ids("<|startofprev|>")
        return torch.tensor([opening, *ids[-room:]], device=self._device)

    def _working_bytes(self, config: Any) -> int:
        heard, said = config.max_source_positions, config.max_target_positions
        kv_bytes = 4 * 2 * config.decoder_layers * (heard + said) * config.d_model
        return kv_bytes + encoder_bytes(heard, config.d_model, config.encoder_ffn_dim, 4)


def _first_token(
    model: Any, features: Tensor, language: str | None, last_language: str | None
) -> tuple[float, str | None]:
    """The probability of no speech, and the language, which is None if the model has only one."""
    config = model.generation_config
    log_odds = _first_logits(model, model.get_encoder()(features).last_hidden_state)
    no_speech = float(log_odds.softmax(dim=0)[config.no_timestamps_token_id - 1])
    tokens = {name.strip("<|>"): id_ for name, id_ in getattr(config, "lang_to_id", {}).items()}
    if language and language not in (tokens or ["en"]):
        raise InputError(f"the model has no language {language!r}; change hearing.speech")
    if language or not tokens:
        return no_speech, language if tokens else None
    if last_language:
        log_odds[tokens[last_language]] += _SAME_LANGUAGE_LOG_ODDS
    return no_speech, list(tokens)[log_odds[list(tokens.values())].argmax()]


def _first_logits(model: Any, states: Tensor) -> Tensor:
    start = torch.tensor([[model.generation_config.decoder_start_token_id]], device=states.device)
    return model(encoder_outputs=(states,), decoder_input_ids=start).logits[0, 0].cpu()


def _compression_ratio(text: str) -> float:
    return len(data := text.encode()) / len(zlib.compress(data))


def _scored(cue: Cue, segment: dict[str, Any], no_speech: float) -> CueScores:
    tokens, steps = segment["tokens"].cpu(), segment["result"]["scores"]
    first = segment["idxs"][0] - len(segment["result"]["sequences"]) + len(steps)  # less the prompt
    loss = F.cross_entropy(torch.stack(steps[first : first + len(tokens)]), tokens)
    return CueScores(tokens.tolist(), -float(loss), _compression_ratio(cue.text), no_speech)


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


@contextmanager
def _encoding_once(encoder: Any) -> Iterator[None]:
    """Detecting the language and decoding both run the encoder, on the same features."""
    forward, last = encoder.forward, list[Any]()

    def remembering(input_features: Tensor, **options: Any) -> Any:
        if not (last and torch.equal(last[0], input_features)):
            last[:] = input_features, forward(input_features, **options)
        return last[1]

    encoder.forward = remembering
    try:
        yield
    finally:
        del encoder.forward
