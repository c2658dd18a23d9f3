import asyncio
import base64
import io
import json
import pickle
import re
import shutil
import tempfile
from dataclasses import asdict, replace
from typing import Literal

import numpy as np
import pydantic
import pytest
from PIL import Image

import magus
from magus.result import Artifact, Evidence
from magus_runtime.llm.local import ModelSession
from tests.helpers import printed, videos


@pytest.fixture(scope="module")
def m(profile_in, tmp_path_factory):
    with magus.Magus(profile_in(tmp_path_factory.mktemp("api"))(expansion="auto")) as tiny:
        yield tiny


@pytest.fixture
def prompts(monkeypatch):
    """Of each generating call: its roles with their text, and "*" for each picture."""
    seen, generate = [], ModelSession.generate

    def noting(self, prompt, *given, **options):
        shown = [[p if isinstance(p, str) else "*" for p in m.parts] for m in prompt.messages]
        seen.append([(m.role, "".join(s)) for m, s in zip(prompt.messages, shown, strict=True)])
        return generate(self, prompt, *given, **options)

    monkeypatch.setattr(ModelSession, "generate", noting)
    return seen


def pictures_in(html):
    found = re.findall(r'<img alt="" src="data:image/jpeg;base64,([^"]+)"', html)
    return [np.array(Image.open(io.BytesIO(base64.b64decode(each)))) for each in found]


def test_media_from_memory_is_answered_as_its_file(m, photos):
    wanted = m.ask("What is it?", photos[:2])
    with Image.open(photos[0]) as image:
        for media in ([image, photos[1].read_bytes()], (np.array(image), photos[1])):
            answer = asyncio.run(m.ask_async("What is it?", media))
            assert (answer.text, answer.confidence) == (
                wanted.text,
                pytest.approx(wanted.confidence, abs=1e-4),
            )


def test_a_follow_up_sees_the_whole_conversation(m, photos, prompts):
    first = m.ask("What is it?", pixels := np.array(Image.open(photos[0])), system="Be brief.")
    pixels[:] = 0
    second = m.ask("And its colour?", history=pickle.loads(pickle.dumps(first)))
    m.ask("And this?", photos[1], history=second)
    assert prompts[-1] == [
        ("system", "Be brief."),
        ("user", "*What is it?"),
        ("assistant", first.text),
        ("user", "And its colour?"),
        ("assistant", second.text),
        ("user", "*And this?"),
    ]
    assert second.usage.cached_tokens >= first.usage.prompt_tokens

    messages = [
        {"role": "system", "content": "Be long."},
        {"role": "user", "content": "What is it?", "media": photos[0]},
        {"role": "assistant", "content": first.text, "refusal": None},
    ]
    again = m.ask("And its colour?", history=messages, system="Be brief.")
    assert (again.text, again.confidence) == (second.text, pytest.approx(second.confidence, 1e-3))
    m.ask("Why?", history=[second])
    assert [role for role, _ in prompts[-1]] == ["user", "assistant", "user"]


def test_a_follow_up_finds_its_file_from_another_folder(m, photos, tmp_path, monkeypatch, prompts):
    monkeypatch.chdir(photos[0].parent)
    first = m.ask("What?", photos[0].name)
    monkeypatch.chdir(tmp_path)
    m.ask("Why?", history=first)
    assert prompts[-1][0] == ("user", "*What?")


def test_a_follow_up_sees_what_was_made_while_it_is_there(
    profile, generator_keys, tmp_path, prompts
):
    with magus.Magus(profile(**generator_keys, expansion="auto")) as m:
        made = m.ask("a fox", task="image", threshold=0, out=tmp_path / "made")
        assert len(pictures_in(made._repr_html_())) == 1
        m.ask("What is it?", history=made)
        shutil.rmtree(tmp_path / "made")
        m.ask("What is it?", history=made)
    prompt = made.artifacts[0].prompt
    assert [each[2] for each in prompts[-2:]] == [("user", f"*{prompt}"), ("user", prompt)]


def test_max_tokens_bounds_the_answer(m):
    assert [m.ask("Tell.", max_tokens=n).usage.generated_tokens for n in (2, 9)] == [2, 9]


class Door(pydantic.BaseModel):
    colour: Literal["red", "blue"] = pydantic.Field(alias="Colour")
    is_open: bool


