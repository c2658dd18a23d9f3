"""The sampling fields and `n` in a chat. `test_completions.py` holds them against Transformers."""

import asyncio
import json
from unittest.mock import Mock

import openai
import pytest

from magus_runtime.core.sampling import SamplingParams
from magus_runtime.llm.messages import Message, Prompt
from tests.helpers.serving import BASE, image, served, user

FIELDS = {"temperature": 1.5, "top_k": 12, "min_p": 0.02, "min_tokens": 4}
FIELDS |= {"presence_penalty": 0.7, "frequency_penalty": 0.4, "repetition_penalty": 1.3}


@pytest.fixture(scope="module")
def server(profile_in, tmp_path_factory):
    with served(profile_in(tmp_path_factory.mktemp("served"))()) as server:
        yield server


def test_choices_share_the_work_on_their_prompt_and_equal_lone_replies(server, photos, monkeypatch):
    model = server.service.model()
    monkeypatch.setattr(model.tokenizer, "render", render := Mock(wraps=model.tokenizer.render))
    decoder = model.loop.executor.decoder
    monkeypatch.setattr(decoder, "run", run := Mock(wraps=decoder.run))
    asked = BASE | {"messages": [user(image(photos[0]), "What is it?")], "extra_body": FIELDS}
    reply = server.chat(**asked, n=4, seed=5)
    num_rows = sum(sum(call.args[0].lengths) for call in run.mock_calls)
    assert render.call_count == 1
    assert num_rows < 2 * reply.usage.prompt_tokens + reply.usage.completion_tokens

    alone = [server.chat(**asked, seed=5 + index) for index in range(4)]
    texts = [choice.message.content for choice in reply.choices]
    assert texts == [each.choices[0].message.content for each in alone]
    assert len(set(texts)) == 4
    assert reply.usage.prompt_tokens == alone[0].usage.prompt_tokens
    assert reply.usage.completion_tokens == sum(each.usage.completion_tokens for each in alone)


def test_each_choice_has_its_own_grammar_which_outranks_a_bias(server):
    schema = {"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True, "minItems": 1}
    form = {"type": "json_schema", "json_schema": {"name": "digits", "schema": schema}}
    (letter,) = server.service.model().tokenizer.encode_text("x")
    asked = {"n": 6, "seed": 0, "max_tokens": 20, "logit_bias": {letter: 100}}
    reply = server.chat(
        **BASE | asked, messages=[user("Hi")], response_format=form, extra_body=FIELDS
    )
    lists = [tuple(json.loads(choice.message.content)) for choice in reply.choices]
    assert all(len(each) == len({1, 2, 3} & {*each}) > 0 for each in lists)
    assert len(set(lists)) > 1


def test_a_remote_model_is_sent_the_fields(server, load):
    far = {"base_url": f"{server.url}/v1", "model": "magus-base", "roles": ["answer"]}
    session = load(**{f"remote__far__{key}": value for key, value in far.items()}).session()
    (letter,) = session.model.tokenizer.encode_text("x")
    sampling = SamplingParams(seed=3, logit_bias=((letter, 9.0),), **FIELDS)
    remote, local = (
        asyncio.run(client.generate(Prompt([Message("user", ["Hi"])]), 12, sampling=sampling))
        for client in (session.client("answer"), session)
    )
    assert remote.text == local.text.strip()
    assert "x" in remote.text


@pytest.mark.parametrize("name", [*list(FIELDS)[1:], "n", "logit_bias"])
def test_a_search_refuses_each_by_name(server, name):
    value = (FIELDS | {"n": 2, "logit_bias": {"5": 1}})[name]
    with pytest.raises(openai.BadRequestError, match=f"{name}: .*use magus-base"):
        server.chat(model="magus", messages=[user("Hi")], extra_body={name: value})
