"""The index: what is sampled, what keys it, and what it survives."""

import json
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from magus import MagusError, MediaError, open_media
from magus_engines.storage import cache
from magus_runtime.auxiliary.speech import whisper
from magus_runtime.index import indexer as indexing
from magus_runtime.index.store import IndexStore
from magus_runtime.media.files import FELL_BACK
from tests.helpers import colour_sense, videos
from tests.helpers.videos import scenes


@pytest.fixture(scope="module")
def five_minutes(tmp_path_factory):
    parts = ("red", 100), ("green", 0.6), ("blue", 150.4), ("yellow", 49)
    return videos.write(tmp_path_factory.mktemp("videos") / "five.mp4", scenes(*parts), gop=50)


@pytest.fixture
def embedded(monkeypatch):
    return colour_sense.teach_retrieval(monkeypatch)


@pytest.fixture
def indexer(service, index_keys):
    return lambda **changes: service(**index_keys | changes).indexer


def test_every_shot_is_sampled_with_no_gap_over_2_s(indexer, five_minutes, embedded):
    index = indexer().frames(five_minutes)
    assert index.cuts_s[[shot[0] for shot in index.shots]].tolist() == [0, 100, 100.6, 251]
    assert embedded.count("green") == 1
    assert np.diff([0, *index.times_s, 300]).max() < 2.01
    assert len(embedded) < 160
    bounds_s = [(segment.start_s, segment.end_s) for segment in index.segments]
    assert [start_s for start_s, _ in bounds_s] + [300] == [0] + [end_s for _, end_s in bounds_s]


def test_a_still_shot_costs_one_frame(indexer, embedded, tmp_path):
    slides = videos.write(tmp_path / "a.mp4", scenes(("red", 40), ("blue", 40), is_moving=False))
    index = indexer().frames(slides)
    assert embedded == ["red", "blue"]
    assert [segment[:2] for segment in index.segments] == [(0, 40), (40, 80)]


def test_it_is_found_by_content_and_hashed_once(
    indexer, five_minutes, embedded, tmp_path, monkeypatch
):
    hashed = []
    monkeypatch.setattr("magus_engines.storage.digest_notes.is_settled", lambda _: True)
    monkeypatch.setattr(indexing, "file_digest", lambda p: hashed.append(p) or cache.file_digest(p))
    path = shutil.copy(five_minutes, tmp_path / "old.mp4")
    first = indexer().frames(path)
    embedded.clear()
    indexer().frames(path)
    again = indexer().frames(path.rename(tmp_path / "new.mp4"))
    assert (embedded, [path.name for path in hashed]) == ([], ["old.mp4", "new.mp4"])
    assert torch.equal(first.vectors, again.vectors)

    videos.write(tmp_path / "new.mp4", scenes(("pink", 3)))
    assert indexer().frames(tmp_path / "new.mp4").duration_s == pytest.approx(3)


def test_vectors_and_speech_are_keyed_apart(indexer, tiny_clip, embedded, tmp_path, monkeypatch):
    heard = []
    monkeypatch.setattr(
        whisper.Whisper, "hear", lambda *_: heard.append(1) or ([(0, 1, "hello")], None, [])
    )
    monkeypatch.setattr(whisper.Whisper, "digest", lambda self, _: self.name)
    path = videos.write(
        tmp_path / "a.mp4", scenes(("red", 1)), sound=np.sin(np.arange(160_000)) / 2
    )

    def work(**changes):
        embedded.clear()
        heard.clear()
        maker = indexer(**changes)
        maker.frames(path)
        assert maker.speech(path, open_media(path), None) == [(0, 1, "hello")]
        return bool(embedded), bool(heard)

    assert [work(), work()] == [(True, True), (False, False)]
    assert work(hearing__speech="another") == (False, True)
    for change in {"retrieval": tiny_clip}, {"gap_s": 1}, {"precision": "bf16"}:
        assert work(**{f"long_video__{key}": value for key, value in change.items()}) == (
            True,
            False,
        )


def test_damage_that_only_listening_finds_is_told_each_time(indexer, tmp_path, monkeypatch):
    path = videos.write(tmp_path / "a.mp4", scenes(("red", 1)), sound=np.zeros(16_000))
    first, second = open_media(path), open_media(copy := shutil.copy(path, tmp_path / "b.mp4"))
    monkeypatch.setattr(first, "_note", lambda _: first._warn("is damaged"))
    indexer().speech(path, first, None)
    indexer().speech(copy, second, None)
    assert second.warnings == [f"{str(copy)!r} is damaged"]


