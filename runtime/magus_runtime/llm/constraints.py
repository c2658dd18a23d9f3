"""Limits on which token may come next, as the bit masks that the confidence kernel reads."""

from collections.abc import Mapping, Sequence
from copy import copy
from functools import cache, cached_property, partial
from typing import Any

import llguidance
import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, decoders

from magus_engines.errors import InputError, MagusError, first_line
from magus_runtime.llm import json_schemas
from magus_runtime.llm.messages import ChatTokenizer
from magus_runtime.llm.unique_items import UniqueItems, Vocabulary

Mask = NDArray[np.int32]

# Small models fill their whole budget with free whitespace, and with none they leave strings empty.
_SPACING: Any = {"whitespace_flexible": False, "key_separator": ": ", "item_separator": ", "}


class Constraint:
    """Allows everything."""

    is_endless = False

    def mask(self) -> Mask | None:
        return None

    def advance(self, token: int) -> bool:
        """Takes the token that was picked. True if the output is now whole."""
        return False


class _Fixed(Constraint):
    def __init__(self, mask: Mask) -> None:
        self._mask = mask

    def mask(self) -> Mask:
        return self._mask


class _Until(Constraint):
    def __init__(self, tokenizer: ChatTokenizer, characters: str) -> None:
        self._tokenizer, self._characters = tokenizer, set(characters)

    def advance(self, token: int) -> bool:
        return not self._characters.isdisjoint(self._tokenizer.decode([token]))


class Grammar(Constraint):
    def __init__(
        self, matcher: llguidance.LLMatcher, num_words: int, unique: UniqueItems | None = None
    ) -> None:
        self._matcher, self._num_words, self._unique = matcher, num_words, unique
        self._check()

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._num_words, copy(self._unique))

    def allows(self, token: int) -> bool:
        return self._matcher.validate_tokens([token]) == 1

    def matches(self, tokens: list[int]) -> bool:
        """Whether they are a whole output. It uses the grammar up."""
        num_taken = self._matcher.try_consume_tokens(tokens)
        return num_taken == len(tokens) and self._matcher.is_accepting()

    def mask(self) -> Mask:
        words = np.frombuffer(self._matcher.compute_bitmask(), np.int32)
        self._check()  # a failed matcher allows only the end token, which would pass for success
        mask = words[: self._num_words]
        return self._unique.narrowed(mask, self._matcher) if self._unique else mask

    def advance(self, token: int) -> bool:
        self._matcher.consume_token(token)
        self._check()
        if self._unique:
            self._unique.advance(token)
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise InputError(f"cannot use the JSON schema: {first_line(self._matcher.get_error())}")


class Constraints:
    """Makes the constraints for one model's vocabulary."""

    def __init__(self, tokenizer: ChatTokenizer, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size
        self._num_words = -(-vocab_size // 32)

    def endless(self) -> Constraint:
        """Bans the end tokens, so that a benchmark gets exactly the length that it asks for."""
        constraint = _Fixed(self._all_but_the_end)
        constraint.is_endless = True
        return constraint

    def banning(self, tokens: Sequence[int]) -> Constraint:
        return _Fixed(~self.mask_of(tokens))

    def until(self, characters: str) -> Constraint:
        """Ends with the first token that has one of these ASCII characters."""
        return _Until(self._tokenizer, characters)

    def json(self, schema: Mapping[str, Any]) -> Grammar:
        try:
            grammar = llguidance.LLMatcher.grammar_from_json_schema(
                json_schemas.for_grammar(schema), overrides=_SPACING
            )
        except InputError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise InputError(f"cannot use the JSON schema: {first_line(error)}") from error
        matcher = llguidance.LLMatcher(self._grammar_tokenizer, grammar, log_level=0)
        unique = None
        if json_schemas.wants_unique_items(schema):
            unique = UniqueItems(
                self._vocabulary, cache(partial(json_schemas.is_unique_at, schema))
            )
        return Grammar(matcher, self._num_words, unique)

    def lark(self, rules: str) -> Grammar:
        grammar = llguidance.LLMatcher.grammar_from_lark(rules)
        matcher = llguidance.LLMatcher(self._grammar_tokenizer, grammar, log_level=0)
        return Grammar(matcher, self._num_words)

    def fits(self, text: str, rules: str) -> bool:
        return self.lark(rules).matches(self._grammar_tokenizer.tokenize_str(text))

    def mask_of(self, tokens: Sequence[int]) -> Mask:
        allowed = np.zeros(self._num_words * 32, np.bool_)
        allowed[list(tokens)] = True
        return np.packbits(allowed, bitorder="little").view(np.int32)

    def bytes_of(self, token: int) -> bytes:
        return self._grammar_tokenizer.decode_bytes([token])

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(list(map(self.bytes_of, range(self._vocab_size))))

    @cached_property
    def _all_but_the_end(self) -> Mask:
        return ~self.mask_of(self._tokenizer.end_tokens)

    @cached_property
    def _grammar_tokenizer(self) -> llguidance.LLTokenizer:
        size = max(self._vocab_size, self._tokenizer.vocab_size)  # Gemma 3 1B's head lacks a token
        definition, decoder = self._tokenizer.definition, self._tokenizer.backend.decoder
        if isinstance(decoder, decoders.Metaspace):  # llguidance knows it only as Llama spells it
            steps = [decoders.Replace(decoder.replacement, " "), decoders.ByteFallback()]
            (respelled := Tokenizer.from_str(definition)).decoder = decoders.Sequence(steps)
            definition = respelled.to_str()
        try:
            return llguidance.LLTokenizer(definition, size, self._tokenizer.end_tokens)
        except ValueError as error:
            raise MagusError(
                f"no grammar can use the model's tokenizer ({first_line(error)}); "
                "choose a model with a byte-level or SentencePiece one"
            ) from error
