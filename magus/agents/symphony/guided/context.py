"""A question as its words read, and how a small model is asked for the answer."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from magus.agents.choices import pool_beliefs, read_each
from magus.agents.search import sampling_of
from magus.agents.symphony.context import Moment, QuestionContext, Span
from magus.agents.symphony.guided import prompts, times
from magus.agents.symphony.guided.question_form import Form, form_of
from magus.pipeline.question import Question
from magus.profile import Role
from magus_runtime.llm.client import ModelClient, RemoteError
from magus_runtime.llm.messages import Message, Part, Prompt

# As `prompts.WANT` explains them. Each is one token.
Want = Literal["thing", "number", "times", "first", "last", "words", "sign", "list", "chapters"]

_INSTANT_S = 30


@dataclass(frozen=True)
class Finding:
    """An answer, and what it was read from."""

    text: str
    confidence: float | None  # None if it follows from times, and the model did not write it
    moments: Sequence[Moment]
    parts: Sequence[Part]
    notes: dict[str, str] = field(default_factory=dict)
    supports: Sequence[float] | None = None  # for each moment, if the critic has nothing to add


@dataclass
class GuidedContext(QuestionContext):
    form: Form
    want: Want = "thing"
    window: times.TimeWindow | None = None  # the times that the question names
    is_scored: bool = True  # until a remote model answers without probabilities
    thoughts: dict[str, str] = field(default_factory=dict)  # by the answer that they led to

    @cached_property
    def topic(self) -> str:
        """The question that names what this one is about."""
        earlier = [message.text for message in self.history if message.role == "user"]
        texts = (text for text in reversed([*earlier, self.text]) if text.strip())
        return next((text for text in texts if not form_of(text).points_back), self.text)

    @property
    def is_yes_or_no(self) -> bool:
        return "yes" in self.options

    @property
    def wants_showings(self) -> bool:
        return self.want in ("number", "times", "first", "last")

    @property
    def is_instant(self) -> bool:
        """Whether the question names a time so narrow that there is nothing to search."""
        is_short = all(end_s - start_s <= _INSTANT_S for _, start_s, end_s in self.spans)
        return self.window is not None and (self.window.slide_s is not None or is_short)

    @property
    def can_see(self) -> bool:
        return self.has("perception") or self.has("grounding")

    @property
    def spans(self) -> list[Span]:
        """The part of each recording that the question is about."""
        window = self.window or times.WHOLE
        parts = ((each, window.within(each.duration_s)) for each in self.recordings)
        return [Span(recording, *span_s) for recording, span_s in parts if span_s]

    async def answer_about(
        self, role: Role, moment: Moment, parts: Sequence[Part]
    ) -> tuple[str, float | None]:
        """The time that is asked for is put in the model's mouth, which would make one up."""
        # What is said may hold a date, and its range is in the evidence anyway.
        if self.options or moment.is_heard or not (self.form.asks_when or self.wants_showings):
            return await self.answer(role, parts, is_brief=moment.is_heard)
        opening = f"From {moment.range}."
        if self.wants_showings:
            return opening, None
        return await self.answer(role, parts, f"{opening} It")

    async def answer(
        self, role: Role, parts: Sequence[Part], opening: str = "", is_brief: bool = False
    ) -> tuple[str, float]:
        """With its confidence. An open answer goes on from `opening`. It gets a second try."""
        try:
            return await self._answer(role, parts, opening, is_brief)
        except RemoteError as error:
            self.note_failure(error)
            return await self._answer(role, parts, opening, is_brief)

    async def _answer(
        self, role: Role, parts: Sequence[Part], opening: str, is_brief: bool
    ) -> tuple[str, float]:
        model = self.model.client(role if self.has(role) else "planning")
        parts = [*self.short_media, *parts]
        if answers := list(self.options.values()):
            return self._scored(*await choose(model, parts, self.text, answers, self.history))
        search, start = self.search, opening and f" {opening}"
        asked = self.prompt(parts, self.text, prompts.BRIEFLY * is_brief).messages
        prompt = Prompt([*self.history, *asked], start)
        sampling = sampling_of(search, ["long video"])
        reply = await model.generate(prompt, search.answer_tokens, sampling=sampling)
        sentences = re.split(r"(?<=[.!?])(?=\s)", reply.text)
        # Frames that look alike can send a small model round in circles.
        fresh = [
            text for i, text in enumerate(sentences) if len(text) < 20 or text not in sentences[:i]
        ]
        if not reply.is_complete and len(fresh) < len(sentences):
            fresh.pop()
        elif not reply.is_complete:
            self.trace.is_cut_off = True
            self.trace.warn("an answer was cut off by search.answer_tokens")
        self.thoughts[answer := (opening + "".join(fresh)).strip()] = reply.thoughts
        return self._scored(answer, reply.confidence)

    def _scored(self, text: str, confidence: float | None) -> tuple[str, float]:
        """Even odds leave it to the critic."""
        self.is_scored &= confidence is not None
        return text, 0.5 if confidence is None else confidence


async def choose(
    model: ModelClient,
    parts: Sequence[Part],
    text: str,
    answers: Sequence[str],
    history: Sequence[Message] = (),
) -> tuple[str, float | None]:
    """Over several orders of the answers, since a model favours some letters."""

    def prompt_of(question: Question) -> Prompt:
        asked = Message("user", [*parts, f"\n{question.text}\n{question.answer_format}"])
        return Prompt([*history, asked], question.reply_start)

    readings, is_scored = await read_each(model, Question.parse(text, answers).orders(), prompt_of)
    answer, confidence = pool_beliefs(readings)
    return answer, confidence if is_scored else None
