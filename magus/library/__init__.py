"""Files as a library: their indexes and transcripts, and one search through them all."""

from magus.library.clips import write_clips
from magus.library.hits import SOURCES, UNSEARCHED, Hit, Source
from magus.library.library import Found, Indexed, IndexedFile, Library
from magus.library.texts import read_transcript

__all__ = [
    "SOURCES",
    "UNSEARCHED",
    "Found",
    "Hit",
    "Indexed",
    "IndexedFile",
    "Library",
    "Source",
    "read_transcript",
    "write_clips",
]
