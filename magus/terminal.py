"""What the commands say to a person, and the one thing that they ask."""

import asyncio
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from magus.result import Evidence, Result


def tell(message: object, end: str = "\n") -> None:
    print("magus:", *str(message).splitlines(), end=end, file=sys.stderr, flush=True)


def table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Never wrapped, and never read as markup."""
    from rich.console import Console
    from rich.table import Table

    grid = Table(*heads, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*row)
    console = Console(width=10_000, color_system=None, markup=False, emoji=False)
    with console.capture() as text:
        console.print(grid)
    return "\n".join(map(str.rstrip, text.get().splitlines()))


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


async def confirm(need: str) -> bool:
    tell(f"{need}. Go on? [y/N] ", end="")
    loop, has_typed = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, has_typed.set)  # a blocking read could not be cancelled by Ctrl-C
    try:
        await has_typed.wait()
    finally:
        loop.remove_reader(sys.stdin)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def show_plan(result: "Result") -> None:
    for number, step in enumerate(result.plan, 1):
        uses = "".join(f" (uses step {used + 1})" for used in step.uses)
        print(f"{number}. {step.task} {step.modality}:", *step.instruction.split(), end=f"{uses}\n")


def range_of(evidence: "Evidence") -> str:
    from magus_runtime.media.clips import clock

    if evidence.page is not None:
        return f"page {evidence.page}  {evidence.score:.2f}  {evidence.file}"
    start, end = clock(evidence.start_s), clock(round(evidence.end_s))
    return f"{start}-{end}  {evidence.score:.2f}  {evidence.file}"


class TokenPrinter:
    """Listens to a request, and prints its answer as it is written."""

    def __init__(self) -> None:
        self.printed = ""

    def __call__(self, name: str, fields: dict[str, Any]) -> None:
        if name == "token":
            self.printed += fields["text"]
            print(fields["text"], end="", flush=True)


def show_reply(result: "Result", printed: str = "") -> None:
    paths = (artifact.path for artifact in result.artifacts)
    print(result.text.removeprefix(printed), *paths, sep="\n")
    for evidence in result.evidence:  # beside the answer, which stays all of stdout
        tell(f"{range_of(evidence)}: {evidence.why}")
    usage = result.usage
    confidence = "unknown" if result.confidence is None else f"{result.confidence:.2f}"
    tell(
        f"confidence {confidence}; nodes {len(result.trace.nodes)}, calls {usage.calls}; "
        f"{usage.seconds:.1f} s on {usage.backends['decoder']}"
    )
