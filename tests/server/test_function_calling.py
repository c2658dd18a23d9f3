"""Function calling on the chat route, with the official client and a model that has a script."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.helpers.serving import image, served, user
from tests.helpers.tool_templates import TEMPLATES, scripted_server, written


class Paint(BaseModel):
    colour: Literal["red", "blue"]
    is_glossy: bool


PAINT = openai.pydantic_function_tool(Paint)
RING = {"type": "function", "function": {"name": "ring"}}
RED = {"colour": "red", "is_glossy": True}
ASKED = {"model": "magus-base", "messages": [user("Why?")], "tools": [PAINT, RING]}
ASKED |= {"max_tokens": 200}
BOTH = written("hermes", "Paint", RED) + "\n" + written("hermes", "ring", {})


@pytest.fixture(scope="module")
def server(profile_in, tmp_path_factory):
    with scripted_server(profile_in, tmp_path_factory.mktemp("tools"), "hermes") as server:
        yield server


def calls_of(choice):
    calls = choice.message.tool_calls or []
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


def call(id_, name="ring", arguments="{}"):
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls):
    return {"role": "assistant", "tool_calls": [*calls]}


def result(id_, content="Done."):
    return {"role": "tool", "tool_call_id": id_, "content": content}


@pytest.mark.parametrize("form", sorted(TEMPLATES.keys() - {"hermes"}))
def test_a_call_and_its_result_in_each_format(profile_in, tmp_path, form):
    with scripted_server(profile_in, tmp_path, form) as server:
        server.will_write(written(form, "Paint", RED))
        (choice,) = server.chat(**ASKED).choices
        assert (choice.message.content, calls_of(choice)) == (None, [("Paint", RED)])
        server.will_write("It is red.")
        turns = [user("Why?"), choice.message, result(choice.message.tool_calls[0].id, "Painted.")]
        (choice,) = server.chat(**ASKED | {"messages": turns}).choices
        assert (choice.message.content, choice.finish_reason) == ("It is red.", "stop")
        assert "Painted." in server.prompts[-1]


@pytest.mark.parametrize("stream", [False, True])
def test_thoughts_words_and_parallel_calls_come_apart(server, stream):
    server.will_write(f"<think>Hm.</think>\n\nAt once.\n\n{BOTH}")
    completions, asked = server.client.chat.completions, ASKED | {"reasoning_effort": "low"}
    if stream:
        with completions.stream(**asked) as events:
            (choice,) = events.get_final_completion().choices
        assert choice.message.tool_calls[0].function.parsed_arguments == Paint(**RED)
    else:
        (choice,) = completions.create(**asked).choices
    message = choice.message
    assert (message.reasoning_content, message.content) == ("Hm.", "At once.")
    assert calls_of(choice) == [("Paint", RED), ("ring", {})]
    assert choice.finish_reason == "tool_calls"

    first, second = (each.id for each in message.tool_calls)
    turns = [user("Why?"), message, result(second, "Rung."), result(first, "Painted.")]
    server.chat(**ASKED | {"messages": turns})
    assert server.prompts[-1].endswith(
        f"<think>Hm.</think>At once.{BOTH.replace('>' + chr(10) + '<', '><')}<turn|>"
        "<|turn>tool\nPainted.<turn|><|turn>tool\nRung.<turn|><|turn>assistant\n"
    )


def allowing(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*tools]}}


@pytest.mark.parametrize(
    ("fields", "script", "names"),
    [
        ({"tool_choice": "auto"}, "No.", []),
        ({"tool_choice": "none"}, BOTH, []),
        ({"tool_choice": "required"}, BOTH, ["Paint", "ring"]),
        ({"tool_choice": "required", "tools": [RING]}, "No.", ["ring"]),
        ({"tool_choice": "required"}, f"{BOTH}\nThat is all.", ["Paint", "ring"]),
        ({"parallel_tool_calls": False}, BOTH, ["Paint"]),
        ({"tool_choice": {"type": "function", "function": {"name": "Paint"}}}, BOTH, ["Paint"]),
        ({"tool_choice": {"type": "function", "function": {"name": "ring"}}}, "No.", ["ring"]),
        ({"tool_choice": allowing("auto", RING)}, "No.", []),
        ({"tool_choice": allowing("auto", RING)}, written("hermes", "Paint", {}), ["ring"]),
        ({"tool_choice": allowing("required", RING)}, "No.", ["ring"]),
    ],
)
def test_tool_choice_holds_whatever_the_model_wants(server, fields, script, names):
    server.will_write(script)
    (choice,) = server.chat(**ASKED | fields).choices
    assert [name for name, _ in calls_of(choice)] == names
    assert choice.finish_reason == ("tool_calls" if names else "stop")
    assert "<tool_call>" not in (choice.message.content or "")
    assert ('"name": "ring"' in server.prompts[-1]) == (fields.get("tool_choice") != "none")


def test_each_of_n_choices_has_a_call_of_its_own(server):
    server.will_write("")
    named = {"type": "function", "function": {"name": "Paint"}}
    with server.client.chat.completions.stream(
        **ASKED, tool_choice=named, n=4, temperature=2, seed=0
    ) as events:
        choices = events.get_final_completion().choices
    calls = [call for choice in choices for call in choice.message.tool_calls]
    assert len({call.id for call in calls}) == len(choices) == 4
    assert len({call.function.parsed_arguments.model_dump_json() for call in calls}) > 1


def test_a_limit_keeps_the_whole_calls_and_a_stop_string_ends_only_text(server):
    server.will_write(BOTH)
    whole = server.chat(**ASKED, stop=["red", "\n"])
    assert len(calls_of(whole.choices[0])) == 2
    server.will_write(BOTH)
    (cut,) = server.chat(**ASKED | {"max_tokens": whole.usage.completion_tokens - 3}).choices
    assert (calls_of(cut), cut.message.content) == ([("Paint", RED)], None)
    assert cut.finish_reason == "length"


def test_a_tool_can_return_a_picture(profile, photos):
    with served(profile()) as server:

        def confidence(photo):
            turns = [user("Look."), calling(call("a")), result("a", [image(photo)])]
            reply = server.chat(model="magus-base", messages=turns, max_tokens=4)
            return pytest.approx(reply.magus["confidence"], rel=1e-4)

        assert confidence(photos[0]) == confidence(photos[0]) != confidence(photos[1])


def taking(parameters, **fields):
    function = {"name": "f", "parameters": parameters} | fields
    return {"tools": [{"type": "function", "function": function}]}


LOOKS_AHEAD = {"properties": {"a": {"type": "string", "pattern": "^(?!a)"}}}


def test_a_schema_that_is_enforced_in_part_is_a_warning(server):
    warnings = server.chat(**ASKED | taking(LOOKS_AHEAD)).magus["warnings"]
    assert any("the tool f is held only" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [RING, RING]}, "the same name"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "'custom' is not supported"),
        ({"tools": [], "tool_choice": "required"}, "there are no tools"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "not among the tools"),
        ({"tool_choice": "any"}, "tool_choice"),
        ({"tool_choice": {"type": "web_search"}}, "give none, auto"),
        ({"tool_choice": "required", "model": "magus"}, "use magus-base"),
        ({"tool_choice": "required", "ignore_eos": True}, "ignore_eos"),
        ({"function_call": {"name": "f"}}, "use tools"),
        (taking({}, name='a"b'), "tools.0.function.name"),
        (taking({"type": "array"}), 'the type "object"'),
        (taking({"title": "a" * 40_000}), "32,000 characters"),
        (taking({}, description="a" * 300_000), "serve.max_text_chars"),
        (taking({"properties": {"a": {"type": "text"}}}), "the tool f"),
        (taking(LOOKS_AHEAD, strict=True), "the tool f"),
        ({"messages": [user("Hi"), result("a")]}, "does not follow a call"),
        ({"messages": [user("Hi"), calling(call("a")), user("Hi")]}, "not followed by its result"),
        ({"messages": [calling(call("a", arguments="{")), result("a")]}, "not valid JSON"),
        ({"messages": [calling(call("a", arguments="[]")), result("a")]}, "not a JSON object"),
        ({"messages": [{"role": "tool", "content": "Done."}]}, "tool_call_id"),
    ],
)
def test_what_cannot_be_done_is_refused_with_its_cause(server, fields, cause):
    response = server.http.post("/v1/chat/completions", json=ASKED | {"stream": True} | fields)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
