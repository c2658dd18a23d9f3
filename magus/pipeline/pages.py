"""Pictures and pages that can be looked at again, and the parts of their text that are shown."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

from magus_runtime.index.keywords import matches
from magus_runtime.media import Picture
from magus_runtime.media.layout import TextLine
from magus_runtime.multimodal.fine_print import has_fine_print, is_squeezed
from magus_runtime.multimodal.pieces import Media

_CONTEXT_LINES = 2  # on either side of one that has the question's words
_MAX_LINE_CHARS = 1000


@dataclass(frozen=True, eq=False)
class Page:
    """A picture, a frame or a page of a document, and how the plain answer's prompt has it."""

    file: str
    number: int
    load: Callable[[], Picture]  # it blocks; the pixels are not kept, since a photo may be large
    media: Media | None  # None if only its text is shown
    has_fine_print: bool = True
    is_squeezed: bool = False
    lines: Sequence[TextLine] | None = None  # a document's, which are known beforehand
    text: str = ""  # the part of the prompt that quotes them

    @classmethod
    def of_picture(
        cls, file: str, picture: Picture, media: Media, load: Callable[[], Picture]
    ) -> Self:
        seen = picture, media.reduction
        return cls(file, 1, load, media, has_fine_print(*seen), is_squeezed(*seen))


def quotation(lines: Sequence[TextLine], kept: Sequence[int]) -> str:
    """Those lines, as a part of a prompt."""
    text = "".join(f"{lines[index].text[:_MAX_LINE_CHARS]}\n" for index in sorted(kept))
    return text and f"Text in the image:\n{text}\n"


def quotations(
    pages: Sequence[Sequence[TextLine]],
    terms: Sequence[str],
    max_tokens: int,
    count_tokens: Callable[[str], int],
    num_leading: int = 0,
) -> tuple[list[str], list[bool]]:
    """One for each page, and whether each is whole.

    If not all fits, the lines around the terms come first, then the leading pages, and then the
    top of each other page.
    """
    places = [(page, index) for page, lines in enumerate(pages) for index in range(len(lines))]
    texts = [pages[page][index].text[:_MAX_LINE_CHARS] for page, index in places]
    offsets = sorted(range(-_CONTEXT_LINES, _CONTEXT_LINES + 1), key=abs)
    near = (match.number + offset for match in matches(texts, terms) for offset in offsets)

    def turn(number: int) -> tuple[int, int]:
        page, index = places[number]
        return min(page, num_leading), index

    from_the_top = sorted(range(len(places)), key=turn)
    kept: list[list[int]] = [[] for _ in pages]
    for number in dict.fromkeys(chain(near, from_the_top)):
        if 0 <= number < len(places):
            max_tokens -= count_tokens(texts[number]) + 1
            if max_tokens < 0:
                break
            page, index = places[number]
            kept[page].append(index)
    are_whole = [len(lines) == len(own) for lines, own in zip(pages, kept, strict=True)]
    return list(map(quotation, pages, kept)), are_whole
