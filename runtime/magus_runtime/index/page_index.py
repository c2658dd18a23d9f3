"""The text of a document's pages, in SQLite. A query reads only what it finds."""

import json
import sqlite3
from collections.abc import Sequence
from pathlib import Path

from magus_runtime.index.keywords import TOKENIZER, any_of, spaced
from magus_runtime.media.layout import Box, TextLine

VERSION = 1  # of how pages are read; an index of another is built anew
FILE = "text.sqlite"

_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS pages(number INTEGER PRIMARY KEY, lines TEXT);
CREATE VIRTUAL TABLE IF NOT EXISTS words USING fts5(text, content='', tokenize='{TOKENIZER}');
"""


class PageIndex:
    def __init__(self, path: Path | None = None) -> None:
        """Without a path it lies in memory."""
        self._database = sqlite3.connect(path or ":memory:")
        self._database.executescript(_SCHEMA)

    def close(self) -> None:
        self._database.close()

    @property
    def num_pages(self) -> int:
        return self._database.execute("SELECT count(*) FROM pages").fetchone()[0]

    def append(self, lines: Sequence[TextLine]) -> None:
        """The next page. A kill leaves all of it or none."""
        number, text = self.num_pages + 1, spaced(" ".join(line.text for line in lines))
        rows = [[line.text, *(round(edge, 4) for edge in line.box)] for line in lines]
        with self._database as database:
            database.execute("INSERT INTO pages VALUES (?, ?)", [number, json.dumps(rows)])
            database.execute("INSERT INTO words(rowid, text) VALUES (?, ?)", [number, text])

    def lines(self, number: int) -> list[TextLine]:
        found = self._database.execute("SELECT lines FROM pages WHERE number = ?", [number])
        return [TextLine(text, Box(*edges)) for text, *edges in json.loads(found.fetchone()[0])]

    def search(self, terms: Sequence[str], limit: int) -> dict[int, float]:
        """The pages with any term and their BM25 scores, the best first."""
        if not terms:
            return {}
        query = "SELECT rowid, -rank FROM words(?) ORDER BY rank, rowid LIMIT ?"
        return dict(self._database.execute(query, [any_of(terms), limit]))
