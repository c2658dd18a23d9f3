"""A worker's transcriptions and embeddings. They block, and leave nothing in any cache."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from magus.pipeline.trace import RequestTrace
from magus.server.errors import refused
from magus.server.worker_protocol import EmbeddingRequest, TranscriptionRequest
from magus.service import Service
from magus_engines.errors import InputError
from magus_runtime.auxiliary.embedding import Embedder
from magus_runtime.auxiliary.fifo_lock import FifoLock
from magus_runtime.auxiliary.speech import transcription
from magus_runtime.auxiliary.speech.vad import RATE_HZ, SpeechWindow
from magus_runtime.auxiliary.speech.whisper import CueScores, Heard, language_code, language_name
from magus_runtime.concurrency import check_cancelled
from magus_runtime.media import MediaError, Picture, media_kind, open_media
from magus_runtime.media.clips import Cue, Frames
from magus_runtime.media.files import unreadable

_decoding = FifoLock()  # a few photos from a phone would outweigh the model


def transcribe(
    service: Service, request: TranscriptionRequest, trace: RequestTrace
) -> dict[str, Any]:
    try:
        language = request.language and language_code(request.language)
    except InputError as error:
        raise refused("language", "it is unknown; use one such as de or German") from error
    whisper, give_way = service.indexer.whisper, service.priority.yielder()
    spoken_s, scores = defaultdict[str, float](float), dict[Cue, CueScores]()

    def named(text: str) -> str:
        return text.replace(repr(str(request.path)), repr(request.name))

    def hear(window: SpeechWindow, last_language: str | None) -> Heard:
        give_way()
        heard = whisper.hear(window, language, last_language, scores, request.prompt)
        for cue in heard.cues:
            spoken_s[heard.language or "en"] += cue.end_s - cue.start_s  # None: it knows no other
            if sound.num_sound_tracks == 1:  # else the order is known only at the end
                trace.listener("cue", {"text": cue.text})
        return heard

    try:
        sound = _sound_of(request.path)
        tracks = (sound.sound_blocks(RATE_HZ, track) for track in range(sound.num_sound_tracks))
        cues, unclear = transcription.transcribe(tracks, hear)
    except MediaError as error:
        raise refused("file", named(str(error))) from error
    trace.warn(*map(named, sound.warnings), *unclear)
    code = language or max(spoken_s, key=spoken_s.__getitem__, default=None)
    name = language_name(code) if code else "unknown"
    return {"cues": cues, "scores": scores, "language": name, "duration_s": sound.duration_s}


def _sound_of(path: Path) -> Any:
    source: Any = open_media(path) if media_kind(path) in ("audio", "video") else None
    if not (source and source.has_audio):
        raise unreadable(path, "it has no sound; send a recording of speech")
    return source


def embed(service: Service, request: EmbeddingRequest, trace: RequestTrace) -> dict[str, Any]:
    embedder, give_way = service.indexer.embedder, service.priority.yielder()
    texts = {at: item for at, item in enumerate(request.inputs) if isinstance(item, str)}
    paths = {at: item for at, item in enumerate(request.inputs) if isinstance(item, Path)}
    frames = [_frame_of(path, embedder) for path in paths.values()]
    if request.dimensions and request.dimensions != (width := embedder.embed_texts([""]).shape[1]):
        raise refused("dimensions", f"this model's vectors have {width}, and cannot be shortened")

    def between_batches() -> None:
        give_way()
        check_cancelled()

    vectors, num_tokens = dict[int, Tensor](), 0
    if paths:
        vectors |= dict(zip(paths, embedder.embed_frames(frames, between_batches), strict=True))
    if texts:
        found, lengths = embedder.embed_whole_texts([*texts.values()], between_batches)
        vectors |= dict(zip(texts, found, strict=True))
        num_tokens, window = sum(lengths), embedder.context_tokens
        if num_long := sum(length > window for length in lengths):
            trace.warn(
                f"the model reads {window} tokens at once, so {num_long} of the texts got the mean "
                "of their pieces' vectors; shorter texts match more sharply"
            )
    in_order = np.stack([vectors[at].numpy() for at in sorted(vectors)])
    return {"vectors": in_order, "num_tokens": num_tokens}


def _frame_of(path: Path, embedder: Embedder) -> Frames:
    with _decoding.turn():
        check_cancelled()
        picture = open_media(path) if (kind := media_kind(path)) == "image" else None
        if not isinstance(picture, Picture):
            raise unreadable(path, f"its kind is {kind}; send text or a picture")
        return embedder.frame_of(picture)
