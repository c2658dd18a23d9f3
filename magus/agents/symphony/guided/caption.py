"""The Caption agent: what is said, and its entities, sentiment and topics."""

import math
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from magus.agents.replies import clipped, quoted, words_of
from magus.agents.symphony.context import Moment
from magus.agents.symphony.guided import prompts, showings
from magus.agents.symphony.guided.context import Finding, GuidedContext
from magus.agents.symphony.guided.frame_grading import log_odds
from magus.agents.symphony.guided.question_form import subject_terms, without_source
from magus.agents.symphony.guided.times import without_times
from magus.pipeline.recording import InputRecording
from magus.pipeline.transcript import PAGE_BYTES, Prepared, Transcript, passages
from magus.profile import Role
from magus_runtime.concurrency import at_once, in_thread, together
from magus_runtime.index.keywords import matches, search_terms, terms_of
from magus_runtime.llm.messages import Part
from magus_runtime.media import Subtitles
from magus_runtime.media.clips import Cue, clock

T = TypeVar("T")

SAID_COVERAGE = 0.5  # with this share of a question's words, a passage may answer it

_NUM_READ, _MAX_MENTIONS = 3, 200
_MAX_PAGE_PASSAGES = 64  # more share a page only if their times are wrong
_WAVE = 8  # pages that are read together
_NOTE_BYTES = 300  # so that a page holds several notes
_COVERAGE_LOG_ODDS = 5.0  # for a passage that has all of the question's terms


class _Passage(NamedTuple):
    recording: InputRecording
    cue: Cue
    coverage: float = 0.0


