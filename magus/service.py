"""From a request and its files to a `Job`. The API, commands and benchmarks share it."""

import math
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from magus.agents import cognition
from magus.agents.action_registry import ActionRegistry
from magus.agents.job import Job
from magus.agents.policy import model_leads
from magus.agents.roles import TEXT_ROLES, UNSCORED_ROLES, roles_of
from magus.agents.symphony import Symphony
from magus.bundle.manifest import Manifest
from magus.fitting import Fit, MainCheckpoint, fit, outline, size_of
from magus.pipeline.documents import DocumentReader
from magus.pipeline.inputs import (
    InputMessage,
    PictureDetail,
    files_of,
    messages_of,
    perceive,
    questions_of,
    step_inputs_of,
)
from magus.pipeline.media_generator import MediaGenerator
from magus.pipeline.perception import Perception, ReadingLimits
from magus.pipeline.question import Question
from magus.pipeline.recording import InputRecording, with_subtitles
from magus.pipeline.request import NO_HOOKS, AskRequest, RequestHooks
from magus.pipeline.trace import RequestTrace
from magus.pipeline.transcript import SubtitleCache
from magus.pipeline.typed_choices import split_choices
from magus.profile import Profile, SearchOptions, SearchSettings
from magus.result import Result
from magus_engines.diffusion.recipe import Recipe
from magus_engines.errors import InputError, MagusError
from magus_engines.models.registry import Checkpoint
from magus_engines.placement import Placement
from magus_engines.storage.cache import EngineCache
from magus_runtime.auxiliary.embedding import Embedder
from magus_runtime.auxiliary.generators import Synthesizer
from magus_runtime.auxiliary.model_pool import ModelPool
from magus_runtime.auxiliary.ocr import TextRecognizer
from magus_runtime.auxiliary.sound import Clap
from magus_runtime.auxiliary.speech.whisper import Whisper, language_code
from magus_runtime.concurrency import in_thread, run_blocking
from magus_runtime.core.memory_budget import GIB, DeviceMemory, MemoryBudget
from magus_runtime.core.priority import PriorityGate
from magus_runtime.index.indexer import Indexer
from magus_runtime.index.page_index import PageIndex
from magus_runtime.index.store import IndexStore
from magus_runtime.llm.endpoint import Endpoint
from magus_runtime.llm.local import LocalModel, ModelOptions
from magus_runtime.llm.messages import Prompt
from magus_runtime.llm.unloaded import UnloadedModel
from magus_runtime.media import Document, MediaPath, media_kind, open_media
from magus_runtime.media.subtitles import checked_encoding

if TYPE_CHECKING:
    from magus_runtime.llm.remote import RemoteModel


class Models(NamedTuple):
    main: LocalModel
    perception: Perception
    synthesizer: Synthesizer


