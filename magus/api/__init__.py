"""The Python API."""

import os
import warnings
import weakref
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, Self, TypedDict, TypeVar, Unpack, cast

from magus.agents.reasoning.actions import ToolFunction
from magus.api.attachments import Media, Scratch, attachment_of, listed
from magus.api.conversation import Answer, Exchange, History, Parsed, json_schema_of, turns_of
from magus.chapters import read_chapters
from magus.library import SOURCES, Hit, IndexedFile, Library, read_transcript, write_clips
from magus.pipeline.chapters import Chapter
from magus.pipeline.outputs import Outputs
from magus.pipeline.request import AskRequest, as_paths
from magus.pipeline.trace import RequestTrace
from magus.profile import SearchOptions, SearchSettings
from magus.profiles import load_profile
from magus.service import Service
from magus.validation import unknown
from magus_engines.errors import InputError
from magus_runtime.concurrency import in_own_thread, in_thread, run_blocking
from magus_runtime.media import MediaError, MediaPath
from magus_runtime.media.clips import Cue

T = TypeVar("T")
Paths = MediaPath | Iterable[MediaPath]


class SpeechOptions(TypedDict, total=False):
    encoding: str | None  # of subtitles
    language: str | None


class MagusWarning(UserWarning):
    """Of a call that returns a list. An answer has its own `warnings`."""


