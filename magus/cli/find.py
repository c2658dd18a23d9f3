"""`magus index`, `find` and `transcript`. Of many files, a bad one fails alone."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from operator import attrgetter
from os.path import realpath
from pathlib import Path
from typing import NamedTuple, cast

from magus.pipeline.question import checked_text
from magus.pipeline.trace import RequestTrace
from magus.profile import SearchOptions
from magus.result import Evidence
from magus.service import Service
from magus_engines.runners import gpu_check
from magus_runtime.index.frame_index import BestFrames
from magus_runtime.index.store import BrokenIndexError
from magus_runtime.media import Document, MediaError, media_kind, open_media
from magus_runtime.media.clips import Cue, clock
from magus_runtime.media.files import unreadable

# In a folder, a file that cannot be read is passed over in silence unless it is named like these.
_SUFFIXES = {
    "video": (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mts", ".wmv", ".mpg", ".flv"),
    "audio": (".mp3", ".wav", ".flac", ".m4a", ".aac", ".ogg", ".opus", ".wma", ".aiff"),
    "document": (".pdf",),
}
_INDEXED = tuple(_SUFFIXES)


class FilesReport(NamedTuple):
    num_done: int
    errors: list[str]
    warnings: list[str]


def index(
    service: Service, names: Sequence[str], options: SearchOptions, report: Callable[[str], object]
) -> FilesReport:
    settings, trace = service.settings(options), _trace(service)

    def index_one(path: str) -> object:
        if (kind := media_kind(path)) not in _INDEXED:
            raise unreadable(path, f"its kind is {kind}; name a video, a sound or a document")
        if kind == "document":
            document = cast(Document, open_media(path))
            service.indexer.read(document)
            trace.warn_of(path, document.warnings)
            return report(f"{path}: {document.num_pages} page{'s' * (document.num_pages > 1)}")
        recording = service.open_recording(path, settings, trace)
        recording.index(service.indexer, trace)
        facts = [clock(recording.duration_s), f"{len(recording.cues)} cues"]
        if frames := recording.frames:
            facts += [f"{len(frames.shots)} shots", f"{len(frames.times_s)} frames"]
        return report(f"{path}: {', '.join(facts)}")

    return _each(names, _INDEXED, index_one, trace)


def find(
    service: Service, query: str, names: Sequence[str], top: int
) -> tuple[list[Evidence], FilesReport]:
    """The best ranges of all the videos. Those that have no index get one.

    A range scores as its best frame, so only the `top` videos with the best frames have any.
    """
    query = " ".join(checked_text(query, "the query").split())
    indexer, trace, found = service.indexer, _trace(service), list[Evidence]()
    embedder, device = indexer.embedder, indexer.embedder.placement.device
    embedded = cache(lambda: embedder.embed_texts([query]))  # not before a file has proved good
    best_frames = BestFrames(embedded, device)

    def skim(path: str, real_path: str) -> bool:
        if stored := indexer.stored_vectors(real_path, path):
            best_frames.add(path, stored[0])
            if stored[1]:
                trace.warn(*stored[1])
        return bool(stored)

    def search(path: str) -> None:
        if (kind := media_kind(path)) != "video":
            raise unreadable(path, f"its kind is {kind}; name a video")
        frames = indexer.frames(path)
        trace.warn(*frames.warnings)
        best_frames.add(path, frames.vectors.numpy().tobytes())

    outcome = _each(names, ("video",), search, trace, skim)
    for path in best_frames.top(top):
        frames = indexer.frames(path)
        (scores,) = frames.similarities(embedded(), device)
        for start_s, end_s, similarity, _ in frames.hits(scores, embedder.logit_scale, top):
            found.append(Evidence(path, start_s, end_s, similarity, f"looks like {query}"))
    return sorted(found, key=lambda evidence: -evidence.score)[:top], outcome


def transcript(service: Service, name: str, options: SearchOptions) -> tuple[list[Cue], list[str]]:
    """The one that a question would use, and the warnings."""
    settings, trace, path = service.settings(options), RequestTrace(), os.path.expanduser(name)
    if (kind := media_kind(path)) in ("image", "document"):
        raise unreadable(path, f"its kind is {kind}; name a video, a sound or subtitles")
    recording = service.open_recording(path, settings, trace)
    recording.transcribe(service.indexer, trace)
    trace.warn(*recording.source.warnings)
    if not recording.cues:
        lack = "no clear speech" if recording.source.has_audio else "no sound and no subtitles"
        trace.warn(f"{path!r} has {lack}")
    return recording.cues, trace.warnings


def _trace(service: Service) -> RequestTrace:
    """These commands load no main model, which would have checked the GPU's kernels."""
    trace = RequestTrace()
    if fault := gpu_check.check_kernels(service.placement.device, service.cache):
        trace.warn(gpu_check.as_warning(fault))
    return trace


def _each(
    names: Sequence[str],
    kinds: Sequence[str],
    work: Callable[[str], object],
    trace: RequestTrace,
    shortcut: Callable[[str, str], bool] = lambda path, real_path: False,
) -> FilesReport:
    """`shortcut` is tried first, and gives True if it has done a file's work without opening it."""
    num_done, errors = 0, list[str]()
    seen = set[str]()  # real paths, so that a file counts once
    for name in map(os.path.expanduser, names):
        is_folder, has_any = Path(name).is_dir(), False
        for path, real_path in _files_in(name, errors) if is_folder else [(name, realpath(name))]:
            if real_path not in seen:
                try:
                    if not shortcut(path, real_path):
                        if is_folder and not _is_among(path, kinds):
                            continue
                        work(path)
                    num_done += 1
                except (MediaError, BrokenIndexError) as error:
                    errors.append(str(error))
                seen.add(real_path)
            has_any = True
        if not has_any:
            errors.append(f"the folder {name!r} holds no {' or '.join(kinds)}")
    return FilesReport(num_done, errors, trace.warnings)


def _files_in(folder: str, errors: list[str]) -> Iterator[tuple[str, str]]:
    """Each path and its real one. In subfolders too, but for what is hidden."""
    try:
        with os.scandir(folder) as listed:
            entries = sorted((e for e in listed if e.name[0] != "."), key=attrgetter("name"))
    except OSError as error:
        errors.append(str(error))
        return
    real_folder = realpath(folder).rstrip("/")
    for entry in (entry for entry in entries if not entry.is_dir()):
        real_path = realpath(entry) if entry.is_symlink() else f"{real_folder}/{entry.name}"
        yield entry.path.removeprefix("./"), real_path
    for entry in (entry for entry in entries if entry.is_dir(follow_symlinks=False)):
        yield from _files_in(entry.path, errors)


def _is_among(path: str, kinds: Sequence[str]) -> bool:
    try:
        return media_kind(path) in kinds
    except MediaError:
        return any(Path(path).suffix.lower() in _SUFFIXES[kind] for kind in kinds)
