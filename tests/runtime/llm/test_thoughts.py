"""Thinking, from the step loop to the result and the server."""

import asyncio
import json

import pytest
import torch
import transformers

from magus import Magus
from magus_runtime.llm.messages import Message, Prompt
from tests.helpers.serving import BASE, events_of, served, stand_in, user
from tests.helpers.tiny_chat import TEMPLATES, save_text_model
from tests.runtime.llm.test_remote import saying

WHY = Prompt([Message("user", ["Why?"])])
NUMBER = {"type": "array", "items": {"const": 7}, "minItems": 1, "maxItems": 1}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {k: save_text_model(tmp_path_factory.mktemp(k), t) for k, t in TEMPLATES.items()}


@pytest.fixture
def say(load, folders):
    """Has a model that wants to write the script generate, and gives what it was fed too."""

    def generate(opener, script, budget, *arguments, overlaps=False, **options):
        model = load(name=folders[opener], thinking_tokens=budget)
        model.loop._overlaps, decoder = overlaps, model.loop.executor.decoder
        model.loop.scheduler._speculative_rows = 0  # the script gives a token for each step
        wanted, run, pieces = iter(model.tokenizer.encode_markup(script)), decoder.run, []

        def leaning(step):
            logits = run(step)
            logits[:, next(wanted, model.tokenizer.end_tokens[0])] += 100
            return logits

        decoder.run = leaning
        session = model.session()
        reply = asyncio.run(session.generate(WHY, *arguments, on_thought=pieces.append, **options))
        assert "".join(pieces) == reply.thoughts
        assert session.usage.generated_tokens == session.num_thought_tokens + len(reply.tokens)
        return reply

    return generate


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize(
    ("opener", "script", "budget", "thoughts"),
    [
        ("model", "<think>\n1. é 2\n</think>\n\n[7]", 50, "1. é 2"),
        ("model", "\n<think>1</think>[7]", 50, "1"),
        ("model", "[7]", 50, ""),
        ("prompt", "1. 2\n</think>\n\n[7]", 50, "1. 2"),
        ("prompt", "12345[7]", 3, "123"),
        ("prompt", "[7]", 0, ""),
        ("channel", "<|channel>thought\n1. 2<channel|>[7]", 50, "1. 2"),
    ],
)
def test_limits_and_constraints_concern_only_the_answer(
    say, opener, script, budget, thoughts, overlaps
):
    for options in {"schema": NUMBER}, {"until": ".]"}:
        reply = say(opener, script, budget, 3, overlaps=overlaps, **options)
        assert (reply.thoughts, reply.text, reply.is_complete) == (thoughts, "[7]", True)
        assert (reply.token_texts, len(reply.probabilities)) == (["[", "7", "]"], 3)


def test_a_thought_that_nobody_asked_for_is_closed_at_once(say):
    reply = say("channel", "<|channel>thought12[7]", 0, 9)
    assert (reply.thoughts, reply.text) == ("", "[7]")


def test_a_reply_cannot_end_inside_its_thought(say):
    assert say("prompt", "1<turn|></think>[7]", 50, 9).text == "[7]"


