"""Runs the gateway's requests on one device. All of them share its one batch."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from magus.agents import cognition
from magus.agents.cognition.plan import MEDIA
from magus.agents.policy import model_leads
from magus.library import Library
from magus.pipeline.request import AskRequest, RequestHooks
from magus.pipeline.trace import EventListener, RequestTrace
from magus.profile import Profile
from magus.server.auxiliary_work import embed, transcribe
from magus.server.completion import complete, usage_so_far
from magus.server.errors import log
from magus.server.worker_protocol import (
    CompletionRequest,
    EmbeddingRequest,
    FindRequest,
    Gauges,
    IndexRequest,
    LibraryRequest,
    TranscriptionRequest,
    WorkerRequest,
)
from magus.service import Service
from magus_runtime.concurrency import in_own_thread, in_thread
from magus_runtime.index.indexer import progress_listener
from magus_runtime.llm.local import LocalModel, ModelSession
from magus_runtime.llm.messages import Message, Part, Prompt
from magus_runtime.media import Picture
from magus_runtime.media.subtitles import EncodingError

_THREADS_PER_REQUEST = 4  # one for each step of a plan, which may wait long for its generator


class Worker:
    size = 1

    def __init__(self, profile: Profile) -> None:
        self.service, self._limits = Service(profile), profile.serve
        self._library, self._is_warm = Library(self.service), False

    @property
    def _model(self) -> LocalModel | None:
        """With a step loop to watch: only once warm, since first steps may seem stalled."""
        model = self.service.loaded_model
        return model if self._is_warm and model and model.loop else None

    async def start(self) -> None:
        threads = ThreadPoolExecutor(_THREADS_PER_REQUEST * (self._limits.max_running + 1))
        asyncio.get_running_loop().set_default_executor(threads)
        search = self.service.profile.search
        is_local = self.service.needs_local(search, MEDIA, has_schema=True)
        model, _, synthesizer = await asyncio.to_thread(
            self.service.models, self._limits.preload, is_local
        )
        for warning in model.warnings:
            log.warning("%s", warning)
        if is_local:
            parts: list[Part] = ["Hello."]
            if "image" in model.modalities:
                parts.insert(0, model.prepare(Picture(Image.new("RGB", (64, 64)))))
            (session := model.session()).set_thinking(0)
            await session.generate(Prompt([Message("user", parts)]), 2, {"type": "object"})
            if not ("planner" in model.remotes or model_leads(model, search, "planner")):
                await cognition.warm_up(model.session())
        for name in self._limits.preload:
            if name in ("retrieval", "speech"):
                indexer = self.service.indexer
                helper = indexer.embedder if name == "retrieval" else indexer.whisper
                await asyncio.to_thread(helper.warm_up)
            else:
                await synthesizer.synthesize(name, ["a test"], [0])
        self._is_warm = True

    async def run(
        self, request: WorkerRequest, listener: EventListener, affinity: str = ""
    ) -> dict[str, Any]:
        if isinstance(request, CompletionRequest):
            return await complete(self.service, request, listener)
        if isinstance(request, AskRequest):
            return await self._ask(request, listener)
        loop = asyncio.get_running_loop()

        def announce(name: str, fields: dict[str, Any]) -> None:
            loop.call_soon_threadsafe(listener, name, fields)

        trace = RequestTrace(announce)
        if isinstance(request, TranscriptionRequest):
            reply = await in_own_thread(transcribe, self.service, request, trace)
        elif isinstance(request, EmbeddingRequest):
            reply = await in_own_thread(embed, self.service, request, trace)
        else:
            reply = await in_own_thread(self._look_into, request, trace)
        return reply | {"warnings": trace.warnings}

    def gauges(self) -> dict[str, Gauges]:
        if self._model is None:
            return {"0": Gauges({}, 0, 0, 0, 0, 0, 0)} if self._is_warm else {}
        scheduler, encoder = self._model.loop.scheduler, self._model.loop.executor.encoder
        gauges = Gauges(
            steps_by_size=dict(self._model.loop.steps_by_size),
            running_calls=len(scheduler.running),
            waiting_calls=len(scheduler.waiting),
            pinned_tokens=scheduler.tree.num_held,
            pool_tokens=scheduler.tree.capacity,
            preemptions=scheduler.num_preemptions,
            encoded_pieces=encoder.num_encoded if encoder else 0,
        )
        return {"0": gauges}

    def trouble(self) -> str | None:
        return self._model.loop.trouble(self._limits.stall_s) if self._model else None

    def abandon(self) -> None:
        pass

    def close(self) -> None:
        self.service.close()

    async def _ask(self, request: AskRequest, listener: EventListener) -> dict[str, Any]:
        def listen(name: str, fields: dict[str, Any], session: ModelSession) -> None:
            is_written = name in ("token", "thought")
            listener(name, fields | {"usage": usage_so_far(session)} if is_written else fields)

        job = await in_thread(self.service.prepare, request, RequestHooks(listen))
        return (await job.run()).to_dict() | {"is_cut_off": job.trace.is_cut_off}

    def _look_into(self, request: LibraryRequest, trace: RequestTrace) -> dict[str, Any]:
        if isinstance(request, IndexRequest):
            self._index(request.path, trace)
            return {}
        settings = self.service.settings(request.options)
        if isinstance(request, FindRequest):
            find = partial(self._library.find, request.query, request.paths, settings, trace)
            found = find(top=request.top, like=request.like, sources=request.sources)
            trace.warn(*found.errors)
            return {"hits": list(map(asdict, found.hits))}
        transcript, warnings = self._library.transcript(request.path, settings)
        trace.warn(*warnings)
        cues = [cue._asdict() for cue in transcript.cues[request.cues]]
        return {"data": cues, "has_more": len(transcript.cues) > request.cues.stop}

    def _index(self, path: Path, trace: RequestTrace) -> None:
        progress_listener.set(lambda progress: trace.listener("progress", progress._asdict()))
        with suppress(EncodingError):  # a question can still name it
            self._library.index_file(path, self.service.settings({}), trace)
