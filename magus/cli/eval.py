"""`magus eval`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from magus.cli.flags import MODEL_FLAGS, SEARCH_FLAGS, AsJson, SharedFlags, shared_flags
from magus.terminal import tell

_NAMES = (
    "mme, mmau, videoespresso; lvbench, longvideobench, video-mme, video-mme-subtitles, mlvu; "
    "geneval, vbench, audiocaps; instructions; or batch, for your own questions."
)


@shared_flags(*MODEL_FLAGS, *(name for name in SEARCH_FLAGS if name != "plan_only"))
def evaluate(
    shared: SharedFlags,
    benchmark: Annotated[str, Argument(metavar="BENCHMARK", help=_NAMES)],
    data: Annotated[Path, Option(metavar="DIR", help="Its folder, or its file of questions.")],
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="An existing one is resumed.  [default: eval/BENCHMARK]"),
    ] = None,
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help="Only the first questions or prompts.")
    ] = None,
    arms: Annotated[
        str | None, Option(metavar="A,B", help="Only these. Each is compared with the first.")
    ] = None,
    sweep: Annotated[
        bool, Option("--sweep", help="Plot accuracy and cost against the threshold.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Score a benchmark with and without its method. Exits 1 if any item could not be run."""
    from magus.evaluation import report, run

    out = out or Path("eval", benchmark.lower())
    names = None if arms is None else arms.replace(",", " ").split()
    figures = run.evaluate(
        benchmark, data, out, shared.profile(), shared.options, names, limit, sweep
    )
    print(json.dumps(figures, indent=2) if as_json else report.describe(figures))
    for note in [*figures["notes"], f"the results are in {out}"]:
        tell(note)
    num_lost = sum(arm["failed"] + arm["missing_media"] for arm in figures["arms"].values())
    raise typer.Exit(1 if num_lost else 0)
