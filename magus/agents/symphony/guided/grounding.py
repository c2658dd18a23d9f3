"""The Grounding agent: where in the videos to look."""

import math
from collections.abc import Sequence
from dataclasses import replace

from magus.agents.replies import first_line_of, labelled, labelling, quoted, words_of
from magus.agents.symphony.context import Moment
from magus.agents.symphony.guided import prompts
from magus.agents.symphony.guided.context import GuidedContext
from magus.agents.symphony.guided.frame_grading import grade_of, sighting
from magus.agents.symphony.guided.showings import find_all
from magus.agents.symphony.guided.slides import (
    asks_when_shown,
    showings_of_named_slide,
    slides_with_its_words,
)
from magus.agents.symphony.guided.times import without_times
from magus.agents.symphony.retrieval import Query, Retrieval, joined
from magus_runtime.concurrency import at_once, in_thread, together

_NUM_HITS = 12
_REPEAT_LOG_ODDS = 1.5  # a range this close to the best is the same thing, shown again
_WAVE = 8  # segments that are graded together
_KEPT_GRADE, _NUM_KEPT = 3, 3
_SUBJECT_TOKENS = 20
_NAMED_LOG_ODDS = 5.0  # that a subject is where the user says it is
_THINK_BELIEF = 0.7  # grading costs tens of frames, and a doubted retrieval still leads to it


