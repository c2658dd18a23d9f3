import asyncio
import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import magus
from magus.pipeline.request import AskRequest
from tests.helpers.tiny import CONTEXT_TOKENS


@pytest.fixture
def tiny_magus(profile):
    with magus.Magus(profile()) as m:
        yield m


def test_a_result_has_the_documented_fields(tiny_magus, photos):
    result = tiny_magus.ask("Is it red?", photos[:2], threshold=1, expansion="all", depth=2)
    data = json.loads(json.dumps(result.to_dict()))
    assert list(data) == [
        *("text", "confidence", "plan", "artifacts", "evidence", "warnings", "trace", "usage"),
        "thoughts",
    ]
    assert data["plan"] == [
        {"task": "understand", "modality": "image", "instruction": "Is it red?", "uses": []}
    ]
    assert list(data["trace"]["nodes"][0]) == [
        "step",
        "actions",
        "parent",
        "score",
        "text",
        "notes",
        "thoughts",
    ]
    assert result.text in ("yes", "no")
    assert result.confidence == max(node.score for node in result.trace.nodes)
    usage = result.usage
    assert (usage.calls, usage.generated_tokens) == (10, 15)
    assert usage.prompt_tokens / 2 < usage.cached_tokens < usage.prompt_tokens
    assert usage.backends == {"decoder": "torch cpu fp32", "vision": "torch cpu fp32"}


def test_with_choices_the_text_is_one_of_them(tiny_magus, photos):
    choices = ["Un café ", "<image>", "<end_of_utterance>"]
    assert tiny_magus.ask("Which <image>?", str(photos[0]), choices=choices).text in choices


def test_an_open_answer_that_is_cut_off_says_so(tiny_magus):
    result = tiny_magus.ask("Tell me a story.")
    assert result.plan[0].modality == "text"
    assert "cut off" in result.warnings[0]


def test_threads_and_event_loops_get_the_answers_that_they_would_alone(tiny_magus, photos):
    def nodes(result):
        return [(n.actions, n.text, pytest.approx(n.score, abs=1e-4)) for n in result.trace.nodes]

    def ask(photo):
        return tiny_magus.ask("Is it red?", [photo], threshold=1)

    async def in_a_notebook():
        asked = (tiny_magus.ask_async("Is it red?", [photo], threshold=1) for photo in photos)
        return [*await asyncio.gather(*asked), ask(photos[0])]

    with ThreadPoolExecutor(3) as threads:
        threaded = list(threads.map(ask, photos))
    alone = [nodes(ask(photo)) for photo in photos]
    assert list(map(nodes, threaded)) == alone
    assert list(map(nodes, asyncio.run(in_a_notebook()))) == [*alone, alone[0]]


def test_a_question_that_leaves_no_room_for_advice_still_gets_its_plain_answer(tiny_magus, photos):
    result = tiny_magus.ask("word " * (CONTEXT_TOKENS - 50) + "\nIs it?", photos[0], threshold=1)
    assert result.text == result.trace.nodes[0].text != ""
    assert "no room" in result.warnings[0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"treshold": 1}, "did you mean 'threshold'"),
        ({"threshold": float("nan")}, "threshold cannot be nan"),
        ({"actions": "general_vision_expert"}, "actions cannot be"),
        ({"media": ["a.jpg"] * 33}, "limit of 32"),
        ({"media": b"\xff\xd8"}, "<media 1>"),
        ({"media": [object()]}, "path"),
        ({"choices": 3}, "choices"),
    ],
)
def test_bad_arguments(tiny_magus, options, message):
    with pytest.raises(magus.InputError, match=message):
        tiny_magus.ask("Hi", **options)


def test_a_closed_or_forgotten_magus_lets_go_of_its_model(profile):
    closed, forgotten = magus.Magus(profile()), magus.Magus(profile())
    closed.ask("Hi", threshold=0)
    forgotten.ask("Hi", threshold=0)
    closed.close()
    del forgotten
    gc.collect()
    assert "magus-steps" not in [thread.name for thread in threading.enumerate()]
    with pytest.raises(magus.MagusError, match="closed"):
        closed.ask("Hi")


def test_a_file_that_is_no_image_is_refused_before_the_model_loads(profile):
    with pytest.raises(magus.MediaError, match="not an image"):
        magus.Magus(profile(name="./no/such/model")).ask("Hi", __file__)


def test_large_photos_are_decoded_one_at_a_time(service, photos, monkeypatch):
    monkeypatch.setattr("magus.pipeline.inputs._LARGE_PIXELS", 100)
    loaded, both_inside, overlaps = service(), threading.Barrier(2), []

    def open_media(path):
        with suppress(threading.BrokenBarrierError):
            overlaps.append(both_inside.wait(timeout=0.3))
        return magus.open_media(path)

    monkeypatch.setattr("magus.service.open_media", open_media)
    with ThreadPoolExecutor(2) as threads:
        list(
            threads.map(
                lambda p: loaded.prepare(AskRequest("Hi", loaded.profile.search, [p])), photos[:2]
            )
        )
    assert overlaps == []


def test_a_cache_limit_below_the_engines_does_not_rebuild_them(
    profile, monkeypatch, tmp_path, capsys
):
    monkeypatch.setenv("MAGUS_CACHE", str(tmp_path / "cache"))
    for is_first in (True, False):
        with magus.Magus(profile(backend="onnx", engine_cache_gib=0)) as m:
            m.ask("Hi", threshold=0)
        assert ("Building" in capsys.readouterr().err) == is_first
