import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from magus.flags import AsJson


def bench(
    url: Annotated[str, Option(help="Of a server, as in http://127.0.0.1:8000.")],
    model: Annotated[str, Option(metavar="NAME")] = "magus-base",
    clients: Annotated[
        list[int] | None, Option(min=1, max=1000, metavar="N", help="Repeatable.  [default: 1, 8]")
    ] = None,
    requests: Annotated[int, Option(min=1, metavar="N", help="By each client, in turn.")] = 3,
    tokens: Annotated[int, Option(min=1, metavar="N", help="In each reply.")] = 128,
    prompt_words: Annotated[int, Option(min=1, metavar="N", help="In each prompt.")] = 8,
    images: Annotated[
        list[Path] | None,
        Option("--input", "-i", metavar="FILE", help="An image to ask about twice. Repeatable."),
    ] = None,
    api_key: Annotated[str | None, Option(metavar="KEY", envvar="MAGUS_API_KEY")] = None,
    as_json: AsJson = False,
) -> None:
    """Put a server under load, and report its speed. Exits 1 if any request failed."""
    from magus import load
    from magus.blocking import run_blocking

    shape = load.Shape(requests, tokens, prompt_words)
    target = load.Target(url, model, api_key)
    report = run_blocking(load.measure(target, clients or [1, 8], shape, images or []))
    print(json.dumps(report, indent=2) if as_json else load.describe(report))
    raise typer.Exit(1 if any(run["failures"] for run in report["runs"]) else 0)
