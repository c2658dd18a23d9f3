"""`magus export`."""

import os
import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Option

from magus.cli.flags import MODEL_FLAGS, SharedFlags, shared_flags
from magus.terminal import tell


class Modality(StrEnum):
    IMAGE, VIDEO, AUDIO = "image", "video", "audio"


@shared_flags(*MODEL_FLAGS)
def export(
    shared: SharedFlags,
    out: Annotated[Path, Option(metavar="BUNDLE", help="A new folder, or a bundle to replace.")],
    generators: Annotated[
        list[Modality] | None,
        Option(
            "--generator", metavar="image|video|audio", help="Include this one too. Repeatable."
        ),
    ] = None,
) -> None:
    """Write a folder that runs a profile with no network."""
    from magus.bundle.export import export

    for warning in export(shared.profile(), out, generators or ()):
        tell(f"warning: {warning}")
    path = Path(os.path.expanduser(out)).absolute()  # a bare name may be a shipped profile's
    tell(f"exported; run it with --profile {shlex.quote(str(path))}")
