"""All the text of a file as passages, and ranking the passages of many files for a query.

A full-text table for each file would cost a search more to open than to read. So a file keeps the
stems of its passages as one string, a line for each, which a substring search goes through.
"""

import math
import re
import sqlite3
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from difflib import get_close_matches
from typing import NamedTuple

from magus_runtime.concurrency import check_cancelled
from magus_runtime.index.keywords import TOKENIZER, search_terms, spaced

VERSION = 1  # part of an index's key: raise it when passages or stems would differ
FILE = "passages.json"

_MIN_COVERAGE = 0.5
_RESPELLED_CHARS, _MIN_LIKENESS = range(6, 41), 0.88
_MAX_QUERY_CHARS = 4000
_WITHIN_NUMBER = re.compile(r"(?<=\d)[-.,:/](?=\d)")
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")


class Line(NamedTuple):
    """A cue, or a line of print."""

    text: str
    start_s: float = 0.0
    end_s: float = 0.0
    page: int | None = None
    box: Sequence[float] | None = None


Passage = list[Line]  # what a query's words must share: some cues, a screen or a page


class Words(NamedTuple):
    """Of one source in a file, such as its speech."""

    stems: str
    passages: list[Passage]
    warnings: list[str]
    is_whole: bool  # else something failed that may work another time

    @classmethod
    def of(cls, passages: list[Passage], warnings: list[str], is_whole: bool) -> "Words":
        stems = stemmed([" ".join(line.text for line in lines) for lines in passages])
        return cls("\n".join(stems), passages, warnings, is_whole)


class FileWords(NamedTuple):
    kind: str  # of the file
    by_source: dict[str, Words]  # of those that have been read so far


class PassageMatch(NamedTuple):
    name: str  # of the file
    number: int  # of the passage
    coverage: float  # the share of the terms that it has
    is_phrase: bool  # it has them as the query does
    terms: list[str]  # those that it has, as it spells their stems


class WordQuery:
    def __init__(self, text: str) -> None:
        # A price or a date is one term, whose parts the stemmer splits again.
        terms = search_terms(_WITHIN_NUMBER.sub("_", _folded(text)))
        whole, joined, *stems = stemmed([text[:_MAX_QUERY_CHARS], " ".join(terms), *terms])
        self._phrases = [phrase for phrase in (whole, joined) if phrase.strip()]
        # stem -> word. A query of nothing but small words, as "to be or not to be", is one term.
        named = zip(stems, terms, strict=True) if terms else [(whole, "")]
        self._terms = {stem: word for stem, word in named if stem.strip()}

    def ranked(self, stems: Mapping[str, str]) -> list[PassageMatch]:
        """`stems` are by file. The best first: more terms, a phrase, rarer terms, fewer words."""
        held = defaultdict[tuple[str, int, str], dict[str, str]](dict)  # passage -> term -> form
        rarity = {}
        for term, word in self._terms.items():
            found = list(_having([term], stems)) or list(
                _having(_respelled(term, word, stems), stems)
            )
            rarity[term] = -math.log(len(found) or 1)
            for passage, form in found:
                held[passage][term] = form
        ranked = []
        for (name, number, line), forms in held.items():
            if (coverage := len(forms) / len(self._terms)) >= _MIN_COVERAGE:
                is_phrase = any(phrase in line for phrase in self._phrases)
                rank = -coverage, not is_phrase, -sum(map(rarity.__getitem__, forms)), len(line)
                match = PassageMatch(name, number, coverage, is_phrase, [*forms.values()])
                ranked.append((rank, match))
        return [match for _, match in sorted(ranked)]


def mentions(passage: Passage, terms: Sequence[str]) -> list[list[int]]:
    """Disjoint runs of lines that have the terms between them, the shortest first.

    Of each, the numbers of the lines that have a term. There is at least one.
    """
    latest, runs = dict[str, int](), list[list[int]]()
    for number, line in enumerate(stemmed([line.text for line in passage])):
        if own := {term: number for term in terms if term in line}:
            runs = runs if own.keys() <= latest.keys() else []  # those so far lack a term
            latest |= own
            runs.append(sorted(set(latest.values())))
    kept, taken = list[list[int]](), set[int]()
    for run in sorted(runs, key=lambda run: run[-1] - run[0]):
        if taken.isdisjoint(span := range(run[0], run[-1] + 1)):
            kept.append(run)
            taken.update(span)
    return kept or [[0]]


def stemmed(texts: Sequence[str]) -> list[str]:
    """With a space on each side of each stem. Python has no stemmer, but SQLite does."""
    stems: list[list[str]] = [[] for _ in texts]
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript(
            f"CREATE VIRTUAL TABLE texts USING fts5(text, content='', tokenize='{TOKENIZER}');"
            "CREATE VIRTUAL TABLE stems USING fts5vocab(texts, instance)"
        )
        for row in enumerate(spaced(_folded(text)) for text in texts):
            check_cancelled()
            database.execute("INSERT INTO texts(rowid, text) VALUES (?, ?)", row)
        database.text_factory = lambda data: data.decode(errors="ignore")  # it cuts long words
        for number, stem in database.execute("SELECT doc, term FROM stems ORDER BY doc, offset"):
            stems[number].append(stem)
    return [f" {' '.join(own)} " for own in stems]


def _folded(text: str) -> str:
    """What people type in one way, a PDF, a Mac or a recogniser may write in another."""
    return _THOUSANDS_COMMA.sub("", unicodedata.normalize("NFKC", text).casefold())


def _having(
    forms: Sequence[str], stems: Mapping[str, str]
) -> Iterator[tuple[tuple[str, int, str], str]]:
    for form in forms:
        check_cancelled()
        for name, text in stems.items():
            if form in text:
                lines = enumerate(text.split("\n"))
                yield from (((name, n, line), form) for n, line in lines if form in line)


def _respelled(term: str, word: str, stems: Mapping[str, str]) -> list[str]:
    """Recognisers write names as they sound or look, and some words as two. Not so numbers."""
    if len(word) not in _RESPELLED_CHARS or not word.isalpha() or not stems:
        return []
    # One wrong letter leaves a half of the word as it is.
    middle, near = len(term) // 2, set[str]()
    for half in map(re.compile, map(re.escape, (term[:middle], term[middle:]))):
        for text in stems.values():
            for inside in (found.start() + 1 for found in half.finditer(text)):
                near.add(text[text.rfind(" ", 0, inside) + 1 : text.find(" ", inside)])
    halves = stemmed([f"{word[:cut]} {word[cut:]}" for cut in range(3, len(word) - 2)])
    alike = get_close_matches(term.strip(), near, cutoff=_MIN_LIKENESS)
    return [*halves, *(f" {stem} " for stem in alike)]
