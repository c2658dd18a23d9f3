"""One search through what is seen, said and written, in files that may change."""

import json
import os
from contextvars import copy_context

import av
import numpy as np
import pytest
from PIL import Image

from magus.library import Library
from magus.pipeline.trace import RequestTrace
from magus_engines.errors import ModelError
from magus_runtime.auxiliary.embedding import Embedder
from magus_runtime.auxiliary.ocr import TextRecognizer
from magus_runtime.auxiliary.speech.whisper import Heard, Whisper
from magus_runtime.media import open_media
from magus_runtime.media.clips import Cue
from magus_runtime.media.files import readable_folders
from tests.helpers import colour_sense, printed, videos
from tests.helpers.videos import scenes, srt

NOISE = np.random.default_rng(0).normal(0, 0.1, 16_000 * 10)


@pytest.fixture(autouse=True)
def _senses(monkeypatch):
    colour_sense.teach_retrieval(monkeypatch)
    monkeypatch.setattr(Embedder, "logit_scale", 100)  # as a trained model has
    monkeypatch.setattr(
        Embedder, "log_odds", lambda _, frame, query: float(frame @ query) * 20 - 10
    )
    monkeypatch.setattr(Whisper, "hear", lambda *_: Heard([Cue(1, 2, "Buy oat milk.")], "en", []))
    monkeypatch.setattr("magus_engines.storage.digest_notes.is_settled", lambda _: True)
    monkeypatch.setattr("magus.library.texts.is_settled", lambda _: True)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "media").mkdir()
    videos.write(folder / "walk.mp4", scenes(("red", 6), ("green", 6)))
    (folder / "walk.srt").write_text(srt((1, 3, "The ferry leaves at noon.")))
    return folder


@pytest.fixture
def magus(run_magus, profile, index_keys):
    return lambda *arguments: run_magus(*arguments, "--profile", profile(**index_keys))


@pytest.fixture
def shelf(service, index_keys, folder):
    """A library that lives as long as the test, and searches `folder`."""

    class Shelf:
        library = Library(own := service(**index_keys))
        settings, events = own.settings({}), []

        def find(self, query, **keys):
            self.trace = RequestTrace(lambda _, fields: self.events.append(fields))
            self.found = self.library.find(query, [folder], self.settings, self.trace, **keys)
            hits = (hit for hit in self.found.hits if hit.is_match)
            return [(os.path.relpath(h.file, folder), h.source, h.page or h.start_s) for h in hits]

        def said(self, name):
            return [c.text for c in self.library.transcript(folder / name, self.settings)[0].cues]

    return Shelf()


def test_each_source_is_found_and_then_no_file_is_opened(shelf, folder, monkeypatch):
    title = "Tide tables for sailors"
    pages = ["Welcome to the course"], [title], [title, "Spring and neap"]
    printed.slides(folder / "talk.mp4", *pages, length_s=4)
    printed.page(["Bicycle hire 3.25"], (500, 200), top_px=60).save(folder / "sign.png")
    printed.pdf(folder / "manual.pdf", printed.manual(3, p2=["The valve opens at 7.5 bar"]))
    videos.with_sound_tracks(folder / "memo.mka", (NOISE, "eng"))
    assert shelf.find("ferries leaving") == [("walk.mp4", "said", 1)]  # and not its subtitles too
    done = [event["done"] for event in shelf.events]
    assert done == sorted(set(done))
    assert {event["stage"] for event in shelf.events} == {
        None,
        "frames",
        "speech",
        "screen",
        "pages",
    }

    for owner, name in (av, "open"), (Image, "open"), (TextRecognizer, "recognize"):
        monkeypatch.setattr(owner, name, None)
    assert shelf.find("milk") == [("memo.mka", "said", 1)]
    assert shelf.find("valve") == [("manual.pdf", "document", 2)]
    assert shelf.find("bicycle") == [("sign.png", "written", 1)]
    assert shelf.found.hits[0].box[:2] == pytest.approx([60 / 500, 60 / 200], abs=0.05)
    assert shelf.find("the tide table") == [("talk.mp4", "written", 4)]
    assert (shelf.found.hits[0].end_s, shelf.found.hits[0].text) == (12, title)
    assert (shelf.found.errors, shelf.trace.warnings) == ([], [])


def test_sources_take_turns_and_half_a_query_comes_after_a_sight(shelf, folder):
    mentions = [(10 * n, 10 * n + 1, f"Green number {n}.") for n in range(6)]
    (folder / "chat.srt").write_text(srt(*mentions))
    assert [source for _, source, _ in shelf.find("green", top=3)] == ["said", "seen", "said"]
    assert shelf.find("green meadow")[:2] == [("walk.mp4", "seen", 6), ("chat.srt", "said", 0)]
    assert shelf.find("green", sources=["seen"]) == [("walk.mp4", "seen", 6)]
    assert shelf.find("submarine") == []
    assert shelf.found.hits  # the nearest, though it is no match


def test_each_mention_is_a_hit_and_none_comes_twice(shelf, folder):
    lines = ["The ferry is late. " if n % 3 == 0 else "So we wait. " for n in range(30)]
    (folder / "chat.srt").write_text(srt(*((n, n + 1, 4 * text) for n, text in enumerate(lines))))
    starts_s = [start_s for _, _, start_s in shelf.find("late", top=30)]
    assert sorted(starts_s) == list(range(0, 30, 3))


