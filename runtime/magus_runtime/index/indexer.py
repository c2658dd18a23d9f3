"""Building the index of a file, or finding it by the file's content."""

import json
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import safetensors.torch
import torch
from torch import Tensor

from magus_engines.cache import EngineCache, digest_of, file_digest, write_whole
from magus_engines.errors import MagusError
from magus_engines.progress import progress_bar
from magus_runtime.auxiliary import ocr
from magus_runtime.auxiliary.ocr import TextRecognizer
from magus_runtime.clips import Cue, Streamable
from magus_runtime.embedding import Embedder
from magus_runtime.hearing import speech as hearing
from magus_runtime.index import page_index, sampling
from magus_runtime.index.frame_index import FrameIndex
from magus_runtime.index.page_index import PageIndex
from magus_runtime.index.store import IndexStore
from magus_runtime.media import Document, MediaPath, open_media
from magus_runtime.media.files import CHANGED, FELL_BACK, open_file, unreadable
from magus_runtime.precedence import Precedence
from magus_runtime.prefetch import prefetched

if TYPE_CHECKING:
    from magus_runtime.media.recording import Recording

PART_S = 120  # the most of a video that a kill can cost
_FRAMES_FILE = "frames.safetensors"


class Indexer:
    """Its methods block. They give up soon after `stop` is set, and keep the finished parts."""

    def __init__(
        self,
        store: IndexStore,
        cache: EngineCache,
        embedder: Embedder,
        whisper: hearing.Whisper,
        recognizer: TextRecognizer,
        gap_s: float,
        precedence: Precedence,
    ) -> None:
        self._precedence = precedence
        self._store, self._cache, self._gap_s = store, cache, gap_s
        self.embedder, self.whisper, self._recognizer = embedder, whisper, recognizer

    def frames(
        self, path: MediaPath, video: Streamable | None = None, stop: threading.Event | None = None
    ) -> FrameIndex:
        """`video` is the file, if it is open. Else it is opened only to build the index."""
        content, check = self._identify(path, stop)
        key = digest_of("frames", content, self.embedder.digest, self._gap_s, sampling.VERSION)
        of_this_run: list[str] = []

        def build(folder: Path) -> dict[str, Any]:
            opened = video or open_media(path, device=str(self.embedder.placement.device))
            if opened.kind != "video":
                raise unreadable(path, f"it is {opened.kind}, not video; name a video")
            self._embed(opened, Path(path).name, folder, check)
            of_this_run.extend(text for text in opened.warnings if FELL_BACK in text)
            lasting = (text for text in opened.warnings if text not in of_this_run)
            warnings = _unnamed(lasting, path)
            about = {"duration_s": opened.duration_s, "gap_s": self._gap_s, "warnings": warnings}
            return _about("frames", path, self.embedder.name) | about

        with self._store.entry(key, build, check) as (folder, about):
            tensors = safetensors.torch.load((folder / _FRAMES_FILE).read_bytes())
            return FrameIndex(
                about["duration_s"],
                about["gap_s"],
                tensors["times_s"].numpy(),
                tensors["cuts_s"].numpy(),
                tensors["vectors"],
                _named(about["warnings"], path) + of_this_run,
            )

    def speech(
        self, path: MediaPath, recording: "Recording", stop: threading.Event | None = None
    ) -> list[Cue]:
        """What went wrong in decoding it is among the recording's warnings afterwards."""
        content, check = self._identify(path, stop)
        whisper = self.whisper

        def build(folder: Path) -> dict[str, Any]:
            rows, num_earlier = [], len(recording.warnings)
            blocks = recording.sound_blocks(hearing.RATE_HZ)
            title, total_s = f"Transcribing {Path(path).name}", math.ceil(recording.duration_s)
            with closing(blocks), progress_bar(title, total_s) as update:
                for number, window in enumerate(hearing.windows(blocks)):
                    if not (part := folder / f"part{number}.json").exists():
                        heard = whisper.hear(window)
                        check()
                        write_whole(part, json.dumps(heard).encode())
                    rows += json.loads(part.read_text("utf-8"))
                    update(completed=int(window.start_s))
                update(completed=total_s)
            warnings = _unnamed(recording.warnings[num_earlier:], path)
            return _about("speech", path, whisper.name) | {"cues": rows, "warnings": warnings}

        key = digest_of("speech", content, whisper.digest(self._cache), hearing.VERSION)
        with self._store.entry(key, build, check) as (_, about):
            stored = _named(about["warnings"], path)
            recording.warnings.extend([text for text in stored if text not in recording.warnings])
            return [Cue(*row) for row in about["cues"]]

    @contextmanager
    def pages(self, document: Document, stop: threading.Event | None = None) -> Iterator[PageIndex]:
        """Its text layer, and what is recognised on the pages that have none."""
        content, check = self._identify(path := document.path, stop)

        def build(folder: Path) -> dict[str, Any]:
            title, total = f"Reading {Path(path).name}", document.num_pages
            with (
                closing(PageIndex(folder / page_index.FILE)) as index,
                progress_bar(title, total) as update,
            ):
                for number in range(index.num_pages + 1, total + 1):
                    lines = self._recognizer.read_page(document, number)
                    check()
                    index.append(lines)
                    update(completed=number)
            return _about("text", path, ocr.NAME) | {"pages": total}

        key = digest_of("text", content, ocr.NAME, page_index.VERSION)
        with (
            self._store.entry(key, build, check) as (folder, _),
            closing(PageIndex(folder / page_index.FILE)) as index,
        ):
            yield index

    def read(self, document: Document, stop: threading.Event | None = None) -> None:
        """Builds its index ahead of the first question."""
        with self.pages(document, stop):
            pass

    def _identify(
        self, path: MediaPath, stop: threading.Event | None
    ) -> tuple[str, Callable[[], None]]:
        """The content's digest, and a check between steps that what is kept is of that content."""

        def state() -> tuple[int, int]:
            with open_file(path) as file:
                return (stat := os.fstat(file.fileno())).st_size, stat.st_mtime_ns

        def check() -> None:
            give_way()
            if stop is not None and stop.is_set():
                raise MagusError("indexing was stopped")
            if state() != hashed_state:
                raise unreadable(path, CHANGED)

        hashed_state, give_way = state(), self._precedence.yielder()
        return self._cache.remembered(Path(path), file_digest), check

    def _embed(self, video: Streamable, name: str, folder: Path, check: Callable[[], None]) -> None:
        num_parts = int(sampling.probe_times(video.duration_s)[-1] // PART_S) + 1
        parts = [folder / f"part{number}.safetensors" for number in range(num_parts)]
        num_done = next((n for n, part in enumerate(parts) if not part.exists()), num_parts)
        if num_done < num_parts:
            picked = self._samples(video, num_done * PART_S)
            total_s = math.ceil(video.duration_s)
            with (
                closing(prefetched(picked, 2 * self.embedder.batch_size + 6)) as samples,
                progress_bar(f"Indexing {name}", total_s) as update,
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

    def _samples(self, video: Streamable, from_s: float) -> Iterator[sampling.Sample]:
        """Each part is sampled by itself, so that a resumed index equals one built at once."""
        times_s = sampling.probe_times(video.duration_s, from_s)
        frames = video.stream(times_s, *self.embedder.frame_size(video.width, video.height))
        for part, run in groupby(sampling.probes(times_s, frames), lambda p: p.time_s // PART_S):
            if part * PART_S >= from_s:
                yield from sampling.samples(run, self._gap_s)

    def _tensors(self, batch: list[sampling.Sample]) -> dict[str, Tensor]:
        times_s, frames, cuts_s = zip(*batch, strict=True)
        return {
            "times_s": torch.tensor(times_s, dtype=torch.float64),
            "cuts_s": torch.tensor(cuts_s, dtype=torch.float64),
            "vectors": self.embedder.embed_frames(frames).half(),
        }


def _about(kind: str, path: MediaPath, model: str) -> dict[str, Any]:
    return {"kind": kind, "source": str(Path(path).absolute()), "model": model}


def _unnamed(warnings: Iterable[str], path: MediaPath) -> list[str]:
    """A copy or a renamed file shares the index, so its warnings name no file."""
    return [text.replace(repr(os.fspath(path)), "{file}") for text in warnings]


def _named(warnings: Iterable[str], path: MediaPath) -> list[str]:
    return [text.replace("{file}", repr(os.fspath(path))) for text in warnings]


def _joined(pieces: list[dict[str, Tensor]]) -> bytes:
    return safetensors.torch.save({key: torch.cat([p[key] for p in pieces]) for key in pieces[0]})
