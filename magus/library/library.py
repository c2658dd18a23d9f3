"""The one way in for the CLI, the server, Python and MCP."""

import os
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from cachetools import LRUCache

from magus.library.files import FileWalk, reporting
from magus.library.hits import SOURCES, Hit, Source
from magus.library.search import LibrarySearch
from magus.library.texts import TextReader, read_transcript, state_of
from magus.pipeline.perception import UNHEARD
from magus.pipeline.question import checked_text
from magus.pipeline.sidecars import subtitles_beside
from magus.pipeline.trace import RequestTrace
from magus.pipeline.transcript import Transcript
from magus.profile import SearchSettings
from magus.service import Service
from magus_engines.errors import InputError
from magus_engines.runners import gpu_check
from magus_runtime.media import Document, MediaPath, Picture, media_kind, open_media
from magus_runtime.media.files import unreadable

_INDEXED_KINDS = "video", "audio", "image", "document"
_KEPT_CUES = 200_000


class Found(NamedTuple):
    hits: list[Hit]  # the best first
    num_done: int  # of the files
    errors: list[str]


@dataclass(frozen=True)
class IndexedFile:
    file: str
    kind: str
    duration_s: float | None = None
    pages: int | None = None
    cues: int = 0
    shots: int = 0
    frames: int = 0
    screens: int = 0  # stretches with the same print


class Indexed(NamedTuple):
    files: list[IndexedFile]
    errors: list[str]


class Library:
    """Its methods block, and any thread may call them. Files may change between calls.

    A trace gets the warnings, and "progress" events with `done`, `total`, `file` and `stage`.
    """

    def __init__(self, service: Service) -> None:
        self._service, self._lock = service, threading.Lock()
        # Opening a recording reads all its packets, which is too slow for each page of cues.
        self._transcripts = LRUCache[object, tuple[Transcript, list[str]]](
            _KEPT_CUES, getsizeof=lambda kept: min(100 + len(kept[0].cues), _KEPT_CUES)
        )

    def find(
        self,
        query: str | None,
        paths: Sequence[MediaPath],
        settings: SearchSettings,
        trace: RequestTrace,
        *,
        top: int = 5,
        like: MediaPath | Picture | None = None,
        sources: Collection[str] = SOURCES,
    ) -> Found:
        """In files and folders. What lacks an index for those sources gets one."""
        if type(top) is not int or top < 1:
            raise InputError(f"top must be a whole number from 1, not {top!r}")
        if (query is None) == (like is None):
            raise InputError("give either a query, or a picture to search by example")
        wanted = _checked(sources)
        if like is None:
            sought: str | Picture = " ".join(checked_text(cast(str, query), "the query").split())
        elif "seen" in wanted:
            sought, wanted = _example(like), ["seen"]
        else:
            raise InputError("a picture is looked for in what is seen; add that source")
        files = self._walk(paths, trace)
        hits = LibrarySearch(self._service, sought, wanted, settings, files, trace).run(top)
        return Found(hits, len(files.done), list(dict.fromkeys(files.errors)))

    def index(
        self,
        paths: Sequence[MediaPath],
        settings: SearchSettings,
        trace: RequestTrace,
        *,
        on_file: Callable[[IndexedFile], object] = lambda indexed: None,
    ) -> Indexed:
        """All that a search or a question needs of those files and folders."""
        files, indexed = self._walk(paths, trace), list[IndexedFile]()
        texts = TextReader(self._service, SOURCES, settings)

        def index_one(path: str, kind: str) -> None:
            indexed.append(self._index(path, kind, texts, settings, trace))
            on_file(indexed[-1])

        files.visit(_INDEXED_KINDS, index_one, trace)
        return Indexed(indexed, files.errors)

    def index_file(self, path: MediaPath, settings: SearchSettings, trace: RequestTrace) -> None:
        """Raises what `index` would list, and leaves the progress to `progress_listener`."""
        texts = TextReader(self._service, SOURCES, settings)
        self._index(os.fspath(path), media_kind(path), texts, settings, trace)

    def transcript(
        self, path: MediaPath, settings: SearchSettings, trace: RequestTrace | None = None
    ) -> tuple[Transcript, list[str]]:
        """With its warnings."""
        name, own, trace = os.path.expanduser(path), RequestTrace(), trace or RequestTrace()
        media_kind(name)  # refused before its folder is listed
        states = state_of(name), *map(state_of, subtitles_beside(name, settings.language))
        key = name, os.path.realpath(name), *states, settings.encoding, settings.language
        with self._lock:
            kept = self._transcripts.get(key)
        if not kept:
            with reporting(trace, name):
                kept = read_transcript(self._service, name, settings, own), own.warnings
            if not any(UNHEARD in warning for warning in own.warnings):
                with self._lock:
                    self._transcripts[key] = kept
        trace.warn(*kept[1])
        return kept

    def _walk(self, paths: Sequence[MediaPath], trace: RequestTrace) -> FileWalk:
        """No main model may have been loaded, which would have checked the GPU's kernels."""
        if fault := gpu_check.check_kernels(self._service.placement.device, self._service.cache):
            trace.warn(gpu_check.as_warning(fault))
        return FileWalk(paths)

    def _index(
        self, path: str, kind: str, texts: TextReader, settings: SearchSettings, trace: RequestTrace
    ) -> IndexedFile:
        indexer, duration_s, num_pages, num_cues = self._service.indexer, None, None, 0
        frames = indexer.frames(path) if kind == "image" else None
        if kind == "document":
            indexer.read(document := cast(Document, open_media(path)))
            num_pages = document.num_pages
        elif kind != "image":
            recording = self._service.open_recording(path, settings, trace)
            recording.index(indexer, trace)
            frames, duration_s = recording.frames, recording.duration_s
            num_cues = len(recording.cues)
        words = texts.read(path).by_source
        trace.warn(*(text for own in words.values() for text in own.warnings))
        trace.warn(*texts.failures.values())
        sizes = (len(frames.shots), len(frames.times_s)) if frames else (0, 0)
        # Asking for them again makes an upload's index the user's, so that it outlasts the upload.
        has_screens = kind == "video" and words["written"].is_whole
        num_screens = len(indexer.screens(path)) if has_screens else 0
        return IndexedFile(path, kind, duration_s, num_pages, num_cues, *sizes, num_screens)


def _checked(sources: Collection[str]) -> list[Source]:
    names = [sources] if isinstance(sources, str) else list(sources)
    if unknown := [name for name in names if name not in SOURCES] if names else [""]:
        raise InputError(f"unknown source {unknown[0]!r}; choose among {', '.join(SOURCES)}")
    return [source for source in SOURCES if source in names]


def _example(like: MediaPath | Picture) -> Picture:
    if isinstance(like, Picture):
        return like
    if (kind := media_kind(path := os.path.expanduser(like))) != "image":
        raise unreadable(path, f"its kind is {kind}; give a picture as the example")
    return cast(Picture, open_media(path))
