"""The chat routes, through the official client."""

import base64
import json
import re

import numpy as np
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydantic import BaseModel

from magus import Magus
from magus.server.stop_strings import StopCutter
from magus_runtime.media import save_media
from magus_runtime.media.clips import Sound
from tests.helpers import videos
from tests.helpers.serving import BASE, encoded, events_of, image, link, served, text_of, user

HELLO = [user("Hello")]


@pytest.fixture(scope="module")
def server(profile_in, tmp_path_factory, hearing_keys):
    with served(profile_in(tmp_path_factory.mktemp("served"))(**hearing_keys)) as server:
        yield server


def test_the_models_are_listed(server):
    assert [model.id for model in server.client.models.list()] == ["magus", "magus-base"]
    assert server.client.models.retrieve("magus").object == "model"
    with pytest.raises(openai.NotFoundError, match="no model"):
        server.chat(model="gpt", messages=HELLO)


def test_a_conversation_equals_transformers(server, reference, photos):
    said = [
        ("system", "Be brief."),
        ("user", "What is it?"),
        ("assistant", "Fog."),
        ("user", "Why?"),
    ]
    messages = [{"role": role, "content": text} for role, text in said]
    messages[1] = user(image(photos[2]), "What is it?")
    reply = server.chat(**BASE, messages=messages, logprobs=True, top_logprobs=3)

    theirs = [{"role": r, "content": [{"type": "text", "text": text}]} for r, text in said]
    theirs[1]["content"].insert(0, {"type": "image"})
    processor = reference.processor
    inputs = processor(
        text=processor.apply_chat_template(theirs, add_generation_prompt=True),
        images=[Image.open(photos[2])],
        return_tensors="pt",
    )
    wanted = reference.model.generate(
        **inputs,
        max_new_tokens=8,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    assert text_of(reply) == processor.decode(wanted.sequences[0, -8:]).removeprefix(" ")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        inputs.input_ids.numel(),
        8,
    )
    assert reply.choices[0].finish_reason == "length"
    for entry, logits in zip(reply.choices[0].logprobs.content, wanted.logits, strict=True):
        best = logits[0].log_softmax(0).topk(3)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(best.values, abs=2e-2)
        assert [top.token for top in entry.top_logprobs] == [*map(processor.decode, best.indices)]
        assert entry.logprob == entry.top_logprobs[0].logprob


@pytest.mark.parametrize("seed", range(3))
def test_a_stream_adds_up_to_the_whole_reply(server, seed):
    fields = BASE | {"messages": HELLO, "max_tokens": 150, "temperature": 2, "seed": seed}
    whole = server.chat(**fields, logprobs=True)
    *chunks, last = server.chat(
        **fields, logprobs=True, stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content or "" for choice in choices) == text_of(whole)
    assert (choices[0].delta.role, choices[-1].finish_reason) == ("assistant", "length")
    tokens = [token for choice in choices if choice.logprobs for token in choice.logprobs.content]
    plain = [token for token in tokens if not re.fullmatch(r"<.{3,}>", token.token)]
    spelled = bytes(byte for token in plain for byte in token.bytes).decode(errors="replace")
    assert (len(tokens), spelled.removeprefix(" ")) == (150, text_of(whole))
    usage = last.usage
    assert (last.choices, usage.total_tokens) == ([], whole.usage.total_tokens)
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


def test_sampling_follows_the_seed_and_top_p(server):
    def sample(**fields):
        return text_of(server.chat(**BASE | {"temperature": 1} | fields, messages=HELLO))

    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert sample() != sample()
    assert sample(top_p=0) == sample(temperature=0) == sample(temperature=1e-40)
    assert sample(seed=1, top_p=0.1) not in (sample(seed=1), sample(top_p=0))