class Magus:
    """Answers requests with a profile's models, each loaded when it is first needed.

    Requests made at the same time, from any thread or event loop, share one batch. Cancelling a
    coroutine stops its work and frees its memory.
    """

    def __init__(
        self,
        profile: str | os.PathLike[str] = "small",
        *,
        backend: str | None = None,
        device: str | None = None,
        model: str | os.PathLike[str] | None = None,
        thinking_tokens: int | None = None,
    ) -> None:
        """`model` is a hub name or a folder. It brings its own budgets, KV pool and policy."""
        self._service = Service(load_profile(profile, backend, device, model, thinking_tokens))
        self._library, self._scratch = Library(self._service), Scratch()
        weakref.finalize(self, self._scratch.erase_indexes)

    def ask(
        self,
        question: str,
        media: Media | Iterable[Media] | None = None,
        *,
        choices: Sequence[str] | None = None,
        system: str | None = None,
        history: History | None = None,
        schema: type[Parsed] | None = None,
        max_tokens: int | None = None,
        out: MediaPath | None = None,
        trace: MediaPath | None = None,
        **options: Unpack[SearchOptions],
    ) -> Answer[Parsed]:
        """With `choices`, the text is exactly one of them. With a `schema`, `parsed` is its model.

        `history` is an earlier answer to follow up on. Generated files go into the folder `out`,
        by default the current one. Raises `InputError`.
        """
        request = self._request(question, choices, max_tokens, Outputs(out, trace), options)
        exchange = self._exchange(request, media, system, history, schema)
        with self._scratch.staging(exchange.attachments) as staged:
            staged.write()
            result = run_blocking(self._service.prepare(exchange.request(staged)).run())
        return exchange.answer(result, staged)

    async def ask_async(
        self,
        question: str,
        media: Media | Iterable[Media] | None = None,
        *,
        choices: Sequence[str] | None = None,
        system: str | None = None,
        history: History | None = None,
        schema: type[Parsed] | None = None,
        max_tokens: int | None = None,
        out: MediaPath | None = None,
        trace: MediaPath | None = None,
        **options: Unpack[SearchOptions],
    ) -> Answer[Parsed]:
        request = self._request(question, choices, max_tokens, Outputs(out, trace), options)
        exchange = await in_thread(self._exchange, request, media, system, history, schema)
        with self._scratch.staging(exchange.attachments) as staged:
            await in_thread(staged.write)
            result = await self._service.ask(exchange.request(staged))
        return exchange.answer(result, staged)

    def find(
        self,
        query: str | None,
        paths: Paths,
        *,
        like: Media | None = None,
        top: int = 5,
        sources: Collection[str] = SOURCES,
        clips: MediaPath | None = None,
        **options: Unpack[SpeechOptions],
    ) -> list[Hit]:
        """The best first, for words or for a picture. Files that have no index get one."""
        return _warned(*self._find(query, paths, like, top, sources, clips, options))

    async def find_async(
        self,
        query: str | None,
        paths: Paths,
        *,
        like: Media | None = None,
        top: int = 5,
        sources: Collection[str] = SOURCES,
        clips: MediaPath | None = None,
        **options: Unpack[SpeechOptions],
    ) -> list[Hit]:
        given = query, paths, like, top, sources, clips, options
        return _warned(*await in_own_thread(self._find, *given))

    def index(self, paths: Paths, **options: Unpack[SpeechOptions]) -> list[IndexedFile]:
        """Builds in advance all that `find` and `ask` need of these files and folders."""
        return _warned(*self._index(paths, options))

    async def index_async(
        self, paths: Paths, **options: Unpack[SpeechOptions]
    ) -> list[IndexedFile]:
        return _warned(*await in_own_thread(self._index, paths, options))

    def transcript(self, media: Media, **options: Unpack[SpeechOptions]) -> list[Cue]:
        """Of a video, a sound or subtitles: the one that a question would use."""
        return _warned(*self._transcript(media, options))

    async def transcript_async(self, media: Media, **options: Unpack[SpeechOptions]) -> list[Cue]:
        return _warned(*await in_own_thread(self._transcript, media, options))

    def chapters(self, media: Media, **options: Unpack[SpeechOptions]) -> list[Chapter]:
        """Titled ranges that cover a recording."""
        return _warned(*run_blocking(self._chapters(media, options)))

    async def chapters_async(self, media: Media, **options: Unpack[SpeechOptions]) -> list[Chapter]:
        return _warned(*await self._chapters(media, options))

    def add_action(
        self, name: str, skill: str, function: ToolFunction, *, modality: str | None = None
    ) -> None:
        """Lets the reasoning search take `function(question, paths)` as an expert's advice.

        The Selector is told its `skill`. With a `modality`, it is offered only for such input.
        """
        self._service.registry.add_tool(name, skill, function, modality)

    def close(self) -> None:
        """Unloads the models. Requests still running fail."""
        self._service.close()
        self._scratch.erase_indexes()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(
        self,
        question: str,
        choices: Sequence[str] | None,
        max_tokens: int | None,
        outputs: Outputs,
        options: SearchOptions,
    ) -> AskRequest:
        if max_tokens is not None and not (type(max_tokens) is int and max_tokens > 0):
            raise InputError(f"max_tokens cannot be {max_tokens!r:.60}; give a whole number from 1")
        settings = self._service.settings(options).replaced({"answer_tokens": max_tokens})
        return AskRequest(question, settings, choices=choices, outputs=outputs)

    def _exchange(
        self,
        request: AskRequest,
        media: Media | Iterable[Media] | None,
        system: str | None,
        history: History | None,
        schema: Any,
    ) -> Exchange:
        self._service.profile.runtime.require_few(len(items := listed(media)))
        earlier = turns_of(history, system)
        json_schema = None if schema is None else json_schema_of(schema, request)
        request = replace(request, schema=json_schema, is_conversation=bool(earlier))
        return Exchange(request, [*map(attachment_of, items)], earlier, schema)

    def _settings(self, options: SpeechOptions) -> SearchSettings:
        for name in options.keys() - (known := SpeechOptions.__annotations__).keys():
            raise InputError(unknown("option", name, list(known)))
        return self._service.settings(cast(SearchOptions, options))

    def _find(
        self,
        query: str | None,
        paths: Paths,
        like: Media | None,
        top: int,
        sources: Collection[str],
        clips: MediaPath | None,
        options: SpeechOptions,
    ) -> tuple[list[Hit], list[str]]:
        settings, trace = self._settings(options), RequestTrace()
        examples = [] if like is None else [attachment_of(like)]
        with self._scratch.staging(examples) as staged:
            staged.write()
            like = staged[examples[0]] if examples else None
            found = self._library.find(
                query, as_paths(paths), settings, trace, top=top, like=like, sources=sources
            )
        _require_any(found.num_done, found.errors)
        hits = [replace(hit, why=staged.unstaged(hit.why)) for hit in found.hits]
        hits = hits if clips is None else write_clips(hits, clips, trace)
        return hits, trace.warnings + found.errors

    def _index(self, paths: Paths, options: SpeechOptions) -> tuple[list[IndexedFile], list[str]]:
        trace = RequestTrace()
        indexed = self._library.index(as_paths(paths), self._settings(options), trace)
        _require_any(len(indexed.files), indexed.errors)
        return indexed.files, trace.warnings + indexed.errors

    def _transcript(self, media: Media, options: SpeechOptions) -> tuple[list[Cue], list[str]]:
        settings, trace = self._settings(options), RequestTrace()
        with self._scratch.staging([recording := attachment_of(media)]) as staged:
            staged.write()
            cues = read_transcript(self._service, staged[recording], settings, trace).cues
        return list(cues), [*map(staged.unstaged, trace.warnings)]

    async def _chapters(
        self, media: Media, options: SpeechOptions
    ) -> tuple[list[Chapter], list[str]]:
        settings, trace = self._settings(options), RequestTrace()
        with self._scratch.staging([recording := await in_thread(attachment_of, media)]) as staged:
            await in_thread(staged.write)
            chapters = await read_chapters(self._service, staged[recording], settings, trace)
        return chapters, [*map(staged.unstaged, trace.warnings)]


def _require_any(num_done: int, errors: list[str]) -> None:
    """A bad file fails alone, unless none is good."""
    if errors and not num_done:
        raise MediaError("\n".join(errors))


def _warned(found: T, texts: Iterable[str]) -> T:
    for text in texts:
        warnings.warn(text, MagusWarning, stacklevel=3)
    return found
