"""The flags that several commands share."""

import gc
import inspect
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Option

if TYPE_CHECKING:
    from magus.profile import Profile, SearchOptions
    from magus.service import Service

AsJson = Annotated[bool, Option("--json", help="Print everything, as JSON.")]
Inputs = Annotated[
    list[str] | None,
    Option(
        "--input",
        "-i",
        metavar="FILE",
        help="An image, document, video, sound or subtitles. Repeatable.",
    ),
]
Out = Annotated[str | None, Option(metavar="DIR", help="Where generated files go.  [default: .]")]

# Name -> type, metavar and help. One that is left out comes from the profile.
_MODEL: dict[str, tuple[Any, str | None, str]] = {
    "model": (str, "NAME|FOLDER", "The main model. Its budgets and the KV pool follow from it."),
    "thinking_tokens": (int, "N", "Let it think for so many tokens before it answers."),
    "profile": (
        str,
        "NAME|FILE|BUNDLE",
        "small, gpu-8gb, gpu-24gb, gpu-80gb, paper, paper-12gb, a TOML file or a bundle.",
    ),
    "backend": (str, "auto|native|torch|onnx|tensorrt", "What runs the model."),
    "device": (str, "auto|cpu|cuda[:N]", "Where it runs."),
}
_SEARCH: dict[str, tuple[Any, str | None, str]] = {
    "seed": (int, None, "For generated media, and for sampled text."),
    "threshold": (float, None, "Stop at this confidence: 0 gives the plain answer, 1 never stops."),
    "beam": (int, None, "Nodes that grow in each round."),
    "depth": (int, None, "Most rounds of growth."),
    "expansion": (
        str,
        "auto|selector|all",
        "Grow a node by one action, or each. auto looks closer.",
    ),
    "detail": (str, "auto|low|high", "Whether to look closer at pictures. auto does at print."),
    "actions": (str, "A,B", "The only actions that a search may take."),
    "advice_tokens": (int, None, "Most tokens in an expert's advice."),
    "deadline": (float, "SECONDS", "Then return the best answer so far."),
    "task": (str, "auto|answer|long-video|image|video|audio", "Any but auto skips the planning."),
    "plan_only": (bool, None, "Print the plan, and do none of it."),
    "encoding": (str, "NAME", "Of all subtitles with no byte-order mark, as in windows-1252."),
    "language": (
        str,
        "CODE|NAME",
        "That is spoken, as in de or German. By default it is detected.",
    ),
}
MODEL_FLAGS, SEARCH_FLAGS = tuple(_MODEL), tuple(_SEARCH)
PROFILE_FLAGS = "profile", "backend", "device"  # for a command that never loads the main model


@dataclass(frozen=True)
class SharedFlags:
    given: dict[str, Any]

    @property
    def options(self) -> "SearchOptions":
        options = {name: value for name, value in self.given.items() if name in _SEARCH}
        if (actions := options.get("actions")) is not None:
            options["actions"] = actions.replace(",", " ").split()
        return cast("SearchOptions", options)

    def profile(self) -> "Profile":
        from magus.profiles import load_profile

        given = {name: value for name, value in self.given.items() if name in _MODEL}
        return load_profile(given.pop("profile"), **given)

    def service(self) -> "closing[Service]":
        if "torch" not in sys.modules:
            # The collector would walk torch's objects many times as they are made, and at exit.
            gc.disable()
            import_module("magus.service")
            gc.freeze()
            gc.enable()
        from magus.service import Service

        return closing(Service(self.profile()))


def shared_flags(*names: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Gives a command these flags too. It gets them as its first argument, a `SharedFlags`."""

    def parameter(name: str) -> inspect.Parameter:
        kind, metavar, help_ = (_MODEL | _SEARCH)[name]
        option = Option(f"--{name.replace('_', '-')}", metavar=metavar, help=help_)
        default, annotation = "small" if name == "profile" else None, Annotated[kind | None, option]
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
        )

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        def run(**given: Any) -> None:
            command(SharedFlags({name: given.pop(name) for name in names}), **given)

        _, *own = inspect.signature(command).parameters.values()
        parameters = [*own, *map(parameter, names)]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        run.__name__, run.__doc__ = command.__name__, command.__doc__
        return run

    return decorate
