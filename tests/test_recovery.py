"""After a full disk, a kill or Ctrl-C, the next run recovers and keeps what was done.

The kills of an index build and of a batch are tested beside those.
"""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from magus.profiles import load_profile
from magus_kernels.native import instruction_sets
from tests.helpers import videos

BUILT = {"backend": "native" if instruction_sets() else "onnx", "precision": "int8"}


@pytest.fixture(autouse=True)
def _own_cache(index_keys):
    pass


def run_after(prelude, *arguments):
    script = f"{prelude}\nfrom magus.cli.app import main\nmain()"
    command = [sys.executable, "-B", "-c", script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=180)


def fails_on_a_full_disk(*arguments, room_bytes):
    """A limit on the size of files fails the same writes, and takes no privileges."""
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, [{room_bytes}] * 2)"
    done = run_after(limit, *arguments)
    assert done.returncode in (1, 2)
    assert "Traceback" not in done.stderr
    assert "File too large" in done.stderr.splitlines()[-1], done.stderr


def is_killed_in(module, function, call, *arguments):
    prelude = f"""
import itertools, os, {module} as module
real, calls = module.{function}, itertools.count(1)
module.{function} = lambda *a: os.kill(os.getpid(), 9) if next(calls) == {call} else real(*a)
"""
    assert run_after(prelude, *arguments).returncode == -signal.SIGKILL


def entries(folder):
    return {path.name: path.stat().st_ino for path in folder.glob("*/")}


def test_an_engine_build(run_magus, profile, photos, tmp_path):
    ask = ["ask", "Is it?", "-i", photos[0], "--profile", profile(**BUILT)]
    engines = tmp_path / "cache/engines"
    fails_on_a_full_disk(*ask, room_bytes=2**20)
    assert entries(engines) == {}

    is_killed_in("magus_engines.backends.building", "_compare", 2, *ask)
    (finished,) = [entry for entry in entries(engines).items() if "." not in entry[0]]
    assert run_magus(*ask)[0] == 0
    assert len(entries(engines)) == 2
    assert finished in entries(engines).items()


def test_an_index_build(run_magus, profile, index_keys, tmp_path):
    video = videos.write(tmp_path / "a.mp4", videos.scenes(("red", 130), ("blue", 120)))
    find = ["find", "a red kite", video, "--json", "--profile", profile(**index_keys)]
    fails_on_a_full_disk(*find, room_bytes=12_000)  # for each part, but not for them joined
    assert len(list(tmp_path.glob("cache/indexes/*/part?.safetensors"))) == 3
    status, resumed, progress = run_magus(*find)
    assert (status, "Indexing" in progress) == (0, False)
    run_magus("cache", "clear", "indexes")
    assert json.loads(resumed) == [pytest.approx(hit) for hit in json.loads(run_magus(*find)[1])]


def test_a_batch(run_magus, profile, tmp_path):
    rows = [json.dumps({"id": id_, "question": f"Is it {id_}?"}) for id_ in range(30)]
    (questions := tmp_path / "questions.jsonl").write_text("\n".join(rows))
    batch = ["batch", questions, "--out", out := tmp_path / "out.jsonl", "--profile", profile()]
    fails_on_a_full_disk(*batch, room_bytes=20_000)
    finished = out.read_bytes().rpartition(b"\n")[0]
    assert finished
    fails_on_a_full_disk(*batch, room_bytes=5_000)
    assert run_magus(*batch)[0] == 0
    assert out.read_bytes().startswith(finished)
    assert sorted(json.loads(row)["id"] for row in out.read_bytes().splitlines()) == [*range(30)]
    assert list(tmp_path.glob(".*")) == []


def test_an_export(run_magus, profile, index_keys, tmp_path):
    def export(beam):
        return [
            "export",
            "--out",
            tmp_path / "bundle",
            "--profile",
            profile(**index_keys, beam=beam),
        ]

    assert run_magus(*export(beam=1))[0] == 0
    fails_on_a_full_disk(*export(beam=2), room_bytes=2**24)
    assert list(tmp_path.glob(".*")) == []
    is_killed_in("magus.bundle.manifest", "checksum", 3, *export(beam=2))
    assert load_profile(tmp_path / "bundle").search.beam == 1
    assert run_magus(*export(beam=2))[0] == 0
    assert load_profile(tmp_path / "bundle").search.beam == 2
    assert list(tmp_path.glob(".*")) == []


@pytest.mark.parametrize("command", ["ask", "batch"])
@pytest.mark.parametrize(
    "slow", ["auxiliary.embedding.load_graph", "auxiliary.audio_model.loading"]
)
def test_ctrl_c_waits_for_no_build_or_download(profile, index_keys, tmp_path, command, slow):
    sound = 0.1 * np.random.default_rng(0).standard_normal(9 * 16_000)
    video = videos.write(tmp_path / "a.mp4", videos.scenes(("red", 4)), sound=sound)
    (rows := tmp_path / "q.jsonl").write_text('{"id": 1, "question": "Who?", "media": "a.mp4"}')
    given = ["Who?", "-i", video] if command == "ask" else [rows, "--out", tmp_path / "out.jsonl"]
    prelude = f"""
import os, signal, threading, magus_runtime.{slow.rpartition(".")[0]}
signal.signal(signal.SIGINT, signal.default_int_handler)
magus_runtime.{slow} = lambda *_: (os.kill(os.getpid(), signal.SIGINT), threading.Event().wait())
"""
    own = profile(**index_keys, task="long-video" if "embedding" in slow else "answer")
    done = run_after(prelude, command, *given, "--profile", own)
    assert (done.returncode, "Traceback" in done.stderr) == (130, False), done.stderr
