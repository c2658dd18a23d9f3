"""Replicas of the worker on Ray Serve, behind the one gateway."""

import asyncio
import logging
import os
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, suppress
from dataclasses import astuple
from typing import Any

from magus.journal import Listener
from magus.profile import Profile
from magus.server.errors import ApiError, as_api_error
from magus.server.exchange import items_of
from magus.server.orders import Gauges, Order
from magus.server.watchdog import watch
from magus.server.worker import Worker
from magus_engines.cache import cache_dir
from magus_engines.errors import InputError, MagusError

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("RAY_worker_niceness", "0")  # or any other process starves the replicas
if not os.environ.get("RAY_ADDRESS"):  # despite its name, this keeps any cluster on loopback
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")

try:
    import ray
    from ray import serve
    from ray.exceptions import RayActorError
    from ray.serve.exceptions import RayServeException
except ImportError as error:  # also of a Ray without that extra
    raise InputError("--replicas needs Ray Serve; run `pip install 'ray[serve]'`") from error

_REMEMBERED_MEDIA = 256  # by each replica, as models of Serve's multiplexing
_ATTEMPTS = 3

Event = tuple[str, Any]


class Replica:
    async def __init__(self, profile: Profile, shared: str) -> None:  # type: ignore[misc]
        if not await asyncio.to_thread(os.path.exists, shared):
            raise MagusError(
                f"a replica cannot see {cache_dir()}; share MAGUS_CACHE among all nodes"
            )
        self._worker = Worker(profile)
        await self._worker.start()
        self._name = serve.get_replica_context().replica_id.unique_id
        watch(self._worker.trouble)

    @serve.multiplexed(max_num_models_per_replica=_REMEMBERED_MEDIA)
    async def _remember(self, affinity: str) -> str:
        """Tells the router that this replica's caches have that media."""
        return affinity

    async def run(self, order: Order) -> AsyncIterator[Event]:
        async def work(send: Callable[[Event], None]) -> None:
            ending: Event
            try:
                ending = "reply", await self._worker.run(order, lambda *event: send(event))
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


class Cluster:
    """On the cluster at RAY_ADDRESS, or else on one of its own."""

    def __init__(self, profile: Profile, size: int) -> None:
        if ":" in profile.model.device:
            raise InputError("Ray gives each replica its GPU; use --device cuda, with no number")
        self._profile, self.size, self._name = profile, size, f"magus-{secrets.token_hex(4)}"
        self._handle: Any = None
        self._gauges: dict[str, Gauges] = {}  # as of each replica's last reply, the newest last
        self._address = address = os.environ.get("RAY_ADDRESS")
        own = {} if address else {"include_dashboard": False}
        try:  # not on a helper thread: Linux kills Ray's processes when their parent thread ends
            ray.init(address or "local", logging_level=logging.WARNING, **own)
        except ConnectionError as error:
            raise InputError(f"cannot reach Ray at {address}; check RAY_ADDRESS") from error

    async def start(self) -> None:
        self._handle = await asyncio.to_thread(self._deploy)

    async def run(self, order: Order, listener: Listener, affinity: str) -> dict[str, Any]:
        """If a replica dies before the client has heard from it, another takes the order."""
        handle, has_spoken = self._handle.options(stream=True, multiplexed_model_id=affinity), False
        for _ in range(_ATTEMPTS):
            events = handle.run.remote(order)
            try:
                async for name, fields in events:
                    if name == "reply":
                        return fields
                    if name == "error":
                        raise ApiError(*fields)
                    if name == "gauges":
                        others = [item for item in self._gauges.items() if item[0] not in fields]
                        self._gauges = dict([*others, *fields.items()][-self.size :])
                    else:
                        has_spoken = True
                        listener(name, fields)
            except (RayActorError, RayServeException):
                if has_spoken:
                    break
            except BaseException:  # cancelled, or the listener has had enough
                await asyncio.to_thread(events.cancel)
                raise
        raise ApiError(503, "the replica with this request has failed; try again", "replica_lost")

    def gauges(self) -> dict[str, Gauges]:
        return self._gauges

    def trouble(self) -> str | None:
        return None  # a replica ends its own process, and Serve replaces it

    def abandon(self) -> None:
        if self._address:  # where the replicas would outlive us, and keep their GPUs
            with suppress(RayServeException):
                serve.delete(self._name)

    def close(self) -> None:
        self.abandon()
        ray.shutdown()

    def _deploy(self) -> Any:
        profile, num_gpus = self._profile, int(ray.cluster_resources().get("GPU", 0))
        on_gpus = profile.model.device == "cuda" or (profile.model.device == "auto" and num_gpus)
        if on_gpus and num_gpus < self.size:
            raise InputError(f"{self.size} replicas need as many GPUs, and Ray has {num_gpus}")
        num_threads = max(1, int(ray.cluster_resources().get("CPU", 1)) // self.size)
        variables = {
            "MAGUS_CACHE": str(cache_dir().absolute()),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(num_threads)),
        }
        quiet = {"log_level": "WARNING", "enable_access_log": False}
        serve.start(proxy_location="Disabled", logging_config=quiet)
        deployment = serve.deployment(
            Replica,
            num_replicas=self.size,
            max_ongoing_requests=profile.serve.max_running + 1,  # and an upload being indexed
            max_constructor_retry_count=self.size,
            ray_actor_options={
                "num_cpus": 0,
                "num_gpus": int(bool(on_gpus)),
                "runtime_env": {"env_vars": variables},
            },
        )
        application = deployment.bind(profile, str((cache_dir() / "uploads").absolute()))
        try:
            return serve.run(application, name=self._name, route_prefix=None, logging_config=quiet)
        except RuntimeError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise MagusError(f"the replicas did not start: {cause}") from error
