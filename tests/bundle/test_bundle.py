"""`magus export`, and running from what it writes."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from unittest.mock import patch

import numpy as np
import onnx
import pytest
import safetensors.torch

from magus import InputError, Magus, MagusError
from magus.bundle.export import export
from magus.bundle.manifest import checksum
from magus.profiles import load_profile
from magus.service import Service
from magus_engines.backends import onnx_export
from magus_kernels.native import instruction_sets
from tests.cli.test_cli import assert_refused
from tests.helpers import fake_tensorrt, printed, videos

PLAIN = {"threshold": 0, "choices": ["cat", "dog"]}


@pytest.fixture(scope="session")
def keys(tiny_siglip, hearing_keys):
    return hearing_keys | {"long_video__retrieval": tiny_siglip}


@pytest.fixture(scope="session")
def exported(tmp_path_factory, profile_in, keys):
    """A profile on `auto`, and its bundle, which has been moved since."""
    folder = tmp_path_factory.mktemp("exported")
    profile = profile_in(folder)(**keys, backend="auto", precision="auto")
    assert export(load_profile(profile), folder / "first") == []
    return profile, (folder / "first").rename(folder / "my bundle é")


@pytest.fixture
def bundle(exported, tmp_path, monkeypatch):
    """A copy to spoil, and an empty cache."""
    monkeypatch.setenv("MAGUS_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(exported[1], tmp_path / "bundle")


def states(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def built(tmp_path):
    return list(tmp_path.glob("cache/engines/*/"))


def confidence(profile, photo, **placement):
    with Magus(profile, **placement) as magus:
        return magus.ask("Which?", photo, **PLAIN).confidence


# Runs commands, with any use of the network a failure. After each, it says what was imported.
_OFFLINE = """
import json, os, sys
from magus.cli.app import app
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(9))
for arguments in json.loads(sys.argv[1]):
    assert not app(arguments, standalone_mode=False)
    print("imported", sorted({"transformers", "diffusers"} & set(sys.modules)))
