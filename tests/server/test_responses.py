"""/v1/responses, through the official client, which checks each reply against its types."""

import json
from itertools import groupby

import openai
import pytest
from pydantic import BaseModel

from tests.helpers.serving import BASE, encoded, events_of, image, served, text_of, user
from tests.helpers.tool_templates import scripted_server, written

ASKED = {"model": "magus-base", "input": "Why?", "max_output_tokens": 200}
COUNT = {"type": "object", "properties": {"times": {"type": "integer"}}}
TOOLS = [
    {"type": "function", "name": "ring", "parameters": COUNT, "strict": False},
    {"type": "function", "name": "wait", "parameters": None, "strict": None},
]
BOTH = written("hermes", "ring", {"times": 2}) + written("hermes", "wait", {})


class Verdict(BaseModel):
    is_cat: bool


def responses_of(server):
    return server.client.copy(_extra_kwargs={"_strict_response_validation": True}).responses


@pytest.fixture(scope="module")
def server(profile_in, tmp_path_factory):
    with served(profile_in(tmp_path_factory.mktemp("served"))(depth=0)) as server:
        yield server


@pytest.fixture(scope="module")
def scripted(profile_in, tmp_path_factory):
    with scripted_server(profile_in, tmp_path_factory.mktemp("tools"), "hermes") as server:
        yield server


@pytest.mark.parametrize("model", ["magus", "magus-base"])
def test_a_response_equals_the_chat_completion(server, photos, model):
    later = [{"role": "assistant", "content": "Fog."}, {"role": "user", "content": "Why?"}]
    messages = [{"role": "system", "content": "Be brief."}, user(image(photos[0]), "Hi"), *later]
    chat = server.chat(model=model, messages=messages, max_tokens=8)
    upload = server.client.files.create(file=photos[0], purpose="vision")
    for picture in (
        {"type": "input_image", "image_url": image(photos[0])["image_url"]["url"]},
        {"type": "input_image", "file_id": upload.id, "detail": "auto"},
        {"type": "input_file", "file_data": encoded(photos[0]), "filename": "a.png"},
    ):
        items = [{"role": "user", "content": [picture, {"type": "input_text", "text": "Hi"}]}]
        response = responses_of(server).create(
            model=model, instructions="Be brief.", input=items + later, max_output_tokens=8
        )
        assert response.output_text == text_of(chat)
        assert response.usage.total_tokens == chat.usage.total_tokens
        assert response.magus["confidence"] == pytest.approx(chat.magus["confidence"], rel=1e-4)
        assert response.status == response.output[0].status == "incomplete"
        assert response.incomplete_details.reason == "max_output_tokens"


def test_logprobs_are_those_of_the_chat_completion(server):
    chat = server.chat(**BASE, messages=[user("Why?")], logprobs=True, top_logprobs=2)
    asked = ASKED | {"max_output_tokens": 8, "include": ["message.output_text.logprobs"]}
    ours = responses_of(server).create(**asked, top_logprobs=2).output[0].content[0].logprobs
    theirs = chat.choices[0].logprobs.content
    assert [(e.bytes, len(e.top_logprobs)) for e in ours] == [(e.bytes, 2) for e in theirs]
    assert [e.logprob for e in ours] == pytest.approx([e.logprob for e in theirs], abs=1e-3)


@pytest.mark.parametrize("model", ["magus", "magus-base"])
def test_structured_output(server, model):
    response = server.client.responses.parse(**ASKED | {"model": model}, text_format=Verdict)
    assert (type(response.output_parsed), response.status) == (Verdict, "completed")
    again = [user_item("Why?"), *response.output, user_item("More")]
    asked = {"model": model, "input": again, "text": {"format": {"type": "json_object"}}}
    assert responses_of(server).create(**asked, max_output_tokens=2).output_text.startswith("{")


def user_item(text):
    return {"role": "user", "content": text}


