"""A worker as a Ray Serve replica.

Ray imports this module before the replica has the gateway's variables, and huggingface_hub reads
its own on import. So the rest of magus is imported later, and the profile comes pickled.
"""

import asyncio
import os
import pickle
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing
from dataclasses import astuple
from typing import TYPE_CHECKING, Any

from ray import serve

from magus.server import lifeline
from magus_engines.errors import MagusError

if TYPE_CHECKING:
    from magus.server.worker_protocol import WorkerRequest

_REMEMBERED_MEDIA = 256  # by each replica, as models of Serve's multiplexing

Event = tuple[str, Any]


class Replica:
    async def __init__(self, pickled_profile: bytes, shared: str) -> None:  # type: ignore[misc]
        context = serve.get_replica_context()
        await asyncio.to_thread(lifeline.attach, context.app_name)

        from magus.server.watchdog import watch
        from magus.server.worker import Worker

        if not await asyncio.to_thread(os.path.exists, shared):
            raise MagusError(f"a replica cannot see {shared}; share MAGUS_CACHE among all nodes")
        self._worker = Worker(pickle.loads(pickled_profile))
        await self._worker.start()
        self._name = context.replica_id.unique_id
        watch(self._worker.trouble)

    @serve.multiplexed(max_num_models_per_replica=_REMEMBERED_MEDIA)
    async def _remember(self, affinity: str) -> str:
        """Tells the router that this replica's caches have that media."""
        return affinity

    async def run(self, request: "WorkerRequest") -> AsyncIterator[Event]:
        from magus.server.errors import as_api_error
        from magus.server.responses import items_of

        async def work(send: Callable[[Event], None]) -> None:
            ending: Event
            try:
                ending = "reply", await self._worker.run(request, lambda *event: send(event))
            except Exception as error:
                ending = "error", astuple(as_api_error(error))
            send(("gauges", {self._name: self._worker.gauges()["0"]}))
            send(ending)

        if affinity := serve.get_multiplexed_model_id():
            await self._remember(affinity)
        async with aclosing(items_of(work)) as events:
            async for event in events:
                assert event is not None
                yield event
