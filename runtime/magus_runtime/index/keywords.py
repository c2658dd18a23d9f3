"""Finding texts by their words: BM25 over stems, in SQLite's FTS5."""

import re
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing
from difflib import get_close_matches
from typing import NamedTuple

TOKENIZER = "porter unicode61"

_MAX_TERMS = 64
_UNSPACED = re.compile("[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]")  # Thai, Japanese, Chinese
_FILLER = """
a about after all an and any appear appears are around as at be been before between by call called
came can come comes could describe did discuss discussed do does earlier first following for from
had happen happens has have he hear heard her his how i if in into is it its kind last later many me
mention mentioned mentions much name named narrator not of on or our recording s said say says
screen she shown so sort speak speaker speakers spoken talk talks tell that the their them there
these they this time to us video was we were what when where which while who whom why will with
would you
"""
EMPTY_WORDS = frozenset(_FILLER.split())


class Match(NamedTuple):
    number: int  # of the text
    coverage: float  # the share of the terms that it has


def spaced(text: str) -> str:
    """In scripts that set no spaces, each character counts as a word."""
    return _UNSPACED.sub(r" \g<0> ", text)


def terms_of(text: str) -> list[str]:
    """Of a long text, from its two ends: a question stands before or after a paste."""
    terms = [word for word in dict.fromkeys(_words(text)) if word not in EMPTY_WORDS]
    return terms[: _MAX_TERMS // 2] + terms[_MAX_TERMS // 2 :][-_MAX_TERMS // 2 :]


def any_of(words: Iterable[str]) -> str:
    """As a query. The quotes keep a word from being one of its operators."""
    return " OR ".join(f'"{word}"' for word in words)


def matches(texts: Sequence[str], terms: Sequence[str], hints: Sequence[str] = ()) -> list[Match]:
    """The texts with any term or hint, the best first. Only terms count to coverage."""
    if not (terms or hints):
        return []
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(f"CREATE VIRTUAL TABLE texts USING fts5(text, tokenize='{TOKENIZER}')")
        rows = enumerate(map(spaced, texts))
        database.executemany("INSERT INTO texts(rowid, text) VALUES (?, ?)", rows)

        vocabulary = {word for text in texts for word in _words(text)}
        spellings = {word: _spellings(word, vocabulary) for word in (*terms, *hints)}

        def having(*words: str) -> list[int]:
            query = any_of(form for word in words for form in spellings[word])
            found = database.execute("SELECT rowid FROM texts(?) ORDER BY rank, rowid", [query])
            return [number for (number,) in found]

        holders = [set(having(term)) for term in terms]
        return [
            Match(number, sum(number in held for held in holders) / max(1, len(terms)))
            for number in having(*terms, *hints)
        ]


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", spaced(text).lower())


def _spellings(word: str, vocabulary: set[str]) -> list[str]:
    """Recognisers write names as they sound or look, and some words as two."""
    if word in vocabulary or not 6 <= len(word) <= 40:
        return [word]
    halves = [f"{word[:cut]} {word[cut:]}" for cut in range(3, len(word) - 2)]
    return [word, *halves, *get_close_matches(word, vocabulary, cutoff=0.88)]
