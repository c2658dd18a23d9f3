"""Building the index of a file, or finding it by the file's content."""

import hashlib
import json
import math
import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from itertools import count, groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import safetensors.torch
import torch
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor

from magus_engines.errors import MagusError
from magus_engines.storage.cache import EngineCache, digest_of, file_digest
from magus_engines.storage.files import write_whole
from magus_engines.utils.progress import progress_bar
from magus_runtime.auxiliary import ocr
from magus_runtime.auxiliary.embedding import Embedder
from magus_runtime.auxiliary.ocr import TextRecognizer
from magus_runtime.auxiliary.speech import transcription
from magus_runtime.auxiliary.speech.vad import RATE_HZ, SpeechWindow
from magus_runtime.auxiliary.speech.whisper import Heard, Whisper
from magus_runtime.concurrency import check_cancelled
from magus_runtime.core.priority import PriorityGate
from magus_runtime.index import frame_sampling, ownership, page_index, screen_text, word_index
from magus_runtime.index.frame_index import FrameIndex
from magus_runtime.index.page_index import PageIndex
from magus_runtime.index.prefetch import prefetched
from magus_runtime.index.screen_text import Screen
from magus_runtime.index.store import IndexStore
from magus_runtime.index.word_index import FileWords, Line, Words
from magus_runtime.media import Document, MediaPath, Picture, media_kind, open_media
from magus_runtime.media.clips import Cue, Frames, Streamable, size_within
from magus_runtime.media.files import CHANGED, FELL_BACK, open_file, unreadable
from magus_runtime.media.layout import Box, TextLine

if TYPE_CHECKING:
    from magus_runtime.media.recording import Recording

PART_S = 120  # the most of a video that a kill can cost
_FRAMES_FILE = "frames.safetensors"


class IndexProgress(NamedTuple):
    stage: str  # frames, screen or speech, which count seconds, or pages
    done: int
    total: int


# Told of the indexes that are built in its context, on the thread that builds them.
progress_listener = ContextVar[Callable[[IndexProgress], object] | None]("progress", default=None)


