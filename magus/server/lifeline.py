"""What ties the replicas on Ray to their gateway: its variables, and its life.

Serve's applications outlive whoever deployed them, and the variables of a `runtime_env` are shown
in the dashboard. So the gateway owns one actor, which Ray ends with it. A replica asks that actor
for the variables, and deletes the application once the actor is dead.
"""

import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnavailableError

_NAMESPACE = "magus"
_POLL_S = 1

# What decides which files a replica loads, and how it reaches the hub and the remote models.
_PREFIXES = ("HF_", "HUGGINGFACE_", "HUGGING_FACE_", "TRANSFORMERS_", "DIFFUSERS_")
_NAMES = (
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY", "SSL_CERT_FILE", "SSL_CERT_DIR"),
    *("XDG_CACHE_HOME", "DO_NOT_TRACK", "DISABLE_TELEMETRY", "OPENAI_CUSTOM_HEADERS"),
)
_PATH_SUFFIXES = ("_HOME", "_CACHE", "_TOKEN_PATH", "_CERT_FILE")


def forwarded_variables(key_names: Iterable[str]) -> dict[str, str]:
    """Those of this process that replicas need, with the remote models' keys."""
    variables = {}
    for name, value in os.environ.items():
        if name.startswith(_PREFIXES) or name.upper() in _NAMES:
            is_relative = name.endswith(_PATH_SUFFIXES) and value[:1] not in ("", "~", "$")
            variables[name] = str(Path(value).absolute()) if is_relative else value
    return variables | {name: os.environ[name] for name in key_names if name in os.environ}


class _Lifeline:
    def __init__(self, variables: dict[str, str]) -> None:
        self._variables = variables

    def variables(self) -> dict[str, str]:
        return self._variables

    def ping(self) -> None:
        pass


def extend(application: str, variables: dict[str, str]) -> Any:
    """In the gateway. The actor ends with this handle, and is restarted after any other end."""
    options = {"num_cpus": 0, "max_restarts": -1, "max_task_retries": -1}
    actor = ray.remote(_Lifeline).options(name=application, namespace=_NAMESPACE, **options)
    return actor.remote(variables)


def attach(application: str) -> None:
    """In a replica, before it imports the libraries that read their variables only once."""
    try:
        lifeline = ray.get_actor(application, _NAMESPACE)
        os.environ.update(ray.get(lifeline.variables.remote()))
    except (ValueError, ActorDiedError):  # the gateway died while this replica waited to start
        _delete(application)
        raise

    def watch() -> None:
        with suppress(ActorDiedError):
            while True:
                with suppress(ActorUnavailableError):  # the network, for now
                    ray.get(lifeline.ping.remote())
                time.sleep(_POLL_S)
        _delete(application)

    threading.Thread(target=watch, name="magus-lifeline", daemon=True).start()


def _delete(application: str) -> None:
    """To exit would not do, since Serve would start another replica."""
    from ray import serve

    serve.delete(application, _blocking=False)