def test_a_stream_builds_each_item_in_turn_and_they_can_be_sent_back(scripted):
    asked = ASKED | {"tools": TOOLS, "reasoning": {"effort": "low"}}
    scripted.will_write(f"<think>Hm.</think>At once.\n{BOTH}")
    events = list(responses_of(scripted).create(**asked, stream=True))
    assert [event.sequence_number for event in events] == [*range(len(events))]
    names = [event.type.removeprefix("response.") for event in events]

    def item(kind, *around):
        inner = [f"{kind}.delta", f"{kind}.done"]
        return ["output_item.added", *around[:1], *inner, *around[1:], "output_item.done"]

    part = "content_part.added", "content_part.done"
    assert [name for name, _ in groupby(names)] == [
        *("created", "in_progress"),
        *item("reasoning_text", *part),
        *item("output_text", *part),
        *item("function_call_arguments") * 2,
        "completed",
    ]
    output = events[-1].response.output
    assert [event.item for event in events if event.type.endswith("item.done")] == output
    deltas = [event for event in events if event.type.endswith(".delta")]
    texts = ["".join(d.delta for d in deltas if d.item_id == each.id) for each in output]
    assert texts == ["Hm.", "At once.", '{"times": 2}', "{}"]
    assert texts[:2] == [each.content[0].text for each in output[:2]]
    assert texts[2:] == [each.arguments for each in output[2:]]

    scripted.will_write("Done.")
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": f"{call.name} ran"}
        for call in reversed(output[2:])
    ]
    asked["input"] = [user_item("Why?"), *output, *results]
    with scripted.client.responses.stream(**asked) as stream:
        assert stream.get_final_response().output_text == "Done."
    assert scripted.prompts[-1].endswith(
        f"<|turn>assistant\n<think>Hm.</think>At once.{BOTH}<turn|>"
        "<|turn>tool\nring ran<turn|><|turn>tool\nwait ran<turn|><|turn>assistant\n"
    )


WAIT = {"type": "function", "name": "wait"}


@pytest.mark.parametrize(
    ("choice", "script", "items"),
    [
        ("auto", "", [None]),
        ("required", BOTH, ["ring", "wait"]),
        (WAIT, "No.", ["wait"]),
        ({"type": "allowed_tools", "mode": "required", "tools": [WAIT]}, "No.", ["wait"]),
    ],
)
def test_tool_choice_holds_and_is_echoed(scripted, choice, script, items):
    scripted.will_write(script)
    response = responses_of(scripted).create(**ASKED, tools=TOOLS, tool_choice=choice)
    assert [getattr(item, "name", None) for item in response.output] == items
    assert response.to_dict()["tool_choice"] == choice


def test_a_stream_that_fails_midway_says_so(scripted, monkeypatch):
    scripted.will_write("Because.")
    decoder = scripted.service.model().loop.executor.decoder
    run, steps = decoder.run, iter(range(3))
    monkeypatch.setattr(decoder, "run", lambda step: [next(steps, None) + 1, run(step)][1])
    response = scripted.http.post("/v1/responses", json=ASKED | {"stream": True})
    *_, (name, failed), (_, error) = events_of(response)
    assert (name, failed["response"]["error"]["code"]) == ("response.failed", "server_error")
    assert error["error"]["message"] == failed["response"]["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"previous_response_id": "resp_1"}, "stores no responses"),
        ({"store": True}, "stores no responses"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "'item_reference' is not supported"),
        ({"tools": [{"type": "web_search"}]}, "'web_search' is not supported"),
        ({"truncation": "auto"}, "truncation can only be"),
        ({"input": []}, "input"),
        ({"input": "a" * 300_000}, "serve.max_text_chars"),
        ({"input": "word " * 2000}, "context_length_exceeded"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "needs call_id"),
        ({"input": [{"type": "function_call_output", "call_id": "a", "output": ""}]}, "input: the"),
        ({"input": [user_item([{"type": "input_image"}])]}, "image_url or file_id"),
        (
            {"input": [user_item([{"type": "input_file", "file_data": "AAAA"}])]},
            "cannot read 'input.0.content.0'",
        ),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "no schema"),
        ({"extra_body": {"beam": 2}}, "does not search"),
    ],
)
def test_what_cannot_be_done_is_refused_with_its_cause(server, fields, cause):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.client.responses.create(**ASKED | fields, stream=True)
    assert cause in json.dumps(refusal.value.body)
