"""The words in a recording and their times, by Whisper."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch

from magus_engines.cache import EngineCache
from magus_engines.checkpoint import CheckpointFiles
from magus_runtime.budget import encoder_bytes
from magus_runtime.clips import Cue, Samples
from magus_runtime.hearing.models import Listener

VERSION = 1  # part of a transcript's key: raise it when other cues would be heard
RATE_HZ = 16_000
SILENCE = 1e-3  # -60 dB

_WINDOW = 30 * RATE_HZ
_TICK = RATE_HZ // 10
_PAUSE_TICKS = 80  # a window ends at the quietest of its last ones, so that no word is cut
_BREAK_TICKS = 30  # and at a silence this long, across which Whisper's times are poor
# Whisper puts words to rain and music, and is sure of them. Its first token tells them apart: of
# speech it all but rules out "no speech", or, under noise, it is still sure of the language.
_MAX_NO_SPEECH, _MIN_LANGUAGE = 0.05, 0.75


class Window(NamedTuple):
    start_s: float
    samples: Samples


def windows(blocks: Iterable[Samples]) -> Iterator[Window]:
    """Stretches that Whisper can take one by one. Together they hold all but the silence."""
    held, num_passed = np.zeros(0, np.float32), 0
    for block in chain(blocks, [None]):
        held = held if block is None else np.concatenate([held, block])
        while len(held) > (0 if block is None else _WINDOW):
            head = np.abs(held[:_WINDOW])
            peaks = np.maximum.reduceat(head, range(0, len(head), _TICK))
            loud = np.flatnonzero(peaks >= SILENCE)
            if not len(loud) or loud[0] > 0:
                length = _TICK * int(loud[0]) if len(loud) else len(head)
            else:
                breaks = loud[np.diff(loud, append=len(peaks)) > _BREAK_TICKS]
                length = len(head)
                if len(breaks):
                    length = _TICK * (int(breaks[0]) + 2)
                elif len(held) > _WINDOW:
                    length -= _TICK * int(peaks[: -_PAUSE_TICKS - 1 : -1].argmin()) + _TICK // 2
                yield Window(num_passed / RATE_HZ, held[:length])
            held, num_passed = held[length:], num_passed + length


class _WhisperFiles(CheckpointFiles):
    setting = "hearing.speech"


class Whisper(Listener):
    model_class, setting = "WhisperForConditionalGeneration", _WhisperFiles.setting

    def digest(self, cache: EngineCache) -> str:
        if (files := _WhisperFiles.local(self.name)) is None:
            self.require_room()
            files = _WhisperFiles.open(self.name)
        return files.digest(cache)

    def warm_up(self) -> None:
        self.hear(Window(0, np.zeros(RATE_HZ, np.float32)))

    def transcribe(self, samples: Samples) -> list[Cue]:
        return [cue for window in windows([samples]) for cue in self.hear(window)]

    def hear(self, window: Window) -> list[Cue]:
        """In the language that is spoken. Empty if no speech is clear."""
        inputs = self._processor(window.samples, sampling_rate=RATE_HZ, return_tensors="pt")
        with self._loaded() as model:
            encoded = model.get_encoder()(inputs.input_features.to(self._device))
            if not self._has_speech(model, encoded):
                return []
            tokens = model.generate(
                encoder_outputs=encoded, return_timestamps=True, force_unique_generate_call=True
            )
            first_timestamp = model.generation_config.no_timestamps_token_id + 1
        return self._cues(tokens[0].tolist(), first_timestamp, window)

    def _working_bytes(self, config: Any) -> int:
        heard, said = config.max_source_positions, config.max_target_positions
        kv_bytes = 4 * 2 * config.decoder_layers * (heard + said) * config.d_model
        return kv_bytes + encoder_bytes(heard, config.d_model, config.encoder_ffn_dim, 4)

    def _has_speech(self, model: Any, encoded: Any) -> bool:
        config = model.generation_config
        start = torch.tensor([[config.decoder_start_token_id]], device=self._device)
        first = model(encoder_outputs=encoded, decoder_input_ids=start).logits[0, 0].softmax(dim=0)
        no_speech = config.no_timestamps_token_id - 1
        is_sure_of_language = first.argmax() != no_speech and first.max() >= _MIN_LANGUAGE
        return bool(first[no_speech] <= _MAX_NO_SPEECH or is_sure_of_language)

    def _cues(self, tokens: list[int], first_timestamp: int, window: Window) -> list[Cue]:
        """The words between two timestamps. The last ones may lack their second."""
        length_s = len(window.samples) / RATE_HZ
        cues, words, from_s = [], list[int](), 0.0
        for token in [*tokens, None]:
            if token is not None and token < first_timestamp:
                words.append(token)
                continue
            to_s = length_s if token is None else min(length_s, (token - first_timestamp) / 50)
            text = self._processor.decode(words, skip_special_tokens=True).strip()
            if from_s < to_s and any(map(str.isalnum, text)):  # past the end there is only padding
                start_s, end_s = (round(window.start_s + time_s, 2) for time_s in (from_s, to_s))
                cues.append(Cue(start_s, end_s, text))
            words, from_s = [], to_s
        return cues
