"""What a search finds, and where it can find it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from magus.result import Evidence

Source = Literal["seen", "said", "written", "document"]

KINDS: dict[Source, tuple[str, ...]] = {  # of the files that have each
    "seen": ("video", "image"),
    "said": ("video", "audio", "subtitles"),
    "written": ("video", "image"),
    "document": ("document",),
}
SOURCES = tuple(KINDS)
UNSEARCHED = "could not be searched"


@dataclass(frozen=True)
class Hit(Evidence):
    """Its `score` is a cosine similarity if it is seen, and else the share of the query's words."""

    source: Source = "seen"
    text: str = ""  # that is said or written
    is_match: bool = True  # else it is only among the nearest frames
    clip: str | None = None  # the path that `write_clips` gave it


def kinds_with(sources: Collection[Source]) -> list[str]:
    return list(dict.fromkeys(kind for source in sources for kind in KINDS[source]))
