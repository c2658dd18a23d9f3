"""What is said and written in a file, gathered into passages and kept with its other indexes."""

import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

from magus.library.hits import KINDS, UNSEARCHED, Source
from magus.pipeline.sidecars import subtitles_beside
from magus.pipeline.trace import RequestTrace
from magus.pipeline.transcript import PASSAGE_BYTES, Transcript, passages
from magus.profile import SearchSettings
from magus.service import Service
from magus_engines.errors import InputError
from magus_engines.storage.cache import digest_of
from magus_engines.storage.files import is_settled
from magus_runtime.auxiliary import ocr
from magus_runtime.auxiliary.speech import transcription
from magus_runtime.index import page_index, screen_text, word_index
from magus_runtime.index.word_index import FileWords, Line, Passage, Words
from magus_runtime.media import Document, MediaError, MediaPath, media_kind, open_media
from magus_runtime.media.clips import Cue
from magus_runtime.media.files import open_file, unreadable
from magus_runtime.media.layout import TextLine
from magus_runtime.media.subtitles import SUFFIXES

_PAUSE_S = 5  # ends a passage
_NAMES = {"said": "what is said", "written": "what is written", "document": "scanned pages"}


def read_transcript(
    service: Service, path: MediaPath, settings: SearchSettings, trace: RequestTrace
) -> Transcript:
    """The one that a question would use. It blocks."""
    if (kind := media_kind(path)) in ("image", "document"):
        raise unreadable(path, f"its kind is {kind}; name a video, a sound or subtitles")
    recording = service.open_recording(path, settings, trace)
    recording.is_long = recording.duration_s > service.profile.long_video.over_s
    recording.transcribe(service.indexer, trace)
    trace.warn(*recording.source.warnings)
    if not recording.cues:
        lack = "no clear speech" if recording.source.has_audio else "no sound and no subtitles"
        trace.warn(f"{os.fspath(path)!r} has {lack}")
    return recording.transcript or Transcript([])


def state_of(path: MediaPath) -> tuple[object, ...]:
    """It differs whenever the file does."""
    with suppress(MediaError), open_file(path) as file:
        stat = os.fstat(file.fileno())
        # A second change within the clock's tick would move no time.
        ending = () if is_settled(stat) else (os.urandom(8).hex(),)
        return Path(path).name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, *ending
    return (Path(path).name,)