@pytest.mark.parametrize("model", ["magus", "magus-base"])
def test_stop_and_both_token_limits(server, model):
    def chat(**fields):
        return server.chat(model=model, messages=HELLO, extra_body=extra, **fields)

    extra = {"threshold": 0} if model == "magus" else {}
    text = text_of(chat(max_completion_tokens=12))
    stop = text[9:20]
    stopped = chat(max_tokens=12, stop=["", "zzzz", stop])
    assert (text_of(stopped), stopped.choices[0].finish_reason) == (text.split(stop)[0], "stop")
    short = chat(max_tokens=9, max_completion_tokens=2)
    assert (short.usage.completion_tokens, short.choices[0].finish_reason) == (2, "length")


@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_a_stop_is_found_however_the_text_is_cut(pieces, stop):
    cutter = StopCutter([stop])
    assert "".join(map(cutter.feed, pieces)) + cutter.held == "".join(pieces).split(stop)[0]


@pytest.mark.parametrize("model", ["magus", "magus-base"])
def test_a_schema_is_obeyed(server, model):
    class Verdict(BaseModel):
        is_cat: bool

    parse = server.client.chat.completions.parse
    reply = parse(model=model, messages=HELLO, max_tokens=20, response_format=Verdict)
    assert isinstance(reply.choices[0].message.parsed, Verdict)
    follow_up = [*HELLO, reply.choices[0].message, user("More")]
    any_object = {"type": "json_object"}
    reply = server.chat(model=model, messages=follow_up, max_tokens=2, response_format=any_object)
    assert text_of(reply).startswith("{")


def test_the_search_equals_that_of_python(server, profile, photos):
    options = {"threshold": 1, "depth": 2, "beam": 2, "advice_tokens": 3}
    with Magus(profile()) as magus:
        wanted = magus.ask("What is it?", photos[0], **options)
    reply = server.chat(
        model="magus", messages=[user(image(photos[0]), "What is it?")], extra_body=options
    )
    assert text_of(reply) == wanted.text
    assert reply.magus["confidence"] == pytest.approx(wanted.confidence, rel=1e-3)

    body = {"question": "What is it?", "media": [image(photos[0])["image_url"]["url"]]} | options
    events = events_of(server.http.post("/v1/ask", json=body | {"stream": True}))
    assert [name for name, _ in events] == ["plan", *["node"] * len(wanted.trace.nodes), "result"]
    result, whole = events[-1][1], server.http.post("/v1/ask", json=body).json()
    assert (result["text"], result.keys()) == (wanted.text, wanted.to_dict().keys())
    assert whole["text"] == wanted.text
    streamed = sorted((node for name, node in events if name == "node"), key=lambda n: n["id"])
    assert [{k: v for k, v in n.items() if k != "id"} for n in streamed] == result["trace"]["nodes"]


def test_the_search_sees_earlier_turns_and_their_media(server, photos):
    def ask(model, system, photo, **extra_body):
        messages = [{"role": "system", "content": system}, user(image(photo), "Look.")]
        messages += [{"role": "assistant", "content": "Done."}, user("What was it?")]
        reply = server.chat(model=model, messages=messages, max_tokens=6, extra_body=extra_body)
        return text_of(reply).strip(), pytest.approx(reply.magus["confidence"], rel=1e-4)

    plain = ask("magus", "Be brief.", photos[0], threshold=0)
    assert plain == ask("magus-base", "Be brief.", photos[0])
    assert plain != ask("magus", "Be brief.", photos[1], threshold=0)
    assert plain != ask("magus", "Be rude.", photos[0], threshold=0)


def test_the_search_takes_media_alone_and_keeps_text_beside_its_media(server, photos):
    def confidence(*parts):
        reply = server.chat(model="magus", messages=[user(*parts)], extra_body={"threshold": 0})
        return pytest.approx(reply.magus["confidence"], rel=1e-4)

    a, b = map(image, photos[:2])
    assert confidence(a) != confidence(b)
    assert confidence("Mine:", a, "Yours:", b) != confidence(a, "Mine:", b, "Yours:")
    assert confidence("Why?", a, b) == confidence(a, b, "Why?")


