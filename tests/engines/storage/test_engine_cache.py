import shutil
import subprocess
import sys
from contextlib import ExitStack
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from magus import MagusError
from magus_engines.backends import onnx_export
from magus_engines.models.registry import Checkpoint
from magus_engines.storage.cache import EngineCache

# Uses an entry in another process. A build announces itself, then waits for a line of input.
USER = """
import sys
from pathlib import Path
from magus_engines.storage.cache import EngineCache

def build(folder):
    (folder / "engine").write_text("half")
    print("building", flush=True)
    input()
    (folder / "engine").write_text("whole")

print("started", flush=True)
with EngineCache(10**6, Path(sys.argv[1])).use("key", build) as entry:
    print((entry / "engine").read_text(), flush=True)
    input()
"""


def start_user(root):
    command = [sys.executable, "-c", USER, root]
    user = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    assert user.stdout.readline() == "started\n"
    return user


def use(cache, key, size=100):
    return cache.use(key, lambda folder: (folder / "engine").write_text("x" * size))


def folders(root):
    return sorted(folder.name for folder in root.glob("*/"))


def test_concurrent_processes_build_once_and_use_the_entry_together(tmp_path):
    first = start_user(tmp_path)
    assert first.stdout.readline() == "building\n"
    second = start_user(tmp_path)
    print(file=first.stdin, flush=True)
    assert [first.stdout.readline(), second.stdout.readline()] == ["whole\n"] * 2

    with use(EngineCache(0, tmp_path), "other"):
        assert folders(tmp_path) == ["key", "other"]  # eviction spares what they hold
    for user in (first, second):
        user.communicate("\n")


@pytest.mark.parametrize("next_key", ["key", "other"])
def test_a_killed_build_leaves_nothing_behind(tmp_path, next_key):
    user = start_user(tmp_path)
    assert user.stdout.readline() == "building\n"
    user.kill()
    user.communicate()
    with use(EngineCache(10**6, tmp_path), next_key, size=3) as entry:
        assert (entry / "engine").read_text() == "xxx"
    assert folders(tmp_path) == [next_key]


@given(st.lists(st.tuples(st.sampled_from("abcde"), st.booleans()), max_size=12))
def test_eviction_takes_the_least_recently_used_of_those_not_held(tmp_path_factory, uses):
    cache = EngineCache(250, tmp_path_factory.mktemp("lru"))
    want, held = [], set()
    with ExitStack() as holders:
        for key, is_held in uses:
            is_new = key not in want
            want = [other for other in want if other != key] + [key]
            for victim in [other for other in want if other not in held | {key}]:
                if is_new and len(want) > 2:
                    want.remove(victim)
            with use(cache, key):
                if is_held:
                    holders.enter_context(use(cache, key))
                    held.add(key)
            assert folders(cache.root) == sorted(want)


def test_a_folder_that_it_did_not_make_is_never_evicted(tmp_path):
    (tmp_path / "mine").mkdir()
    (kept := tmp_path / "mine/notes.txt").write_text("notes")
    EngineCache(0, tmp_path).evict(-1)
    assert kept.exists()


def test_a_wait_for_another_builder_can_be_given_up(tmp_path):
    cache = EngineCache(10**6, tmp_path)

    def build(_):
        with pytest.raises(ZeroDivisionError), cache.use("key", None, check=lambda: 1 / 0):
            pass

    with cache.use("key", build) as entry:
        assert entry.exists()


def test_the_checkpoint_digest_follows_content_and_not_place(tiny_vlm, tmp_path):
    def digest(folder):
        return Checkpoint.open(str(folder)).digest(EngineCache(10**6, tmp_path / "cache"))

    copy = shutil.copytree(tiny_vlm, tmp_path / "copy")
    assert digest(copy) == digest(tiny_vlm)
    with (copy / "model.safetensors").open("r+b") as file:
        file.seek(-1, 2)
        file.write(b"\x01")
    assert digest(copy) != digest(tiny_vlm)


def test_a_built_engine_is_reused(service):
    service(backend="onnx").model()
    with patch.object(onnx_export, "export_onnx", side_effect=AssertionError("built again")):
        assert service(backend="onnx").model().backends["vision"] == "onnx cpu fp32"


def test_an_engine_that_disagrees_with_torch_is_not_published(service, tmp_path, monkeypatch):
    def export_wrongly(spec, _, path, export_onnx=onnx_export.export_onnx):
        module = spec.module(spec.weights)
        module.rotary.frequencies *= 2
        export_onnx(spec, module, path)

    monkeypatch.setenv("MAGUS_CACHE", str(tmp_path))
    monkeypatch.setattr(onnx_export, "export_onnx", export_wrongly)
    with pytest.raises(MagusError, match="decoder engine was not kept"):
        service(backend="onnx").model()
    assert list(tmp_path.rglob("*.onnx*")) == []


def test_only_another_process_is_said_to_have_begun_a_build(tmp_path, capsys):
    def stop_halfway(folder):
        (folder / "part").touch()
        raise KeyboardInterrupt

    cache = EngineCache(10**6, tmp_path)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt), cache.use("ours", stop_halfway, resumes=True):
            pass
    assert not capsys.readouterr().err
    (tmp_path / "theirs.partial").mkdir()
    with use(cache, "theirs"):
        assert "another process" in capsys.readouterr().err
