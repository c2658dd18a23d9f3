"""How `index` and `find` end. A bad file fails alone."""

from collections.abc import Sequence

import typer

from magus.terminal import tell


def tell_and_exit(warnings: Sequence[str], errors: Sequence[str], num_done: int) -> None:
    for line in [*(f"warning: {warning}" for warning in warnings), *errors]:
        tell(line)
    if errors:
        raise typer.Exit(1 if num_done else 2)
