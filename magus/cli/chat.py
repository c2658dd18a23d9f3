"""`magus chat`."""

import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from magus.cli import interrupts
from magus.cli.ask import ReplyPrinter
from magus.cli.flags import MODEL_FLAGS, SEARCH_FLAGS, Inputs, Out, SharedFlags, shared_flags
from magus.terminal import tell
from magus_engines.errors import InputError, MagusError

if TYPE_CHECKING:
    from magus.pipeline.request import AskRequest
    from magus.service import Service

_COMMANDS = {
    "/attach": "adds files to the next question; so does a line of only their paths",
    "/detach": "takes them off again",
    "/new": "starts a new chat",
    "/help": "shows this list",
    "/exit": "leaves, as Ctrl-D does",
}


@shared_flags(*MODEL_FLAGS, *(name for name in SEARCH_FLAGS if name != "plan_only"))
def chat(
    shared: SharedFlags,
    media: Inputs = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    max_tokens: Annotated[
        int | None, Option(min=1, metavar="N", help="Most tokens in an answer.")
    ] = None,
    out: Out = None,
) -> None:
    """Talk about files, with follow-ups. Each line is a question, and /help lists the commands."""
    with shared.service() as service:
        from magus.pipeline.outputs import Outputs
        from magus.pipeline.request import AskRequest

        settings = service.settings(shared.options).replaced({"answer_tokens": max_tokens})
        form = AskRequest("", settings, outputs=Outputs(out), streams=True, is_conversation=True)
        talk = _Chat(service, form, system)
        talk.attach(media or [])
        if sys.stdin is not None and sys.stdin.isatty():
            _converse(talk)
        else:  # stops at a fault, since the next question would be answered without its files
            all(map(talk.take, _piped_lines()))


def _converse(talk: "_Chat") -> None:
    with suppress(ImportError):
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one question
    tell("ask away; /attach FILE adds a file, /help lists more, and Ctrl-D leaves")
    while True:
        try:
            interrupts.interrupted.clear()
            if not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            if not talk.take(input("> " * sys.stdout.isatty())):
                return
        except MagusError as error:
            tell(error)
        except UnicodeDecodeError:
            tell("that line is not valid Unicode; set the terminal to UTF-8")
        except (KeyboardInterrupt, EOFError) as key:
            interrupts.interrupted.clear()
            print(file=sys.stderr)
            if isinstance(key, EOFError):
                return


def _piped_lines() -> Iterator[str]:
    for line in sys.stdin.buffer if sys.stdin else ():
        yield line.decode("utf-8-sig", "surrogateescape")


class _Chat:
    def __init__(self, service: "Service", form: "AskRequest", system: str | None) -> None:
        """`form` is a request but for its text and files."""
        from magus.api.conversation import turns_of

        self._service, self._form = service, form
        self._opening = self._turns = turns_of(None, system)
        self._attached: list[str] = []

    def take(self, line: str) -> bool:
        """Whether the chat goes on."""
        word, _, rest = (line := line.strip()).partition(" ")
        if word == "/exit":
            return False
        if word == "/attach":
            if not rest:
                raise InputError("/attach needs a file; name one after it")
            self.attach(_paths_in(rest.strip()))
        elif word in _COMMANDS and rest:
            raise InputError(f"{word} takes nothing after it; give it a line of its own")
        elif word == "/detach":
            self._attached = []
        elif word == "/new":
            self._turns, self._attached = self._opening, []
            tell("a new chat")
        elif word == "/help":
            for name, meaning in _COMMANDS.items():
                tell(f"{name:8}{meaning}")
        elif _is_dropped(line):
            self.attach(_paths_in(line))
        elif re.fullmatch(r"/\w+", word):
            raise InputError(f"unknown command {word!r}; use one of: {', '.join(_COMMANDS)}")
        elif line:
            self._ask(line)
        return True

    def attach(self, paths: list[str]) -> None:
        """All of them or none."""
        from magus_runtime.concurrency import in_thread, run_blocking
        from magus_runtime.media import MediaError, media_kind

        paths, kinds, faults = [*map(os.path.expanduser, paths)], [], []
        self._service.profile.runtime.require_few(len(self._attached) + len(paths))
        for path in paths:
            try:  # on a thread, since Ctrl-C during an import on this one would end the chat
                kinds.append(run_blocking(in_thread(media_kind, path)))
            except MediaError as error:
                faults.append(str(error))
        if faults:
            raise MediaError(". ".join(faults) + ". Nothing was attached" * (len(paths) > 1))
        self._attached += paths
        for path, kind in zip(paths, kinds, strict=True):
            tell(f"attached {path} ({kind})")

    def _ask(self, question: str) -> None:
        """One that fails, or is stopped before a word, leaves the chat as it was."""
        from magus.api.attachments import Scratch, attachment_of
        from magus.api.conversation import Exchange, without_lost
        from magus_runtime.concurrency import run_blocking

        media, printer = [*map(attachment_of, self._attached)], ReplyPrinter()
        exchange = Exchange(replace(self._form, text=question), media, without_lost(self._turns))

        def keep(*reply: Any) -> None:
            self._turns, self._attached = [*self._turns, *exchange.turns(*reply)], []

        try:
            with Scratch().staging(exchange.attachments) as staged:
                result = run_blocking(self._service.ask(exchange.request(staged), printer.hooks))
        except KeyboardInterrupt:
            if printer.printed:
                keep(printer.printed)
            raise
        except MagusError:
            print(end="\n" * bool(printer.printed))
            raise
        keep(result.text, result.artifacts)
        printer.finish(result)


def _paths_in(text: str) -> list[str]:
    """One as it is, or several as a shell writes them, which is how a terminal drops files."""
    with suppress(ValueError):
        if not _is_file(text):
            return shlex.split(text)
    return [text]


def _is_dropped(line: str) -> bool:
    """A mistyped path counts too, or the model would invent what that file holds."""
    paths = _paths_in(line)
    is_one_name = re.fullmatch(r"(~|\.\.?)?/\S+\.\w+", line) is not None
    return is_one_name or (bool(paths) and all("/" in path and _is_file(path) for path in paths))


def _is_file(name: str) -> bool:
    return os.path.isfile(os.path.expanduser(name))  # noqa: PTH113