@pytest.mark.parametrize("model", ["magus", "magus-base"])
def test_an_images_detail_is_obeyed(server, photos, model):
    def prompt_tokens(detail):
        (part := image(photos[0]))["image_url"]["detail"] = detail
        options = {"expansion": "auto"} if model == "magus" else {}
        reply = server.chat(
            model=model, max_tokens=2, messages=[user(part, "Hi")], extra_body=options
        )
        return reply.usage.prompt_tokens

    assert prompt_tokens("low") == prompt_tokens("auto") < prompt_tokens("high")


@pytest.mark.parametrize("stops", [False, True])
def test_a_plain_turn_is_streamed_token_by_token_and_gets_no_bare_yes(server, stops):
    asked = {"messages": [user("Are you sure?")], "max_tokens": 8}
    whole = text_of(server.chat(model="magus-base", **asked)).strip()
    asked |= {"model": "magus", "extra_body": {"expansion": "auto"}, "stop": [whole[-5:-2]] * stops}
    pieces = [chunk.choices[0].delta.content or "" for chunk in server.chat(**asked, stream=True)]
    assert "".join(pieces) == text_of(server.chat(**asked))
    assert "".join(pieces) == (whole.partition(whole[-5:-2])[0] if stops else whole)
    assert sum(map(bool, pieces)) > 2


def test_only_a_question_on_media_outside_a_conversation_gets_a_bare_yes(server, photos):
    def is_bare(**body):
        reply = server.http.post("/v1/ask", json={"question": "Is it red?"} | body)
        return reply.json()["text"] in ("yes", "no")

    media = [image(photos[0])["image_url"]["url"]]
    assert is_bare(media=media)
    assert not is_bare()
    assert not is_bare(media=media, conversational=True)
    assert is_bare(question="Is it red? Answer yes or no.", conversational=True)


def test_a_form_gets_an_error(server):
    assert "Content-Type" in server.http.post("/v1/ask", data={"question": "Hi"}).text


def test_each_kind_of_part_is_perceived(server, photos, tmp_path):
    clip = videos.write(tmp_path / "a.mp4", videos.scenes(("red", 1)))
    sound = save_media(Sound(np.zeros(8000), 8000), tmp_path, "quiet")
    parts = [
        link(f"data:video/mp4;base64,{encoded(clip)}", "video_url"),
        {"type": "input_audio", "input_audio": {"data": encoded(sound), "format": "wav"}},
        {"type": "file", "file": {"file_data": encoded(photos[0]), "filename": "a.png"}},
    ]
    counts = [
        server.chat(**BASE, messages=[user(*parts[:n], "Hi")]).usage.prompt_tokens for n in range(4)
    ]
    assert np.diff(counts).min() > 4
    reply = server.chat(model="magus", messages=[user("Hi", parts[0])], extra_body={"depth": 0})
    assert reply.magus["evidence"][0]["file"] == "messages.0.content.1"


