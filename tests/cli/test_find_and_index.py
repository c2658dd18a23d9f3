"""`magus index`, `magus find` and `magus cache`."""

import json
import os
import subprocess
import sys

import av
import pytest

from bench.serving.launch import wait_for
from magus import open_media
from magus.pipeline.sidecars import subtitles_beside
from magus_engines.storage.files import is_settled
from magus_runtime.auxiliary.embedding import Embedder
from magus_runtime.index.store import IndexStore
from tests.helpers import colour_sense, videos
from tests.helpers.videos import scenes


@pytest.fixture
def magus(run_magus, profile, index_keys, monkeypatch):
    colour_sense.teach_retrieval(monkeypatch)
    monkeypatch.setattr(Embedder, "logit_scale", 100)  # as a trained model has
    return lambda *arguments: run_magus(*arguments, "--profile", profile(**index_keys))


@pytest.fixture
def folder(tmp_path):
    (deep := tmp_path / "clips/deep").mkdir(parents=True)
    videos.write(deep.parent / "a.mp4", scenes(("red", 20), ("green", 15), ("red", 5)))
    videos.write(deep / "b.mkv", scenes(("grey", 9), ("blue", 3)))
    for name in ("notes.txt", "._a.mp4"):
        (deep / name).write_text("no video")
    return deep.parent


def test_find_ranks_the_ranges_of_all_videos(magus, folder):
    for query, wanted in ("green", ("a.mp4", 20, 35)), ("blue", ("deep/b.mkv", 9, 12)):
        status, out, _ = magus("find", query, folder, folder / "a.mp4", "--top", 3, "--json")
        best, *rest = found = json.loads(out)
        assert (status, len(found)) == (0, 3)
        assert (best["file"], best["start_s"], best["end_s"]) == (
            str(folder / wanted[0]),
            *wanted[1:],
        )
        assert all(other["score"] < best["score"] - 0.5 for other in rest)
    line = f"00:20-00:35  1.00  {folder}/a.mp4: seen\n"
    assert magus("find", "green", folder, "--top", 1)[1] == line


def test_a_bad_file_fails_alone(magus, folder):
    (folder / "broken.mp4").write_text("no video")
    named = folder / "deep/../deep/._a.mp4", folder / "gone.mp4"
    status, out, err = magus("find", "green", folder, *named, "--json")
    assert (status, json.loads(out)[0]["start_s"]) == (1, 20)
    assert all(name in err for name in ("broken.mp4", "._a.mp4", "gone.mp4"))
    assert "notes.txt" not in err
    status, out, _ = magus("index", folder)
    assert (status, len(out.splitlines())) == (1, 2)


def test_with_nothing_to_search_it_is_bad_input(magus, folder, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    for arguments, cause in (["red", empty], "holds no video"), ([" ", folder], "query is empty"):
        status, out, err = magus("find", *arguments, "--json")
        assert (status, out) == (2, "")
        assert cause in err


def test_index_reads_the_subtitles_beside_a_video(magus, folder):
    (folder / "a.fr.srt").write_bytes(videos.srt((1, 2, "déjà")).encode("windows-1252"))
    status, _, err = magus("index", folder / "a.mp4")
    assert (status, "--encoding" in err) == (2, True)
    status, out, _ = magus("index", folder / "a.mp4", "--encoding", "windows-1252")
    assert (status, out) == (0, f"{folder}/a.mp4: 00:40, 1 cues, 3 shots, 19 frames\n")


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        ("a.mp4.srt a.en.srt", "a.mp4.srt"),
        ("a.English.SRT", "a.English.SRT"),
        ("a.pt-BR.srt a.pt-BR.vtt", "a.pt-BR.srt"),
        ("a.en.srt a.fr.srt", "a.en.srt a.fr.srt"),
        ("a.part2.srt ab.srt a.final.mp4 a.final.srt a.final.en.srt", ""),
    ],
)
def test_which_subtitles_are_a_videos_own(folder, names, wanted):
    for name in names.split():
        is_video = name.endswith(".mp4")
        (folder / name).write_bytes((folder / "a.mp4").read_bytes() if is_video else b"text")
    assert [path.name for path in subtitles_beside(folder / "a.mp4")] == wanted.split()


def test_broken_subtitles_that_were_not_asked_for_cost_only_a_warning(magus, folder):
    (folder / "a.srt").touch()
    (words := folder / "words.txt").write_text(videos.srt((1, 2, "deja vu")))
    both = videos.with_subtitle_track(folder / "a.mp4", words, folder / "track.mkv")
    both.write_bytes(both.read_bytes().replace(b"deja vu", b"d\xe9j\xe0 vu"))
    status, out, err = magus("index", folder)
    assert (status, out.count(" 0 cues"), err.count("passed over")) == (0, 3, 2)


