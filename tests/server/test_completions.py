"""/v1/completions through the official client, against Transformers on the same checkpoint."""

from contextlib import ExitStack
from functools import cache, partial

import openai
import pytest
import torch
import transformers

from magus_engines.weights.checkpoint import CheckpointFiles
from magus_runtime.core.sampling import SamplingParams
from magus_runtime.llm.messages import ChatTokenizer
from magus_runtime.llm.raw_text import encode_raw, raw_decoder
from tests.helpers import tiny_chat
from tests.helpers.sampling_checks import stock_reply
from tests.helpers.serving import served

TEXT = "What is it? Be brief."
_RECURRENT = {"layer_types": ["linear_attention", "full_attention"]}
_RECURRENT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
_RECURRENT |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
_RECURRENT |= {"rope_parameters": {"rope_theta": 500.0, "mrope_section": [1, 1, 0]}}
KINDS = {"qwen3": {}, "qwen3_5_text": _RECURRENT, "olmo2": {}}  # the last takes the slow path
FIELDS = {"temperature": 1.5, "top_p": 0.95, "top_k": 12, "min_p": 0.02, "min_tokens": 4}
FIELDS |= {"presence_penalty": 0.7, "frequency_penalty": 0.4, "repetition_penalty": 1.3}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of this route
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(scope="module")
def servers(profile_in, tmp_path_factory):
    with ExitStack() as stack:

        @cache
        def serve(kind):
            folder = tmp_path_factory.mktemp(kind)
            tiny_chat.save_text_model(folder, tiny_chat.TEMPLATES["prompt"], kind, **KINDS[kind])
            keys = {"name": folder, "backend": "auto", "serve__max_tokens": 40, "step_tokens": 16}
            server = stack.enter_context(served(profile_in(folder)(**keys)))
            server.stock = transformers.AutoModelForCausalLM.from_pretrained(folder)
            server.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
            server.ends = server.tokenizer.convert_tokens_to_ids(["</s>", "<turn|>"])
            server.complete = partial(complete, server)
            return server

        yield serve


@pytest.fixture
def kind():
    return "qwen3"


@pytest.fixture
def server(servers, kind):
    return servers(kind)


def complete(server, prompt=TEXT, **fields):
    own = {name: fields.pop(name) for name in ("model", "stream") if name in fields}
    create = server.client.completions.create
    return create(**{"model": "magus-base"} | own, prompt=prompt, extra_body=fields)


@torch.inference_mode()
def stock_logits(server, tokens):
    return server.stock(torch.tensor([tokens])).logits[0]


def stock_text(server, prompt, max_tokens, sampling):
    def logits_after(written):
        return stock_logits(server, prompt + written)[-1]

    tokens = stock_reply(logits_after, prompt, max_tokens, sampling, server.ends)
    return server.tokenizer.decode(tokens, skip_special_tokens=True), len(tokens)


