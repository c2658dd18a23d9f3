"""`uniqueItems`: banning the tokens after which a JSON array could only repeat an item."""

import json
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

import llguidance
import numpy as np
from numpy.typing import NDArray

from magus_engines.errors import InputError

_FREE_TEXT_TOKENS = 2000  # where more are allowed, an item can go on in too many ways to run out
_MAX_LOOKAHEADS = 256  # for one mask, which holds up the step

_value = lru_cache(4096)(json.loads)

JsonPath = tuple[str | int, ...]


class _Open(NamedTuple):
    """An array or an object that is being written."""

    path: JsonPath
    is_array: bool
    is_unique: bool
    start: int  # of its current item, or of its current key
    step: str | int = 0  # that item's index or key
    items: tuple[bytes, ...] = ()  # the finished ones, if it is unique


class _Scan(NamedTuple):
    text: bytes = b""
    stack: tuple[_Open, ...] = ()
    is_in_string: bool = False
    is_escaped: bool = False

    def rests(self) -> Iterator[bytes]:
        """What would complete an earlier item, for each that a current one still follows."""
        for array in self.stack:
            begun = self.text[array.start :]
            spaced = (b" " + item for item in array.items)
            yield from (item[len(begun) :] for item in spaced if item.startswith(begun))


class Vocabulary:
    def __init__(self, spellings: Sequence[bytes]) -> None:
        self.spellings = spellings
        self._sorted = sorted((spelling, token) for token, spelling in enumerate(spellings))
        self.item_ends = [t for t, s in enumerate(spellings) if b"," in s or b"]" in s]

    def along(self, text: bytes) -> Iterator[int]:
        """The tokens that it starts with, and those that start with it."""
        for length in range(1, min(len(text), 256)):
            yield from self._from(text[:length], text[:length].__eq__)
        if text:
            yield from self._from(text, lambda spelling: spelling.startswith(text))

    def _from(self, first: bytes, holds: Callable[[bytes], bool]) -> Iterator[int]:
        places = range(bisect_left(self._sorted, (first, 0)), len(self._sorted))
        return (self._sorted[i][1] for i in takewhile(lambda i: holds(self._sorted[i][0]), places))


class UniqueItems:
    def __init__(self, vocabulary: Vocabulary, is_unique: Callable[[JsonPath], bool]) -> None:
        self._vocabulary, self._is_unique = vocabulary, is_unique
        self._scan = _Scan()
        self._has_way_out: dict[bytes, bool] = {}  # by text, which has many spellings in tokens

    def advance(self, token: int) -> None:
        scan = self._after(self._scan, token)
        assert scan is not None
        self._scan = scan

    def narrowed(self, mask: NDArray[np.int32], matcher: llguidance.LLMatcher) -> NDArray[np.int32]:
        if not any(array.is_unique for array in self._scan.stack):
            return mask
        allowed, self._has_way_out = _bits(mask), {}
        for token in self._suspects(self._scan, allowed):
            allowed[token] = self._can_follow(self._scan, token, matcher)
        if not allowed.any():
            raise InputError("cannot use the JSON schema: an array runs out of unique items")
        return np.packbits(allowed, bitorder="little").view(np.int32)

    def _suspects(self, scan: _Scan, allowed: NDArray[np.uint8]) -> set[int]:
        tokens = {token for rest in scan.rests() for token in self._vocabulary.along(rest)}
        if not (scan.is_in_string and allowed.sum() > _FREE_TEXT_TOKENS):
            ends = np.array(self._vocabulary.item_ends)
            tokens.update(ends[allowed[ends] > 0].tolist())
        return {token for token in tokens if allowed[token]}

    def _can_follow(self, before: _Scan, token: int, matcher: llguidance.LLMatcher) -> bool:
        if (scan := self._after(before, token)) is None:
            return False
        if not any(True for _ in scan.rests()):
            return True
        if scan.text not in self._has_way_out and len(self._has_way_out) < _MAX_LOOKAHEADS:
            (matcher := matcher.deep_copy()).consume_token(token)
            allowed = _bits(np.frombuffer(matcher.compute_bitmask(), np.int32))
            suspects = self._suspects(scan, allowed)
            self._has_way_out[scan.text] = allowed.sum() > len(suspects) or any(
                self._can_follow(scan, token, matcher) for token in suspects
            )
        return self._has_way_out.get(scan.text, True)

    def _after(self, scan: _Scan, token: int) -> _Scan | None:
        """None if it finishes a repeat."""
        text, stack = scan.text + self._vocabulary.spellings[token], list(scan.stack)
        is_in_string, is_escaped = scan.is_in_string, scan.is_escaped
        for at in range(len(scan.text), len(text)):
            character, top = chr(text[at]), stack[-1] if stack else None
            if is_in_string:
                is_in_string = is_escaped or character != '"'
                is_escaped = not is_escaped and character == "\\"
            elif character == '"':
                is_in_string = True
            elif character in "[{":
                path = (*top.path, top.step) if top else ()
                is_array = character == "["
                stack.append(_Open(path, is_array, is_array and self._is_unique(path), at + 1))
            elif top and character == ":":
                stack[-1] = top._replace(step=json.loads(text[top.start : at]))
            elif top and character in ",]}":
                item = text[top.start : at].strip()
                if top.items and _value(item) in map(_value, top.items):
                    return None
                step = top.step + 1 if isinstance(top.step, int) else top.step
                items = (*top.items, item) if top.is_unique else ()
                stack[-1:] = [top._replace(start=at + 1, step=step, items=items)] * (
                    character == ","
                )
            # A string, an array or an object is a repeat as soon as it closes.
            is_closed = character in '"]}' and not is_in_string
            if is_closed and stack and stack[-1].items:
                item = text[stack[-1].start : at + 1].strip()
                if _value(item) in map(_value, stack[-1].items):
                    return None
        return _Scan(text, tuple(stack), is_in_string, is_escaped)


def _bits(mask: NDArray[np.int32]) -> NDArray[np.uint8]:
    return np.unpackbits(mask.view(np.uint8), bitorder="little")
