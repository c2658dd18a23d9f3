"""`magus batch`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from magus.cli.flags import MODEL_FLAGS, SEARCH_FLAGS, SharedFlags, shared_flags
from magus.terminal import tell

_LINES_SHOWN = 10  # of the errors; the output file has them all


@shared_flags(*MODEL_FLAGS, *SEARCH_FLAGS)
def batch(
    shared: SharedFlags,
    questions: Annotated[Path, Argument(help="JSON Lines: id, question, media, choices.")],
    out: Annotated[Path, Option(metavar="FILE", help="The answers. An existing file is resumed.")],
) -> None:
    """Answer a file of questions concurrently. Exits 1 if any row failed."""
    with shared.service() as service:
        from magus.batch.runner import run_batch

        search = service.settings(shared.options)
        answered, kept, errors, notes = run_batch(service, questions, out, search)
    for line in notes[:_LINES_SHOWN] + errors[:_LINES_SHOWN]:
        tell(line)
    tell(f"{answered} answered, {kept} kept from before, {len(errors)} failed; see {out}")
    raise typer.Exit(1 if errors else 0)