def test_a_typed_answer_is_its_model_and_keeps_the_json_of_a_result(m, photos):
    answer = m.ask("What door?", photos[0], schema=Door, max_tokens=60)
    assert answer.parsed == Door(**json.loads(answer.text))
    assert isinstance(answer, magus.Result)
    assert json.dumps(asdict(answer)) == json.dumps(answer.to_dict())
    assert replace(answer, text="").parsed is None
    assert list(answer.to_dict()) == list(magus.Result.__annotations__)
    assert m.ask("What?").parsed is None


def test_a_typed_answer_that_is_not_valid_is_kept_in_the_error(m):
    class Locked(Door):
        @pydantic.field_validator("is_open")
        def refuse(cls, _):
            raise ValueError("no key")

    for schema, max_tokens, message in (
        (Door, 2, "raise max_tokens"),
        (Locked, 60, "is_open.*no key"),
    ):
        with pytest.raises(magus.ParseError, match=message) as caught:
            m.ask("What door?", schema=schema, max_tokens=max_tokens)
        assert caught.value.result.text.startswith("{")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"history": "Hello"}, "history must be"),
        ({"history": ["Hello"]}, r"history\[0\] is no answer"),
        ({"history": [{"role": "usr", "content": "Hi"}]}, "did you mean 'user'"),
        ({"history": [{"role": "user", "images": ["a.jpg"]}]}, "unknown key 'images'"),
        ({"history": [{"role": "user", "content": [{"type": "text"}]}]}, "under the key media"),
        ({"history": [{"role": "system", "media": "a.jpg"}]}, "only the user's"),
        ({"system": 3}, "system is empty or not text"),
        ({"max_tokens": 0}, "max_tokens cannot be 0"),
        ({"schema": {"type": "object"}}, "pydantic.BaseModel"),
        ({"schema": Door, "choices": ["a", "b"]}, "cannot go with choices"),
        ({"media": [np.zeros((9, 9)), b"words"]}, "^cannot read '<media 2>': "),
    ],
)
def test_bad_arguments(m, arguments, message):
    with pytest.raises(magus.InputError, match=message):
        m.ask("Hi", **arguments)


def test_media_from_memory_leaves_nothing_behind(profile, tmp_path, monkeypatch):
    monkeypatch.setenv("MAGUS_CACHE", str(cache := tmp_path / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(temporary := tmp_path / "tmp"))
    temporary.mkdir()
    printed.pdf(path := tmp_path / "a.pdf", printed.manual(12, p7=["The vault code is walrus"]))

    def holding_it():
        return [p for p in cache.rglob("*") if p.is_file() and b"walrus" in p.read_bytes()]

    with magus.Magus(profile(expansion="auto")) as m:
        answer = m.ask("What is the vault code?", path.read_bytes())
        assert (answer.evidence[0].file, answer.evidence[0].page) == ("<media 1>", 7)
        assert str(temporary) not in json.dumps(answer.to_dict())
        assert pictures_in(answer._repr_html_())
        with pytest.raises(magus.MediaError):
            m.ask("What?", b"words")
        assert (list(temporary.glob("magus*")), bool(holding_it())) == ([], True)
    assert holding_it() == list(cache.glob("claims/*")) == list(cache.glob("indexes/*/")) == []


def test_a_notebook_shows_evidence_escaped_and_bounded(m, photos, tmp_path):
    video = str(videos.write(tmp_path / "a.mp4", videos.scenes(("red", 2), ("blue", 2))))
    (large := tmp_path / "large.mp4").write_bytes(bytes(3 * 2**20))
    markup = "<script>alert(1)</script>"
    answer = replace(
        m.ask("What?"),
        text=markup * 10**5,
        warnings=[markup] * 1000,
        artifacts=[Artifact("video", str(large), markup, 1), Artifact("video", video, markup, 1)],
        evidence=[
            Evidence(video, 2.5, 3.5, 0.9, markup),
            Evidence(markup, 0, 1, 0.8, "gone"),
            *[Evidence(str(photos[0]), 0, 0, 0.7, "read", 1, [0.25, 0.2, 0.75, 0.8])] * 100,
        ],
    )
    html = answer._repr_html_()
    assert ("<script" in html, html.count("<video"), html.count("<figure")) == (False, 1, 8)
    assert len(html) < 200_000
    frame, page, *_ = pictures_in(html)
    assert videos.colour_of(frame) == "blue"
    assert np.median(page[27, 50:150], 0) @ [1, -1, -1] > 50  # the top of a red box
    assert len(pictures_in(m.ask("What?", [photos[0], np.zeros((9, 9))])._repr_html_())) == 2
