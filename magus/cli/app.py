"""The `magus` command. Each command imports what it needs, so that `--help` is instant."""

import gc
import json
import os
import shlex
import sys
import warnings
from contextlib import closing
from dataclasses import asdict
from enum import StrEnum
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from magus import terminal
from magus.cli.bench import bench
from magus.cli.eval import evaluate
from magus.cli.flags import (
    Actions,
    AdviceTokens,
    AsJson,
    Backend,
    Beam,
    Deadline,
    Depth,
    Detail,
    Device,
    Encoding,
    Expansion,
    Language,
    PlanOnly,
    Profile,
    Seed,
    Task,
    Threshold,
    search_options,
)
from magus.terminal import tell
from magus_engines.errors import InputError, MagusError, first_line, is_out_of_memory

if TYPE_CHECKING:
    from magus.cli.find import FilesReport
    from magus.profile import SearchOptions
    from magus.service import Service

_LINES_SHOWN = 10  # of a batch's errors; its output file has them all
_INTERRUPTED = 130

app = typer.Typer(
    help="Understand and generate images, video and sound by Growth-Aware Search.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
cache = typer.Typer(help="List or clear all that magus stores.", rich_markup_mode=None)
app.add_typer(cache, name="cache")

Recordings = Annotated[list[str], Argument(metavar="RECORDING", help="Files or folders.")]


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        print("magus", import_module("importlib.metadata").version("magus-runtime"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, Option("--version", callback=_show_version, help="Show it and exit.")
    ] = False,
) -> None: ...


def _service(profile: str, backend: str | None, device: str | None) -> "closing[Service]":
    if "torch" not in sys.modules:
        # The collector would walk torch's objects many times as they are made, and again at exit.
        gc.disable()
        import_module("magus.service")
        gc.freeze()
        gc.enable()
    from magus.profile import load_profile
    from magus.service import Service

    return closing(Service(load_profile(profile, backend, device)))


@app.command()
def ask(
    context: typer.Context,
    question: Annotated[str, Argument(metavar="TEXT", help="A question, or what to make.")],
    media: Annotated[
        list[str] | None,
        Option(
            "--input",
            "-i",
            metavar="FILE",
            help="An image, document, video, sound or subtitles. Repeatable.",
        ),
    ] = None,
    choices: Annotated[
        list[str] | None, Option("--choice", metavar="TEXT", help="A possible answer. Repeatable.")
    ] = None,
    out: Annotated[
        str | None, Option(metavar="DIR", help="Where generated files go.  [default: .]")
    ] = None,
    trace: Annotated[
        str | None, Option(metavar="FILE.html", help="Write a page that shows the search.")
    ] = None,
    as_json: AsJson = False,
    profile: Profile = "small",
    backend: Backend = None,
    device: Device = None,
    seed: Seed = None,
    threshold: Threshold = None,
    beam: Beam = None,
    depth: Depth = None,
    expansion: Expansion = None,
    detail: Detail = None,
    actions: Actions = None,
    advice_tokens: AdviceTokens = None,
    deadline: Deadline = None,
    task: Task = None,
    plan_only: PlanOnly = None,
    encoding: Encoding = None,
    language: Language = None,
) -> None:
    """Answer a question, make media, or both. Options left out come from the profile."""
    with _service(profile, backend, device) as service:
        from magus.pipeline.outputs import Outputs
        from magus.tasks import run_blocking

        settings = service.settings(search_options(context))
        job = service.prepare(question, media, choices, settings, Outputs(out, trace))
        job.confirm = terminal.confirm if terminal.is_interactive() else None
        job.on_saved = lambda path: tell(f"saved {path}")
        job.streams, job.trace.listener = not as_json, (printer := terminal.TokenPrinter())
        result = run_blocking(job.run())
    if as_json:
        print(json.dumps(result.to_dict(), indent=2))
    elif settings.plan_only:
        terminal.show_plan(result)
    else:
        terminal.show_reply(result, printer.printed)
    for warning in result.warnings:
        tell(f"warning: {warning}")


@app.command()
def batch(
    context: typer.Context,
    questions: Annotated[Path, Argument(help="JSON Lines: id, question, media, choices.")],
    out: Annotated[Path, Option(metavar="FILE", help="The answers. An existing file is resumed.")],
    profile: Profile = "small",
    backend: Backend = None,
    device: Device = None,
    seed: Seed = None,
    threshold: Threshold = None,
    beam: Beam = None,
    depth: Depth = None,
    expansion: Expansion = None,
    detail: Detail = None,
    actions: Actions = None,
    advice_tokens: AdviceTokens = None,
    deadline: Deadline = None,
    task: Task = None,
    plan_only: PlanOnly = None,
    encoding: Encoding = None,
    language: Language = None,
) -> None:
    """Answer a file of questions concurrently. Exits 1 if any row failed."""
    with _service(profile, backend, device) as service:
        from magus.batch.runner import run_batch

        search = service.settings(search_options(context))
        answered, kept, errors, notes = run_batch(service, questions, out, search)
    for line in notes[:_LINES_SHOWN] + errors[:_LINES_SHOWN]:
        tell(line)
    tell(f"{answered} answered, {kept} kept from before, {len(errors)} failed; see {out}")
    raise typer.Exit(1 if errors else 0)


@app.command()
def index(
    names: Recordings,
    encoding: Encoding = None,
    language: Language = None,
    profile: Profile = "small",
    backend: Backend = None,
    device: Device = None,
) -> None:
    """Index long recordings and documents ahead of the first question."""
    with _service(profile, backend, device) as service:
        from magus.cli import find

        options: SearchOptions = {"encoding": encoding, "language": language}
        _exit_after(find.index(service, names, options, print))


@app.command()
def transcript(
    name: Annotated[str, Argument(metavar="FILE", help="A video, a sound or subtitles.")],
    as_json: Annotated[
        bool, Option("--json", help="Print a list of start_s, end_s, text.")
    ] = False,
    as_srt: Annotated[bool, Option("--srt", help="Print SubRip.")] = False,
    as_vtt: Annotated[bool, Option("--vtt", help="Print WebVTT.")] = False,
    encoding: Encoding = None,
    language: Language = None,
    profile: Profile = "small",
    backend: Backend = None,
    device: Device = None,
) -> None:
    """Print the transcript that a question would use."""
    if as_json + as_srt + as_vtt > 1:
        raise InputError("give only one of --json, --srt and --vtt")
    with _service(profile, backend, device) as service:
        from magus.cli import find
        from magus.cli import transcript as formats

        cues, notes = find.transcript(service, name, {"encoding": encoding, "language": language})
    chosen = {formats.as_json: as_json, formats.as_srt: as_srt, formats.as_vtt: as_vtt}
    print(next(filter(chosen.get, chosen), formats.as_text)(cues), end="")
    for warning in notes:
        tell(f"warning: {warning}")


@app.command()
def find(
    query: Annotated[str, Argument(metavar="QUERY", help="What the frames should show.")],
    names: Recordings,
    top: Annotated[int, Option(min=1, metavar="N", help="How many ranges.")] = 5,
    as_json: AsJson = False,
    profile: Profile = "small",
    backend: Backend = None,
    device: Device = None,
) -> None:
    """List the time ranges that look most like a description."""
    with _service(profile, backend, device) as service:
        from magus.cli import find

        found, outcome = find.find(service, query, names, top)
    if as_json and outcome.num_done:
        print(json.dumps(list(map(asdict, found)), indent=2))
    else:
        print(*(f"{terminal.range_of(evidence)}\n" for evidence in found), sep="", end="")
    _exit_after(outcome)


def _exit_after(outcome: "FilesReport") -> None:
    for line in [*(f"warning: {warning}" for warning in outcome.warnings), *outcome.errors]:
        tell(line)
    if outcome.errors:
        raise typer.Exit(1 if outcome.num_done else 2)


@app.command()
def serve(
    host: Annotated[str, Option(help="0.0.0.0 opens it to the network.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65_535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="MAGUS_API_KEY", help="Clients must send it.")
    ] = None,
    replicas: Annotated[
        int | None, Option(min=1, metavar="N", help="On Ray Serve, one for each GPU.")
    ] = None,
    profile: Profile = "small",
    backend: Backend = None,
    device: Device = None,
) -> None:
    """Serve OpenAI's API, and a page to use it from."""
    from magus.profile import load_profile
    from magus.server import process

    # As when a secret failed to load, which must not open the server.
    if (api_key is not None or "MAGUS_API_KEY" in os.environ) and not (api_key or "").strip():
        raise InputError("the API key is empty; give one, or leave it out")
    api_key = api_key and api_key.strip()
    process.serve(load_profile(profile, backend, device), host, port, api_key, replicas)


class Modality(StrEnum):
    IMAGE, VIDEO, AUDIO = "image", "video", "audio"


@app.command()
def export(
    out: Annotated[Path, Option(metavar="BUNDLE", help="A new folder, or a bundle to replace.")],
    generators: Annotated[
        list[Modality] | None,
        Option(
            "--generator", metavar="image|video|audio", help="Include this one too. Repeatable."
        ),
    ] = None,
    profile: Profile = "small",
    backend: Backend = None,
    device: Device = None,
) -> None:
    """Write a folder that runs a profile with no network."""
    from magus.bundle.export import export
    from magus.profile import load_profile

    for warning in export(load_profile(profile, backend, device), out, generators or ()):
        tell(f"warning: {warning}")
    path = Path(os.path.expanduser(out)).absolute()  # a bare name may be a shipped profile's
    tell(f"exported; run it with --profile {shlex.quote(str(path))}")


app.command()(bench)
app.command("eval")(evaluate)


@cache.command("list")
def list_cache(as_json: AsJson = False, profile: Profile = "small") -> None:
    """Show what is kept on disk, and the limits."""
    from magus.cli import cache
    from magus.profile import load_profile

    report = cache.survey(load_profile(profile))
    print(json.dumps(report, indent=2) if as_json else cache.describe(report))


@cache.command("clear")
def clear_cache(
    part: Annotated[
        Literal["indexes", "engines", "uploads", "notes"] | None, Argument(help="Only these.")
    ] = None,
) -> None:
    """Delete all that is not in use. All but the uploads is built again when needed."""
    from magus.cli import cache

    freed_bytes, kept_bytes = cache.clear(part)
    tell(f"freed {freed_bytes / 2**20:.1f} MiB" + "; the rest is in use" * bool(kept_bytes))


@app.command()
def doctor(
    check: Annotated[
        bool, Option("--check", help="Test each kernel and backend instead. About a minute.")
    ] = False,
    as_json: AsJson = False,
    profile: Profile = "small",
    backend: Backend = None,
    device: Device = None,
) -> None:
    """Say what is installed and what would run where. Exits 1 if something is in the way."""
    if check:
        if (profile, backend, device) != ("small", None, None):
            raise InputError(
                "--check tests all backends and devices, on a model of its own; "
                "leave out --profile, --backend and --device"
            )
        from magus.doctor.checks import check_machine, describe_checks

        report = check_machine()
        print(json.dumps(report, indent=2) if as_json else describe_checks(report))
        raise typer.Exit(0 if report["ok"] else 1)

    from magus.doctor.survey import describe, examine
    from magus.profile import load_profile

    report = examine(load_profile(profile, backend, device))
    print(json.dumps(report, indent=2) if as_json else describe(report))
    raise typer.Exit(1 if report["problems"] else 0)


def main() -> None:
    # Pillow warns well below our own limit on pixels, which has its own message.
    warnings.filterwarnings("ignore", message=".*decompression bomb")
    sys.stdout.reconfigure(errors="surrogateescape")  # type: ignore[union-attr]  # for files' names
    # What these libraries have to say of a model is for its authors, and our errors quote theirs.
    for library in ("TRANSFORMERS", "DIFFUSERS"):
        os.environ.setdefault(f"{library}_VERBOSITY", "error")
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="magus", standalone_mode=False)
    except typer.TyperException as error:
        tell(f"{error.format_message()} (see --help)")
        sys.exit(2)
    except (MagusError, OSError) as error:
        tell(error)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        tell(f"out of memory ({first_line(error)}); use a smaller profile, or free some")
        sys.exit(1)
    if status == _INTERRUPTED:  # Python would wait for a thread that downloads or builds
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)
