"""SmolVLM2-500M with its real weights, against Transformers in fp32."""

import asyncio
from contextlib import closing

import pytest
import torch

from bench import fidelity, judging, planning, sample_picture, standard_search
from bench.forced import forced_logits, user_prompt
from bench.long_video import answers, videos
from bench.reference import Reference
from magus import Magus
from magus.profiles import load_profile
from magus.service import Service
from tests.helpers.tiny import PRETRAINED

pytestmark = pytest.mark.pretrained


@pytest.fixture(scope="module")
def stock():
    return Reference(PRETRAINED)


@pytest.fixture(scope="module")
def house(tmp_path_factory):
    path = tmp_path_factory.mktemp("pictures") / "house.png"
    sample_picture.draw().save(path)
    return path


@pytest.fixture(params=["drawn", pytest.param("photo", marks=pytest.mark.slow)])
def picture(request, house):
    if request.param == "drawn":
        return house
    return min((request.getfixturevalue("shared_data") / "data/images").glob("*.jpg"))


@pytest.fixture(scope="module")
def default():
    with closing(Service(load_profile("small", device="cpu"))) as service:
        yield service


@pytest.mark.parametrize("backend", ["torch", pytest.param("onnx", marks=pytest.mark.slow)])
def test_fp32_logits_and_confidence_match(load, stock, picture, backend):
    model, text = load(name=PRETRAINED, backend=backend), "Describe the image."
    prompt, inputs = user_prompt(model, text, [picture]), stock.inputs(text, [picture])
    tokens = stock.generate(inputs, 12, exact=True)
    want = stock.logits(inputs, tokens)
    torch.testing.assert_close(forced_logits(model, prompt, tokens), want, atol=1e-3, rtol=0)

    reply = asyncio.run(model.session().generate(prompt, 12, ignore_eos=True))
    assert reply.tokens == tokens
    mean_probability = want.softmax(1)[range(12), tokens].mean().item()
    assert reply.confidence == pytest.approx(mean_probability, abs=1e-4)


@pytest.mark.slow
def test_a_long_video_is_searched_and_its_speech_heard(default, shared_data, tmp_path, monkeypatch):
    monkeypatch.setattr(videos, "FOLDER", tmp_path)
    silent = videos.spliced(shared_data, minutes=1, seed=12)
    clips = [shared_data / "data/audio" / name for name in ("rain.wav", "LJ001-0007.wav")]
    spoken = videos.with_sound(silent.path, clips, tmp_path / "spoken.mp4", seed=0)
    video = silent._replace(path=spoken.path)
    assert answers.finding(default, [video])["right"]["spoken"] >= 9

    labels = planning.read_labels("events_tuning.jsonl")
    for asked in {q.form: q for q in answers.questions(video, labels)}.values():
        result = answers.ask(default, video, asked)
        assert result.text == asked.answer or asked.form == result.trace.stops[0] == "absent"
        assert answers.has_evidence(result, asked.events)
    said = answers.Asked("speech", "Which Bible is mentioned?", None, None, [])
    result = answers.ask(default, spoken, said)
    assert "berg" in result.text or "42" in result.text  # the speaker gives it both names
    assert answers.has_evidence(result, [e for e in spoken.events if e["file"] == clips[1].name])


def test_the_default_precision_is_close_to_fp32(default, stock, picture):
    assert default.placement.precision == "int8"
    assert fidelity.divergence(default.model(), stock, [picture, picture])["mean_kl"] <= 0.01


def test_each_form_of_question_is_answered_right(house):
    with Magus(device="cpu") as magus:
        assert magus.ask("Is there a house in the image?", house).text == "yes"
        assert magus.ask("Is there a giraffe in the image?", house).text == "no"
        for colours in (["blue", "red", "green"], ["green", "black", "red"]):
            assert magus.ask("What colour is the roof?", house, choices=colours).text == "red"
        assert "red" in magus.ask("What colour is the roof?", house).text.lower()
        assert "Paris" in magus.ask("What is the capital of France?").text


