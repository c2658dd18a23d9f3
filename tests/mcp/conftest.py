import asyncio
import json

import pytest
from mcp import Client

from magus.mcp.folders import Folders
from magus.mcp.server import Server
from magus.mcp.tools import Tools
from magus.profiles import load_profile
from tests.helpers import colour_sense, printed, videos


class Assistant:
    """The SDK's client, on a server in this process."""

    def __init__(self, profile_path, *folders):
        self.tools = Tools(Folders(list(map(str, folders))), load_profile(profile_path))
        self.server, self.progress = Server(self.tools), []

    def connected(self):
        return Client(self.server, mode="legacy")

    def call(self, tool, **arguments):
        async def note(*progress):
            self.progress.append(progress)

        async def run():
            async with self.connected() as client:
                plain = json.loads(json.dumps(arguments, default=str))
                return await client.call_tool(tool, plain, progress_callback=note)

        self.progress = []
        return asyncio.run(run())

    def gets(self, tool, **arguments):
        reply = self.call(tool, **arguments)
        assert not reply.is_error, reply.content
        assert json.loads(reply.content[0].text) == reply.structured_content
        return reply.structured_content

    def error(self, tool, **arguments):
        reply = self.call(tool, **arguments)
        assert reply.is_error, reply.content
        return reply.content[0].text


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "served" / "notes").mkdir(parents=True)
    printed.pdf(folder / "manual.pdf", printed.manual(3))
    talk = videos.write(folder.parent / "talk.mp4", videos.scenes(("red", 4), ("blue", 4)))
    talk.with_suffix(".srt").write_text(videos.srt((1, 2, "Hello."), (5, 7, "Mind the otters.")))
    return folder.parent


@pytest.fixture
def assistant_of(profile, index_keys, monkeypatch):
    colour_sense.teach_retrieval(monkeypatch)
    monkeypatch.setattr("magus_runtime.auxiliary.embedding.Embedder.log_odds", _log_odds)
    monkeypatch.setattr("magus.mcp.progress._GAP_S", 0)  # a tiny model indexes within one gap
    made = []

    def make(*folders, **changes):
        keys = index_keys | {"long_video__over_s": 3, "depth": 0} | changes
        made.append(Assistant(profile(**keys), *folders))
        return made[-1]

    yield make
    for service, _ in filter(None, (each.tools._opened for each in made)):
        model = service.loaded_model
        service.close()
        assert not model or model.loop.scheduler.tree.num_held == 0


def _log_odds(_, frame, text):
    return 20 * (float(frame.float() @ text) - 0.5)


@pytest.fixture
def assistant(assistant_of, folder):
    return assistant_of(folder)
