"""Slides among a video's screens: the steps of a build are one, and each has its heading."""

from collections import Counter
from collections.abc import Collection, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from magus_runtime.concurrency import check_cancelled
from magus_runtime.index.keywords import words_in
from magus_runtime.index.screen_text import Screen
from magus_runtime.media.layout import Box, TextLine

# Lengths are in fractions of the frame's sides.
_BODY_BOTTOM = 0.8  # footers and burnt-in captions lie below
_HEADING_BOTTOM, _MIN_HEADING_HEIGHT = 0.7, 0.04
_LOGO_BOTTOM, _LOGO_LEFT = 0.12, 0.75  # at the top left, it may be a heading
_SAME_SIZE = 0.75  # a line's box is lower if its letters have no tails
_MAX_HEADING_LINES, _MAX_HEADING_CHARS = 3, 120
_FILMED_LINES, _FILMED_WORDS = 3, 10  # make a slide on any ground, as a sign or a score does not
_SAME_TEXT, _KEPT_SHARE = 0.85, 0.75
_BANNER_SHARE, _BANNER_SLIDES = 0.8, 3
_FADE_S = 1  # print that lasts no longer is of two slides at once
_MAX_BREAK_S = 3  # within a slide, as a fade makes


class Slide(NamedTuple):
    start_s: float
    end_s: float
    number: int  # from 1. One that is shown again keeps it
    heading: str  # empty if no line stands out
    screen: Screen  # with the most of its print


def slides_of(screens: Sequence[Screen]) -> list[Slide]:
    """In the order of time. It blocks."""
    screens = list(filter(_is_slide, screens))
    slides = _grouped(screens, ())
    counts = Counter(text for s in slides for text in {_plain(x.text) for x in s.screen.lines})
    least = max(_BANNER_SLIDES, _BANNER_SHARE * len(slides))
    banners = {text for text, count in counts.items() if count >= least}
    return _grouped(screens, banners) if banners else slides


def reads_alike(one: str, other: str) -> bool:
    """But for a letter under the pointer. "Step 1" is not "Step 2", nor "Plan A" "Plan B"."""

    def labels(text: str) -> list[str]:
        words = words_in(text)
        return [w for w in words if w.isdigit()] + [w for w in words[-1:] if len(w) <= 3]

    texts = _plain(one), _plain(other)
    return texts[0] == texts[1] or (
        labels(one) == labels(other) and SequenceMatcher(None, *texts).ratio() >= _SAME_TEXT
    )


def _is_slide(screen: Screen) -> bool:
    body = _body(screen, ())
    num_words = sum(len(words_in(line.text)) for line in body)
    is_wordy = len(body) >= _FILMED_LINES and num_words >= _FILMED_WORDS
    lasts = screen.end_s - screen.start_s > _FADE_S or not screen.start_s
    return bool(body) and lasts and (screen.is_plain or is_wordy)


def _grouped(screens: Sequence[Screen], banners: Collection[str]) -> list[Slide]:
    slides: list[Slide] = []
    for screen in screens:
        check_cancelled()
        body, last = _body(screen, banners), slides[-1] if slides else None
        heading = _heading(body)
        if last and screen.start_s - last.end_s <= _MAX_BREAK_S:
            is_alike = reads_alike(last.heading, heading)
            if is_alike and _is_build(_body(last.screen, banners), body):
                fullest = max(last.screen, screen, key=_fullness)
                heading = _heading(_body(fullest, banners))
                slides[-1] = last._replace(end_s=screen.end_s, heading=heading, screen=fullest)
                continue
        slides.append(Slide(screen.start_s, screen.end_s, 0, heading, screen))
    numbers: dict[str, int] = {}
    return [
        slide._replace(number=numbers.setdefault(_plain(slide.screen.text), len(numbers) + 1))
        for slide in slides
    ]


def _fullness(screen: Screen) -> tuple[int, float]:
    """Of equals, the reading that lasted is the one with no pointer on it."""
    return len(screen.lines), screen.end_s - screen.start_s


def _body(screen: Screen, banners: Collection[str]) -> list[TextLine]:
    lines = [line for line in screen.lines if not _is_in_the_margin(line.box)]
    return [line for line in lines if _plain(line.text) not in banners] or lines


def _is_in_the_margin(box: Box) -> bool:
    middle = box.centre[1]
    return middle >= _BODY_BOTTOM or (middle < _LOGO_BOTTOM and box.left > _LOGO_LEFT)


def _is_build(one: Sequence[TextLine], other: Sequence[TextLine]) -> bool:
    """Whether the longer has the lines of the shorter."""
    few, many = sorted(([line.text for line in lines] for lines in (one, other)), key=len)
    kept = [text for text in few if any(reads_alike(text, each) for each in many)]
    return sum(map(len, kept)) >= _KEPT_SHARE * sum(map(len, few))


def _heading(body: Sequence[TextLine]) -> str:
    """The first of the largest lines, with those that it runs on to."""
    lines = [
        line
        for line in body
        if line.box.centre[1] < _HEADING_BOTTOM and any(map(str.isalpha, line.text))
    ]
    tallest = max((line.box.height for line in lines), default=0)
    if tallest < _MIN_HEADING_HEIGHT:
        return ""
    first, *rest = (line for line in lines if line.box.height >= _SAME_SIZE * tallest)
    heading = [first]
    for text, box in rest[: _MAX_HEADING_LINES - 1]:
        is_close = abs(box.top - heading[-1].box.bottom) < box.height / 3
        if not (is_close and text[0].isalpha()):
            break
        heading.append(TextLine(text, box))
    joined = " ".join(line.text for line in heading)
    return joined if len(joined) <= _MAX_HEADING_CHARS else ""


def _plain(text: str) -> str:
    return "".join(words_in(text))