def test_nulls_and_neutral_values_change_nothing(server):
    idle = {"n": 1, "presence_penalty": 0.0, "logit_bias": {}, "tools": [], "user": "a", "top_p": 1}
    idle |= dict.fromkeys(["stop", "seed", "stream", "audio", "top_logprobs", "beam", "novel"])
    plain = text_of(server.chat(**BASE, messages=HELLO))
    assert text_of(server.chat(**BASE, messages=HELLO, extra_body=idle)) == plain


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"model": "magus", "n": 2}, "n: a search makes many calls"),
        ({"model": "magus", "frequency_penalty": 0.5}, "frequency_penalty"),
        ({"typical_p": 0.5}, "typical_p can only be 1"),
        ({"best_guess": 5}, "best_guess: this is not supported"),
        ({"temperature": 3}, "temperature"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"language": "Elvish"}, "unknown --language"),
        ({"metadata": {"a": "b" * 600_000}}, "not used may have"),
        ({"beam": 2}, "does not search"),
        ({"model": "magus", "beam": 9}, "serve.max_beam"),
        ({"model": "magus", "depth": 9}, "serve.max_depth"),
        ({"model": "magus", "actions": ["fly"]}, "unknown action"),
        ({"model": "magus", "logprobs": True}, "use magus-base"),
        ({"messages": []}, "messages"),
        ({"messages": [user("a" * 150_000)] * 2}, "serve.max_text_chars"),
        ({"model": "magus", "choices": ["a" * 200_000, "b"]}, "serve.max_text_chars"),
        ({"messages": [user(*["a"] * 50)] * 100}, "more than 4096 parts"),
        (dict.fromkeys(map(str, range(200)), 1), "more than 128 fields"),
        ({"messages": [user("\ud800")]}, "messages.0.content.0.text"),
        ({"messages": [user("word " * 2000)]}, "context_length_exceeded"),
        ({"messages": [user({"type": "image_url"})]}, "has the field image_url"),
        ({"messages": [user(link("data:image/png;base64,@@"))]}, "base64"),
        ({"messages": [user(link("data:;base64,AAAA"))]}, "cannot read 'messages.0.content.0'"),
        ({"messages": [user(*[link("data:;base64,AAAA")] * 33)]}, "max_files"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "x"}}}},
            "JSON schema",
        ),
    ],
)
def test_what_cannot_be_done_is_refused_with_its_cause(server, fields, cause, stream):
    body = json.dumps(BASE | {"messages": HELLO, "stream": stream} | fields)
    headers = {"Content-Type": "application/json"}
    response = server.http.post("/v1/chat/completions", content=body, headers=headers)
    assert (response.status_code, cause in response.text) == (400, True), response.text
    assert list(response.json()["error"]) == ["message", "type", "param", "code"]


@pytest.mark.parametrize("model", ["magus", "magus-base"])
def test_what_ordinary_clients_add_changes_nothing(server, photos, model):
    def reply(url, **fields):
        part = {"type": "image_url", "image_url": url, "cache_control": {"type": "ephemeral"}}
        body = {"model": model, "messages": [user(part, "Hi")], "max_tokens": 4} | fields
        found = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
        return found["choices"][0]["message"]["content"], " ".join(found["magus"]["warnings"])

    content = photos[0].read_bytes()
    content += bytes((1 - len(content)) % 3)  # so that it is padded
    plain = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    text, warnings = reply({"url": plain})
    for spelling in base64.urlsafe_b64encode, base64.encodebytes:
        url = f"data:image/png;base64,{spelling(content).decode().replace('=', '')}"
        assert reply(url, top_k=0, min_p=0.0, repetition_penalty=1.0) == (text, warnings)
    tools = [{"type": "function", "function": {"name": "ring"}}]
    assert reply(plain, tools=tools, tool_choice="none") == (text, warnings)
    if model == "magus":
        offered = reply(plain, tools=tools)
        assert (offered[0], "calls no tools" in offered[1]) == (text, True)


@pytest.mark.parametrize("model", ["magus", "magus-base"])
def test_max_tokens_is_capped_and_each_chunk_can_have_its_usage(profile, model):
    options = {"include_usage": True, "continuous_usage_stats": True}
    with served(profile(serve__max_tokens=5, expansion="auto")) as server:
        asked = {"messages": HELLO, "max_tokens": 10**6, "stream_options": options}
        *chunks, last, total = server.chat(model=model, stream=True, **asked)
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert (counts == sorted(counts), counts[0] < 5, total.usage.completion_tokens) == (
        True,
        True,
        5,
    )
    assert {chunk.usage.prompt_tokens for chunk in chunks} == {total.usage.prompt_tokens}
    assert last.choices[0].finish_reason == "length"
    assert "serve.max_tokens" in last.magus["warnings"][-1]