class Service:
    """Owns a profile's models, which it loads on first need. Any thread may use it.

    `profile` and `placement` are provisional until the main model has its `fit`.
    """

    def __init__(self, profile: Profile) -> None:
        self.profile = profile
        model = profile.model
        self.placement = Placement.resolve(model.backend, model.device, model.precision)
        folder = Path(profile.bundle) if profile.bundle else None
        bundled = Manifest.read(folder).bundled(folder) if folder else None
        self.cache = EngineCache(int(profile.runtime.engine_cache_gib * GIB), bundled=bundled)
        listed = {role for remote in profile.remote.values() for role in remote.roles or ()}
        self.registry = ActionRegistry(profile.experts, bool(listed & {"expert", "selector"}))
        self._models: Models | None = None
        self._remote_models: Models | None = None
        self._indexer: Indexer | None = None
        self._outline_and_fit: tuple[MainCheckpoint, Fit] | None = None
        self._can_plan = False
        self._lock, self._closing = threading.RLock(), threading.Event()
        self._recognizer = TextRecognizer()
        self.priority, self._subtitles = PriorityGate(), SubtitleCache()
        self._index_store = IndexStore(int(profile.runtime.index_cache_gib * GIB))

        self._resources = ExitStack()
        # Also at exit and on collection, for those who never call close().
        self._unload = weakref.finalize(self, self._resources.close)
        limits = self.placement.device, profile.runtime.memory_gib
        budget, self._memory = MemoryBudget.of(*limits), DeviceMemory.of(*limits)
        self._model_pool = self._resources.enter_context(closing(ModelPool(budget)))
        device, is_native = self.placement.device, self.placement.backend == "native"
        self._whisper = Whisper(profile.hearing.speech, self._model_pool, device, is_native)
        self._clap = Clap(profile.hearing.sound, self._model_pool, device)

    @property
    def indexer(self) -> Indexer:
        """It needs no main model."""
        with self._lock:
            self._indexer = self._indexer or self._make_indexer()
            return self._indexer

    def _make_indexer(self) -> Indexer:
        model, settings = self.profile.model, self.profile.long_video
        placement = Placement.resolve(model.backend, model.device, settings.precision)
        embedder = Embedder(settings.retrieval, placement, self.cache, self._model_pool)
        models = embedder, self._whisper, self._recognizer
        return Indexer(
            self._index_store, self.cache, *models, settings.gap_s, self.priority, self._closing
        )

    def models(self, beside: Iterable[str] = (), is_local: bool = True) -> Models:
        """`beside` names, as `serve.preload` does, what must fit too before any is downloaded.

        Unless `is_local`, the main model is not opened, and only remote roles can be played.
        """
        with self._lock:
            if self._closing.is_set():
                raise MagusError("this Magus is closed; make a new one")
            self._remote_models = self._remote_models or self._connect()
            if not is_local:
                self._require_room(beside, self._remote_models.synthesizer)
                return self._remote_models
            if self._models is None:
                self._models = self._load(self._remote_models, beside)
            return self._models

    def model(self) -> LocalModel:
        return self.models().main

    @property
    def fit(self) -> Fit:
        """Of the main model. It downloads no weights."""
        return self._outlined()[1]

    def fitted(self, profile: Profile) -> Profile:
        """This one's profile or a variant of it, with the numbers of its automatic keys."""
        if not profile.automatic or profile.is_all_remote:
            return profile
        numbers = self.fit.profile.model_dump()
        automatic = profile.automatic.items()
        return profile.with_sections(
            **{name: {key: numbers[name][key] for key in keys} for name, keys in automatic}
        )

    @property
    def loaded_model(self) -> LocalModel | None:
        """It never blocks."""
        return models.main if (models := self._models) else None

    def needs_local(
        self,
        settings: SearchSettings,
        kinds: Iterable[str] = (),
        is_long: bool | None = None,
        has_schema: bool = False,
    ) -> bool:
        """Whether a request may call on a role that is not remote. See `roles_of`."""
        agents, remote_roles = self.profile.long_video.agents, self.profile.remote_roles
        roles = roles_of(settings, agents, self.registry, kinds, is_long, has_schema)
        return not (remote_roles and roles <= remote_roles.keys())

    def close(self) -> None:
        self._closing.set()
        with self._lock:
            self._unload()
            self._models = self._remote_models = None

    def settings(self, options: SearchOptions) -> SearchSettings:
        return self._checked(self.profile.search_with(options))

    async def ask(self, request: AskRequest, hooks: RequestHooks = NO_HOOKS) -> Result:
        return await (await in_thread(self.prepare, request, hooks)).run()

    def prepare(self, request: AskRequest, hooks: RequestHooks = NO_HOOKS) -> Job:
        """The blocking part of a request. Its faults are found before a download or a build."""
        settings, text, choices = self._checked(request.settings), request.text, request.choices
        Question.parse(text, choices)
        is_question = settings.task in ("auto", "answer", "long-video")
        if is_question and not choices:
            text, choices = split_choices(text)
        if choices and not is_question:
            raise InputError(f"the task {settings.task} takes no choices; leave out one of them")
        request = replace(request, text=text, settings=settings, choices=choices or None)
        paths = [*files_of(request.history), *request.media]
        kinds = self._kinds(paths)
        if settings.task == "long-video" and not set(kinds) - {"image", "document"}:
            raise InputError("the task long-video needs a video, a sound or subtitles; give one")

        trace = RequestTrace(lambda name, fields: hooks.on_event(name, fields, session))
        with trace.timing("reading"):
            over_s = self.profile.long_over_s(settings.task)
            recordings = self.open_recordings(paths, kinds, settings, over_s, trace)
        with trace.paused():
            is_long, has_schema = _is_searched(recordings), request.schema is not None
            is_local = self.needs_local(settings, kinds, is_long, has_schema)
            beside = self._sure_needs(settings, recordings)
            model, perception, synthesizer = self.models(beside, is_local)
            trace.warn(*model.warnings)
            plans = settings.task == "auto" and "planner" not in model.remotes
            if plans and not (self._can_plan or model_leads(model, settings, "planner")):
                run_blocking(cognition.warm_up(model.session()))
                self._can_plan = True
        if request.schema is not None and "answer" not in model.remotes:
            model.constraints.json(request.schema)  # refused now, and not after the search
        detail: PictureDetail = "noted"
        if self.registry.takes_advice({"image"}, settings):
            detail = "tiled" if settings.detail == "high" else "plain"
        with trace.timing("reading"):
            questions = [*questions_of(request.history), " ".join([text, *(choices or ())])]
            reader = self._reader(perception, trace)
            perceived = perceive(paths, kinds, recordings, reader, questions, detail)
        inputs = step_inputs_of(
            paths, kinds, recordings, perceived, request.history, request.labels
        )

        session, symphony = hooks.new_session(model, request.ignore_eos), None
        session.usage.remote_calls_left = settings.max_remote_calls
        session.text_roles, session.unscored_roles = TEXT_ROLES, UNSCORED_ROLES
        if recordings:
            symphony = Symphony(model, perception, self.indexer, self.profile.long_video, trace)
        generator = MediaGenerator(synthesizer, perception, self.profile.runtime, trace)
        kinds += request.assumed_kinds
        return Job(
            request, hooks, session, trace, inputs, kinds, self.registry, generator, symphony
        )

    def prompt(
        self, turns: Sequence[InputMessage], settings: SearchSettings, trace: RequestTrace
    ) -> Prompt:
        """For the bare model, to which no recording is long. It blocks."""
        paths: list[MediaPath] = [*files_of(turns)]
        kinds = self._kinds(paths)
        recordings = self.open_recordings(paths, kinds, self._checked(settings), math.inf, trace)
        model, perception, _ = self.models()
        trace.warn(*model.warnings)
        if "answer" in model.remotes:  # whose senses that one suits
            perception = self._perception(model, None)
        questions, reader = questions_of(turns), self._reader(perception, trace)
        detail: PictureDetail = "tiled" if settings.detail == "high" else "plain"
        percepts, _ = perceive(paths, kinds, recordings, reader, questions, detail)
        return Prompt(messages_of(turns, percepts))

    def open_recording(
        self, path: MediaPath, settings: SearchSettings, trace: RequestTrace
    ) -> InputRecording:
        """To be indexed, whatever its length. It blocks."""
        return self.open_recordings([path], [media_kind(path)], settings, -1, trace)[0]

    def open_recordings(
        self,
        paths: Sequence[MediaPath],
        kinds: Sequence[str],
        settings: SearchSettings,
        over_s: float,
        trace: RequestTrace,
    ) -> list[InputRecording]:
        """With their subtitles, if they have any. It blocks."""
        given = []
        # Each turn of a conversation may name it again, and not in the same spelling.
        named = {Path(path): (path, kind) for path, kind in zip(paths, kinds, strict=True)}
        for path, kind in named.values():
            source: Any
            if kind == "subtitles":
                source, transcript = self._subtitles.open(path, settings.encoding)
                trace.warn(*source.warnings)
            elif kind in ("video", "audio"):
                source, transcript = open_media(path, device=str(self.placement.device)), None
            else:
                continue
            is_long = source.duration_s > over_s
            given.append(InputRecording(path, source, is_long, settings.language, transcript))
        recordings = with_subtitles(given)
        has_loose_subtitles = any(each.source.kind == "subtitles" for each in recordings)
        for recording in recordings:
            if not recording.transcript and (recording.is_long or not has_loose_subtitles):
                recording.find_subtitles(self._subtitles, settings.encoding, trace)
        return recordings

    def _checked(self, settings: SearchSettings) -> SearchSettings:
        self.registry.require(settings.actions)
        if settings.encoding is not None:
            checked_encoding(settings.encoding)
        if settings.language is not None:
            return settings.replaced({"language": language_code(settings.language)})
        return settings

    def _reader(self, perception: Perception, trace: RequestTrace) -> DocumentReader:
        def index(document: Document) -> AbstractContextManager[PageIndex]:
            return self.indexer.pages(document)

        return DocumentReader(perception, index, trace)

    def _sure_needs(self, settings: SearchSettings, recordings: list[InputRecording]) -> list[str]:
        """The other models without which the request would fail, whatever its plan."""
        if settings.plan_only:
            return []
        if settings.task in self.profile.generators:
            return [settings.task]
        is_searched = any(each.is_long and each.source.kind == "video" for each in recordings)
        return ["retrieval"] if is_searched and settings.task != "auto" else []

    def _kinds(self, paths: list[MediaPath]) -> list[str]:
        self.profile.runtime.require_few(len(paths))
        return [media_kind(path) for path in paths]

    def _connect(self) -> Models:
        """All but the main model. Nothing is downloaded."""
        profile = self.profile
        with ExitStack() as resources:
            by_name = {}
            for name, keys in profile.remote.items():
                from magus_runtime.llm.remote import RemoteModel  # a slow import

                remote = RemoteModel(Endpoint(name, **keys.model_dump(exclude={"roles"})))
                by_name[name] = resources.enter_context(closing(remote))
            recipes = {name: Recipe(name, **keys) for name, keys in profile.generators.items()}
            place = profile.model.backend, str(self.placement.device)
            synthesizer = Synthesizer(recipes, *place, self.cache, self._model_pool, self.priority)
            resources.callback(synthesizer.close)
            self._resources.push(resources.pop_all())
        remotes = {role: by_name[name] for role, name in profile.remote_roles.items()}
        model = UnloadedModel(_model_options(profile), remotes)
        return Models(model, self._perception(model, model.remotes.get("answer")), synthesizer)

    def _outlined(self) -> tuple[MainCheckpoint, Fit]:
        with self._lock:
            if self._outline_and_fit is None:
                checkpoint = outline(self.profile.model.name)
                found = fit(self.profile, checkpoint, size_of(checkpoint), self._memory)
                if self.profile.automatic:  # else a CPU has no limit but the profile's own
                    self._memory.budget.require(found.sizes_bytes)
                self.profile, self.placement = found.profile, found.placement
                self._outline_and_fit = checkpoint, found
            return self._outline_and_fit

    def _load(self, remote_models: Models, beside: Iterable[str]) -> Models:
        unloaded, _, synthesizer = remote_models
        checkpoint, found = self._outlined()
        options, remotes = _model_options(self.profile), unloaded.remotes
        make: Callable[..., LocalModel] = LocalModel
        if not isinstance(checkpoint, Checkpoint):
            from magus_runtime.llm.fallback import TransformersModel  # a slow import

            make = TransformersModel
        with ExitStack() as resources:
            resources.enter_context(self._model_pool.reserve(found.sizes_bytes))
            self._require_room(beside, synthesizer)
            whole = checkpoint.open(checkpoint.name)
            model = make(whole, self.placement, options, self.cache, self.priority, remotes)
            resources.callback(model.close)
            self._resources.push(resources.pop_all())
        model.warnings += found.warnings
        return Models(model, self._perception(model, remotes.get("answer")), synthesizer)

    def _require_room(self, names: Iterable[str], synthesizer: Synthesizer) -> None:
        for name in names:
            if name in self.profile.generators:
                synthesizer.require_room(name)
            else:
                (self._whisper if name == "speech" else self.indexer.embedder).require_room()

    def _perception(self, model: LocalModel, answerer: "RemoteModel | None") -> Perception:
        profile = self.profile
        return Perception(
            model,
            self._whisper,
            self._clap,
            self._recognizer,
            profile.model.video_frames,
            profile.hearing.max_s,
            ReadingLimits(**profile.reading.model_dump()),
            answerer.endpoint.media if answerer else None,
        )


def _is_searched(recordings: Sequence[InputRecording]) -> bool | None:
    """None for a long sound: only indexing it tells whether it has any speech to search."""
    if any(each.is_searched for each in recordings):
        return True
    return None if any(each.is_long for each in recordings) else False


def _model_options(profile: Profile) -> ModelOptions:
    given = dict(profile.model) | dict(profile.runtime)
    return ModelOptions(**{field.name: given[field.name] for field in fields(ModelOptions)})