def test_a_sight_must_also_be_likely_by_the_models_own_odds(shelf, folder, monkeypatch):
    monkeypatch.setattr(Embedder, "log_odds", lambda *_: 5)  # it beats every commonplace
    monkeypatch.setattr(Embedder, "logit_bias", -30)
    assert shelf.find("green") == [("walk.mp4", "seen", 6)]
    assert shelf.find("ferry at noon") == [("walk.mp4", "said", 1)]
    assert len(shelf.found.hits) == 1  # the nearest frames are left out


def test_files_that_change_are_read_again(shelf, folder):
    Image.fromarray(videos.picture("pink")).save(folder / "photo.png")
    assert shelf.find("pink ferry") == [("photo.png", "seen", 1), ("walk.mp4", "said", 1)]
    assert shelf.said("walk.mp4") == ["The ferry leaves at noon."]
    Image.fromarray(videos.picture("blue")).save(folder / "photo.png")
    (folder / "walk.srt").write_text(srt((4, 5, "The train leaves at noon.")))
    assert shelf.find("pink ferry") == []
    assert shelf.find("blue train") == [("photo.png", "seen", 1), ("walk.mp4", "said", 4)]
    assert shelf.said("walk.mp4") == ["The train leaves at noon."]
    (folder / "walk.srt").unlink()
    videos.write(folder / "walk.mp4", scenes(("yellow", 3)))
    assert (shelf.find("yellow train"), shelf.said("walk.mp4")) == ([("walk.mp4", "seen", 0)], [])


def test_stored_words_do_not_bring_in_subtitles_that_may_not_be_read(shelf, folder, tmp_path):
    (folder / "walk.srt").rename(outside := tmp_path / "walk.srt")
    (folder / "walk.srt").symlink_to(outside)
    assert shelf.find("ferry") == [("walk.mp4", "said", 1)]
    (confined := copy_context()).run(readable_folders.set, [folder.resolve()])
    assert confined.run(shelf.find, "ferry") == []
    assert shelf.find("ferry") == [("walk.mp4", "said", 1)]


def test_what_a_failed_model_left_out_is_found_later(shelf, folder, monkeypatch):
    def fail(*_):
        tries.append(1)
        raise ModelError("cannot load it")

    for colour in "blue", "pink":
        videos.write(folder / f"{colour}.mp4", scenes((colour, 10)), sound=NOISE)
    with monkeypatch.context() as patch:
        tries = []
        patch.setattr(Whisper, "hear", fail)
        assert shelf.find("blue ferry") == [("blue.mp4", "seen", 0), ("walk.mp4", "said", 1)]
        assert (tries, shelf.found.errors) == ([1], [])
        shelf.events.clear()
        assert shelf.find("pink")[0] == ("pink.mp4", "seen", 0)
        assert {event["file"] for event in shelf.events} == {f"{folder}/blue.mp4"}  # one retry
    assert shelf.trace.warnings == ["what is said could not be searched: cannot load it"]
    assert shelf.find("milk") == [("blue.mp4", "said", 1), ("pink.mp4", "said", 1)]
    assert shelf.trace.warnings == []


def test_each_source_is_read_once_whatever_is_asked_for(shelf, folder, monkeypatch):
    printed.page(["Ferry tickets"], (500, 200), top_px=60).save(folder / "sign.png")
    said, written = ("walk.mp4", "said", 1), ("sign.png", "written", 1)
    assert shelf.find("ferry", sources=["written"]) == [written]
    monkeypatch.setattr(TextRecognizer, "recognize", None)
    assert shelf.find("ferry", sources=["said", "written"]) == [said, written]
    shelf.events.clear()
    assert (shelf.find("ferry", sources=["said"]), shelf.events) == ([said], [])
    shelf.settings = shelf.own.settings({"language": "de"})
    assert shelf.find("ferry", sources=["written"]) == [written]


def test_subtitles_of_an_unknown_encoding_leave_the_frames(magus, folder):
    (folder / "walk.srt").write_bytes(srt((1, 2, "déjà \x1b[2J vu")).encode("windows-1252"))
    status, out, err = magus("find", "green", folder, "--top", 1)
    assert (status, out.endswith("walk.mp4: seen\n"), "--encoding" in err) == (0, True, True)
    out = magus("find", "deja vu", folder, "--top", 2, "--encoding", "windows-1252")[1]
    assert ('walk.mp4: said "déjà' in out, "\x1b" in out) == (True, False)
    assert magus("find", "kite", folder, "--top", 1)[1].endswith(": seen (no clear match)\n")


def test_an_example_is_found_and_its_clip_replaces_nothing(magus, folder, tmp_path):
    Image.fromarray(videos.picture("green")).save(example := tmp_path / "example.png")
    (out := tmp_path / "out").mkdir()
    (own := out / "walk_00.06-00.12.mp4").write_text("mine")
    (hit,) = json.loads(
        magus("find", "--like", example, folder, "--top", 1, "--clips", out, "--json")[1]
    )
    assert (hit["clip"], own.read_text()) == (f"{out}/walk_00.06-00.12-2.mp4", "mine")
    clip = open_media(hit["clip"])
    assert clip.duration_s == pytest.approx(6)
    assert {videos.colour_of(frame) for frame in clip.frames_at([0, 5.9])} == {"green"}
    for arguments, cause in [
        (["green"], "name the files"),
        (["a kite", folder, "--like", example], "takes no query"),
        ([folder, "--like", folder / "walk.mp4"], "give a picture"),
        ([folder, "--like", example, "--sources", "said"], "what is seen"),
        (["green", folder, "--sources", "heard"], "unknown source 'heard'"),
        (["green", folder, "--clips", own], "choose another --clips"),
    ]:
        status, _, err = magus("find", *arguments)
        assert (status, cause in err) == (2, True), err
