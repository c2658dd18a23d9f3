"""`magus mcp`."""

import signal
import sys
from typing import Annotated

from typer import Argument

from magus.cli import interrupts
from magus.cli.flags import MODEL_FLAGS, SharedFlags, shared_flags
from magus.terminal import tell


@shared_flags(*MODEL_FLAGS)
def mcp(
    shared: SharedFlags,
    names: Annotated[list[str], Argument(metavar="FOLDER", help="Nothing else is read.")],
) -> None:
    """Let an assistant see and hear the files in some folders, by MCP over stdio."""
    from magus.mcp.folders import Folders
    from magus.mcp.server import serve
    from magus.mcp.tools import Tools

    tools = Tools(Folders(names), shared.profile())
    if sys.stdin.isatty():
        tell("waiting for an MCP client on stdin; add this command to your assistant's servers")
    signal.signal(signal.SIGINT, lambda *_: interrupts.leave())  # unwinding would wait for stdin
    serve(tools)
