"""The flags that several commands share."""

from typing import TYPE_CHECKING, Annotated, cast

import typer
from typer import Option

if TYPE_CHECKING:
    from magus.profile import SearchOptions

Profile = Annotated[
    str,
    Option(metavar="NAME|FILE|BUNDLE", help="small, paper, paper-12gb, a TOML file or a bundle."),
]
Backend = Annotated[
    str | None, Option(metavar="auto|native|torch|onnx|tensorrt", help="What runs the model.")
]
Device = Annotated[str | None, Option(metavar="auto|cpu|cuda[:N]", help="Where it runs.")]
AsJson = Annotated[bool, Option("--json", help="Print everything, as JSON.")]
Seed = Annotated[int | None, Option(help="For generated media, and for sampled text.")]
Threshold = Annotated[
    float | None, Option(help="Stop at this confidence: 0 gives the plain answer, 1 never stops.")
]
Beam = Annotated[int | None, Option(help="Nodes that grow in each round.")]
Depth = Annotated[int | None, Option(help="Most rounds of growth.")]
Expansion = Annotated[
    str | None,
    Option(
        metavar="auto|selector|all",
        help="Grow a node by one action, or by each. auto looks closer instead.",
    ),
]
Detail = Annotated[
    str | None,
    Option(metavar="auto|low|high", help="Whether to look closer at pictures. auto does at print."),
]
Actions = Annotated[
    str | None, Option(metavar="A,B", help="The only actions that a search may take.")
]
AdviceTokens = Annotated[int | None, Option(help="Most tokens in an expert's advice.")]
Deadline = Annotated[
    float | None, Option(metavar="SECONDS", help="Then return the best answer so far.")
]
Task = Annotated[
    str | None,
    Option(
        metavar="auto|answer|long-video|image|video|audio", help="Any but auto skips the planning."
    ),
]
PlanOnly = Annotated[bool | None, Option("--plan-only", help="Print the plan, and do none of it.")]
Encoding = Annotated[
    str | None,
    Option(metavar="NAME", help="Of all subtitles with no byte-order mark, as in windows-1252."),
]
Language = Annotated[
    str | None,
    Option(
        metavar="CODE|NAME", help="That is spoken, as in de or German. By default it is detected."
    ),
]


def search_options(context: typer.Context) -> "SearchOptions":
    """The command's flags that have the names of search options."""
    from magus.profile import SearchOptions

    options = {name: context.params.get(name) for name in SearchOptions.__annotations__}
    if (actions := options["actions"]) is not None:
        options["actions"] = actions.replace(",", " ").split()
    return cast(SearchOptions, options)
