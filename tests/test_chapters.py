"""Chapters by command and by asking, with a model and a retrieval that know colours."""

import json
from itertools import pairwise

import numpy as np
import pytest

from magus import Magus, MagusWarning
from magus.agents.cognition.guided.chapter_hints import suggests_chapters
from magus.agents.symphony.retrieval import Retrieval
from magus.pipeline.chapters import MAX_CHAPTERS
from magus.pipeline.recording import InputRecording
from magus.service import Service
from magus_runtime.auxiliary.ocr import OcrError
from magus_runtime.index.indexer import Indexer
from magus_runtime.media import open_media, save_media
from magus_runtime.media.clips import Sound
from tests.agents.test_symphony_planning import agents, ask, step, story  # noqa: F401
from tests.helpers import colour_sense, printed, videos

HEADINGS = ["Welcome aboard", "Fares & <tickets>", "Lost luggage"]
STORY = "00:00-00:20  Red\n00:20-00:44  Green\n00:44-00:54  Blue"


@pytest.fixture(scope="module")
def deck(tmp_path_factory):
    """One shot, since only its print changes."""
    pages = [
        np.array(printed.page([heading, "- see the purser"], (640, 360))) for heading in HEADINGS
    ]
    path = tmp_path_factory.mktemp("deck") / "deck.mp4"
    return videos.write(path, [(time_s, pages[time_s // 22]) for time_s in range(66)])


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    scenes = videos.scenes(("red", 20), ("green", 24), ("blue", 10), rate_hz=2)
    return videos.write(tmp_path_factory.mktemp("film") / "film.mp4", scenes)


@pytest.fixture
def oracle(monkeypatch):
    colour_sense.teach_retrieval(monkeypatch)
    return colour_sense.Oracle(monkeypatch)


@pytest.fixture
def keys(index_keys):
    return index_keys | {"task": "auto"}


def test_slides_are_chapters_in_each_format_without_a_model(
    run_magus, profile, keys, deck, tmp_path, monkeypatch
):
    monkeypatch.delattr(Service, "models")
    monkeypatch.delattr(Indexer, "frames")

    def printed_with(*flags):
        status, out, _ = run_magus("chapters", deck, "--profile", profile(**keys), *flags)
        assert status == 0
        return out

    wanted = [(22 * n, 22 * n + 22, heading) for n, heading in enumerate(HEADINGS)]
    assert printed_with().splitlines()[1] == "00:22-00:44  Fares & <tickets>"
    rows = json.loads(printed_with("--json"))
    assert [(row["start_s"], row["end_s"], row["title"]) for row in rows] == wanted
    (track := tmp_path / "chapters.vtt").write_text(printed_with("--vtt"))
    assert open_media(track).cues == wanted


def test_bad_input_is_refused(run_magus, profile, keys, photos, film):
    for arguments, cause in [
        ([photos[0]], "name a video"),
        (["nowhere.mp4"], "nowhere.mp4"),
        ([film, "--json", "--vtt"], "only one"),
    ]:
        status, out, error = run_magus("chapters", *arguments, "--profile", profile(**keys))
        assert (status, out, cause in error) == (2, "", True)


@pytest.mark.parametrize("over_s", [10, 100])
def test_asking_gives_the_same(profile, keys, oracle, film, over_s):
    oracle.beliefs["List the chapters"] = "chapters"
    with Magus(profile(**keys, long_video__over_s=over_s)) as magus:
        chapters, result = magus.chapters(film), magus.ask("Chapters, please", film)
    assert "\n".join(map(str, chapters)) == result.text == STORY
    assert [(e.start_s, e.end_s) for e in result.evidence] == [(0, 20), (20, 44), (44, 54)]


def test_a_model_that_is_sure_overrules_the_words(profile, keys, oracle, film):
    oracle.beliefs["List the chapters"] = "other"
    with Magus(profile(**keys)) as magus:
        result = magus.ask("List the chapters", film)
    assert ["chapters"] not in [node.actions for node in result.trace.nodes]


def test_a_model_that_leads_needs_no_english(profile, keys, oracle, film):
    oracle.beliefs["table of contents"] = "chapters"
    with Magus(profile(**keys, policy="model")) as magus:
        chapters, result = magus.chapters(film), magus.ask("目次をください", film)
    assert "\n".join(map(str, chapters)) == result.text == STORY.lower()


def test_planning_can_read_the_chapters_and_end_with_some(ask, agents, deck):  # noqa: F811
    steps = step("outline"), step("chapters", "", "00:30-01:06")
    result = ask("Die Kapitel ab den Preisen", *steps, media=deck)
    assert '00:22 to 00:44: chapter "Fares & <tickets>"' in agents.prompts["planning"][1]
    assert result.text == "00:22-00:44  Fares & <tickets>\n00:44-01:06  Lost luggage"


@pytest.mark.parametrize(
    ("request_text", "is_meant"),
    [
        ("What are the chapters?", True),
        ("Make YouTube chapters for this video", True),
        ("Could you break the podcast into sections?", True),
        ("Which chapter should we read for homework?", False),
        ("List the chapters of the novel", False),
        ("How does she divide the dough into sections?", False),
    ],
)
def test_what_the_words_suggest(request_text, is_meant):
    assert suggests_chapters(request_text) == is_meant


def test_a_slide_answers_unless_more_of_the_question_is_said(
    profile, index_keys, oracle, deck, tmp_path, monkeypatch
):
    (said := tmp_path / "said.srt").write_text(videos.srt((2, 5, "Luggage goes on the aft deck.")))
    oracle.beliefs["Does the text answer"] = "yes"
    with Magus(profile(**index_keys)) as magus:

        def found(question):
            return magus.ask(question, [deck, said]).evidence[0].start_s

        assert found("When is the slide on lost luggage shown?") == 44
        assert magus.ask("When is slide 2 shown?", deck).text == "From 00:22 to 00:44."
        assert magus.ask("How many slides are there?", deck).text.startswith("3 slides:\n00:00-")
        assert magus.ask("What is the title of the last slide?", deck).text == HEADINGS[2]
        assert found("Where is lost luggage?") == 2  # it does not look like slides
        monkeypatch.setattr(Retrieval, "has_slides", lambda *_: True)
        assert found("Where is lost luggage?") == 44
        assert found("Where is luggage?") == 2


def test_a_long_sound_without_speech_is_divided_at_its_silences(
    profile, keys, oracle, tmp_path, monkeypatch
):
    monkeypatch.setattr(InputRecording, "transcribe", lambda *_: None)
    levels = np.repeat([0.5, 0, 0.5, 0, 0.5], [30, 2, 5, 2, 31]).repeat(8000)
    tone = np.float32(levels * np.sin(np.arange(len(levels))))
    path = save_media(Sound(tone, 8000), tmp_path, "album")
    with Magus(profile(**keys)) as magus:
        with pytest.warns(MagusWarning, match="no clear speech"):
            chapters = magus.chapters(path)
        oracle.beliefs["List the chapters"] = "chapters"
        assert magus.ask("Chapters, please", path).text == "\n".join(map(str, chapters))
    assert list(map(str, chapters)) == ["00:00-00:39  Chapter 1", "00:39-01:10  Chapter 2"]


def test_many_topics_make_few_chapters_that_cover_the_file(profile, keys, oracle, tmp_path):
    lines = [(5 * n + 9, 5 * n + 13, f"a{n // 8} b{n // 8}. " * 4) for n in range(640)]
    (path := tmp_path / "long.srt").write_text(videos.srt(*lines))
    with Magus(profile(**keys)) as magus:
        chapters = magus.chapters(path)
    assert (len(chapters), chapters[0].start_s, chapters[-1].end_s) == (MAX_CHAPTERS, 0, 3208)
    assert all(one.end_s == other.start_s for one, other in pairwise(chapters))
    assert {chapter.start_s % 40 for chapter in chapters[1:]} == {9}


def test_without_text_recognition_the_pictures_decide(profile, keys, oracle, film, monkeypatch):
    def screens(*_):
        raise OcrError("it is not installed")

    monkeypatch.setattr(Indexer, "screens", screens)
    with Magus(profile(**keys)) as magus, pytest.warns(MagusWarning, match="slides were not read"):
        assert "\n".join(map(str, magus.chapters(film))) == STORY


@pytest.mark.slow
@pytest.mark.pretrained
def test_the_lecture_with_the_default_models(shared_data):
    folder = shared_data / "documents"
    rows = map(json.loads, (folder / "questions.jsonl").read_text().splitlines())
    with Magus("small", device="cpu") as magus:
        chapters = magus.chapters(lecture := folder / "lecture.mp4")
        assert [c.start_s for c in chapters] == pytest.approx(range(0, 270, 45), abs=3)
        assert magus.ask("What are the chapters?", lecture).text == "\n".join(map(str, chapters))
        for row in (row for row in rows if row["media"] == lecture.name):
            assert row["contains"] in magus.ask(row["question"], lecture).text
