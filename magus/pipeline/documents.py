"""Which pages of a document the model is shown for a question."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress, islice

import numpy as np

from magus.pipeline.pages import Page, quotations
from magus.pipeline.perception import Percept, Perception
from magus.pipeline.trace import RequestTrace
from magus_runtime.auxiliary import ocr
from magus_runtime.index.keywords import terms_of
from magus_runtime.index.page_index import PageIndex
from magus_runtime.llm.messages import Part
from magus_runtime.media import Document, Picture
from magus_runtime.media.layout import TextLine

UNREAD_SCANS = "scanned pages were not read"

_RIVAL_SHARE = 0.6  # of the best page's score, above which another page may as well be the one
_NAMED_PAGES = re.compile(
    r"\b(?:pages?|pp?\.|slides?) ?(?P<first>\d{1,5})\b(?: ?(?P<link>-|\u2013|to|and|,) ?"
    r"(?P<last>\d{1,5})\b)?|\b(?P<end>first|front|last|final) (?:page|slide)\b",
    re.IGNORECASE,
)
_OF_THE_WHOLE = re.compile(r"\b(summar|overview|gist|main (point|idea|topic))|about\W*$", re.I)
_OF_ANY_DOCUMENT = {"document", "pdf", "file", "page", "pages", "please", "summarise", "summarize"}
_MAX_NAMED = 64


@dataclass
class DocumentReader:
    """Its methods block."""

    perception: Perception
    stored_index: Callable[[Document], AbstractContextManager[PageIndex]]
    trace: RequestTrace

    def read(
        self, document: Document, questions: Sequence[str], num_media: int
    ) -> tuple[Percept, list[Page]]:
        """Pictures of the likeliest pages, and text from a few more. The last question leads."""
        limits, percept = self.perception.reading, Percept(warnings=list(document.warnings))
        question, num_pages = "".join(questions[-1:]), document.num_pages
        with self._index(document, percept) as index:
            named = self._named(question, num_pages, percept)
            terms, found = _search(index, questions, limits.max_pages_read)
            leading = list(dict.fromkeys([*named, *found]))[: limits.max_pages_read]
            is_skimmed = not named and (not found or bool(_OF_THE_WHOLE.search(question)))
            numbers = leading
            if is_skimmed or num_pages <= limits.max_pages_read:
                numbers = _filled(leading, num_pages, limits.max_pages_read)
            lines = {number: index.lines(number) for number in numbers}

        # A page without text has only its picture to show.
        wordless = [number for number in numbers if not lines[number]]
        likeliest = (named or found or numbers)[: limits.pages]
        seen = list(dict.fromkeys([*likeliest, *wordless]))[: limits.pages]
        media = {}
        for number in seen if self.perception.can_see else ():
            picture = document.page(number)
            media[number] = self.perception.prepare(picture, num_media * len(seen))
            if ocr.is_installed() and document.has_figures(number):
                lines[number] += self._print_in_figures(picture, lines[number])

        budget = limits.text_tokens // num_media, self.perception.count_tokens
        texts, are_whole = quotations(
            [*lines.values()], terms, *budget, len(leading) * (not is_skimmed)
        )
        if is_skimmed and not (all(are_whole) and len(numbers) == num_pages):
            percept.warnings.append(
                f"only parts of {len(numbers)} of its {num_pages} pages were read; name a page, "
                "or ask in the document's own words"
            )
        if not set(named) <= set(compress(numbers, are_whole)):
            percept.warnings.append(
                "only a part of what the question names was read; raise reading.text_tokens "
                "and reading.pages"
            )
        if unseen := set(wordless) - set(seen):
            percept.warnings.append(
                f"page {min(unseen)} has no text and was not seen; name it, or raise reading.pages"
            )

        name = os.fspath(document.path)
        pages = [
            Page(name, n, partial(document.page, n), media.get(n), lines=lines[n], text=text)
            for n, text in zip(numbers, texts, strict=True)
            if text or n in media
        ]
        for page in sorted(pages, key=lambda page: page.number):
            label = f"Page {page.number}:\n" if num_pages > 1 else ""
            parts: list[Part] = [label, page.media or "", page.text]
            percept.add("image", *filter(None, parts))
        return percept, pages

    def _print_in_figures(self, picture: Picture, known: Sequence[TextLine]) -> list[TextLine]:
        recognized = self.perception.recognizer.recognize(picture)
        return [new for new in recognized if not any(b.holds(*new.box.centre) for _, b in known)]

    @contextmanager
    def _index(self, document: Document, percept: Percept) -> Iterator[PageIndex]:
        """That of a short document stays in memory, so that nothing of it is left on disk."""
        if document.num_pages > self.perception.reading.max_pages_read and ocr.is_installed():
            with self.trace.paused(), self.stored_index(document) as index:
                yield index
            return
        with closing(PageIndex()) as index:
            for number in range(1, document.num_pages + 1):
                try:
                    index.append(self.perception.recognizer.read_page(document, number))
                except ocr.OcrError as error:
                    percept.warnings.append(f"{UNREAD_SCANS}: {error}")
                    index.append([])
            yield index

    def _named(self, question: str, num_pages: int, percept: Percept) -> list[int]:
        numbers: list[int] = []
        for match in islice(_NAMED_PAGES.finditer(question), _MAX_NAMED):
            if end := match["end"]:
                numbers.append(1 if end.lower() in ("first", "front") else num_pages)
                continue
            first, last = int(match["first"]), int(match["last"] or match["first"])
            is_list = (match["link"] or "").lower() in ("and", ",")
            numbers += [first, last] if is_list else range(first, min(last, first + num_pages) + 1)
        if missing := [number for number in numbers if not 1 <= number <= num_pages]:
            percept.warnings.append(f"it has no page {missing[0]}; its last is {num_pages}")
        return list(dict.fromkeys(number for number in numbers if 1 <= number <= num_pages))


def _search(index: PageIndex, questions: Sequence[str], limit: int) -> tuple[list[str], list[int]]:
    """The terms and the pages of the last question that has any: "and why?" has none."""
    for question in reversed(questions):
        terms = [t for t in terms_of(_NAMED_PAGES.sub("", question)) if t not in _OF_ANY_DOCUMENT]
        if scores := index.search(terms, limit):
            bar = _RIVAL_SHARE * max(scores.values())
            return terms, [number for number, score in scores.items() if score >= bar]
    return [], []


def _filled(numbers: list[int], num_pages: int, count: int) -> list[int]:
    """Followed by evenly spaced pages, from the first to the last."""
    spread = np.linspace(1, num_pages, min(count, num_pages)).round().astype(int).tolist()
    return list(dict.fromkeys([*numbers, *spread]))
