import json

import pytest
from tokenizers import decoders

from magus_engines.errors import MagusError
from magus_engines.weights.checkpoint import CheckpointFiles
from magus_runtime.llm.constraints import Constraints
from magus_runtime.llm.messages import ChatTokenizer
from tests.helpers.tiny_chat import TEMPLATES, make_tokenizer


def constraints_with(decoder, folder):
    stock = make_tokenizer(TEMPLATES["model"], is_sentencepiece=True)
    stock.backend_tokenizer.decoder = decoder
    stock.save_pretrained(folder)
    (folder / "config.json").write_text("{}")
    tokenizer = ChatTokenizer(CheckpointFiles("tiny", folder))
    return tokenizer, Constraints(tokenizer, tokenizer.vocab_size)


def test_a_grammar_reads_the_spaces_of_a_bare_metaspace_decoder(tmp_path):
    tokenizer, constraints = constraints_with(decoders.Metaspace(), tmp_path)
    for answer in "yes no", "yesno":
        tokens = tokenizer.encode_text(json.dumps({"a": answer}))[1:]  # without the first space
        grammar = constraints.json({"properties": {"a": {"const": "yes no"}}, "type": "object"})
        assert grammar.matches(tokens) == (answer == "yes no")


def test_a_tokenizer_that_no_grammar_can_use_is_named_as_the_cause(tmp_path):
    _, constraints = constraints_with(decoders.WordPiece(), tmp_path)
    with pytest.raises(MagusError, match="no grammar can use the model's tokenizer"):
        constraints.json({})