"""


def test_it_reads_print_with_no_network_and_no_hub_cache(exported, tmp_path):
    scan = printed.scan(tmp_path / "scan.pdf", [printed.BILL])
    command = [
        "ask",
        "The fare?",
        "-i",
        scan,
        "--profile",
        exported[1],
        "--expansion",
        "auto",
        "--json",
    ]
    places = {"MAGUS_CACHE": str(tmp_path / "cache"), "HF_HOME": str(tmp_path / "hub")}
    script = [sys.executable, "-c", _OFFLINE, json.dumps([command], default=str)]
    done = subprocess.run(script, env=os.environ | places, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Adult fare 17.40" in done.stdout


def test_it_asks_finds_and_indexes_with_no_network_and_no_hub_cache(exported, photos, tmp_path):
    bundle, scenes = exported[1], videos.scenes(("red", 3), ("blue", 3))
    sound = 0.1 * np.random.default_rng(0).standard_normal(9 * 16_000)  # so Whisper is asked
    video = videos.write(tmp_path / "clip.mp4", scenes, sound=sound)
    commands = [
        ["ask", "Is it?", "-i", photos[0]],
        ["find", "a red kite", video, "--sources", "seen"],
        ["index", video],
        ["ask", "Is it?", "-i", video],
    ]
    listed = json.dumps([[*command, "--profile", bundle] for command in commands], default=str)
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_HOME": tmp_path / "hub", "MAGUS_CACHE": tmp_path / "cache"}
    before = states(bundle)
    done = subprocess.run(
        [sys.executable, "-c", _OFFLINE, listed], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    imported = [line for line in done.stdout.splitlines() if line.startswith("imported")]
    assert imported[:3] == ["imported []", "imported []", "imported ['transformers']"]
    assert "could not be perceived" not in done.stderr
    assert len(list(tmp_path.glob("cache/indexes/*/"))) == 4  # frames, speech, screen and words
    assert (built(tmp_path), states(bundle)) == ([], before)


@pytest.mark.parametrize("backend", ["auto", "onnx"])
def test_it_answers_as_its_profile_does_and_needs_no_cache(exported, photos, monkeypatch, backend):
    wanted = confidence(exported[0], photos[0], backend=backend)
    monkeypatch.setenv("MAGUS_CACHE", f"{__file__}/unwritable")
    assert confidence(exported[1], photos[0], backend=backend) == wanted


def test_its_own_profile_stands_for_it(bundle):
    assert load_profile(bundle / "profile.toml") == load_profile(bundle)


def test_doctor_says_what_was_left_out(run_magus, bundle):
    status, out, _ = run_magus("doctor", "--profile", bundle)
    assert (status, out.count("left out of the bundle")) == (0, 3)


def test_a_profile_can_extend_it(bundle, tmp_path, photos):
    (tmp_path / "mine.toml").write_text("extends = 'bundle'\nsearch.beam = 7")
    assert load_profile(tmp_path / "mine.toml").search.beam == 7
    assert confidence(tmp_path / "mine.toml", photos[0]) == confidence(bundle, photos[0])
    assert built(tmp_path) == []


@pytest.mark.skipif(not instruction_sets(), reason="the onnx engines take long to build")
def test_a_later_magus_builds_its_own_engines_from_the_weights(bundle, photos, tmp_path):
    wanted = confidence(bundle, photos[0])
    with patch("magus_engines.backends.building._source_digests", return_value=["later"]):
        assert confidence(bundle, photos[0]) == wanted
    assert len(built(tmp_path)) == 2


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def write(text):
    return lambda path: path.write_text(text)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("models/main/model.safetensors", flip_a_bit, "model.safetensors does not match"),
        ("engines/*/graph.onnx", flip_a_bit, "graph.onnx does not match"),
        ("profile.toml", flip_a_bit, "profile.toml does not match"),
        ("models/speech/model.safetensors", write("cut"), "has 3 bytes, not"),
        ("models/main/tokenizer.json", os.remove, "cannot read models/main/tokenizer.json"),
        ("bundle.json", os.remove, "has no bundle.json"),
        ("bundle.json", write("{"), "bundle.json is not JSON"),
        ("bundle.json", write("[]"), "is damaged"),
        ("bundle.json", write('{"format": 1}'), "magus is missing"),
        ("bundle.json", write('{"format": 2}'), "has format 2, newer than 1; upgrade magus"),
    ],
)
def test_a_damaged_or_newer_one_is_refused(run_magus, bundle, name, damage, message):
    load_profile(bundle)  # having been whole once is no excuse
    damage(next(bundle.glob(name)))
    assert_refused(run_magus("ask", "Hi", "--profile", bundle), message)


def test_generators_are_there_on_request_and_never_fetched(
    run_magus, profile, keys, generator_keys, tmp_path
):
    out, own = tmp_path / "bundle", profile(**keys | generator_keys)
    assert run_magus("export", "--profile", own, "--out", out, "--generator", "image")[0] == 0
    ask = ["ask", "A kite", "--threshold", 0, "--profile", out, "--out", tmp_path, "--task"]
    assert run_magus(*ask, "image")[0] == 0
    assert (tmp_path / "a-kite.png").exists()
    status, _, error = run_magus(*ask, "audio")
    assert status == 2
    assert "export the bundle with that model" in error


def test_it_replaces_only_an_empty_folder_or_a_bundle(run_magus, profile, keys, tmp_path):
    (out := tmp_path / "bundle").mkdir()

    def run(**changes):
        return run_magus("export", "--out", out, "--profile", profile(**keys | changes))

    status, _, error = run(hearing__sound=tmp_path / "absent")
    assert (status, "warning: the bundle cannot name sounds" in error) == (0, True)
    assert (run(beam=7)[0], load_profile(out).search.beam) == (0, 7)
    status, _, error = run(hearing__sound=tmp_path / "absent")
    assert (status, "models/sound would be lost" in error) == (2, True)
    assert run(name=tmp_path / "absent")[0] == 2

    (work := tmp_path / ".bundle.partial").mkdir()
    fcntl.flock(lock := os.open(work, os.O_RDONLY), fcntl.LOCK_EX)
    assert_refused(run(), "another export is writing")
    os.close(lock)
    (out / "models/notes.txt").write_text("mine")
    assert_refused(run(), "notes.txt is no part of a bundle")
    assert load_profile(out).search.beam == 7
    assert_refused(run_magus("export", "--out", __file__), "would be lost")
    (out / "bundle.json").write_text("{")
    assert_refused(run(), "delete the folder")


@pytest.mark.parametrize(
    ("key", "pattern", "message"),
    [
        ("name", "tokenizer.json", "tokenizer.json"),
        ("long_video__retrieval", "tokenizer.json", "tokenizer.json"),
        ("image__name", "unet/*.safetensors", "files of its unet are missing"),
        ("image__name", "scheduler/*", "files of its scheduler are missing"),
    ],
)
def test_a_model_that_is_not_whole_is_not_exported(
    profile, keys, generator_keys, tiny_vlm, tmp_path, key, pattern, message
):
    keys = {"name": tiny_vlm} | keys | generator_keys
    keys[key] = shutil.copytree(keys[key], tmp_path / "model")
    next(keys[key].glob(pattern)).unlink()
    with pytest.raises(InputError, match=message):
        export(load_profile(profile(**keys)), tmp_path / "bundle", ["image"])


def test_int8_for_a_gpu_has_none_of_the_cpus_operators(profile, keys, tmp_path):
    own = profile(**keys, backend="onnx", device="cuda:99", long_video__precision="int8")
    export(load_profile(own), tmp_path / "bundle")
    graphs = (onnx.load(path) for path in tmp_path.glob("bundle/engines/*/graph.onnx"))
    operators = {node.op_type for graph in graphs for node in graph.graph.node}
    assert ("MatMulNBits" in operators, "DynamicQuantizeMatMul" in operators) == (True, False)


def test_a_gpu_builds_from_the_graphs_and_checks_by_the_reference_outputs(
    profile, keys, photos, tmp_path, monkeypatch, request
):
    own = profile(**keys, backend="tensorrt", device="cuda:99", long_video__precision="fp32")
    (warning,) = export(load_profile(own), bundle := tmp_path / "bundle")
    assert "no tensorrt engine can be built" in warning
    wanted = confidence(profile(), photos[0])

    request.getfixturevalue("as_on_gpu")
    monkeypatch.setenv("MAGUS_CACHE", str(tmp_path / "cache"))
    assert export(load_profile(bundle), with_engines := tmp_path / "with engines") == []
    monkeypatch.setattr(onnx_export, "export_onnx", None)
    shutil.rmtree(tmp_path / "cache")
    assert confidence(with_engines, photos[0]) == pytest.approx(wanted, abs=1e-4)
    assert built(tmp_path) == []

    monkeypatch.setattr(fake_tensorrt, "__version__", "another")
    assert confidence(with_engines, photos[0]) == pytest.approx(wanted, abs=1e-4)
    assert len(built(tmp_path)) == 2

    shutil.rmtree(tmp_path / "cache")
    manifest = json.loads((bundle / "bundle.json").read_text())
    for path in bundle.glob("engines/*/reference.safetensors"):
        outputs = safetensors.torch.load(path.read_bytes())
        path.write_bytes(safetensors.torch.save({name: -x for name, x in outputs.items()}))
        manifest["files"][str(path.relative_to(bundle))]["xxh128"] = checksum(path)
    (bundle / "bundle.json").write_text(json.dumps(manifest))
    with closing(Service(load_profile(bundle))) as service:  # noqa: SIM117
        with pytest.raises(MagusError, match="decoder engine was not kept"):
            service.model()
