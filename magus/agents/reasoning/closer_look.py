"""The search over pictures and pages with more detail than the plain answer saw.

In each round the model answers the same question again, from views that it has not had, and never
sees an earlier answer. A round's node pools all readings so far, and replaces the node before it
even if it is less confident.
"""

from collections.abc import Collection, Coroutine, Iterator
from typing import Any

from magus.agents.reasoning.agreement import Reading, pool
from magus.agents.reasoning.answering import Answer
from magus.agents.reasoning.claims import Claim
from magus.agents.reasoning.views import View, Viewer
from magus.agents.replies import clipped
from magus.pipeline.pages import Page, quotation
from magus.result import Evidence
from magus_runtime.concurrency import together
from magus_runtime.index.keywords import matches, terms_of
from magus_runtime.llm.client import PromptTooLongError, TextCallback
from magus_runtime.media.layout import Box, TextLine

_MIN_PRINT_CHARS = 12
_QUOTED_BYTES = 160
_MAX_EVIDENCE = 3

Round = list[Coroutine[Any, Any, View | None]]


class CloserLook:
    def __init__(self, viewer: Viewer, actions: Collection[str], is_thorough: bool) -> None:
        """`is_thorough` if the user has asked for detail, so that no action is too dear."""
        self._viewer, self._agent = viewer, viewer.agent
        self._actions, self._is_thorough = actions, is_thorough
        self.readings: list[Reading] = []
        self.views: list[View] = []  # one for each reading

    @property
    def has_print(self) -> bool:
        return sum(len(line.text) for line in self._viewer.all_lines) >= _MIN_PRINT_CHARS

    @property
    def has_question_words(self) -> bool:
        """Most of them, in the print."""
        found = matches([self.quoted_text], self._viewer.terms)
        return any(match.coverage > 0.5 for match in found)

    @property
    def quoted_text(self) -> str:
        return "".join(quotation(own, range(len(own))) for own in self._viewer.lines.values())

    def begin(self, root: Answer) -> None:
        has_all_text = all(page.lines is not None for page in self._viewer.pages)
        self._add(View("root", {}), root, has_all_text)

    def rounds(self) -> Iterator[Round]:
        """The cheap and the likely first. Each is made when the one before it has been read."""
        viewer, has = self._viewer, self._actions.__contains__

        def zoom(by_words: bool) -> Round:
            claims = [reading.claim for reading in self.readings]
            return [viewer.zoom_on_text(claims, by_words)] if has("zoom") else []

        def tiles() -> Round:
            return [viewer.more_tiles()] if has("more_tiles") else []

        if not self.has_print:
            yield ([viewer.zoom_by_asking()] if has("zoom") else []) + tiles()
            return
        first = [viewer.read_text()] if has("read_text") else []
        first += tiles() if self._is_thorough else []
        # A crop costs as much as the plain answer, so it waits where the text may well settle it.
        may_settle = self.readings[0].is_borne_out or self._labelled_line() is not None
        if first and may_settle and not self._is_thorough:
            yield first
            first = []
        yield first + zoom(by_words=True)
        if not self.best()[0].is_borne_out:
            yield zoom(by_words=False)
        # Tiles cost several times as much as all the rest, and read less well than the recogniser.
        best, _ = self.best()
        is_unprinted = best.claim.is_short and best.claim.numbers and (best.support or 0) < 0.5
        if is_unprinted and not best.answer.beliefs and not self._is_thorough:
            yield tiles()

    async def read(self, round_: Round) -> int:
        """Its views are read together, in one batch. Gives how many there were."""

        async def answer(making: Coroutine[Any, Any, View | None]) -> tuple[View, Answer] | None:
            if (view := await making) is None:
                return None
            try:
                prompt, watch = self._viewer.prompt(view), self._ending_like_the_root()
                return view, await self._agent.answer(prompt, [view.action], watch)
            except PromptTooLongError:
                self._agent.trace.warn(f"the prompt left no room for {view.action}")
                return None

        read = list(filter(None, await together(map(answer, round_))))
        for view, reply in read:
            self._add(view, reply, has_all_text=view.action == "read_text")
        return len(read)

    def best(self) -> tuple[Reading, float]:
        return pool(self.readings)

    def evidence(self, score: float) -> list[Evidence]:
        """Where the answer is printed, or else what was looked at."""
        viewer, (best, _) = self._viewer, self.best()
        places = [(page, line) for page, lines in viewer.lines.items() for line in lines]
        support, found = best.claim.support(viewer.all_lines)
        asked = [match.number for match in matches([p[1].text for p in places], viewer.terms)]
        if support < 0.5 or best.answer.beliefs:
            found = asked[:1]
        # Of several that have the answer, those that also have the question's words come first.
        found.sort(key=lambda number: asked.index(number) if number in asked else len(asked))
        by_page: dict[Page, list[int]] = {}
        for number in found:
            own = by_page.setdefault(places[number][0], [])
            is_next = bool(own) and len(found) == 2 and abs(own[0] - number) == 1
            if not own or not best.claim.is_short or is_next:
                own.append(number)
        read = []
        for page, numbers in list(by_page.items())[:_MAX_EVIDENCE]:
            lines = [places[number][1] for number in sorted(numbers)]
            text = clipped(" ".join(line.text for line in lines), _QUOTED_BYTES)
            read.append((page, Box.around(line.box for line in lines), f'reads "{text}"'))
        crops = [(v.page, v.box, "looked at closely") for v in self.views[::-1] if v.page]
        read = read or crops[:1] or [(page, Box(), "taken as a whole") for page in viewer.pages]
        return [
            Evidence(page.file, 0.0, 0.0, score, why, page.number, [round(x, 4) for x in box])
            for page, box, why in read
        ]

    def _add(self, view: View, answer: Answer, has_all_text: bool) -> None:
        claim = Claim.of(answer.text, self._agent.question.text)
        support = claim.support(self._viewer.all_lines)[0] if self.has_print else None
        wants_date = any(root.claim.date for root in self.readings[:1])
        is_off_kind = wants_date and not (claim.date or claim.words)
        line = self._labelled_line() if view.action == "read_text" and claim.numbers else None
        is_labelled = line is not None and claim.support([line])[0] == 1
        self.readings.append(
            Reading(view.action, answer, claim, support, has_all_text, is_off_kind, is_labelled)
        )
        self.views.append(view)

    def _labelled_line(self) -> TextLine | None:
        """The only one with all of the question's words, if it also has a number."""
        lines = self._viewer.all_lines
        found = matches([line.text for line in lines], self._viewer.terms)
        whole = [lines[match.number] for match in found if match.coverage == 1]
        return whole[0] if len(whole) == 1 and any(map(str.isdigit, whole[0].text)) else None

    def _ending_like_the_root(self) -> TextCallback:
        """Where one sentence answered, a second paragraph only wanders through the page."""
        is_brief, written = self.readings[0].claim.is_short, list[str]()

        def watch(text: str) -> bool:
            written.append(text)
            if not (is_brief and "\n" in text):
                return False
            first, _, rest = "".join(written).lstrip().partition("\n")
            claim = Claim.of(first, self._agent.question.text)
            restates = not set(terms_of(first)).isdisjoint(self._viewer.terms)
            is_answer = restates and first.endswith(".") and claim.is_short and bool(claim.numbers)
            return is_answer and rest == "\n"

        return watch
