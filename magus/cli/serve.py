"""`magus serve`."""

import os
from typing import Annotated

from typer import Option

from magus.cli.flags import MODEL_FLAGS, SharedFlags, shared_flags
from magus_engines.errors import InputError


@shared_flags(*MODEL_FLAGS)
def serve(
    shared: SharedFlags,
    host: Annotated[str, Option(help="0.0.0.0 opens it to the network.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65_535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="MAGUS_API_KEY", help="Clients must send it.")
    ] = None,
    replicas: Annotated[
        int | None, Option(min=1, metavar="N", help="On Ray Serve, one for each GPU.")
    ] = None,
) -> None:
    """Serve OpenAI's API, and a page to use it from."""
    from magus.server import process

    # As when a secret failed to load, which must not open the server.
    if (api_key is not None or "MAGUS_API_KEY" in os.environ) and not (api_key or "").strip():
        raise InputError("the API key is empty; give one, or leave it out")
    api_key = api_key and api_key.strip()
    process.serve(shared.profile(), host, port, api_key, replicas)
