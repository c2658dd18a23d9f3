"""The four tools. Their docstrings and their arguments' descriptions are what an assistant reads.

What needs torch is imported in the first call that needs a model, so that the server answers
`initialize` at once.
"""

import threading
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from itertools import islice
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from mcp.types import ContentBlock
from pydantic import BeforeValidator, Field

from magus import result
from magus.mcp import replies
from magus.mcp.folders import Folders
from magus.mcp.pictures import MAX_PICTURES, pictures_of
from magus.mcp.progress import current_progress
from magus.profile import Profile
from magus_engines.errors import InputError
from magus_runtime.concurrency import in_own_thread
from magus_runtime.media import MediaError, media_kind
from magus_runtime.media.clips import Cue

if TYPE_CHECKING:
    from magus.library import Library
    from magus.service import Service

_PAGE_FILES, _PAGE_BYTES = 100, 24_000  # at most about 10,000 tokens
_CUE_CHARS = 2000
_CUE_JSON_BYTES = 48  # around its text
_MAX_HITS = 30
_NO_MEDIA = "media is empty, so no file was read for this answer; `find` lists the files"

_ONE_OR_MORE = BeforeValidator(lambda given: given if isinstance(given, list) else [given])
Names = Annotated[list[str], _ONE_OR_MORE]
Seconds = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Times = Annotated[list[Seconds], Field(max_length=MAX_PICTURES), _ONE_OR_MORE]
Pages = Annotated[list[int], Field(max_length=MAX_PICTURES), _ONE_OR_MORE]
OneFile = Annotated[str, Field(description="The path of the file.")]
Offset = Annotated[int, Field(ge=0, le=10**9, description="The next_offset of the call before.")]
Language = Annotated[str | None, Field(description="The spoken language. By default detected.")]
Encoding = Annotated[str | None, Field(description="Subtitles' charset, if an error asks.")]


