"""The `magus` command. Each command imports what it needs, so that `--help` is instant."""

import logging
import os
import sys
import warnings
from importlib import import_module
from typing import Annotated

import typer
from typer import Option

from magus.cli import (
    ask,
    batch,
    bench,
    cache,
    chapters,
    chat,
    doctor,
    export,
    find,
    index,
    interrupts,
    mcp,
    serve,
    transcript,
)
from magus.cli.eval import evaluate
from magus.terminal import tell
from magus_engines.errors import InputError, MagusError, first_line, is_out_of_memory

app = typer.Typer(
    help="Understand and generate images, video and sound by Growth-Aware Search.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    ask.ask,
    chat.chat,
    batch.batch,
    index.index,
    transcript.transcript,
    chapters.chapters,
    find.find,
    serve.serve,
):
    app.command()(command)
for command in mcp.mcp, export.export, bench.bench, doctor.doctor:
    app.command()(command)
app.command("eval")(evaluate)
app.add_typer(cache.cache, name="cache")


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


def main() -> None:
    # Pillow warns well below our own limit on pixels, which has its own message.
    warnings.filterwarnings("ignore", message=".*decompression bomb")
    # Whatever the locale, any text can be printed, and any file's name.
    sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # type: ignore[union-attr]
    # What these libraries have to say of a model is for its authors, and our errors quote theirs.
    for library in ("TRANSFORMERS", "DIFFUSERS", "HF_HUB"):
        os.environ.setdefault(f"{library}_VERBOSITY", "error")
    logging.getLogger("asyncio").addFilter(interrupts.is_worth_logging)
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
    if status == interrupts.STATUS:
        interrupts.leave()
    sys.exit(status)
