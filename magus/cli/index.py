"""`magus index`."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from magus.cli.files import tell_and_exit
from magus.cli.flags import PROFILE_FLAGS, SharedFlags, shared_flags

if TYPE_CHECKING:
    from magus.library import IndexedFile


@shared_flags(*PROFILE_FLAGS, "encoding", "language")
def index(
    shared: SharedFlags,
    names: Annotated[list[str], Argument(metavar="PATH", help="Files or folders.")],
) -> None:
    """Index recordings, pictures and documents ahead of the first search or question."""
    with shared.service() as service:
        from magus.library import Library
        from magus.pipeline.trace import RequestTrace

        settings, trace = service.settings(shared.options), RequestTrace()
        files, errors = Library(service).index(names, settings, trace, on_file=_report)
    tell_and_exit(trace.warnings, errors, len(files))


def _report(indexed: "IndexedFile") -> None:
    from magus_runtime.media.clips import clock

    if indexed.duration_s is None:
        facts = [
            f"{indexed.pages} page{'s' * (indexed.pages > 1)}" if indexed.pages else "1 picture"
        ]
    else:
        facts = [clock(indexed.duration_s), f"{indexed.cues} cues"]
        facts += [f"{indexed.shots} shots", f"{indexed.frames} frames"] * bool(indexed.frames)
        facts += [f"{indexed.screens} screens of text"] * bool(indexed.screens)
    print(f"{indexed.file}: {', '.join(facts)}", flush=True)
