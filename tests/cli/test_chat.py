import io
import json
import shutil
from pathlib import Path

import pytest

from magus.service import Service


@pytest.fixture
def asked(monkeypatch):
    """Of each request: its text, its files' names, and the parts of its history."""
    seen, prepare = [], Service.prepare

    def noting(self, request, hooks):
        parts = [getattr(part, "name", part) for turn in request.history for part in turn.parts]
        seen.append((request.text, [Path(path).name for path in request.media], parts))
        return prepare(self, request, hooks)

    monkeypatch.setattr(Service, "prepare", noting)
    return seen


@pytest.fixture
def chat(run_magus, profile, monkeypatch):
    def run(content, *flags):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
        return run_magus("chat", "--profile", profile(expansion="auto"), *flags)

    return run


@pytest.fixture
def typed(run_magus, profile, monkeypatch):
    """At a terminal, where an exception stands for its key."""

    def run(*lines):
        def read(_, remaining=iter([*lines, EOFError])):  # noqa: B008
            if not isinstance(line := next(remaining), str):
                raise line
            return line

        monkeypatch.setattr("builtins.input", read)
        monkeypatch.setattr("sys.stdin.isatty", lambda: True)
        return run_magus("chat", "--profile", profile(expansion="auto"))

    return run


def test_a_pipe_is_a_conversation(chat, asked, photos, tmp_path, run_magus, profile):
    spaced = shutil.copy(photos[1], tmp_path / "it's a cat.png")
    lines = ["\ufeffWhat?", "", "Why?", "/new", f"/attach {spaced}", f'{photos[2]} "{spaced}"']
    lines += ["/usr/bin is what?", "/exit", "Never asked"]
    status, out, _ = chat("\r\n".join(lines), "-i", photos[0], "--system", "Be brief.")
    reply = asked[1][2][-1]
    assert (status, out.startswith(f"{reply}\n")) == (0, True)
    assert asked == [
        ("What?", ["0.png"], ["Be brief."]),
        ("Why?", [], ["Be brief.", "0.png", "What?", reply]),
        ("/usr/bin is what?", [spaced.name, "2.png", spaced.name], ["Be brief."]),
    ]
    alone = run_magus("ask", "What?", "--json", "--profile", profile(expansion="auto"))[1]
    assert chat("What?")[1] == json.loads(alone)["text"] + "\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("/attach a.jpg b.jpg", "'b.jpg': No such file"),
        ("/atach a.jpg", "unknown command"),
        ("/no/such/photo.jpg", "No such file"),
    ],
)
def test_a_pipe_stops_at_a_fault(chat, asked, line, message):
    status, out, err = chat(f"{line}\nWhat is in it?")
    assert (status, out, asked, message in err) == (2, "", [], True)


def test_a_terminal_goes_on_after_a_fault_and_after_ctrl_c(typed, asked, photos, monkeypatch):
    from magus_runtime import concurrency

    run_blocking = concurrency.run_blocking

    def stopped_once(coroutine):
        result = run_blocking(coroutine)
        if [text for text, *_ in asked[-1:]] == ["Stop me"]:
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(concurrency, "run_blocking", stopped_once)
    lines = "/attach nothing.jpg", str(photos[1]), "/detach", str(photos[0]), KeyboardInterrupt
    status, out, err = typed(*lines, "word " * 10_000, "Stop me", "Go on")
    assert (status, "No such file" in err, "context" in err) == (0, True, True)
    text, media, (photo, question, begun) = asked[-1]
    assert (text, media, photo, question) == ("Go on", [], "0.png", "Stop me")
    assert out.startswith(begun)
