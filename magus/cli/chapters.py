"""`magus chapters`."""

import json
import os
from dataclasses import asdict, astuple
from typing import Annotated

from typer import Argument, Option

from magus.cli.flags import MODEL_FLAGS, SharedFlags, shared_flags
from magus.terminal import tell
from magus_engines.errors import InputError


@shared_flags(*MODEL_FLAGS, "encoding", "language")
def chapters(
    shared: SharedFlags,
    name: Annotated[str, Argument(metavar="FILE", help="A video, a sound or subtitles.")],
    as_json: Annotated[
        bool, Option("--json", help="Print a list of start_s, end_s, title.")
    ] = False,
    is_vtt: Annotated[bool, Option("--vtt", help="Print WebVTT, as players take it.")] = False,
) -> None:
    """Print titled ranges that cover a recording."""
    if as_json and is_vtt:
        raise InputError("give only one of --json and --vtt")
    with shared.service() as service:
        from magus.chapters import read_chapters
        from magus.pipeline.trace import RequestTrace
        from magus_runtime.concurrency import run_blocking
        from magus_runtime.media.clips import Cue
        from magus_runtime.media.cue_formats import as_vtt

        path, trace = os.path.expanduser(name), RequestTrace()
        found = run_blocking(read_chapters(service, path, service.settings(shared.options), trace))
    if as_json:
        print(json.dumps(list(map(asdict, found)), indent=2, ensure_ascii=False))
    elif is_vtt:
        print(as_vtt(Cue(*astuple(chapter)) for chapter in found), end="")
    else:
        print(*found, sep="\n")
    for warning in trace.warnings:
        tell(f"warning: {warning}")
