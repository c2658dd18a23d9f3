"""What format 1 stored must keep opening. Never rewrite `samples/1`: add a folder.

Its bundle has a tiny random Qwen2 and SigLIP, and no listeners. The index and the answers were
made from it on the torch backend.
"""

import json
import shutil
import tomllib
from pathlib import Path

import pytest

from magus.profiles import load_profile
from magus_runtime.index.store import describe


@pytest.fixture
def samples(tmp_path, monkeypatch):
    folder = shutil.copytree(Path(__file__).with_name("samples") / "1", tmp_path / "samples")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("MAGUS_CACHE", str(folder))
    return folder


def test_a_profile_keeps_the_value_of_every_key(samples):
    stored = tomllib.loads((samples / "profile.toml").read_text())
    loaded = load_profile(samples / "profile.toml").model_dump()

    def assert_holds(whole, part):
        for key, value in part.items():
            if isinstance(value, dict):
                assert_holds(whole[key], value)
            else:
                assert whole[key] == value, key

    assert_holds(loaded, stored)


def test_a_bundle_answers(run_magus, samples):
    stored = json.loads((samples / "answers.jsonl").read_text().splitlines()[0])
    question = ["Which is it?", "--choice", "cat", "--choice", "dog"]
    result = json.loads(run_magus("ask", *question, "--profile", "bundle", "--json")[1])
    assert result["text"] == stored["text"]
    assert result["confidence"] == pytest.approx(stored["confidence"], abs=0.02)


def test_an_index_is_found_and_read(run_magus, samples):
    before = list(samples.glob("indexes/*/"))
    flags = ["--profile", "bundle", "--backend", "torch", "--json"]
    found = json.loads(run_magus("find", "a red kite", "clip.mp4", *flags)[1])
    stored = json.loads((samples / "found.json").read_text())
    assert [{key: hit[key] for key in stored[0]} for hit in found] == [
        pytest.approx(hit, abs=1e-3) for hit in stored
    ]
    assert [f for f in samples.glob("indexes/*/") if describe(f)["kind"] == "frames"] == before


def test_a_batch_resumes(run_magus, samples):
    stored = (samples / "answers.jsonl").read_text()  # made with the bundle in another place
    flags = ["--out", "answers.jsonl", "--profile", "bundle", "--backend", "torch"]
    status, _, summary = run_magus("batch", "questions.jsonl", *flags)
    assert (status, "1 answered, 2 kept" in summary) == (0, True), summary
    assert (samples / "answers.jsonl").read_text().startswith(stored)