def test_the_standard_search_is_the_ten_calls_that_the_benchmark_replays(default, house):
    result, calls = standard_search.search(default, house)
    assert (result.usage.calls, result.usage.generated_tokens) == (10, 3 * 48)
    assert [call.generates for call in calls] == [False] + [True] * 3 + [False] * 6
    literal = standard_search.literal_algorithm_1(calls)
    assert (len(literal), sum(call.generates for call in literal)) == (19, 9)


@pytest.mark.slow
def test_plain_answers_on_the_presence_questions(shared_data):
    rows = fidelity.presence_questions(shared_data / "data/images")
    assert len(rows) == 117
    with Magus(device="cpu") as magus:
        assert fidelity.num_right(magus, rows, threshold=0) >= 105 - 2  # Transformers gets 105


@pytest.fixture
def small(profile):
    """The `small` profile with short answers, and further changes."""
    keys = {"name": PRETRAINED, "backend": "auto", "precision": "auto", "task": "auto"}
    keys |= {"answer_tokens": 40, "advice_tokens": 24, "rewrite_tokens": 12}
    return lambda **changes: Magus(profile(**keys | changes))


@pytest.mark.slow
def test_an_answer_a_picture_and_a_sound_in_one_request(small, generator_keys, house, tmp_path):
    text = "What building is this? Then draw it in winter and give me the sound of its doorbell"
    with small(**generator_keys) as magus:
        result = magus.ask(text, house, depth=0, out=tmp_path)
    assert [(step.task, step.modality, step.uses) for step in result.plan] == [
        ("understand", "image", []),
        ("generate", "image", [0]),
        ("generate", "audio", [0]),
    ]
    picture, sound = result.artifacts
    assert "house" in result.text
    assert all(word in picture.prompt for word in ("house", "winter"))
    assert "doorbell" in sound.prompt
    assert picture.score < 0.6  # random weights draw noise


@pytest.mark.slow
def test_planning_on_some_tuning_instructions(default):
    figures = planning.accuracy(default, planning.read_labels("instructions_tuning.jsonl")[::7])
    assert figures["strict"] >= 0.75 * figures["instructions"]
    assert figures["flexible"] >= 0.9 * figures["instructions"]


@pytest.mark.parametrize(
    ("text", "inputs", "media"),
    [
        ("What instrument is playing in this clip?", ["audio"], []),
        ("Can you draw a dog?", [], ["image"]),
    ],
)
def test_a_question_mark_does_not_decide_the_plan(default, text, inputs, media):
    row = {"instruction": text, "inputs": inputs, "generate": media}
    assert planning.accuracy(default, [row])["strict"] == 1


def test_a_question_before_a_wish_is_answered(house):
    wishes = {
        "What bird is this? Then draw it in winter and give me its song": ["image", "audio"],
        "What song is this? Design an album cover for it": ["image"],
        "What car is this? Make a video of it driving": ["video"],
    }
    with Magus(device="cpu") as magus:
        for text, media in wishes.items():
            answer, *made = magus.ask(text, house, plan_only=True).plan
            assert (answer.task, [step.modality for step in made]) == ("understand", media), text


@pytest.mark.slow
def test_a_matching_description_outscores_another(default, shared_data):
    photos = judging.described(shared_data / "data")["image"][:3]
    assert judging.measure(default, "image", photos)["matching_wins"] == 3


@pytest.mark.slow
def test_questions_about_speech(small, shared_data, tmp_path):
    with small(hearing__sound=tmp_path) as magus:  # by Whisper alone
        for row in planning.read_labels("speech.jsonl"):
            path = shared_data / "data/audio" / row["file"]
            result = magus.ask(row["question"], path, choices=row.get("choices"), threshold=0)
            assert row["answer"] in result.text.lower(), (row, result.text)
