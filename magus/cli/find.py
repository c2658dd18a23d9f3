"""`magus find`."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from magus.cli.files import tell_and_exit
from magus.cli.flags import PROFILE_FLAGS, AsJson, SharedFlags, shared_flags
from magus.terminal import range_of
from magus_engines.errors import InputError

if TYPE_CHECKING:
    from magus.library import Hit


@shared_flags(*PROFILE_FLAGS, "encoding", "language")
def find(
    shared: SharedFlags,
    query: Annotated[
        str | None, Argument(metavar="QUERY", help="What to find. Leave it out with --like.")
    ] = None,
    names: Annotated[list[str] | None, Argument(metavar="PATH", help="Files or folders.")] = None,
    top: Annotated[int, Option(min=1, metavar="N", help="How many hits.")] = 5,
    like: Annotated[
        str | None, Option(metavar="PICTURE", help="Find what looks like this picture.")
    ] = None,
    sources: Annotated[
        str, Option(metavar="A,B", help="Where to look. Only that is indexed.")
    ] = "seen,said,written,document",
    clips: Annotated[
        str | None, Option(metavar="DIR", help="Write each range there, as a file that plays.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Search what is seen, said and written in recordings, pictures and documents."""
    paths = names or []
    if like is not None and query is not None:
        if paths and not os.path.lexists(os.path.expanduser(query)):
            raise InputError(f"there is no file {query!r}, and --like takes no query; remove it")
        paths = [query, *paths]
        query = None
    if not paths:
        raise InputError('name the files or folders to search, as in: magus find "a kite" videos/')
    with shared.service() as service:
        from magus.library import Library, write_clips
        from magus.pipeline.outputs import require_writable
        from magus.pipeline.trace import RequestTrace

        if clips is not None:
            require_writable(Path(os.path.expanduser(clips)).absolute(), "--clips")
        settings, trace = service.settings(shared.options), RequestTrace()
        wanted = sources.replace(",", " ").split()
        hits, num_done, errors = Library(service).find(
            query, paths, settings, trace, top=top, like=like, sources=wanted
        )
        if clips is not None:
            hits = write_clips(hits, clips, trace)
    if as_json and num_done:
        print(json.dumps(list(map(asdict, hits)), indent=2))
    else:
        print(*map(_line, hits), sep="", end="")
    if num_done and not hits:
        trace.warn("nothing was found")
    tell_and_exit(trace.warnings, errors, num_done)


def _line(hit: "Hit") -> str:
    text = "".join(filter(str.isprintable, hit.text))  # a file's words must not steer a terminal
    detail = f' "{text}"' if text else "" if hit.is_match else " (no clear match)"
    return f"{range_of(hit)}: {hit.source}{detail}{f' -> {hit.clip}' if hit.clip else ''}\n"