class Tools:
    def __init__(self, folders: Folders, profile: Profile) -> None:
        self.folders, self.profile = folders, profile
        self._lock = threading.Lock()
        self._opened: tuple[Service, Library] | None = None

    async def ask(
        self,
        question: Annotated[str, Field(description="One question that stands by itself.")],
        media: Annotated[Names, Field(description="The paths of the files that it is about.")],
        choices: Annotated[
            list[str] | None, Field(description="The answer will be exactly one of these.")
        ] = None,
        language: Language = None,
        encoding: Encoding = None,
    ) -> replies.Answer:
        """Answer a question about pictures, videos, sound, subtitles or PDFs, with evidence.

        A vision-language model searches the files and cites time ranges or pages. It can be
        wrong, so check what matters with `frames` or `transcript`. It sees only the files given
        here, remembers no earlier call, and answers in text: it makes no pictures or files.
        """
        self._require_short(question, *choices or ())
        self.profile.runtime.require_few(len(media))
        paths = await in_own_thread(lambda: list(map(self.folders.resolve, media)))
        service, _ = await in_own_thread(self._open)
        from magus.pipeline.request import AskRequest

        _follow_indexing()
        # This task has no plan, so no wording can start a generator or write a file.
        settings = service.settings({"task": "answer", "language": language, "encoding": encoding})
        answer = await service.ask(AskRequest(question, settings, paths, choices))
        return replies.Answer(
            answer=answer.text,
            confidence=answer.confidence,
            evidence=[replies.Evidence(**_place(each)) for each in answer.evidence[:_MAX_HITS]],
            warnings=[_NO_MEDIA] * (not paths) + answer.warnings,
        )

    async def find(
        self,
        query: Annotated[
            str | None,
            Field(description="What is seen ('a dog on a beach'), or words said or written."),
        ] = None,
        media: Annotated[
            Names | None, Field(description="Files or folders to look in. By default all.")
        ] = None,
        like: Annotated[
            str | None, Field(description="In place of a query, the path of an example picture.")
        ] = None,
        top: Annotated[int, Field(ge=1, le=_MAX_HITS, description="How many hits.")] = 5,
        offset: Offset = 0,
        language: Language = None,
        encoding: Encoding = None,
    ) -> replies.Found:
        """List the files (with no query), or search what is seen, said and written in them.

        Call it with no arguments to learn which files there are; that is quick. A search gives
        time ranges and pages, the best first; if nothing matches, the nearest frames, with
        is_match false. Speech and text are matched by keyword, so use words that would occur.
        A file's first search indexes it, which can take minutes, so in a large folder give media.
        """
        errors: list[str] = []
        in_folders = partial(self.folders.media, media or (), errors)
        if not (query or like):
            return await in_own_thread(_listing, in_folders(), offset, errors)
        if offset:
            raise InputError("only a listing takes an offset; for more hits, raise top")
        self._require_short(query or "")

        def search() -> replies.Found:
            example = self.folders.resolve(like) if like else None
            if not (files := list(in_folders(("video", "image")) if like else in_folders())):
                wanted = "video or picture" if like else "media"
                raise InputError("; ".join(errors[:3]) or f"there is no {wanted} in that folder")
            service, library = self._open()
            from magus.pipeline.trace import RequestTrace

            progress = current_progress.get()

            def listen(_: str, event: dict[str, Any]) -> None:
                name, stage = Path(event["file"]).name, event["stage"]
                doing = f"Indexing {name}: {stage}" if stage else f"Searching {name}"
                progress.note(doing, event["done"], event["total"])

            trace = RequestTrace(listen)
            settings = service.settings({"language": language, "encoding": encoding})
            found = library.find(query or None, files, settings, trace, top=top, like=example)
            if not found.num_done:
                raise InputError("; ".join(found.errors[:3]))
            best = [hit for hit in found.hits if hit.is_match] or found.hits
            hits = [replies.Hit(**_place(hit)) for hit in best]
            return replies.Found(hits=hits, warnings=[*errors, *found.errors, *trace.warnings])

        return await in_own_thread(search)

    async def transcript(
        self,
        file: OneFile,
        start_s: Seconds = 0,
        end_s: Seconds | None = None,
        offset: Offset = 0,
        language: Language = None,
        encoding: Encoding = None,
    ) -> replies.Transcript:
        """Read what is said in a video, a sound or subtitles, with times in seconds.

        It comes from the subtitles or by speech recognition, which takes a while the first time.
        A long one comes in pages. To read around a hit of `find`, give start_s and end_s.
        """
        if end_s is not None and end_s <= start_s:
            raise InputError(f"end_s ({end_s:g}) must be after start_s ({start_s:g})")

        def read() -> replies.Transcript:
            path, (service, library) = self.folders.resolve(file), self._open()
            _follow_indexing()
            settings = service.settings({"language": language, "encoding": encoding})
            whole, warnings = library.transcript(path, settings)
            rest = list(_in_short_cues(whole.during(start_s, end_s or inf)))[offset:]
            page = [replies.Cue(**cue._asdict()) for cue in _first_page(rest)]
            return replies.Transcript(
                cues=page,
                next_offset=offset + len(page) if len(page) < len(rest) else None,
                speech_ends_s=max((cue.end_s for cue in whole.cues), default=0),
                warnings=warnings,
            )

        return await in_own_thread(read)

    async def frames(
        self,
        file: OneFile,
        times_s: Annotated[
            Times | None, Field(description="Seconds into a video. By default four, evenly spread.")
        ] = None,
        pages: Annotated[
            Pages | None, Field(description="Of a document, from 1. By default the first.")
        ] = None,
    ) -> list[ContentBlock]:
        """See for yourself: a video's frames at times in seconds, a PDF's pages, or a picture.

        It is quick and needs no index. The fewer you ask for, the larger they come, so ask for
        one to read small print. Each label gives the video's length or the number of pages.
        """
        path = await in_own_thread(self.folders.resolve, file)
        return await in_own_thread(pictures_of, path, times_s or (), pages or ())

    def _open(self) -> "tuple[Service, Library]":
        """It blocks."""
        with self._lock:
            from magus.library import Library
            from magus.service import Service

            self._opened = self._opened or (service := Service(self.profile), Library(service))
            return self._opened

    def _require_short(self, *texts: str) -> None:
        if sum(map(len, texts)) > (limit := self.profile.serve.max_text_chars):
            raise InputError(f"the text is over serve.max_text_chars ({limit:,}); send less")


def _follow_indexing() -> None:
    from magus_runtime.index.indexer import IndexProgress, progress_listener

    progress = current_progress.get()

    def listen(event: IndexProgress) -> None:
        progress.note(f"Indexing: {event.stage}", event.done, event.total)

    progress_listener.set(listen)


def _place(evidence: result.Evidence) -> dict[str, Any]:
    """A page has no times."""
    return asdict(evidence) | ({"start_s": None, "end_s": None} if evidence.page else {})


def _listing(paths: Iterator[Path], offset: int, errors: list[str]) -> replies.Found:
    page, files = list(islice(paths, offset, offset + _PAGE_FILES + 1)), []
    for path in page[:_PAGE_FILES]:
        try:
            kind = media_kind(path)
            files.append(replies.File(file=str(path), kind=kind, size_bytes=path.stat().st_size))
        except MediaError as error:
            errors.append(str(error))
    next_offset = offset + _PAGE_FILES if page[_PAGE_FILES:] else None
    return replies.Found(files=files, next_offset=next_offset, warnings=errors)


def _in_short_cues(cues: list[Cue]) -> Iterator[Cue]:
    """One subtitle may be longer than a page."""
    for cue in cues:
        for start in range(0, len(cue.text), _CUE_CHARS):
            yield cue._replace(text=cue.text[start : start + _CUE_CHARS])


def _first_page(cues: list[Cue]) -> Iterator[Cue]:
    size_bytes = 0
    for cue in cues:
        yield cue
        if (size_bytes := size_bytes + _CUE_JSON_BYTES + len(cue.text.encode())) > _PAGE_BYTES:
            return