@every_kind
def test_each_choice_of_each_prompt_is_what_transformers_would_sample(server):
    prompts = [server.tokenizer.encode(text) for text in (TEXT, "Why? " * 9)]
    bias = {server.ends[0]: 4.0, prompts[0][0]: 2.5}
    reply = server.complete(prompts, n=3, seed=7, max_tokens=9, logit_bias=bias, **FIELDS)
    samplings = [
        SamplingParams(seed=7 + i, logit_bias=(*bias.items(),), **FIELDS) for i in range(6)
    ]
    want = [stock_text(server, prompts[i // 3], 9, each) for i, each in enumerate(samplings)]
    assert [(c.index, c.text, c.finish_reason) for c in reply.choices] == [
        (i, text, "length" if length == 9 else "stop") for i, (text, length) in enumerate(want)
    ]
    assert len({choice.text for choice in reply.choices}) == 6
    assert reply.usage.prompt_tokens == sum(map(len, prompts))
    assert reply.usage.completion_tokens == sum(length for _, length in want)


@pytest.mark.parametrize("kind", ["qwen3", "qwen3_5_text"])
def test_the_choices_share_one_prefill(server, monkeypatch):
    decoder, rows = server.service.model().loop.executor.decoder, []
    run, prompt = decoder.run, list(range(20, 120))
    monkeypatch.setattr(decoder, "run", lambda step: rows.append(sum(step.lengths)) or run(step))
    usage = server.complete(prompt, n=5, max_tokens=1, temperature=1).usage
    assert 100 <= sum(rows) < 105  # one that misses a step needs a row for its logits
    assert (usage.prompt_tokens, usage.completion_tokens) == (100, 5)
    assert usage.prompt_tokens_details.cached_tokens == 0
    usage = server.complete([*prompt, 7], n=5, max_tokens=1).usage
    assert usage.prompt_tokens_details.cached_tokens == 100


@every_kind
def test_echo_scores_the_prompt(server):
    text = "<|turn>user\nWhy é?"
    tokens = server.tokenizer.encode(text)
    (choice,) = server.complete(text, echo=True, logprobs=2, max_tokens=1).choices
    scores, got = stock_logits(server, tokens).log_softmax(1), choice.logprobs
    tokens.append(int(scores[-1].argmax()))
    assert choice.text == server.tokenizer.decode(tokens)
    assert got.token_logprobs[0] is got.top_logprobs[0] is None
    want = scores[range(len(scores)), tokens[1:]].tolist()
    assert got.token_logprobs[1:] == pytest.approx(want, abs=1e-3)
    for top, row in zip(got.top_logprobs[1:], scores, strict=True):
        assert sorted(top.values())[:-3:-1] == pytest.approx(row.topk(2).values.tolist(), abs=1e-3)
    assert got.tokens[-4:-1] == ["bytes:\\xc3", "bytes:\\xa9", "?"]
    for token, offset in zip(got.tokens, got.text_offset, strict=True):
        assert choice.text.startswith("é" if token.startswith("bytes:") else token, offset)


def test_echo_needs_no_new_token(server):
    tokens = server.tokenizer.encode(TEXT)
    reply = server.complete([tokens, tokens[:1]], echo=True, logprobs=0, max_tokens=0)
    assert [len(choice.logprobs.tokens) for choice in reply.choices] == [len(tokens), 1]
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (TEXT, "length")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(tokens) + 1, 0)


def test_a_stream_adds_up_to_the_whole_reply(server):
    asked = {"prompt": [TEXT, "Why?"], "n": 2, "temperature": 1, "seed": 3, "stop": ["e", "zz"]}
    asked |= {"logprobs": 1, "echo": True}
    whole = server.complete(**asked)
    *chunks, last = server.complete(**asked, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [t for part in parts for t in part.logprobs.tokens] == choice.logprobs.tokens
        reasons = [part.finish_reason for part in parts]
        assert reasons == [None] * len(parts[1:]) + [choice.finish_reason]


def test_choices_differ_unless_the_request_itself_is_greedy(server):
    for fields, num_texts in ({}, 3), ({"temperature": 0}, 1):
        choices = server.complete(n=3, seed=0, **fields).choices
        assert len({choice.text for choice in choices}) == num_texts


def test_a_stop_string_counts_only_after_min_tokens(server):
    bias = {server.tokenizer.encode("x")[0]: 100}
    for min_tokens in 0, 3:
        (choice,) = server.complete(logit_bias=bias, stop="xx", min_tokens=min_tokens).choices
        assert (choice.text, choice.finish_reason) == ("x" * min_tokens, "stop")


def test_the_markers_of_a_thought_stay_in_raw_text(server):
    bias = {server.tokenizer.encode("</think>")[0]: 100}
    assert server.complete(logit_bias=bias, max_tokens=1).choices[0].text == "</think>"


def test_a_reply_is_cut_at_the_servers_limit_with_a_warning(server):
    reply = server.complete(max_tokens=1000, ignore_eos=True, logit_bias={server.ends[0]: 100})
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (40, "length")
    assert "serve.max_tokens" in reply.magus["warnings"][0]


def test_with_sentencepiece_a_prompt_has_one_start_token_and_a_word_keeps_its_space(tmp_path):
    stock = tiny_chat.make_tokenizer(tiny_chat.TEMPLATES["model"], is_sentencepiece=True)
    stock.save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    tokenizer = ChatTokenizer(CheckpointFiles("tiny", tmp_path))
    assert encode_raw(tokenizer, "yes") == stock.encode("yes")
    assert encode_raw(tokenizer, "<s>yes").count(stock.bos_token_id) == 1
    decode = raw_decoder(tokenizer, stock.encode("yes</s>"))
    assert "".join(map(decode, tokenizer.encode_text("no"))) == " no"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 2}, "best_of"),
        ({"prompt_logprobs": 1}, "prompt_logprobs: this is not supported"),
        ({"model": "magus"}, "use magus-base"),
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [[1], []]}, "the prompt is empty"),
        ({"prompt": [1, "a"]}, "prompt"),
        ({"prompt": 5}, "prompt: give a string"),
        ({"prompt": [-1]}, "prompt"),
        ({"prompt": [448]}, "the prompt has the token 448"),
        ({"prompt": [1] * 513}, "the prompt has 513 tokens"),
        ({"prompt": "a" * 200_001}, "serve.max_text_chars"),
        ({"prompt": [1] * 41, "echo": True, "logprobs": 0}, "serve.max_tokens"),
        ({"prompt": ["a", "b"], "n": 65}, "128 choices"),
        ({"n": 0}, "n: "),
        ({"max_tokens": 0}, "only with echo"),
        ({"min_tokens": 17}, "min_tokens"),
        ({"logit_bias": {"448": 1}, "echo": True}, "logit_bias has the token 448"),
        ({"logit_bias": {"cat": 1}}, "logit_bias.cat.*not its text"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"top_k": -2}, "top_k"),
        ({"min_p": 1.1}, "min_p"),
        ({"presence_penalty": 2.1}, "presence_penalty"),
        ({"repeat_penalty": 0}, "repeat_penalty"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name_before_a_stream_starts(server, fields, cause):
    with pytest.raises((openai.BadRequestError, openai.NotFoundError), match=cause):
        server.complete(**fields, stream=True)
