"""Requests of the shapes that Open WebUI sends, and the fields that it reads in the replies."""

import base64
import json

import numpy as np
import pytest

from magus_runtime.auxiliary.speech import vad
from magus_runtime.auxiliary.speech.whisper import Heard, Whisper
from magus_runtime.media.clips import Cue
from tests.helpers import videos
from tests.helpers.serving import image, served, user

MODELS = ["magus", "magus-base"]
TOOLS = [
    {"name": "clock", "description": "", "parameters": {"type": "object", "properties": {}}},
    {
        "name": "find_notes",
        "description": "Looks through the user's notes.",
        "parameters": {
            "type": "object",
            "properties": {
                "words": {"type": "string", "description": "What to look for."},
                "count": {"type": "integer", "default": 5},
                "after": {"anyOf": [{"type": "integer"}, {"type": "null"}], "default": None},
            },
            "required": ["words"],
        },
    },
]


@pytest.fixture(scope="module")
def server(profile_in, tmp_path_factory, tiny_siglip, generator_keys):
    keys = {"long_video__retrieval": tiny_siglip, "serve__max_tokens": 8, "depth": 0}
    keys |= generator_keys
    with served(profile_in(tmp_path_factory.mktemp("server"))(**keys), "key") as server:
        server.http.headers.update({"Authorization": "Bearer key", "X-OpenWebUI-User-Role": "user"})
        yield server


def post(server, route, **body):
    response = server.http.post(f"/v1/{route}", json=body)
    assert response.status_code == 200, response.text
    if not body.get("stream"):
        return response.json()
    assert "text/event-stream" in response.headers["content-type"]
    lines = [line[len("data: ") :] for line in response.text.split("\n") if line[:5] == "data:"]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def chatted(server, **body):
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = post(server, "chat/completions", **usage, **body)
    assert (last["usage"]["completion_tokens"] > 0, last["choices"]) == (True, [])
    assert chunks[-1]["choices"][0]["finish_reason"] in ("stop", "length", "tool_calls")
    return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)


def test_its_picker_gets_only_models_that_chat(server):
    assert [model["id"] for model in server.http.get("/v1/models").json()["data"]] == MODELS


@pytest.mark.parametrize("model", MODELS)
def test_a_chat_with_a_picture_and_earlier_thoughts(server, model, photos):
    earlier = {"role": "assistant", "content": "Blobs.", "reasoning_content": "Hm."}
    earlier |= {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}]}
    messages = [{"role": "system", "content": "Be brief."}, user("What is it?", image(photos[0]))]
    messages += [earlier, {"role": "user", "content": "And its colour?"}]
    sliders = {"temperature": 0.8, "top_p": 0.9, "seed": 3, "stop": ["\n\n"], "max_tokens": 128}
    assert chatted(server, model=model, messages=messages, reasoning_effort="medium", **sliders)


def test_the_other_sliders_reach_the_bare_model(server):
    sliders = {"top_k": 40, "min_p": 0.05, "frequency_penalty": 1.1, "presence_penalty": 0.5}
    asked = {"model": "magus-base", "messages": [user("Hi")], "repeat_penalty": 1.1} | sliders
    assert chatted(server, **asked) != chatted(server, **asked, logit_bias={"70": 100})


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("limit", [{"max_tokens": 1000}, {}], ids=["title", "tags or follow-ups"])
def test_a_background_task(server, model, limit):
    task = '### Task\nName this chat, as {"title": "..."}.\n<chat>\nUSER: Draw a fox\n</chat>'
    messages = [{"role": "user", "content": task}]
    reply = post(server, "chat/completions", model=model, messages=messages, stream=False, **limit)
    assert reply["choices"][0]["message"]["content"]


@pytest.mark.parametrize("model", MODELS)
def test_native_tool_calling_sends_its_turns_back(server, model):
    call = {"index": 0, "id": "call_1", "type": "function"}
    call["function"] = {"name": "clock", "arguments": "{}"}
    messages = [user("What time is it?"), {"role": "assistant", "content": None}]
    messages[-1]["tool_calls"] = [call]
    messages += [{"role": "tool", "tool_call_id": "call_1", "content": '{"time": "09:30"}'}]
    if model == "magus":  # which calls nothing, but may be picked in the middle of a chat
        messages += [{"role": "assistant", "content": "Half past nine."}, user("And the day?")]
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    assert chatted(server, model=model, messages=messages, tools=tools)


@pytest.mark.parametrize("model", MODELS)
def test_a_connection_of_the_responses_kind(server, model, photos):
    def message(role, *parts):
        return {"type": "message", "role": role, "content": [*parts]}

    picture = {"type": "input_image", "image_url": image(photos[0])["image_url"]["url"]}
    items = [
        message("user", {"type": "input_text", "text": "When?"}, picture | {"detail": "auto"}),
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": []},
        {"type": "function_call", "call_id": "call_1", "name": "clock", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "call_1", "output": "09:30"},
        message("assistant", {"type": "output_text", "text": "Half past nine."}),
        message("user", {"type": "input_text", "text": "And the day?"}),
    ]
    tools = [{"type": "function", "strict": False} | tool for tool in TOOLS]
    asked = {"model": model, "input": items, "instructions": "Be brief.", "tools": tools}
    asked |= {"max_output_tokens": 128, "seed": 3, "reasoning_effort": "low"}
    *events, last = post(server, "responses", **asked, stream=True)
    text = "".join(e["delta"] for e in events if e["type"] == "response.output_text.delta")
    assert text == last["response"]["output"][-1]["content"][0]["text"] != ""


def test_dictation_with_the_model_left_blank(server, tmp_path, monkeypatch):
    monkeypatch.setattr(vad, "_voiced", lambda _: [(0, 16_000)])
    monkeypatch.setattr(Whisper, "hear", lambda *_: Heard([Cue(0, 1, "Hallo.")], "de", []))
    noise = np.random.default_rng(0).normal(0, 0.1, 16_000)
    sound = videos.with_sound_tracks(tmp_path / "a.mka", (noise, "deu")).read_bytes()
    form = {"data": {"model": "", "language": "de"}, "files": {"file": ("a.webm", sound)}}
    assert server.http.post("/v1/audio/transcriptions", **form).json()["text"] == "Hallo."


def test_chunks_of_a_document_are_embedded_to_their_ends(server):
    chunks = [f"{'the red kite ' * 70}{ending * 20}" for ending in ("blue ", "green ")]
    reply = post(server, "embeddings", model="magus", input=chunks)
    assert not np.allclose(*(each["embedding"] for each in reply["data"]), atol=1e-4)


def test_a_picture_is_ordered_by_its_size(server):
    size = f"{server.gateway.profile.image.width}x{server.gateway.profile.image.height}"
    order = {"prompt": "a fox", "n": 1, "size": size, "response_format": "b64_json"}
    (made,) = post(server, "images/generations", model="magus", **order)["data"]
    assert (made.get("url"), base64.b64decode(made["b64_json"])[1:4]) == (None, b"PNG")