class Caption:
    def __init__(self, context: GuidedContext) -> None:
        self._context = context

    @property
    def has_words(self) -> bool:
        return bool(self._pages)

    def coverage(self) -> float:
        """The largest share of the question's words that one passage has.

        The first time, it blocks while it prepares all that the other methods read.
        """
        found = self._matching if self._pages else []
        return max((passage.coverage for passage in found), default=0)

    def answers_better_than(self, named: "Caption") -> bool:
        """Whether the question's time is one that is spoken of, as in "Why close at 5:30?"."""
        form = self._context.form
        if form.is_of_sight or not (self._terms and self.coverage() >= SAID_COVERAGE):
            return False
        best = max(self._matching, key=lambda passage: passage.coverage)
        there = max((passage.coverage for passage in named._matching), default=0)
        figures = set(re.findall(r"\d+", self._context.text)) - {"00"}
        is_spoken = bool(figures) and figures <= set(re.findall(r"\d+", best.cue.text))
        return best.coverage > there and (form.asks_why or form.is_of_speech or is_spoken)

    async def listen(self) -> Finding:
        """Answers from the passages with the question's words, or else from the likeliest page."""
        context, pages = self._context, self._pages
        is_named = context.window is not None and len(pages) == 1
        if is_named and context.form.asks_for_words and not context.options:
            return Finding(
                pages[0].cue.text, None, [replace(self._moment(pages[0]), is_heard=False)], []
            )
        is_of_saying = context.wants_showings and context.form.is_of_saying
        if is_of_saying and (mentions := await in_thread(self._mentions)):
            return await showings.chosen(context, mentions)
        if is_named or not self._terms or not context.has("caption"):
            moments, parts, notes = await self.digest()
            return Finding(*await context.answer("caption", parts), moments, parts, notes)
        if read := self._matching[:_NUM_READ]:
            read = [passage for passage in read if passage.coverage > read[0].coverage / 2] or read
        else:
            recording, (start_s, end_s, _), _ = await self._likeliest(self._affordable)
            short = self._prepared[recording].passages
            first = bisect_left(short, start_s, key=lambda cue: cue.start_s)
            stop = bisect_right(short, end_s, key=lambda cue: cue.start_s)
            inside = [_Passage(recording, cue) for cue in short[first:stop][:_MAX_PAGE_PASSAGES]]
            read = [await self._likeliest(inside)]
        parts = self._shown(sorted(read, key=lambda passage: passage.cue))
        moments = list(map(self._moment, read))
        (text, confidence), notes = await at_once(
            context.answer_about("caption", moments[0], parts), self._analyse(parts)
        )
        return Finding(text, confidence, moments, parts, notes)

    async def digest(self) -> tuple[list[Moment], list[Part], dict[str, str]]:
        """A transcript on one page: notes on its pages, then notes on those."""
        if not self._context.has("caption"):
            return *await in_thread(self._unread), {}
        moments, parts, notes = list[Moment](), list[Part](), dict[str, str]()
        for recording in dict.fromkeys(page.recording for page in self._affordable):
            pages = [page for page in self._affordable if page.recording is recording]
            while len(pages) > 1:
                lines = await self._each(pages, self._note)
                pages = [_Passage(recording, cue) for cue in passages(lines, PAGE_BYTES, math.inf)]
            start_s, end_s, _ = pages[0].cue
            moments.append(Moment(recording, start_s, end_s, [], "the transcript was read"))
            parts += self._shown(pages)
        if parts:
            notes = await self._analyse(parts)
            parts.append(f"\n{_listed(notes)}")
        return moments, parts, notes

    def _mentions(self) -> Finding | None:
        """The cues with most of the question's words. They are quoted, in case a date is meant."""
        context, found = self._context, list[_Passage]()
        for recording, passage, _ in self._matching[:_MAX_MENTIONS]:
            assert recording.transcript
            cues = recording.transcript.during(passage.start_s, passage.end_s)
            held = matches([cue.text for cue in cues], self._terms)
            found += [_Passage(recording, cues[number], coverage) for number, coverage in held]
        if (best := max((passage.coverage for passage in found), default=0)) <= 0.5:
            return None
        found = [passage for passage in dict.fromkeys(found) if passage.coverage == best]
        moments = sorted(map(self._moment, found), key=context.place_of)
        moments = {"first": moments[:1], "last": moments[-1:]}.get(context.want, moments)
        lines = [f"From {moment.range}: {moment.why.removeprefix('says ')}" for moment in moments]
        if len(moments) > 1 or context.want == "number":
            more = "At least " * (len(self._matching) > _MAX_MENTIONS)
            lines.insert(0, f"{more}{len(moments)} times:" if len(moments) > 1 else "Once:")
        return Finding("\n".join(lines), None, moments, [], supports=[best] * len(moments))

    def _unread(self) -> tuple[list[Moment], list[Part]]:
        """Without this agent: the transcript as it is, as far as it fits beside the frames."""
        context, moments, parts = self._context, list[Moment](), list[Part]()
        for recording, (cues, _, _) in self._prepared.items():
            percept = context.perception.perceive(Subtitles(cues), 2 * len(context.recordings))
            context.trace.warn(*percept.warnings)
            why = "the transcript was read"
            moments.append(Moment(recording, cues[0].start_s, cues[-1].end_s, [], why))
            parts += [*context.heading(recording), *percept.parts]
        return moments, parts

    @cached_property
    def _matching(self) -> list[_Passage]:
        """The best first."""
        context = self._context
        hints = search_terms(" ".join([] if context.is_yes_or_no else context.choices or []))
        found = [
            (rank, _Passage(recording, short[number], coverage))
            for recording, (short, _, keywords) in self._prepared.items()
            for rank, (number, coverage) in enumerate(keywords.matches(self._terms, hints))
        ]
        if len(self._prepared) > 1:  # the scores of two indexes do not compare
            found.sort(key=lambda pair: (-pair[1].coverage, pair[0]))
        return [passage for _, passage in found]

    @cached_property
    def _terms(self) -> list[str]:
        text = without_source(without_times(self._context.text))
        return subject_terms(text) if self._context.wants_showings else search_terms(text)

    @cached_property
    def _prepared(self) -> dict[InputRecording, Prepared]:
        """Of each recording in which something is said, within the times that are asked about."""
        found = {}
        for recording, start_s, end_s in self._context.spans:
            if transcript := recording.transcript:
                if self._context.window:
                    transcript = Transcript(transcript.during(start_s - 1e-3, end_s + 1e-3))
                if transcript.cues:
                    found[recording] = transcript.prepared()
        return found

    @cached_property
    def _pages(self) -> list[_Passage]:
        return [
            _Passage(recording, cue) for recording, it in self._prepared.items() for cue in it.pages
        ]

    @cached_property
    def _affordable(self) -> list[_Passage]:
        """The pages, or as many as `transcript_pages` allows, evenly spaced."""
        pages, limit = self._pages, self._context.settings.transcript_pages
        if len(pages) <= limit:
            return pages
        self._context.trace.warn(
            f"only {limit} of the transcript's {len(pages):,} pages were read, evenly spaced; "
            "for more, raise long_video.transcript_pages"
        )
        return [pages[round(place)] for place in np.linspace(0, len(pages) - 1, limit)]

    def _moment(self, passage: _Passage) -> Moment:
        start_s, end_s, text = passage.cue
        moment = self._context.stretch(passage.recording, start_s, end_s, f"says {quoted(text)}")
        return replace(moment, odds=_COVERAGE_LOG_ODDS * passage.coverage, is_heard=True)

    def _shown(self, read: Sequence[_Passage]) -> list[Part]:
        parts: list[Part] = []
        for recording, (start_s, _, text), _ in read:
            parts += self._context.heading(recording)
            parts.append(f"\nTranscript from {clock(start_s)}: {quoted(text)}")
        return parts

    async def _likeliest(self, texts: Sequence[_Passage]) -> _Passage:
        if len(texts) == 1:
            return texts[0]
        odds = await self._each(
            texts, lambda text: relevance(self._context, "caption", self._shown([text]))
        )
        return texts[max(range(len(odds)), key=lambda number: odds[number] or -math.inf)]

    async def _each(
        self, pages: Sequence[_Passage], read: Callable[[_Passage], Coroutine[Any, Any, T]]
    ) -> list[T]:
        """Past the deadline, only the first of them."""
        results: list[T] = []
        for start in range(0, len(pages), _WAVE):
            results += await together(map(read, pages[start : start + _WAVE]))
            if self._context.is_late:
                break
        return results

    async def _note(self, page: _Passage) -> Cue:
        notes = await self._analyse(self._shown([page]))
        text = _listed(notes) or page.cue.text
        return page.cue._replace(text=f"[{clock(page.cue.start_s)}] {clipped(text, _NOTE_BYTES)}")

    async def _analyse(self, parts: Sequence[Part]) -> dict[str, str]:
        """Three branches on one reading. A name that the text does not have is dropped."""
        context = self._context
        tone = context.prompt(parts, prompts.SENTIMENT)
        topic, names, tones = await at_once(
            context.remark("caption", parts, prompts.TOPIC, prompts.TOPIC_START),
            context.remark("caption", parts, prompts.ENTITIES, prompts.ENTITIES_START),
            context.pick("caption", tone, prompts.SENTIMENTS),
        )
        said = set(words_of(" ".join(map(str, parts))))
        entities = (name.strip(' "') for name in re.split(r",|\band\b", names))
        notes = {
            "topic": topic,
            "entities": ", ".join(e for e in entities if (t := set(terms_of(e))) and t <= said),
            "sentiment": prompts.SENTIMENTS[tones.index(max(tones))] if tones else "",
        }
        return {name: note for name, note in notes.items() if note}


async def relevance(context: GuidedContext, role: Role, parts: Sequence[Part]) -> float | None:
    """The model's log odds that the words answer the question, or None if it gives no verdict."""
    prompt = context.prompt(parts, prompts.RELEVANCE.format(quoted(context.text)))
    beliefs = await context.pick(role, prompt, ["yes", "no"])
    return log_odds(beliefs[0]) if beliefs else None


def _listed(notes: dict[str, str]) -> str:
    return " ".join(f"{name.capitalize()}: {note}." for name, note in notes.items())
