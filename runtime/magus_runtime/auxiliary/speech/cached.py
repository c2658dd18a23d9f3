"""Hearing a short recording. What was heard is kept in memory by its samples, and not on disk."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import xxhash
from cachetools import LRUCache, cached

from magus_runtime.auxiliary.speech.transcription import Transcription, transcribe
from magus_runtime.auxiliary.speech.whisper import Whisper
from magus_runtime.media.clips import Audible, Samples, Watchable

_KEPT_RECORDINGS = 1024


def sound_tracks(source: Audible | Watchable, rate_hz: int, max_s: float) -> list[Samples]:
    file: Any = source
    others = range(1, getattr(source, "num_sound_tracks", 1))
    return [
        source.waveform(rate_hz, max_s),
        *(file.track_waveform(n, rate_hz, max_s) for n in others),
    ]


def remembering_transcriber(
    whisper: Whisper,
) -> Callable[[Sequence[Samples], str | None], Transcription]:
    """It takes the tracks and the language. A second caller waits for the first."""

    def key(tracks: Sequence[Samples], language: str | None) -> tuple[object, ...]:
        return language, *(xxhash.xxh3_128_digest(track.tobytes()) for track in tracks)

    @cached(LRUCache(_KEPT_RECORDINGS), key, condition=threading.Condition())
    def transcriber(tracks: Sequence[Samples], language: str | None) -> Transcription:
        blocks = ([track] for track in tracks)
        return transcribe(blocks, lambda window, last: whisper.hear(window, language, last))

    return transcriber
