"""The places where prompts part, against tokenizing both of them whole."""

import random
from unittest.mock import Mock

import pytest

from bench.forced import user_prompt
from magus_engines.weights.checkpoint import CheckpointFiles
from magus_runtime.llm.forks import _TokenizedPrompt, encode_with_forks
from magus_runtime.llm.messages import ChatTokenizer, Message, Prompt
from tests.helpers.tiny_chat import TEMPLATES, make_tokenizer

PIECES = [
    "What",
    " is",
    " it",
    "?",
    ".",
    "\n",
    "\n\n",
    " ",
    "é",
    "語",
    "12",
    "<think>",
    "<|im_end|>",
]


@pytest.mark.parametrize("is_sentencepiece", [False, True])
def test_the_shared_tokens_are_those_of_the_whole_prompts(load, photos, tmp_path, is_sentencepiece):
    rng, model = random.Random(0), load()
    tokenizer, media = model.tokenizer, user_prompt(model, "", photos[:2]).media
    pieces = PIECES
    if is_sentencepiece:
        pieces = list(filter(str.isascii, PIECES))  # it has no tokens for bytes
        make_tokenizer(TEMPLATES["model"], is_sentencepiece).save_pretrained(tmp_path)
        (tmp_path / "config.json").write_text("{}")
        tokenizer, media = ChatTokenizer(CheckpointFiles("tiny", tmp_path)), []

    def parts():
        texts = ["".join(rng.choices(pieces, k=rng.randrange(30))) for _ in range(3)]
        return rng.sample([*texts, *media], rng.randint(1, 3))

    lacking = []
    for _ in range(150):
        shared = parts()
        prompts = [Prompt([Message("user", [*shared, *parts()])]) for _ in range(2)]
        ours, theirs = (tokenizer.encode(prompt).tokens for prompt in prompts)
        pairs = enumerate(zip(ours, theirs, strict=False))
        want = next((i for i, (a, b) in pairs if a != b), len(ours))
        tokenized = _TokenizedPrompt(prompts[0], tokenizer)
        assert tokenized.encoded.tokens == ours
        lacking.append(want - tokenized.shared_with(prompts[1]))
    assert min(lacking) == 0, "a fork past the shared tokens would be of no use"
    assert sum(lacking) < 0.05 * len(lacking)


def test_a_prompt_is_tokenized_once_however_many_forks_it_has(load, photos):
    model, page = load(), "The rent is due. " * 1000
    tokenizer, (photo,) = model.tokenizer, user_prompt(model, "", photos[:1]).media
    prompt = Prompt([Message("user", [page, photo, "When?", "\nLook."])], "A: 1\nB:", 3)
    tokenizer._tokenizer = spy = Mock(wraps=tokenizer.backend)
    assert len(encode_with_forks(prompt, tokenizer).forks) == 4
    texts = ["".join(call.args[0]) for call in spy.mock_calls if call[0].startswith("encode")]
    assert len(page) < sum(map(len, texts)) < 1.2 * len(page)
