"""`magus index` and `magus find`: many files, of which a bad one fails alone."""

import os
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

from magus.footage import Footage
from magus.journal import Journal
from magus.question import checked_text
from magus.result import Evidence
from magus.service import Service
from magus_engines import first_use
from magus_runtime.clips import clock
from magus_runtime.index.store import BrokenIndexError
from magus_runtime.media import Document, MediaError, media_kind, open_media
from magus_runtime.media.files import unreadable

# In a folder, a file that cannot be read is passed over in silence unless it is named like these.
_SUFFIXES = {
    "video": (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mts", ".wmv", ".mpg", ".flv"),
    "audio": (".mp3", ".wav", ".flac", ".m4a", ".aac", ".ogg", ".opus", ".wma", ".aiff"),
    "document": (".pdf",),
}
_INDEXED = tuple(_SUFFIXES)


class Outcome(NamedTuple):
    num_done: int
    errors: list[str]
    warnings: list[str]


def index(
    service: Service, names: Sequence[str], encoding: str | None, report: Callable[[str], object]
) -> Outcome:
    journal = _journal(service)

    def index_one(path: str) -> object:
        if (kind := media_kind(path)) not in _INDEXED:
            raise unreadable(path, f"its kind is {kind}; name a video, a sound or a document")
        source = open_media(path, device=str(service.placement.device))
        if isinstance(source, Document):
            service.indexer.read(source)
            journal.warn(*(f"{path}: {warning}" for warning in source.warnings))
            return report(f"{path}: {source.num_pages} page{'s' * (source.num_pages > 1)}")
        footage = Footage(path, source)
        footage.index(service.indexer, journal, encoding)
        facts = [clock(footage.duration_s), f"{len(footage.cues)} cues"]
        if frames := footage.frames:
            facts += [f"{len(frames.shots)} shots", f"{len(frames.times_s)} frames"]
        return report(f"{path}: {', '.join(facts)}")

    return _each(names, _INDEXED, index_one, journal)


def find(
    service: Service, query: str, names: Sequence[str], top: int
) -> tuple[list[Evidence], Outcome]:
    """The best ranges of all the videos. Those that have no index get one."""
    query = " ".join(checked_text(query, "the query").split())
    indexer, journal, found = service.indexer, _journal(service), list[Evidence]()
    embedder = indexer.embedder
    embedded = cache(lambda: embedder.embed_texts([query]))  # not before a file has proved good

    def search(path: str) -> None:
        if (kind := media_kind(path)) != "video":
            raise unreadable(path, f"its kind is {kind}; name a video")
        frames = indexer.frames(path)
        journal.warn(*frames.warnings)
        (scores,) = frames.similarities(embedded(), embedder.placement.device)
        for start_s, end_s, similarity, _ in frames.hits(scores, embedder.logit_scale, top):
            found.append(Evidence(path, start_s, end_s, similarity, f"looks like {query}"))

    outcome = _each(names, ("video",), search, journal)
    return sorted(found, key=lambda evidence: -evidence.score)[:top], outcome


def _journal(service: Service) -> Journal:
    """These commands load no main model, which would have checked the GPU's kernels."""
    journal = Journal()
    if fault := first_use.check_kernels(service.placement.device, service.cache):
        journal.warn(first_use.as_warning(fault))
    return journal


def _each(
    names: Sequence[str], kinds: Sequence[str], work: Callable[[str], object], journal: Journal
) -> Outcome:
    num_done, errors = 0, list[str]()
    paths: dict[str, str] = {}  # by their real ones, so that a file counts once
    for name in map(os.path.expanduser, names):
        listed = list(_recordings_in(name, kinds, errors)) if Path(name).is_dir() else [name]
        if not listed:
            errors.append(f"the folder {name!r} holds no {' or '.join(kinds)}")
        paths |= {os.path.realpath(path): path for path in listed}
    for path in paths.values():
        try:
            work(path)
            num_done += 1
        except (MediaError, BrokenIndexError) as error:
            errors.append(str(error))
    return Outcome(num_done, errors, journal.warnings)


def _recordings_in(top: str, kinds: Sequence[str], errors: list[str]) -> Iterator[str]:
    """In its subfolders too, but for hidden ones."""
    for folder, subfolders, files in os.walk(top, onerror=lambda error: errors.append(str(error))):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for path in (Path(folder, name) for name in sorted(files) if not name.startswith(".")):
            try:
                is_wanted = media_kind(path) in kinds
            except MediaError:
                is_wanted = any(path.suffix.lower() in _SUFFIXES[kind] for kind in kinds)
            if is_wanted:
                yield str(path)