def test_a_spent_budget_equals_transformers_with_the_thought_closed(load, folders):
    model = load(name=folders["prompt"], thinking_tokens=5)
    reply = asyncio.run(model.session().generate(WHY, 4))

    stock = transformers.AutoModelForCausalLM.from_pretrained(folders["prompt"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folders["prompt"])
    tokens = tokenizer.apply_chat_template([{"role": "user", "content": "Why?"}])["input_ids"]

    def go_on(count):
        for _ in range(count):
            best = stock(torch.tensor([tokens])).logits[0, -1].softmax(0).max(0)
            tokens.append(best.indices.item())
            yield best.values.item()

    list(go_on(5))
    thought = tokenizer.decode(tokens[-5:], skip_special_tokens=True)
    assert reply.thoughts == thought.strip() != ""
    tokens += tokenizer.encode("\n</think>")
    assert reply.confidence == pytest.approx(sum(go_on(4)) / 4, rel=1e-4)
    assert reply.tokens == tokens[-4:]


def test_a_small_pool_leaves_room_for_the_answer(load, folders):
    model = load(name=folders["prompt"], thinking_tokens=500, kv_pool_tokens=64)
    reply = asyncio.run(model.session().generate(WHY, 500, NUMBER))
    assert (reply.text, bool(reply.thoughts)) == ("[7]", True)


def test_a_result_has_thoughts_unless_the_question_is_closed(profile, folders):
    def ask(budget, **options):
        keys = {"name": folders["prompt"], "thinking_tokens": budget, "expansion": "auto"}
        with Magus(profile(**keys)) as magus:
            return magus.ask("Why?", **options)

    result = ask(5)
    assert result.to_dict()["thoughts"] == result.trace.nodes[0].thoughts != ""
    assert ask(0).thoughts == ""
    on, off = (ask(budget, choices=["yes", "no"]) for budget in (5, 0))
    assert (on.thoughts, on.usage.generated_tokens, on.confidence) == ("", 0, off.confidence)


def test_a_model_that_cannot_think_says_so(profile):
    with Magus(profile(thinking_tokens=9, depth=0)) as magus:
        assert any("thinking mode" in warning for warning in magus.ask("Why?").warnings)


@pytest.fixture(scope="module")
def server(profile_in, tmp_path_factory, folders):
    keys = {"name": folders["prompt"], "thinking_tokens": 5, "expansion": "auto"}
    with served(profile_in(tmp_path_factory.mktemp("served"))(**keys, serve__max_tokens=8)) as it:
        yield it


@pytest.mark.parametrize("model", ["magus", "magus-base"])
def test_the_server_sends_thoughts_apart_and_first(server, model):
    asked = {"model": model, "messages": [user("Why?")], "max_tokens": 4}
    message = server.chat(**asked).choices[0].message
    deltas = [chunk.choices[0].delta.to_dict() for chunk in server.chat(**asked, stream=True)]
    for field in "reasoning_content", "content":
        assert "".join(delta.get(field, "") for delta in deltas) == getattr(message, field) != ""
    assert deltas[0].keys() == {"role", "reasoning_content"}
    assert sum("role" in delta for delta in deltas) == 1
    assert "reasoning_content" not in server.chat(**asked, reasoning_effort="none").to_json()


def test_a_stop_string_and_logprobs_leave_the_thought_alone(server):
    whole = server.chat(**BASE, messages=[user("Why?")], logprobs=True).choices[0]
    assert len(whole.logprobs.content) == 8
    stopped = server.chat(**BASE, messages=[user("Why?")], stop=whole.message.reasoning_content)
    assert stopped.choices[0].message == whole.message


@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        ({}, 5),
        ({"chat_template_kwargs": {"enable_thinking": True}}, 5),
        ({"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low"}, 0),
        ({"reasoning_effort": "high"}, 8),
        ({"reasoning_effort": "high", "thinking_token_budget": 2}, 2),
    ],
)
def test_a_request_sets_the_budget(server, fields, budget):
    usage = server.chat(**BASE, messages=[user("Why?")], extra_body=fields).usage
    details = usage.completion_tokens_details
    assert (details.reasoning_tokens - 2 if details else 0) == budget  # two close it


def test_the_stream_of_a_search_has_its_thoughts(server):
    events = events_of(server.http.post("/v1/ask", json={"question": "Why?", "stream": True}))
    thoughts = "".join(fields["text"] for name, fields in events if name == "thought")
    assert thoughts == events[-1][1]["thoughts"] != ""


@pytest.mark.parametrize(
    ("content", "apart", "scored", "confidence"),
    [
        ("<think>Hm</think>\nRain", {}, ["<think>", "Hm", "</think>", "\n", "Rain"], 0.5),
        ("<|channel>thought\nHm<channel|>Rain", {}, ["Hm", "<channel|>", "Rain"], 0.5),
        ("Rain", {"reasoning_content": "Hm"}, ["Hm", "Rain"], 0.5),
        ("Rain", {"reasoning": "Hm\n"}, ["Hm"], None),
    ],
)
def test_an_endpoints_thoughts_are_no_part_of_its_answer(
    profile, content, apart, scored, confidence
):
    status, headers, body = saying(content, [{t: 0.5 if t == "Rain" else 1} for t in scored])
    (reply := json.loads(body))["choices"][0]["message"] |= apart
    with stand_in(lambda _: (status, headers, json.dumps(reply).encode())) as address:
        far = {"remote__far__base_url": f"http://{address}", "remote__far__model": "far"}
        with Magus(profile(**far, depth=0, agreement_samples=1)) as magus:
            result = magus.ask("Why?")
    assert (result.text, result.thoughts) == ("Rain", "Hm")
    assert result.confidence == (confidence and pytest.approx(confidence))
