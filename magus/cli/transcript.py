"""`magus transcript`."""

import json
import os
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from magus.cli.flags import PROFILE_FLAGS, SharedFlags, shared_flags
from magus.terminal import tell
from magus_engines.errors import InputError

if TYPE_CHECKING:
    from magus.profile import SearchOptions
    from magus.service import Service
    from magus_runtime.media.clips import Cue


@shared_flags(*PROFILE_FLAGS, "encoding", "language")
def transcript(
    shared: SharedFlags,
    name: Annotated[str, Argument(metavar="FILE", help="A video, a sound or subtitles.")],
    as_json: Annotated[
        bool, Option("--json", help="Print a list of start_s, end_s, text.")
    ] = False,
    as_srt: Annotated[bool, Option("--srt", help="Print SubRip.")] = False,
    as_vtt: Annotated[bool, Option("--vtt", help="Print WebVTT.")] = False,
) -> None:
    """Print the transcript that a question would use."""
    if as_json + as_srt + as_vtt > 1:
        raise InputError("give only one of --json, --srt and --vtt")
    with shared.service() as service:
        cues, warnings = _cues(service, os.path.expanduser(name), shared.options)
    from magus_runtime.media import cue_formats

    timed = cue_formats.as_srt if as_srt else cue_formats.as_vtt if as_vtt else _text
    print((_json if as_json else timed)(cues), end="")
    for warning in warnings:
        tell(f"warning: {warning}")


def _cues(service: "Service", path: str, options: "SearchOptions") -> "tuple[list[Cue], list[str]]":
    from magus.library import read_transcript
    from magus.pipeline.trace import RequestTrace

    trace = RequestTrace()
    return read_transcript(service, path, service.settings(options), trace).cues, trace.warnings


def _text(cues: "list[Cue]") -> str:
    from magus_runtime.media.clips import clock

    return "".join(f"{clock(cue.start_s)}  {' '.join(cue.text.split())}\n" for cue in cues)


def _json(cues: "list[Cue]") -> str:
    return json.dumps([cue._asdict() for cue in cues], indent=2, ensure_ascii=False) + "\n"
