"""The actions that show the model more of a request's pictures and pages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from magus.agents.reasoning.answering import AnswerAgent
from magus.agents.reasoning.claims import Claim
from magus.agents.replies import pick, quoted
from magus.pipeline.pages import Page, quotation, quotations
from magus.pipeline.perception import Perception
from magus_runtime.auxiliary import ocr
from magus_runtime.concurrency import in_thread, together
from magus_runtime.index.keywords import matches, terms_of
from magus_runtime.llm.messages import Message, Part, Prompt
from magus_runtime.media import Picture
from magus_runtime.media.layout import Box, TextLine, grid, strips

_FOCUS_LINES, _LOOKALIKES = 8, 2
_PROSE_CHARS = 50  # such a line goes on in the next
_CROP_ASPECTS = 0.7, 2.0  # the least and the most of a crop's height, in its widths
_MARGIN = 0.02
_CROP_SIDE_PX = 2048
_ZOOM_LEVELS, _ZOOM_STRIPS, _ZOOM_OVERLAP = 2, 6, 0.2
_SHARP_ENOUGH = 1.5  # a crop that is reduced by less is not cut again
_WORTH_A_LOOK = "Does this picture show what is needed to answer {}? Answer yes or no."
_CLOSE_UP = "\nA part of it, enlarged:"


class View(NamedTuple):
    action: str
    shown: Mapping[Page, Sequence[Part]]  # in place of what the plain answer saw of each
    page: Page | None = None  # of a crop
    box: Box = Box()
    crop: Picture | None = None


@dataclass
class Viewer:
    agent: AnswerAgent
    perception: Perception
    pages: Sequence[Page]
    lines: dict[Page, Sequence[TextLine]] = field(init=False)
    _crops_seen: set[tuple[Page, tuple[int, ...]]] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.lines = {page: page.lines for page in self.pages if page.lines}

    @property
    def all_lines(self) -> list[TextLine]:
        return [line for own in self.lines.values() for line in own]

    @property
    def terms(self) -> list[str]:
        question = self.agent.question
        choices = question.options.values() if question.stem else ()
        return terms_of(" ".join([question.stem or question.text, *choices]))

    async def recognize(self) -> None:
        """Adds the pictures' `lines`, one at a time, so that it can be cancelled between them."""
        trace, recognizer = self.agent.trace, self.perception.recognizer

        def lines_of(page: Page) -> Sequence[TextLine]:
            return recognizer.recognize(page.load())

        try:
            for page in (page for page in self.pages if page.lines is None):
                with trace.timing("answer: recognising text"):
                    if lines := await in_thread(lines_of, page):
                        self.lines[page] = lines
                trace.backends["ocr"] = ocr.BACKEND
        except ocr.OcrError as error:
            trace.warn(f"small print may have been misread: {error}")

    def prompt(self, view: View) -> Prompt:
        """The plain answer's, in which each page is shown as the view has it."""
        changes: dict[Part, Sequence[Part]] = {}
        for page, parts in view.shown.items():
            changes |= {page.text: []} | {page.media or page.text: parts}
        plain = self.agent.plain_prompt()
        messages = [
            message.with_parts([new for p in message.parts for new in changes.get(p, [p])])
            for message in plain.messages
        ]
        return replace(plain, messages=messages)

    async def read_text(self) -> View | None:
        """Each picture as before, so that its KV is shared, and then its recognised text."""
        if not (unread := [page for page in self.lines if page.lines is None]):
            return None
        lines, count = [self.lines[page] for page in unread], self.perception.count_tokens
        max_tokens = self.perception.reading.text_tokens
        texts, _ = await in_thread(quotations, lines, self.terms, max_tokens, count)
        shown = {p: [p.media or "", text] for p, text in zip(unread, texts, strict=True)}
        return View("read_text", shown)

    async def more_tiles(self) -> View | None:
        seen = {page: page.media for page in self.pages if page.media}

        def tiles_of(page: Page) -> Sequence[Part]:
            return self.perception.tiles(page.load(), seen[page], len(seen))

        shown = {page: tiles for page in seen if (tiles := await in_thread(tiles_of, page))}
        return View("more_tiles", shown) if shown else None

    async def zoom_on_text(self, claims: Sequence[Claim], by_words: bool) -> View | None:
        """A crop and its text: the lines with the question's words, or with what was answered."""
        focus = await in_thread(self._focus, claims, by_words)
        if not (focus and self.perception.can_see) or focus in self._crops_seen:
            return None
        self._crops_seen.add(focus)
        page, kept = focus
        picture, lines = await in_thread(page.load), self.lines[page]
        box, kept = _band(lines, kept, picture.width / picture.height)
        crop = await in_thread(picture.crop, box, _CROP_SIDE_PX)
        media = await in_thread(self.perception.prepare, crop)
        # A document's other pages make way, while the request's other pictures stay in view.
        shown: dict[Page, Sequence[Part]] = {p: [] for p in self.pages if p.file == page.file}
        return View("zoom", shown | {page: [media, quotation(lines, kept)]}, page, box, crop)

    async def zoom_by_asking(self) -> View | None:
        """After ZoomEye: the model is asked about each part, and the likeliest is cut again."""
        pages = [(page.media.reduction, page) for page in self.pages if page.media]
        reduction, page = max(pages, key=lambda pair: pair[0], default=(0, None))
        if not (page and page.media and reduction > 1):
            return None
        picture, model = await in_thread(page.load), self.agent.model
        question = self.agent.question
        asked = _WORTH_A_LOOK.format(quoted(question.stem or question.text))

        async def rate(box: Box) -> tuple[float, View, float]:
            crop = await in_thread(picture.crop, box, _CROP_SIDE_PX)
            media = await in_thread(self.perception.prepare, crop)
            prompt = Prompt([Message("user", [media, asked])])
            beliefs = await pick(model.client(self.agent.role), prompt, ["yes", "no"])
            shown = {page: [page.media or "", _CLOSE_UP, media]}
            belief = beliefs[0] if beliefs else 0
            return belief, View("zoom", shown, page, box, crop), media.reduction

        best_belief, best = 0.0, None
        for _ in range(_ZOOM_LEVELS):
            outer = best.box if best else Box()
            parts = _parts(outer.width * picture.width, outer.height * picture.height)
            rated = await together(rate(part.within(outer)) for part in parts)
            belief, view, reduction = max(rated, key=lambda each: each[0])
            if belief <= best_belief:
                break
            best_belief, best = belief, view
            if reduction < _SHARP_ENOUGH:
                break
        return best

    def _focus(
        self, claims: Sequence[Claim], by_words: bool
    ) -> tuple[Page, tuple[int, ...]] | None:
        """A page and its lines, the likeliest first."""
        places = [(page, index) for page, own in self.lines.items() for index in range(len(own))]
        lines = self.all_lines
        hits = matches([line.text for line in lines], self.terms) if by_words else []
        found = [hit.number for hit in hits[:_FOCUS_LINES]]
        for claim in (claim for claim in claims if claim.is_short and not hits):
            support, printed = claim.support(lines)
            found += printed[:_LOOKALIKES] * (support == 1) + claim.lookalikes(lines, _LOOKALIKES)
        if not found:
            return None
        found += [
            near
            for number in found
            for near in (number - 1, number + 1)
            if len(lines[number].text) > _PROSE_CHARS and 0 <= near < len(lines)
        ]
        page = places[found[0]][0]
        return page, tuple(dict.fromkeys(places[n][1] for n in found if places[n][0] is page))