class Indexer:
    """Its methods block. When cancelled they stop soon, and keep the finished parts."""

    def __init__(
        self,
        store: IndexStore,
        cache: EngineCache,
        embedder: Embedder,
        whisper: Whisper,
        recognizer: TextRecognizer,
        gap_s: float,
        priority: PriorityGate,
        is_closed: threading.Event,
    ) -> None:
        self._priority, self._is_closed = priority, is_closed
        self._store, self._cache, self._gap_s = store, cache, gap_s
        self.embedder, self.whisper, self._recognizer = embedder, whisper, recognizer

    def frames(self, path: MediaPath, video: Streamable | None = None) -> FrameIndex:
        """`video` is the file, if it is open. A picture is one frame, with a duration of 0."""
        content, check = self._identify(path)
        of_this_run: list[str] = []

        def build(folder: Path) -> dict[str, Any]:
            if not video and media_kind(path) == "image":
                return self._embed_picture(path, folder, check)
            opened = video or self._open_video(path)
            self._embed(opened, Path(path).name, folder, check)
            of_this_run.extend(text for text in opened.warnings if FELL_BACK in text)
            lasting = (text for text in opened.warnings if text not in of_this_run)
            warnings = _unnamed(lasting, path)
            about = {"duration_s": opened.duration_s, "gap_s": self._gap_s, "warnings": warnings}
            return {"kind": "frames", "model": self.embedder.name} | about

        key = self._frames_key(content)
        with self._store.entry(key, path, content, build, check) as (folder, about):
            tensors = safetensors.torch.load((folder / _FRAMES_FILE).read_bytes())
            return FrameIndex(
                about["duration_s"],
                about["gap_s"],
                tensors["times_s"].numpy(),
                tensors["cuts_s"].numpy(),
                tensors["vectors"],
                _named(about["warnings"], path) + of_this_run,
            )

    def contents(self, real_paths: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Each that is unchanged since it was hashed, with its digest.

        This and the two `stored_` methods open no media and take no lock, for thousands of files.
        """
        return self._cache.notes.find_all(real_paths)

    def stored_vectors(self, path: str, content: str) -> tuple[bytearray, list[str]] | None:
        """The vectors' bytes and the warnings of its `FrameIndex`."""
        with suppress(SafetensorError, KeyError):
            if found := self._store.peek(self._frames_key(content), _FRAMES_FILE):
                tensors = dict(safetensors.deserialize(found[1]))
                return tensors["vectors"]["data"], _named(found[0]["warnings"], path)
        return None

    def stored_words(self, path: str, content: str, recipe: str) -> FileWords | None:
        """What `words` has stored, but for the passages."""
        with suppress(KeyError):
            if found := self._store.peek(_words_key(content, recipe)):
                return _words_of(found[0], {}, path)
        return None

    def words(
        self, path: MediaPath, recipe: str, complete: Callable[[FileWords], FileWords]
    ) -> FileWords:
        """`complete` gets what is stored and adds to it. Besides the file, it depends on `recipe`.

        All sources share one entry, since a search pays for each entry that it opens.
        """
        content, check = self._identify(path)
        key = _words_key(content, recipe)

        def kept(make: Callable[[], FileWords]) -> FileWords:
            def build(folder: Path) -> dict[str, Any]:
                kind, by_source = make()
                check()
                passages = {source: own.passages for source, own in by_source.items()}
                write_whole(folder / word_index.FILE, json.dumps(passages).encode())
                sources = {
                    source: [own.stems, _unnamed(own.warnings, path), own.is_whole]
                    for source, own in by_source.items()
                }
                return {"kind": "words", "model": None, "media": kind, "sources": sources}

            with self._store.entry(key, path, content, build, check) as (folder, about):
                return _words_of(about, json.loads((folder / word_index.FILE).read_bytes()), path)

        stored = kept(lambda: complete(FileWords(media_kind(path), {})))
        if (words := complete(stored)) != stored and self._store.remove(key):
            kept(lambda: words)
        return words

    def picture_lines(self, path: MediaPath) -> list[TextLine]:
        """What is written in a picture. Raises `OcrError`."""
        content, check = self._identify(path)

        def build(_: Path) -> dict[str, Any]:
            lines = self._recognizer.recognize(cast(Picture, open_media(path)))
            check()
            return {"kind": "print", "model": ocr.NAME, "lines": lines}

        key = digest_of("print", content, ocr.NAME)
        with self._store.entry(key, path, content, build, check) as (_, about):
            return _lines(about["lines"])

    def speech(self, path: MediaPath, recording: "Recording", language: str | None) -> list[Cue]:
        """What could not be decoded or made out is among the recording's warnings afterwards."""
        content, check = self._identify(path)
        whisper, num_tracks = self.whisper, recording.num_sound_tracks

        def build(folder: Path) -> dict[str, Any]:
            num_earlier, parts = len(recording.warnings), (f"part{n}.json" for n in count())
            title, total_s = f"Transcribing {Path(path).name}", math.ceil(recording.duration_s)

            def hear(window: SpeechWindow, last_language: str | None) -> Heard:
                if not (part := folder / next(parts)).exists():
                    heard = whisper.hear(window, language, last_language)
                    check()
                    write_whole(part, json.dumps(heard).encode())
                update(completed=int(window.start_s))
                rows, spoken, unclear_s = json.loads(part.read_bytes())
                return Heard([Cue(*row) for row in rows], spoken, unclear_s)

            with _progress("speech", title, total_s) as update:
                tracks = (recording.sound_blocks(RATE_HZ, track) for track in range(num_tracks))
                cues, unclear = transcription.transcribe(tracks, hear)
                update(completed=total_s)
            warnings = _unnamed(recording.warnings[num_earlier:], path)
            warnings += [f"{{file}}: {text}" for text in unclear]
            return {"kind": "speech", "model": whisper.name, "cues": cues, "warnings": warnings}

        model = whisper.digest(self._cache)
        key = digest_of("speech", content, model, transcription.VERSION, language)
        with self._store.entry(key, path, content, build, check) as (_, about):
            stored = _named(about["warnings"], path)
            recording.warnings.extend([text for text in stored if text not in recording.warnings])
            return [Cue(*row) for row in about["cues"]]

    def screens(self, path: MediaPath, video: Streamable | None = None) -> list[Screen]:
        """What is written on a video's frames, in the order of time. Raises `OcrError`."""
        content, check = self._identify(path)

        def build(folder: Path) -> dict[str, Any]:
            opened = video or self._open_video(path)
            title, total_s = f"Reading {Path(path).name}", math.ceil(opened.duration_s)

            def probes() -> Generator[Frames, None, None]:
                times_s = screen_text.probe_times(opened.duration_s)
                size = size_within(opened.width, opened.height, screen_text.PROBE_PIXELS)
                for time_s, frame in zip(times_s, opened.stream(times_s, *size), strict=True):
                    check()
                    update(completed=int(time_s))
                    yield frame

            def read(time_s: float) -> list[TextLine]:
                if not (part := folder / f"part{time_s}.json").exists():
                    (pixels,) = opened.frames_at([time_s], screen_text.READ_PIXELS)
                    lines = self._recognizer.recognize(Picture(Image.fromarray(pixels)))
                    check()
                    write_whole(part, json.dumps(lines).encode())
                return _lines(json.loads(part.read_bytes()))

            with _progress("screen", title, total_s) as update, closing(probes()) as frames:
                screens = screen_text.screens(frames, opened.duration_s, read)
                update(completed=total_s)
            return {"kind": "screen", "model": ocr.NAME, "screens": screens}

        key = digest_of("screen", content, ocr.NAME, screen_text.VERSION)
        with self._store.entry(key, path, content, build, check) as (_, about):
            stored = (Screen(*row) for row in about["screens"])
            return [screen._replace(lines=_lines(screen.lines)) for screen in stored]

    @contextmanager
    def pages(self, document: Document) -> Iterator[PageIndex]:
        """Its text layer, and what is recognised on the pages that have none."""
        content, check = self._identify(path := document.path)

        def build(folder: Path) -> dict[str, Any]:
            title, total = f"Reading {Path(path).name}", document.num_pages
            with (
                closing(PageIndex(folder / page_index.FILE)) as index,
                _progress("pages", title, total) as update,
            ):
                for number in range(index.num_pages + 1, total + 1):
                    lines = self._recognizer.read_page(document, number)
                    check()
                    index.append(lines)
                    update(completed=number)
            return {"kind": "text", "model": ocr.NAME, "pages": total}

        key = digest_of("text", content, ocr.NAME, page_index.VERSION)
        with (
            self._store.entry(key, path, content, build, check) as (folder, _),
            closing(PageIndex(folder / page_index.FILE)) as index,
        ):
            yield index

    def read(self, document: Document) -> None:
        """Builds its index ahead of the first question."""
        with self.pages(document):
            pass

    def _open_video(self, path: MediaPath) -> Streamable:
        opened = open_media(path, device=str(self.embedder.placement.device))
        if opened.kind != "video":
            raise unreadable(path, f"it is {opened.kind}, not video; name a video")
        return cast(Streamable, opened)

    def _frames_key(self, content: str) -> str:
        return digest_of(
            "frames", content, self.embedder.digest, self._gap_s, frame_sampling.VERSION
        )

    def _identify(self, path: MediaPath) -> tuple[str, Callable[[], None]]:
        """The content's digest, and a check between steps that what is kept is of that content."""

        def state() -> tuple[int, int]:
            with open_file(path) as file:
                return (stat := os.fstat(file.fileno())).st_size, stat.st_mtime_ns

        def check() -> None:
            give_way()
            check_cancelled()
            if self._is_closed.is_set():
                raise MagusError("this Magus is closed; make a new one")
            if state() != hashed_state:
                raise unreadable(path, CHANGED)

        hashed_state, give_way = state(), self._priority.yielder()
        if ownership.is_upload(path):  # a note would outlast it
            return ownership.recorded_digest(Path(path)) or file_digest(Path(path)), check
        return self._cache.notes.digest(Path(path), file_digest), check

    def _embed(self, video: Streamable, name: str, folder: Path, check: Callable[[], None]) -> None:
        num_parts = int(frame_sampling.probe_times(video.duration_s)[-1] // PART_S) + 1
        parts = [folder / f"part{number}.safetensors" for number in range(num_parts)]
        num_done = next((n for n, part in enumerate(parts) if not part.exists()), num_parts)
        if num_done < num_parts:
            picked = self._samples(video, num_done * PART_S)
            total_s = math.ceil(video.duration_s)
            with (
                closing(prefetched(picked, 2 * self.embedder.batch_size + 6)) as samples,
                _progress("frames", f"Indexing {name}", total_s) as update,
            ):
                for number, run in groupby(samples, lambda sample: int(sample.time_s // PART_S)):
                    batches = []
                    while batch := list(islice(run, self.embedder.batch_size)):
                        batches.append(self._tensors(batch))
                        check()
                        update(completed=int(batch[-1].time_s))
                    write_whole(parts[number], _joined(batches))
                update(completed=total_s)
        whole = _joined([safetensors.torch.load(part.read_bytes()) for part in parts])
        write_whole(folder / _FRAMES_FILE, whole)

    def _embed_picture(
        self, path: MediaPath, folder: Path, check: Callable[[], None]
    ) -> dict[str, Any]:
        picture = cast(Picture, open_media(path))
        tensors = self._tensors(
            [frame_sampling.SampledFrame(0, self.embedder.frame_of(picture), 0)]
        )
        check()
        write_whole(folder / _FRAMES_FILE, _joined([tensors]))
        about = {"duration_s": 0, "gap_s": self._gap_s, "warnings": []}
        return {"kind": "frames", "model": self.embedder.name} | about

    def _samples(self, video: Streamable, from_s: float) -> Iterator[frame_sampling.SampledFrame]:
        """Each part is sampled by itself, so that a resumed index equals one built at once."""
        times_s = frame_sampling.probe_times(video.duration_s, from_s)
        frames = video.stream(times_s, *self.embedder.frame_size(video.width, video.height))
        for part, run in groupby(
            frame_sampling.probes(times_s, frames), lambda p: p.time_s // PART_S
        ):
            if part * PART_S >= from_s:
                yield from frame_sampling.samples(run, self._gap_s)

    def _tensors(self, batch: list[frame_sampling.SampledFrame]) -> dict[str, Tensor]:
        times_s, frames, cuts_s = zip(*batch, strict=True)
        return {
            "times_s": torch.tensor(times_s, dtype=torch.float64),
            "cuts_s": torch.tensor(cuts_s, dtype=torch.float64),
            "vectors": self.embedder.embed_frames(frames).half(),
        }


@contextmanager
def _progress(stage: str, title: str, total: int) -> Iterator[Callable[..., None]]:
    """A bar, whose updates the listener gets too."""

    def update(completed: int) -> None:
        update_bar(completed=completed)
        if listener := progress_listener.get():
            listener(IndexProgress(stage, min(completed, total), total))

    with progress_bar(title, total) as update_bar:
        update(0)
        yield update


def _lines(rows: Iterable[Any]) -> list[TextLine]:
    return [TextLine(text, Box(*box)) for text, box in rows]


def _words_of(about: dict[str, Any], passages: dict[str, Any], path: MediaPath) -> FileWords:
    by_source = {}
    for source, (stems, warnings, is_whole) in about["sources"].items():
        own = [[Line(*row) for row in rows] for rows in passages.get(source, ())]
        by_source[source] = Words(stems, own, _named(warnings, path), is_whole)
    return FileWords(about["media"], by_source)


def _words_key(content: str, recipe: str) -> str:
    return hashlib.sha256(f"words {content} {recipe}".encode()).hexdigest()


def _unnamed(warnings: Iterable[str], path: MediaPath) -> list[str]:
    """A copy or a renamed file shares the index, so its warnings name no file."""
    return [text.replace(repr(os.fspath(path)), "{file}") for text in warnings]


def _named(warnings: Iterable[str], path: MediaPath) -> list[str]:
    return [text.replace("{file}", repr(os.fspath(path))) for text in warnings]


def _joined(pieces: list[dict[str, Tensor]]) -> bytes:
    return safetensors.torch.save({key: torch.cat([p[key] for p in pieces]) for key in pieces[0]})
