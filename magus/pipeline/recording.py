"""A request's recordings, their transcripts, and their indexes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from magus.pipeline.perception import UNHEARD, Percept, Perception
from magus.pipeline.sidecars import subtitles_beside
from magus.pipeline.slides import Slide, slides_of
from magus.pipeline.trace import RequestTrace
from magus.pipeline.transcript import SubtitleCache, Transcript, unsubtitled
from magus_engines.errors import InputError
from magus_runtime.auxiliary import ocr
from magus_runtime.index.frame_index import FrameIndex
from magus_runtime.index.indexer import Indexer
from magus_runtime.media import MediaError, MediaPath, Subtitles
from magus_runtime.media.clips import Cue
from magus_runtime.media.subtitles import EncodingError


@dataclass(eq=False)
class InputRecording:
    """Its methods block."""

    path: MediaPath
    source: Any  # an open video, sound or subtitle file
    is_long: bool = True
    language: str | None = None  # that is spoken, if the user has named it
    transcript: Transcript | None = None
    frames: FrameIndex | None = None

    @property
    def name(self) -> str:
        return os.fspath(self.path)

    @property
    def duration_s(self) -> float:
        return self.source.duration_s

    @property
    def cues(self) -> list[Cue]:
        return self.transcript.cues if self.transcript else []

    @property
    def is_searched(self) -> bool:
        """Whether it is known, before any indexing, that there will be something to search."""
        return self.is_long and (self.source.kind == "video" or bool(self.cues))

    @property
    def is_indexed(self) -> bool:
        """A long sound in which nothing is said has nothing to search."""
        return self.is_long and bool(self.frames or self.cues)

    @property
    def needs_hearing(self) -> bool:
        """Subtitles spare a long one the minutes that this takes."""
        is_subtitled = isinstance(self.source, Subtitles) or (self.is_long and self.transcript)
        return not is_subtitled and self.source.has_audio

    def find_subtitles(
        self, cache: SubtitleCache, encoding: str | None, trace: RequestTrace
    ) -> None:
        """Those beside it, or else its own track."""
        beside = subtitles_beside(self.path, self.language)
        if len(beside) > 1:
            names = ", ".join(path.name for path in beside)
            trace.warn(f"none of {names} was read; give the right one with -i, or --language")
        elif beside:
            try:
                subtitles, self.transcript = cache.open(beside[0], encoding)
                trace.warn(*subtitles.warnings)
            except EncodingError:
                raise
            except MediaError as error:  # the user did not ask for this file
                trace.warn(f"{error}; it was passed over")
        if not self.transcript and (cues := self.source.cues):
            self.transcript = Transcript(cues)

    def perceive(self, perception: Perception, num_media: int) -> Percept:
        """As a whole, as a short one is."""
        return perception.perceive(self.source, num_media, self.language, self.cues)

    def transcribe(self, indexer: Indexer, trace: RequestTrace) -> None:
        if not self.needs_hearing:
            return
        try:
            self.hear(indexer)
        except InputError as error:
            if not (self.frames or self.cues):
                raise
            trace.warn(f"{self.name}: speech {UNHEARD}: {error}")
            return
        trace.backends["speech"] = indexer.whisper.backend

    def hear(self, indexer: Indexer) -> None:
        """Adds to the transcript what is said and has no subtitle."""
        heard = indexer.speech(self.path, self.source, self.language)
        cues = self.cues + unsubtitled(heard, self.cues)
        self.transcript = Transcript(sorted(cues, key=attrgetter("start_s")))

    def index(self, indexer: Indexer, trace: RequestTrace) -> None:
        """Fills in `frames`, and the transcript if there are no subtitles."""
        if self.source.kind == "video":
            self.frames = indexer.frames(self.path, self.source)
            trace.warn(*self.frames.warnings)
            trace.backends["retrieval"] = str(indexer.embedder.placement)
        self.transcribe(indexer, trace)
        trace.warn(*self.source.warnings)
        if self.transcript:
            self.transcript.prepared()

    def slides(self, indexer: Indexer, trace: RequestTrace) -> list[Slide]:
        """Its print is indexed when that is first needed."""
        try:
            screens = indexer.screens(self.path, self.source) if self.source.kind == "video" else []
        except ocr.OcrError as error:
            trace.warn(f"slides were not read: {error}")
            return []
        if screens:
            trace.backends["ocr"] = ocr.BACKEND
        return slides_of(screens)


def with_subtitles(given: Sequence[InputRecording]) -> list[InputRecording]:
    """A subtitle file goes to the recording before it, or else after it, if that one is long."""
    kept = list(given)
    for index, file in enumerate(given):
        if isinstance(file.source, Subtitles):
            nearest = [*reversed(given[:index]), *given[index + 1 :]]
            owner = next((f for f in nearest if not isinstance(f.source, Subtitles)), None)
            if owner and owner.is_long:
                if owner.transcript:
                    cues = dict.fromkeys([*owner.cues, *file.cues])
                    owner.transcript = Transcript(sorted(cues, key=attrgetter("start_s")))
                else:
                    owner.transcript = file.transcript
                kept.remove(file)
    return kept
