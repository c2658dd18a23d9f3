"""Replicas of the worker on Ray Serve, behind the one gateway."""

import asyncio
import logging
import os
import pickle
import secrets
from contextlib import suppress
from typing import Any

from magus.pipeline.trace import EventListener
from magus.profile import Profile
from magus.server.errors import ApiError
from magus.server.worker_protocol import Gauges, WorkerRequest
from magus_engines.errors import InputError, MagusError
from magus_engines.storage.cache import cache_dir

os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("RAY_worker_niceness", "0")  # or any other process starves the replicas
if not os.environ.get("RAY_ADDRESS"):  # despite its name, this keeps any cluster on loopback
    os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")

try:
    import ray
    from ray import serve
    from ray.exceptions import RayActorError
    from ray.serve.exceptions import RayServeException

    from magus.server import lifeline
    from magus.server.replica import Replica
except ImportError as error:  # also of a Ray without that extra
    raise InputError("--replicas needs Ray Serve; run `pip install 'ray[serve]'`") from error

_ATTEMPTS = 3


class Cluster:
    """On the cluster at RAY_ADDRESS, or else on one of its own."""

    def __init__(self, profile: Profile, size: int) -> None:
        if ":" in profile.model.device:
            raise InputError("Ray gives each replica its GPU; use --device cuda, with no number")
        self._profile, self.size, self._name = profile, size, f"magus-{secrets.token_hex(4)}"
        self._handle: Any = None
        self._lifeline: Any = None
        self._gauges: dict[str, Gauges] = {}  # as of each replica's last reply, the newest last
        self._address = address = os.environ.get("RAY_ADDRESS")
        own = {} if address else {"include_dashboard": False}
        try:  # not on a helper thread: Linux kills Ray's processes when their parent thread ends
            ray.init(address or "local", logging_level=logging.WARNING, **own)
        except ConnectionError as error:
            raise InputError(f"cannot reach Ray at {address}; check RAY_ADDRESS") from error

    async def start(self) -> None:
        self._handle = await asyncio.to_thread(self._deploy)

    async def run(
        self, request: WorkerRequest, listener: EventListener, affinity: str
    ) -> dict[str, Any]:
        """If a replica dies before the client has heard from it, another takes the request."""
        handle, has_spoken = self._handle.options(stream=True, multiplexed_model_id=affinity), False
        for _ in range(_ATTEMPTS):
            events = handle.run.remote(request)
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
        if self._address:  # so that the GPUs are free by the time that we have ended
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
        key_names = filter(None, (remote.api_key_env for remote in profile.remote.values()))
        self._lifeline = lifeline.extend(self._name, lifeline.forwarded_variables(key_names))
        variables = {  # Ray shows these to anyone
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
        (uploads := (cache_dir() / "uploads").absolute()).mkdir(0o700, parents=True, exist_ok=True)
        application = deployment.bind(pickle.dumps(profile), str(uploads))
        try:
            return serve.run(application, name=self._name, route_prefix=None, logging_config=quiet)
        except RuntimeError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise MagusError(f"the replicas did not start: {cause}") from error