def _band(
    lines: Sequence[TextLine], wanted: Sequence[int], aspect: float
) -> tuple[Box, tuple[int, ...]]:
    """Across the printed area, and high enough for as many of those lines as a crop can show."""
    is_sideways = sum(line.box.height / aspect - line.box.width for line in lines) > 0
    boxes = [line.box.turned(is_sideways) for line in lines]
    printed = Box.around(boxes)
    least, most = (printed.width * aspect ** (-1 if is_sideways else 1) * x for x in _CROP_ASPECTS)
    kept = [wanted[0]]
    for index in wanted[1:]:
        if Box.around(boxes[i] for i in (*kept, index)).height <= most:
            kept.append(index)
    around = Box.around(boxes[index] for index in kept)
    band = Box(printed.left, around.top, printed.right, around.bottom)
    band = band.padded(_MARGIN, max(least - around.height, least / 10) / 2)
    return band.turned(-is_sideways), tuple(kept)


def _parts(width_px: float, height_px: float) -> list[Box]:
    """Quarters, or of an oblong picture a few squarer strips."""
    aspect = max(width_px / height_px, height_px / width_px)
    if aspect < 2:
        return grid(2, 2, _ZOOM_OVERLAP)
    return strips(width_px, height_px, max(1.5, aspect / (_ZOOM_STRIPS - 1)), _ZOOM_OVERLAP)