class Grounding:
    def __init__(self, context: GuidedContext, retrieval: Retrieval) -> None:
        self._context, self._retrieval = context, retrieval
        self._videos = [span for span in context.spans if span.recording.frames]
        self._query: Query | None = None
        self._slides: list[Moment] = []
        self._has_graded = self._has_given_slides = False
        self.notes: dict[str, str] = {}

    @property
    def can_search(self) -> bool:
        has_frames = self._query is None or self._num_gradable >= 1
        return bool(self._videos) and not self._has_graded and has_frames

    async def read_slides(self, said_coverage: float) -> bool:
        """Whether any has the question's words. The first search then gives those."""
        context = self._context
        is_named = context.is_instant and not context.wants_showings
        if self._videos and context.has("grounding") and not (is_named or context.form.neighbour):
            self._slides = await showings_of_named_slide(context)
            self._slides = self._slides or await slides_with_its_words(
                context, self._retrieval, said_coverage
            )
        return bool(self._slides)

    async def search(self, doubted: Sequence[Moment]) -> list[Moment]:
        """The best first. A search after one by CLIP grades what has not been `doubted`."""
        context = self._context
        if context.is_instant and not context.wants_showings and (named := await self._named()):
            self._has_graded, self.notes["route"] = True, "the times in the question"
            return named
        if self._slides and not self._has_given_slides:
            self._has_given_slides, self.notes["route"] = True, "the words on the slides"
            return list(self._slides)
        needs_thought = True
        if self._query is None:
            subject, needs_thought = await at_once(self._expand(), self._needs_thought())
            # The question keeps what the expansion may have dropped, unless it only asks when.
            texts = [subject] if context.wants_showings else [context.topic, subject]
            self._query = await in_thread(self._retrieval.query, subject, texts)
            self.notes["subject"] = subject
        if self._num_gradable >= 1 and (needs_thought or context.settings.full_scan):
            found = await self._grade_segments(self._query, doubted)
            if found or doubted:
                return list(map(self._shifted, found))
        self.notes["route"] = "CLIP"
        return list(map(self._shifted, await in_thread(self._retrieve, self._query)))

    async def showings(self, lead: Moment) -> tuple[list[Moment], float]:
        """Of what a search has found, with the belief in that."""
        if lead in self._slides and asks_when_shown(self._context):
            return sorted([lead, *lead.repeats], key=self._context.place_of), 1.0
        if self._query is None or lead.anchor or not lead.subject:
            return [], 0
        return await find_all(self._context, self._retrieval, self._query, lead)

    async def locate_each(self) -> list[Moment]:
        """The first showing of each thing that the question compares."""
        subjects = await self._list()
        self.notes["subject"] = "; ".join(subjects)

        def locate() -> list[Moment]:
            found = map(self._retrieve, map(self._retrieval.query, subjects))
            return [self._earliest(moments[0]) for moments in found if moments]

        return await in_thread(locate)

    async def _expand(self) -> str:
        text = self._context.topic
        subject = await self._continue(prompts.EXPANDER, prompts.EXPANDER_EXAMPLES, text)
        return subject if set(words_of(subject)) - {"a", "the"} else first_line_of(text)[:200]

    async def _list(self) -> list[str]:
        context = self._context
        choices = [] if context.is_yes_or_no else list(context.choices or [])
        are_orders = len({frozenset(words_of(choice)) for choice in choices}) == 1
        if choices and not are_orders:
            return list(map(first_line_of, choices))
        listed = await self._continue(
            prompts.LISTER, prompts.LISTER_EXAMPLES, context.text, 3 * _SUBJECT_TOKENS
        )
        asked = set(words_of(" ".join([context.text, *choices, "a an the"])))
        subjects = (subject.strip() for subject in listed.split(";"))
        subjects = (s for s in subjects if words_of(s) and set(words_of(s)) <= asked)
        return list(dict.fromkeys(subjects)) or [await self._expand()]

    async def _continue(
        self,
        task: str,
        examples: Sequence[tuple[str, str]],
        text: str,
        max_tokens: int = _SUBJECT_TOKENS,
    ) -> str:
        prompt = labelling(task, labelled((q, quoted(a)) for q, a in examples), text)
        return await self._context.say("grounding", prompt, max_tokens, until="\n")

    async def _needs_thought(self) -> bool:
        prompt = labelling(prompts.ROUTER, labelled(prompts.ROUTER_EXAMPLES), self._context.text)
        beliefs = await self._context.pick("grounding", prompt, ["see", "think"])
        return beliefs is not None and beliefs[1] > _THINK_BELIEF

    async def _named(self) -> list[Moment]:
        context, why = self._context, "the question names this time"
        subject = without_times(await self._expand()) if context.form.has_subject else ""
        moments = [context.stretch(*span, why) for span in self._videos]
        if context.window and (slide_s := context.window.slide_s) is not None:
            moments[0] = replace(moments[0], times_s=[slide_s])
        return [replace(moment, subject=subject, odds=_NAMED_LOG_ODDS) for moment in moments]

    def _retrieve(self, query: Query) -> list[Moment]:
        retrieval = self._retrieval
        if moments := retrieval.ranges(query, self._videos, _NUM_HITS):
            best, *rest = moments
            repeats = [m for m in rest if retrieval.log_odds_below(best, m) <= _REPEAT_LOG_ODDS]
            moments[0] = replace(best, repeats=repeats)
        return moments

    def _earliest(self, best: Moment) -> Moment:
        first, *later = sorted([best, *best.repeats], key=self._context.place_of)
        return replace(first, repeats=later)

    def _shifted(self, moment: Moment) -> Moment:
        """For "what comes after", the segment next to the one that was found."""
        side = self._context.form.neighbour
        if not side or not moment.recording.frames:
            return moment
        edge_s, word = (moment.end_s, "after") if side > 0 else (moment.start_s, "before")
        for segment in moment.recording.frames.segments:
            if (segment.start_s if side > 0 else segment.end_s) == edge_s:
                why = f"comes {word} {moment.subject}"
                beside = self._context.stretch(moment.recording, *segment[:2], why)
                return replace(beside, anchor=moment)
        return moment

    @property
    def _num_gradable(self) -> float:
        """Segments, leaving the frames for one look."""
        settings = self._context.settings
        num_left = self._context.frame_budget.num_left - settings.look_frames
        count = math.inf if settings.full_scan else num_left // settings.grade_frames
        return min(count, self._context.calls_to_spare("grounding") / 2)  # a grade takes two

    async def _grade_segments(self, query: Query, doubted: Sequence[Moment]) -> list[Moment]:
        """In CLIP's order, until a wave has a 4 or the budget is spent."""
        context, graded = self._context, list[tuple[float, Moment]]()
        self._has_graded = True
        segments = await in_thread(self._retrieval.segments, query, self._videos)
        segments = [s for s in segments if not any(s.has_frame_of(m.anchor or m) for m in doubted)]
        limit = int(min(len(segments), self._num_gradable))
        for start in range(0, limit, _WAVE):
            wave = segments[start : min(limit, start + _WAVE)]
            shown = await context.show_each(wave, context.settings.grade_frames)
            odds = await together(
                sighting(context, "grounding", parts, query.subject) for parts in shown
            )
            graded += [(x, moment) for x, moment in zip(odds, wave, strict=True) if x is not None]
            if None in odds:
                context.trace.warn("the model gave no grade for some segments of the video")
            has_four = any(grade_of(x) == 4 for x, _ in graded)
            if context.is_late or (has_four and not context.settings.full_scan):
                break
        self.notes["route"] = f"the model graded {len(graded)} of {len(segments)} segments"
        kept = sorted((p for p in graded if grade_of(p[0]) >= _KEPT_GRADE), key=lambda p: -p[0])
        odds_of = {moment.times_s[0]: odds for odds, moment in reversed(kept)}
        ranges = joined(moment for _, moment in kept)[:_NUM_KEPT]
        return await together(self._explained(odds_of[m.times_s[0]], m) for m in ranges)

    async def _explained(self, odds: float, moment: Moment) -> Moment:
        context = self._context
        (parts,) = await context.show_each([moment], context.settings.grade_frames)
        seen = await context.remark("grounding", parts, prompts.RATIONALE, prompts.RATIONALE_START)
        why = f"graded {grade_of(odds)} of 4: {seen or moment.why}"
        self.notes[moment.range] = why
        return replace(moment, why=why)
