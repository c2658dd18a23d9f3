"""`magus cache`."""

import json
from typing import Annotated, Literal

import typer
from typer import Argument

from magus.cli.flags import AsJson, SharedFlags, shared_flags
from magus.terminal import tell

cache = typer.Typer(help="List or clear all that magus stores.", rich_markup_mode=None)


@cache.command("list")
@shared_flags("profile")
def list_cache(shared: SharedFlags, as_json: AsJson = False) -> None:
    """Show what is kept on disk, and the limits."""
    from magus.cli import cache_contents

    report = cache_contents.survey(shared.profile())
    print(json.dumps(report, indent=2) if as_json else cache_contents.describe(report))


@cache.command("clear")
def clear_cache(
    part: Annotated[
        Literal["indexes", "engines", "uploads", "notes"] | None, Argument(help="Only these.")
    ] = None,
) -> None:
    """Delete all that is not in use. All but the uploads is built again when needed."""
    from magus.cli import cache_contents

    freed_bytes, kept_bytes = cache_contents.clear(part)
    tell(f"freed {freed_bytes / 2**20:.1f} MiB" + "; the rest is in use" * bool(kept_bytes))
