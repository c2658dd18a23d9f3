"""What the routes share: the queue, the files, and the way to the workers."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, Request

from magus.journal import Listener
from magus.profile import Profile
from magus.server.attachments import Attachments
from magus.server.errors import ApiError, as_api_error, log
from magus.server.metrics import Metrics
from magus.server.orders import Backend, Completion, Indexing, Search
from magus.server.uploads import About, Uploads
from magus.tasks import cancel_all

_SWEEP_S = 60


class Gateway:
    def __init__(self, profile: Profile, backend: Backend) -> None:
        self.profile, self.backend, self._limits = profile, backend, profile.serve
        self.uploads, self.metrics = Uploads(profile.serve), Metrics(backend)
        self.is_ready, self.started_at = False, int(time.time())
        self._num_running = self._limits.max_running * backend.size
        self._num_admitted, self._turns = 0, asyncio.Semaphore(self._num_running)
        self._indexing: dict[str, asyncio.Task[None]] = {}
        self._indexing_turns = asyncio.Semaphore(backend.size)

    async def keep_house(self) -> None:
        """Until it is cancelled. The first round resumes the indexing that a restart cut short."""
        self.is_ready = True
        try:
            while True:
                try:
                    await asyncio.to_thread(self.uploads.sweep)
                    self.index_uploads(await asyncio.to_thread(self.uploads.all))
                except OSError:
                    log.exception("the uploads could not be swept")
                await asyncio.sleep(_SWEEP_S)
        finally:
            await cancel_all(self._indexing.values())

    @contextmanager
    def admission(self) -> Iterator[None]:
        if not self.is_ready:
            raise ApiError(503, "the models are loading; try again", "not_ready")
        if self._num_admitted >= self._num_running + self._limits.max_queued:
            raise ApiError(429, "the queue is full; try again", "queue_full")
        self._num_admitted += 1
        try:
            yield
        finally:
            self._num_admitted -= 1

    @asynccontextmanager
    async def turn(self, num_files: int) -> AsyncIterator["Visit"]:
        self.profile.runtime.require_few(num_files)
        visit = Visit(self)
        async with AsyncExitStack() as stack:
            with self.metrics.queued.track_inprogress():
                await stack.enter_async_context(self._turns)
            stack.enter_context(self.metrics.running.track_inprogress())
            stack.enter_context(visit.attachments)
            yield visit

    def index_uploads(self, files: Sequence[About]) -> None:
        for id_ in (about["id"] for about in files if about["status"] == "uploaded"):
            if id_ not in self._indexing:
                self._indexing[id_] = asyncio.create_task(self._index(id_))

    def stop_indexing(self, id_: str) -> None:
        if task := self._indexing.pop(id_, None):
            task.cancel()

    async def _index(self, id_: str) -> None:
        """It belongs to no request, so no disconnect ends it."""
        try:
            async with self._indexing_turns:
                with Attachments(self.uploads, self.profile) as attachments, suppress(ApiError):
                    order = Indexing(await attachments.add(id_, "file"))  # unless it has expired
                    try:
                        reply = await self.backend.run(order, lambda *_: None, attachments.affinity)
                        status, details = "processed", "; ".join(reply["warnings"])
                    except Exception as error:
                        if (failure := as_api_error(error)).status == 503:
                            return  # the next sweep tries again
                        status, details = "error", failure.message
                    changes = {
                        "status": status,
                        "status_details": attachments.masked(details) or None,
                    }
                    await asyncio.to_thread(self.uploads.update, id_, changes)
        finally:
            self._indexing.pop(id_, None)


class Visit:
    """One request's turn."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._began_at = gateway, time.perf_counter()
        self.attachments = Attachments(gateway.uploads, gateway.profile)

    async def run(self, order: Completion | Search, listener: Listener) -> dict[str, Any]:
        """Nothing that comes of it names a path on the server."""
        metrics, renamed = self._gateway.metrics, self.attachments.renamed
        model, first_token_s = "magus" if isinstance(order, Search) else "magus-base", None

        def listen(name: str, fields: dict[str, Any]) -> None:
            nonlocal first_token_s
            if name == "token":
                first_token_s = first_token_s or time.perf_counter() - self._began_at
            listener(name, fields if name == "token" else renamed(fields))

        try:
            reply = await self._gateway.backend.run(order, listen, self.attachments.affinity)
        except Exception as error:
            failure = as_api_error(error)
            failure.message = self.attachments.masked(failure.message)
            raise failure from None
        metrics.count(reply)
        metrics.latency.labels(model).observe(elapsed_s := time.perf_counter() - self._began_at)
        metrics.first_token.labels(model).observe(first_token_s or elapsed_s)
        return renamed(reply) | {"warnings": list(map(self.attachments.masked, reply["warnings"]))}

    async def search(self, order: Search, listener: Listener, request: Request) -> dict[str, Any]:
        """Its artifacts are stored, and have an id and a URL in place of their path."""

        def listen(name: str, fields: dict[str, Any]) -> None:
            if name == "plan" and any(step["task"] == "generate" for step in fields["steps"]):
                self._gateway.uploads.require_room()
            listener(name, fields)

        reply = await self.run(order, listen)
        for artifact in reply["artifacts"]:
            made = Path(artifact.pop("path")), artifact["modality"]
            id_ = artifact["file_id"] = await asyncio.to_thread(self.attachments.keep, *made)
            artifact["url"] = f"{request.base_url}v1/files/{id_}/content"
        return reply


async def _gateway_of(request: Request) -> Gateway:
    return request.app.state.gateway


TheGateway = Annotated[Gateway, Depends(_gateway_of)]
