"""What the routes share: the queue, the files, and the way to the workers."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, Request

from magus.library import UNSEARCHED
from magus.pipeline.documents import UNREAD_SCANS
from magus.pipeline.perception import UNHEARD
from magus.pipeline.request import AskRequest
from magus.pipeline.trace import EventListener
from magus.profile import Profile
from magus.server.attachments import Attachments
from magus.server.errors import ApiError, as_api_error, log
from magus.server.heap import HeapTrimmer
from magus.server.metrics import Metrics
from magus.server.uploads import About, Uploads
from magus.server.worker_protocol import Backend, CompletionRequest, IndexRequest, WorkerRequest
from magus_runtime.concurrency import cancel_all

_SWEEP_S, _RETRY_S = 60, 1
_THUMBNAILS_AT_ONCE = 2  # each may decode a photo of hundreds of megabytes
# Warnings of a failure, or that name a key of the profile. The web page leaves these to the log.
_KEY = rf"\b({'|'.join(Profile.model_fields)})\.[a-z]"
_FOR_THE_OPERATOR = re.compile(f"{UNHEARD}|{UNREAD_SCANS}|{UNSEARCHED}| was skipped: |{_KEY}")


class Gateway:
    def __init__(self, profile: Profile, backend: Backend, has_key: bool) -> None:
        self.profile, self.backend, self._limits = profile, backend, profile.serve
        self.uploads, self.metrics = Uploads(profile.serve, has_key), Metrics(backend)
        self.is_ready, self.started_at = False, int(time.time())
        self._num_running = self._limits.max_running * backend.size
        self._num_admitted, self._turns = 0, asyncio.Semaphore(self._num_running)
        self._max_admitted = self._num_running + self._limits.max_queued
        self._arriving_bytes = 0
        self.probing_turns = asyncio.Semaphore(self._limits.max_running)
        # A thread for each of a burst of uploads would leave the event loop little of the GIL.
        self.quota_turn = asyncio.Lock()
        self._indexing: dict[str, asyncio.Task[None]] = {}
        self._indexing_turns = asyncio.Semaphore(backend.size)
        self.progress: dict[str, dict[str, Any]] = {}  # of the uploads being indexed, by their id
        self.thumbnail_turns = asyncio.Semaphore(_THUMBNAILS_AT_ONCE)

    async def keep_house(self) -> None:
        """Until it is cancelled. Each sweep also resumes the indexing that was cut short."""
        self.is_ready, sweep_at, heap = True, 0.0, HeapTrimmer()
        try:
            with suppress(OSError):
                await asyncio.to_thread(self.uploads.migrate)
            while True:
                try:
                    if time.monotonic() >= sweep_at:
                        sweep_at = time.monotonic() + _SWEEP_S
                        await asyncio.to_thread(self.uploads.sweep)
                        self.index_uploads(await asyncio.to_thread(self.uploads.all))
                    elif self.uploads.has_leftovers:
                        await asyncio.to_thread(self.uploads.erase_derived)
                    if not self._num_admitted:
                        await asyncio.to_thread(heap.trim_if_grown)
                except OSError:
                    log.exception("the uploads could not be swept")
                await asyncio.sleep(min(_RETRY_S, _SWEEP_S))
        finally:
            await cancel_all(self._indexing.values())

    def require_ready(self) -> None:
        if not self.is_ready:
            raise ApiError(503, "the models are loading; try again", "not_ready")

    def require_a_place(self) -> None:
        if self._num_admitted >= self._max_admitted:
            raise _queue_full()

    @contextmanager
    def admission(self) -> Iterator[None]:
        """For a request whose body is whole."""
        self.require_a_place()
        self._num_admitted += 1
        try:
            yield
        finally:
            self._num_admitted -= 1

    @contextmanager
    def arrival(self) -> Iterator[Callable[[int], None]]:
        """A body on its way in holds only its bytes, and all together as many as a full queue."""
        own_bytes = 0

        def add(num_bytes: int) -> None:
            nonlocal own_bytes
            own_bytes += num_bytes
            self._arriving_bytes += num_bytes
            if self._arriving_bytes > self._max_admitted * self._limits.max_body_mib * 2**20:
                raise _queue_full()

        try:
            yield add
        finally:
            self._arriving_bytes -= own_bytes

    @asynccontextmanager
    async def turn(self, num_files: int) -> AsyncIterator["RequestScope"]:
        self.profile.runtime.require_few(num_files)
        scope = RequestScope(self)
        async with AsyncExitStack() as stack:
            with self.metrics.queued.track_inprogress():
                await stack.enter_async_context(self._turns)
            stack.enter_context(self.metrics.running.track_inprogress())
            await stack.enter_async_context(scope.attachments)
            yield scope

    def index_uploads(self, files: Sequence[About]) -> None:
        for about in files:
            is_due = about["status"] == "uploaded" or about.get(
                "is_retried", about["status"] == "error"
            )
            if is_due and about["id"] not in self._indexing:
                task = self._indexing[about["id"]] = asyncio.create_task(self._index(about["id"]))
                task.add_done_callback(partial(self._indexing.pop, about["id"]))

    async def stop_indexing(self, id_: str) -> None:
        if task := self._indexing.get(id_):
            task.cancel()
            await asyncio.wait([task])

    async def _index(self, id_: str) -> None:
        """It belongs to no request, so no disconnect ends it."""

        def note(_: str, progress: dict[str, Any]) -> None:
            self.progress[id_] = progress

        try:
            async with self._indexing_turns, Attachments(self.uploads, self.profile) as attachments:
                work = IndexRequest(await attachments.add(id_, "file"))
                try:
                    reply = await self.backend.run(work, note, attachments.affinity)
                    _log_for_operator(reply["warnings"])
                    status, details = "processed", "; ".join(reply["warnings"])
                    is_retried = UNHEARD in details
                except Exception as error:
                    if (failure := as_api_error(error)).status == 503:
                        return
                    status, details, is_retried = "error", failure.message, failure.status >= 500
                changes = {
                    "status": status,
                    "status_details": attachments.masked(details) or None,
                    "is_retried": is_retried,
                }
                await asyncio.to_thread(self.uploads.update, id_, changes)
        except ApiError:  # it has expired or was deleted
            pass
        except OSError as error:
            log.warning("%s will be indexed again: %s", id_, error)
        finally:
            self.progress.pop(id_, None)


def _log_for_operator(warnings: list[str]) -> None:
    for warning in warnings:
        if _FOR_THE_OPERATOR.search(warning):
            log.warning("%s", warning)


def _queue_full() -> ApiError:
    return ApiError(429, "the queue is full; try again", "queue_full")


class RequestScope:
    """One request's turn."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._began_at = gateway, time.perf_counter()
        self.attachments = Attachments(gateway.uploads, gateway.profile)

    async def call(self, work: WorkerRequest, listener: EventListener) -> dict[str, Any]:
        """Neither its error nor its warnings name a path on the server."""
        masked = self.attachments.masked
        try:
            reply = await self._gateway.backend.run(work, listener, self.attachments.affinity)
        except Exception as error:
            failure = as_api_error(error)
            failure.message = masked(failure.message)
            raise failure from None
        _log_for_operator(reply["warnings"])
        return reply | {"warnings": list(map(masked, reply["warnings"]))}

    def note_latency(self, model: str) -> float:
        """Since the request joined the queue."""
        elapsed_s = time.perf_counter() - self._began_at
        self._gateway.metrics.latency.labels(model).observe(elapsed_s)
        return elapsed_s

    async def run(
        self, work: CompletionRequest | AskRequest, listener: EventListener
    ) -> dict[str, Any]:
        """Nothing that comes of it names a path on the server."""
        metrics, renamed = self._gateway.metrics, self.attachments.renamed
        model, first_token_s = "magus" if isinstance(work, AskRequest) else "magus-base", None

        def listen(name: str, fields: dict[str, Any]) -> None:
            nonlocal first_token_s
            if is_written := name in ("token", "thought"):
                first_token_s = first_token_s or time.perf_counter() - self._began_at
            listener(name, fields if is_written else renamed(fields))

        metrics.count(reply := await self.call(work, listen))
        elapsed_s = self.note_latency(model)
        metrics.first_token.labels(model).observe(first_token_s or elapsed_s)
        return renamed(reply)

    async def search(
        self, work: AskRequest, listener: EventListener, request: Request
    ) -> dict[str, Any]:
        """Its artifacts are stored, and have an id and a URL in place of their path."""

        def listen(name: str, fields: dict[str, Any]) -> None:
            makes_files = name == "plan" and any(s["task"] == "generate" for s in fields["steps"])
            if makes_files and self._gateway.uploads.is_full:
                raise self._gateway.uploads.no_room()
            listener(name, fields)

        reply = await self.run(work, listen)
        for artifact in reply["artifacts"]:
            made = Path(artifact.pop("path")), artifact["modality"]
            id_ = artifact["file_id"] = await asyncio.to_thread(self.attachments.keep, *made)
            artifact["url"] = f"{request.base_url}v1/files/{id_}/content"
        return reply


async def _gateway_of(request: Request) -> Gateway:
    return request.app.state.gateway


TheGateway = Annotated[Gateway, Depends(_gateway_of)]