def test_a_broken_sound_in_a_folder_is_named(magus, folder):
    (folder / "talk.mp3").touch()
    assert "talk.mp3" in magus("index", folder)[2]
    assert magus("find", "red", folder, "--sources", "seen")[0] == 0


def test_the_cache_is_listed_and_cleared_but_for_what_is_in_use(magus, run_magus, folder):
    magus("index", folder)
    indexes = json.loads(magus("cache", "list", "--json")[1])["indexes"]
    assert [entry["source"] for entry in indexes["entries"] if entry["kind"] == "frames"] == [
        f"{folder}/deep/b.mkv",
        f"{folder}/a.mp4",
    ]
    assert 0 < indexes["size_bytes"] < indexes["limit_bytes"]
    assert "a.mp4" in magus("cache", "list")[1]

    store = IndexStore(2**30)
    run_magus("cache", "clear", "engines")
    with store.use(store.folders()[0].path.name, None):
        assert "in use" in run_magus("cache", "clear")[2]
        assert len(store.folders()) == 1
    assert run_magus("cache", "clear", "indexes")[0] == 0
    assert store.folders() == []


def test_find_opens_no_indexed_video_and_ranks_as_a_full_search_does(magus, folder, monkeypatch):
    monkeypatch.setattr("magus_engines.storage.digest_notes.is_settled", lambda _: True)
    monkeypatch.setattr("magus_runtime.index.frame_index._BATCH_BYTES", 3000)
    for number, colour in enumerate(videos.COLOURS):
        videos.write(folder / f"{number}.mp4", scenes(("grey", 1 + number), (colour, 3)))
    everything = json.loads(magus("find", "blue", folder, "--top", 99, "--json")[1])
    opened, open_ = [], av.open
    monkeypatch.setattr(
        av, "open", lambda *given, **keys: opened.append(1) or open_(*given, **keys)
    )
    assert json.loads(magus("find", "blue", folder, "--top", 3, "--json")[1]) == everything[:3]
    assert len(opened) == 1  # notes.txt


def test_a_folder_is_listed_once_until_it_changes(folder, monkeypatch):
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
    wait_for(lambda: is_settled(folder.stat()))
    assert ([subtitles_beside(folder / name) for name in ("a.mp4", "b.mp4")], len(listed)) == (
        [[], []],
        1,
    )
    for names in ["a.de.srt"], ["a.de.srt", "a.en-GB.vtt"]:
        (folder / names[-1]).touch()
        assert [path.name for path in subtitles_beside(folder / "a.mp4")] == names
    assert subtitles_beside(folder / "a.mp4", "en") == [folder / "a.en-GB.vtt"]


@pytest.mark.parametrize("flag", ["--srt", "--vtt"])
def test_a_printed_transcript_reads_back_the_same(magus, folder, flag):
    cues = [(1.0, 2.5, "Fish & chips --> 3 < 4"), (3725.007, 3727.0, "Zwei Zeilen\nübrig")]
    (folder / "a.srt").write_text(videos.srt(*cues))
    status, out, _ = magus("transcript", folder / "a.mp4", flag)
    (folder / "printed").write_text(out)
    assert (status, open_media(folder / "printed").cues) == (0, cues)
    rows = json.loads(magus("transcript", folder / "printed", "--json")[1])
    assert rows[0] == {"start_s": 1, "end_s": 2.5, "text": cues[0][2]}


def test_transcript_says_why_it_has_nothing_to_print(magus, folder, photos):
    status, out, err = magus("transcript", folder / "a.mp4", "--json")
    assert (status, json.loads(out), "no sound and no subtitles" in err) == (0, [], True)
    for arguments, cause in [
        ([photos[0]], "its kind is image"),
        ([folder / "a.mp4", "--srt", "--vtt"], "only one of"),
        ([folder / "a.mp4", "--language", "xx"], "unknown --language"),
    ]:
        status, _, err = magus("transcript", *arguments)
        assert (status, cause in err) == (2, True)


def test_output_is_utf_8_in_any_locale(tmp_path, monkeypatch):
    (tmp_path / "a.srt").write_text(videos.srt((1, 2, "Zoë 雨")))
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    command = [sys.executable, "-m", "magus", "transcript", tmp_path / "a.srt"]
    assert "Zoë 雨".encode() in subprocess.check_output(command)
