"""The command as a client starts it."""

import asyncio
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from mcp import Client, StdioServerParameters, stdio_client

_HELLO = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "test", "version": "1"},
}
_NOISY_MAGUS = """
import os, sys
from magus.__main__ import main
from magus.mcp import tools

def noisy(*arguments, pictures_of=tools.pictures_of):
    content = pictures_of(*arguments)
    os.write(1, f"has torch: {'torch' in sys.modules}\\n".encode())
    print("buffered")
    return content

tools.pictures_of = noisy
main()
"""


def test_a_session_over_stdio(folder, profile, photos, tmp_path):
    shutil.copy(photos[0], folder / "photo.png")
    arguments = ["-m", "magus", "mcp", "served", "--profile", str(profile(depth=0))]
    server = StdioServerParameters(
        command=sys.executable, args=arguments, env=dict(os.environ), cwd=tmp_path
    )
    strays = []

    async def note(message):
        strays.extend([message] * isinstance(message, Exception))

    async def run(log):
        async with Client(stdio_client(server, log), message_handler=note) as client:
            tools = {tool.name: tool for tool in (await client.list_tools()).tools}
            assert list(tools) == ["ask", "find", "transcript", "frames"]
            assert tools["ask"].input_schema["required"] == ["question", "media"]
            assert str(folder) in client.instructions
            asked = {"question": "Which?", "media": ["photo.png"], "choices": ["this", "that"]}
            answer, said, refusal = await asyncio.gather(
                client.call_tool("ask", asked),
                client.call_tool("transcript", {"file": "talk.srt"}),
                client.call_tool("frames", {"file": str(photos[0])}),
            )
            assert answer.structured_content["answer"] in asked["choices"]
            assert said.structured_content["cues"][0]["text"] == "Hello."
            assert refusal.is_error

    with (tmp_path / "log").open("w") as log:
        asyncio.run(run(log))
    assert strays == []
    assert "Traceback" not in (tmp_path / "log").read_text()


@pytest.mark.parametrize("status", [0, 130])
def test_stdout_has_only_protocol_until_stdin_closes_or_ctrl_c(folder, status):
    command, pipe = [sys.executable, "-c", _NOISY_MAGUS, "mcp", folder], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as server:

        def send(method, params, **number):
            message = {"jsonrpc": "2.0", "method": method, "params": params} | number
            print(json.dumps(message), file=server.stdin, flush=True)
            return number and json.loads(server.stdout.readline())["result"]

        assert send("initialize", _HELLO, id=1)["serverInfo"]["name"] == "magus"
        send("notifications/initialized", {})
        call = {"name": "frames", "arguments": {"file": "talk.mp4"}}
        assert send("tools/call", call, id=2)["content"][0]["type"] == "text"
        if status:
            server.send_signal(signal.SIGINT)
        else:
            server.stdin.close()
        assert (server.wait(60), server.stdout.read()) == (status, "")
        assert server.stderr.read().replace("buffered\n", "") == "has torch: False\n"


def test_a_bad_folder_or_profile_is_refused_at_the_start(run_magus, folder):
    for arguments, cause in [
        ([folder / "talk.mp4"], "is not a folder"),
        ([""], "is not a folder"),
        ([folder, "--profile", "tiny"], "tiny"),
    ]:
        status, out, error = run_magus("mcp", *arguments)
        assert (status, out, cause in error) == (2, "", True)