class TextReader:
    """For one search, or one run of indexing.

    What a failure has left incomplete is tried again in each run. Once a model has failed in this
    run, other files that lack it are not, so that a missing model does not reopen a whole library.
    """

    def __init__(
        self, service: Service, sources: Collection[Source], settings: SearchSettings
    ) -> None:
        self._service, self._indexer, self._settings = service, service.indexer, settings
        self.sources = [source for source in KINDS if source in sources and source != "seen"]
        self.failures: dict[Source, str] = {}  # of models
        self._tried = set[tuple[str, Source]]()
        self._recipe = digest_of(
            [settings.language, settings.encoding, service.profile.long_video.over_s],
            [self._indexer.whisper.name, ocr.NAME],
            [module.VERSION for module in (word_index, transcription, screen_text, page_index)],
        )
        self._has_subtitles = cache(_has_subtitles)

    def sidecars(self, path: str) -> list[Path]:
        if not self._has_subtitles(path[: path.rfind("/") + 1]):
            return []
        return subtitles_beside(path, self._settings.language)

    def stored(self, path: str, content: str, sidecars: list[Path]) -> FileWords | None:
        """Without the passages. None if `read` would have work to do."""
        words = self._indexer.stored_words(path, content, self._recipe_with(sidecars))
        return words if words and not self._due(path, words) else None

    def read(self, path: str) -> FileWords:
        def complete(words: FileWords) -> FileWords:
            by_source = dict(words.by_source)
            for source in self._due(path, words):
                by_source[source] = self._gather(path, words.kind, source)
            return FileWords(words.kind, by_source)

        return self._indexer.words(path, self._recipe_with(self.sidecars(path)), complete)

    def _recipe_with(self, sidecars: list[Path]) -> str:
        return digest_of(self._recipe, *map(state_of, sidecars)) if sidecars else self._recipe

    def _due(self, path: str, words: FileWords) -> list[Source]:
        def is_due(source: Source) -> bool:
            if not (own := words.by_source.get(source)):
                return words.kind in KINDS[source]
            return not (own.is_whole or source in self.failures or (path, source) in self._tried)

        return list(filter(is_due, self.sources))

    def _gather(self, path: str, kind: str, source: Source) -> Words:
        self._tried.add((path, source))
        reader = {"said": self._said, "written": self._written, "document": self._pages}[source]
        trace, found, is_whole = RequestTrace(), list[Passage](), False
        try:
            found, is_whole = reader(path, kind, trace)
        except MediaError as error:
            if kind != "video":  # else its frames and its other text may be good
                raise
            trace.warn(f"{error}; {_NAMES[source]} in it was passed over")
        except InputError as error:
            self._fail(source, error)
        return Words.of(found, trace.warnings, is_whole)

    def _fail(self, source: Source, error: InputError) -> None:
        self.failures.setdefault(source, f"{_NAMES[source]} {UNSEARCHED}: {error}")

    def _said(self, path: str, _: str, trace: RequestTrace) -> tuple[list[Passage], bool]:
        recording = self._service.open_recording(path, self._settings, trace)
        recording.is_long = recording.duration_s > self._service.profile.long_video.over_s
        is_whole = not recording.needs_hearing
        if not is_whole and "said" not in self.failures:  # loading Whisper again may take seconds
            try:
                recording.hear(self._indexer)
                is_whole = True
            except MediaError as error:
                if not recording.cues:
                    raise
                trace.warn(f"{error}; only its subtitles were read")
            except InputError as error:
                self._fail("said", error)
        trace.warn(*recording.source.warnings)
        return _spoken_passages(recording.cues), is_whole

    def _written(self, path: str, kind: str, _: RequestTrace) -> tuple[list[Passage], bool]:
        if kind == "image":
            shown = [_printed(self._indexer.picture_lines(path), page=1)]
        else:
            screens = self._indexer.screens(path)
            shown = [_printed(s.lines, start_s=s.start_s, end_s=s.end_s) for s in screens]
        return [lines for lines in shown if lines], True

    def _pages(self, path: str, _: str, trace: RequestTrace) -> tuple[list[Passage], bool]:
        with self._indexer.pages(document := cast(Document, open_media(path))) as index:
            pages = [_printed(index.lines(n), page=n) for n in range(1, index.num_pages + 1)]
        trace.warn(*(t if repr(path) in t else f"{path!r}: {t}" for t in document.warnings))
        return [page for page in pages if page], True


def _spoken_passages(cues: Iterable[Cue]) -> list[Passage]:
    """Each starts with the last cue of the one before, so that no phrase is cut in two."""
    found, size_bytes = list[Passage](), 0
    for start_s, end_s, text in (
        part for cue in cues for part in passages([cue], PASSAGE_BYTES, 0)
    ):
        own_bytes = len(text.encode())
        if not found or start_s - found[-1][-1].end_s > _PAUSE_S:
            found.append([])
            size_bytes = 0
        elif size_bytes + own_bytes > PASSAGE_BYTES:
            found.append(found[-1][-1:])
            size_bytes = 0
        found[-1].append(Line(text, start_s, end_s))
        size_bytes += own_bytes
    return found


def _printed(lines: Iterable[TextLine], **place: Any) -> Passage:
    return [Line(text, box=[round(edge, 4) for edge in box], **place) for text, box in lines]


def _has_subtitles(folder: str) -> bool:
    """Most folders have none, which spares each of their files the search for its own."""
    with suppress(OSError):
        return any(name.lower().endswith(SUFFIXES) for name in os.listdir(folder or "."))  # noqa: PTH208
    return False