_KILLED_AT_FRAME_100 = """
import os
from itertools import count
from magus.cli.app import main
from magus_runtime.auxiliary.embedding import Embedder
embed, calls = Embedder.embed_frames, count()
Embedder.embed_frames = lambda self, frames: (
    os.kill(os.getpid(), 9) if sum(next(calls) == 100 for _ in frames) else embed(self, frames)
)
main()
"""


def test_after_a_kill_it_resumes_to_the_same_index(indexer, profile, index_keys, five_minutes):
    command = [
        "-c",
        _KILLED_AT_FRAME_100,
        "index",
        five_minutes,
        "--profile",
        profile(**index_keys),
    ]
    assert subprocess.run([sys.executable, *command]).returncode == -signal.SIGKILL
    maker, calls = indexer(), []
    embed = maker.embedder.embed_frames
    maker.embedder.embed_frames = lambda frames: calls.extend(frames) or embed(frames)
    resumed = maker.frames(five_minutes)
    assert len(calls) == (resumed.times_s >= indexing.PART_S).sum()

    IndexStore(0).evict(0)
    whole = indexer().frames(five_minutes)
    np.testing.assert_array_equal([resumed.times_s, resumed.cuts_s], [whole.times_s, whole.cuts_s])
    torch.testing.assert_close(resumed.vectors, whole.vectors)


def test_a_fallback_to_pyav_is_told_by_its_own_run_alone(indexer, embedded, tmp_path):
    video = open_media(path := videos.write(tmp_path / "a.mp4", scenes(("red", 3))))
    video.warnings += ["is cut off", FELL_BACK]
    assert indexer().frames(path, video).warnings == ["is cut off", FELL_BACK]
    assert indexer().frames(path).warnings == ["is cut off"]


def test_two_at_once_build_it_once(indexer, five_minutes, embedded):
    with ThreadPoolExecutor(2) as threads:
        first, _ = threads.map(indexer().frames, [five_minutes] * 2)
    assert len(embedded) == len(first.times_s)


def test_a_file_that_changes_meanwhile_leaves_no_index(indexer, five_minutes, tmp_path):
    path, maker = shutil.copy(five_minutes, tmp_path / "a.mp4"), indexer()
    maker.embedder.embed_frames = lambda frames: path.touch() or torch.ones(len(frames), 4)
    with pytest.raises(MediaError, match="changed"):
        maker.frames(path)
    assert IndexStore(0).folders() == []


def test_past_the_limit_the_oldest_goes(indexer, embedded, tmp_path):
    paths = [videos.write(tmp_path / f"{c}.mp4", scenes((c, 1))) for c in ("red", "green", "blue")]
    indexer().frames(paths[0])
    maker = indexer(index_cache_gib=2.5 * IndexStore(0).size_bytes() / 2**30)
    for number in (1, 0, 2, 0, 1):
        time.sleep(0.02)  # a file's times move in ticks
        maker.frames(paths[number])
    assert embedded == ["red", "green", "blue", "green"]


@pytest.mark.parametrize(
    ("name", "content", "remedy"),
    [("index.json", json.dumps({"format": 2}), "upgrade"), ("frames.safetensors", "x", "clear")],
)
def test_a_newer_or_damaged_index_is_named(indexer, embedded, tmp_path, name, content, remedy):
    path = videos.write(tmp_path / "a.mp4", scenes(("red", 1)))
    indexer().frames(path)
    (IndexStore(0).folders()[0].path / name).write_text(content)
    with pytest.raises(MagusError, match=remedy):
        indexer().frames(path)


def test_whisper_gives_no_cues_for_silence_or_noise(indexer, tmp_path):
    noise = np.random.default_rng(0).normal(0, 0.1, 16_000 * 8)
    sound = np.concatenate([np.zeros(16_000 * 35), noise, np.sin(np.arange(16_000 * 5) * 0.2) / 3])
    path = videos.write(tmp_path / "a.mp4", scenes(("red", 48)), sound=sound)
    assert indexer().speech(path, open_media(path), None) == []


def test_a_new_index_measures_no_other_until_the_limit_is_near(index_keys, monkeypatch):
    store, scans, folders = IndexStore(100_000), [], IndexStore.folders
    monkeypatch.setattr(IndexStore, "folders", lambda self: scans.append(1) or folders(self))
    for number in range(300):
        with store.entry(f"{number:064x}", "a", "", lambda _: {"cues": "x" * 900}, lambda: None):
            pass
        assert len(scans) == 1 or number > 90
        assert sum(folder.size_bytes for folder in folders(store)) <= 100_000
    assert (len(scans) < 50, folders(store)[0].path.name > f"{150:064x}") == (True, True)
