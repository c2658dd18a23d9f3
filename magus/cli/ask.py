"""`magus ask`."""

import asyncio
import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from magus.cli.flags import (
    MODEL_FLAGS,
    SEARCH_FLAGS,
    AsJson,
    Inputs,
    Out,
    SharedFlags,
    shared_flags,
)
from magus.terminal import range_of, tell

if TYPE_CHECKING:
    from magus.result import Result


@shared_flags(*MODEL_FLAGS, *SEARCH_FLAGS)
def ask(
    shared: SharedFlags,
    question: Annotated[str, Argument(metavar="TEXT", help="A question, or what to make.")],
    media: Inputs = None,
    choices: Annotated[
        list[str] | None, Option("--choice", metavar="TEXT", help="A possible answer. Repeatable.")
    ] = None,
    out: Out = None,
    trace: Annotated[
        str | None, Option(metavar="FILE.html", help="Write a page that shows the search.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Answer a question, make media, or both. Options left out come from the profile."""
    with shared.service() as service:
        from magus.pipeline.outputs import Outputs
        from magus.pipeline.request import AskRequest, as_paths
        from magus_runtime.concurrency import run_blocking

        settings, outputs = service.settings(shared.options), Outputs(out, trace)
        request = AskRequest(question, settings, as_paths(media), choices, outputs, not as_json)
        printer = ReplyPrinter()
        result = run_blocking(service.prepare(request, printer.hooks).run())
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    elif settings.plan_only:
        _show_plan(result)
    else:
        _show_reply(result, printer.printed)
    _warn(result)


class ReplyPrinter:
    """Prints an answer as it is written, and then all that goes with it."""

    def __init__(self) -> None:
        from magus.pipeline.request import RequestHooks

        confirm = _confirm if _is_interactive() else None
        self.hooks = RequestHooks(self._on_event, lambda path: tell(f"saved {path}"), confirm)
        self.printed = ""

    def _on_event(self, name: str, fields: dict[str, Any], _: object) -> None:
        if name == "token":
            self.printed += fields["text"]
            print(fields["text"], end="", flush=True)

    def finish(self, result: "Result") -> None:
        _show_reply(result, self.printed)
        _warn(result)


def _warn(result: "Result") -> None:
    for warning in result.warnings:
        tell(f"warning: {warning}")


async def _confirm(need: str) -> bool:
    tell(f"{need}. Go on? [y/N] ", end="")
    loop, has_typed = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sys.stdin, has_typed.set)  # a blocking read could not be cancelled by Ctrl-C
    try:
        await has_typed.wait()
    finally:
        loop.remove_reader(sys.stdin)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _show_plan(result: "Result") -> None:
    for number, step in enumerate(result.plan, 1):
        uses = "".join(f" (uses step {used + 1})" for used in step.uses)
        print(f"{number}. {step.task} {step.modality}:", *step.instruction.split(), end=f"{uses}\n")


def _is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def _show_reply(result: "Result", printed: str) -> None:
    paths = (artifact.path for artifact in result.artifacts)
    print(result.text.removeprefix(printed), *paths, sep="\n", flush=True)
    for evidence in result.evidence:  # beside the answer, which stays all of stdout
        tell(f"{range_of(evidence)}: {evidence.why}")
    usage, remote = result.usage, result.usage.remote
    confidence = "unknown" if result.confidence is None else f"{result.confidence:.2f}"
    share = (
        f" ({remote.calls} remote, with {remote.prompt_tokens:,} tokens in and "
        f"{remote.generated_tokens:,} out)"
    )
    tell(
        f"confidence {confidence}; nodes {len(result.trace.nodes)}, "
        f"calls {usage.calls}{share if remote.calls else ''}; "
        f"{usage.seconds:.1f} s on {usage.backends.get('decoder', 'remote models')}"
    )
