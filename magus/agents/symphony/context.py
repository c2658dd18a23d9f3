"""What the agents of one question share, and what they hand each other."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from magus.agents import replies
from magus.agents.chapters import ChapterWriter
from magus.agents.policy import model_leads
from magus.agents.replies import first_line_of, quoted
from magus.agents.symphony.frame_budget import FrameBudget
from magus.pipeline.perception import Perception
from magus.pipeline.question import Question
from magus.pipeline.recording import InputRecording
from magus.pipeline.trace import RequestTrace
from magus.profile import LongVideoSettings, Role, SearchSettings
from magus.result import Evidence
from magus_runtime.index.indexer import Indexer
from magus_runtime.llm.client import RemoteError
from magus_runtime.llm.local import ModelSession
from magus_runtime.llm.messages import Message, Part, Prompt
from magus_runtime.media.clips import clock_range

_REMARK_TOKENS = 20
_SPARE_CALLS = 8


class Span(NamedTuple):
    recording: InputRecording
    start_s: float
    end_s: float


@dataclass(frozen=True, eq=False)
class Moment:
    recording: InputRecording
    start_s: float
    end_s: float
    times_s: Sequence[float]  # of frames to see; any first few of them are a good pick
    why: str
    subject: str = ""  # what it is held to show, which the critic checks
    odds: float = 0.0  # what retrieval thinks of that, as log odds
    similarity: float = 0.0  # of its best frame to the subject
    anchor: "Moment | None" = None  # the scene that it was picked for following or preceding
    repeats: Sequence["Moment"] = ()  # other ranges that match as well
    is_heard: bool = False  # found by its words
    box: list[float] | None = None  # of its frames, where the answer was read

    @property
    def range(self) -> str:
        return " to ".join(clock_range(self.start_s, self.end_s))

    def shared_s(self, other: "Moment | Span") -> float:
        """Negative if there is a gap between them."""
        if self.recording is not other.recording:
            return -np.inf
        return min(self.end_s, other.end_s) - max(self.start_s, other.start_s)

    def has_frame_of(self, other: "Moment") -> bool:
        is_inside = (self.start_s <= time_s < self.end_s for time_s in other.times_s)
        return self.recording is other.recording and any(is_inside)

    def evidence(self, score: float) -> Evidence:
        return Evidence(
            self.recording.name, self.start_s, self.end_s, score, self.why, box=self.box
        )


@dataclass
class QuestionContext:
    model: ModelSession
    perception: Perception
    trace: RequestTrace
    search: SearchSettings
    settings: LongVideoSettings
    text: str
    choices: Sequence[str] | None
    answers: Sequence[str]  # those, or yes and no; none if the question is open
    history: Sequence[Message]
    short_media: Sequence[Part]  # the request's short files
    recordings: Sequence[InputRecording]
    indexer: Indexer
    chapter_writer: ChapterWriter
    frame_budget: FrameBudget
    expires_at: float | None

    @property
    def is_late(self) -> bool:
        return self.expires_at is not None and asyncio.get_running_loop().time() >= self.expires_at

    @cached_property
    def question(self) -> Question:
        return Question.parse(self.text, self.answers, infers_yes_no=False)

    @property
    def options(self) -> dict[str, str]:
        return self.question.options

    def has(self, agent: Role) -> bool:
        return agent in self.settings.agents

    def leads(self, role: Role) -> bool:
        return model_leads(self.model.model, self.search, role)

    def calls_to_spare(self, role: Role) -> float:
        """For one tool, so that a look, the answer and the critic can still be paid for."""
        is_remote = role in self.model.model.remotes
        return self.model.usage.remote_calls_left - _SPARE_CALLS if is_remote else np.inf

    def place_of(self, moment: Moment) -> tuple[int, float]:
        """Files follow one another in the order given."""
        return self.recordings.index(moment.recording), moment.start_s

    def stretch(
        self, recording: InputRecording, start_s: float, end_s: float, why: str, count: int = 0
    ) -> Moment:
        """With evenly spaced frames, by default those of one look."""
        count = count or self.settings.look_frames
        places = sorted((np.arange(count) + 0.5) / count, key=lambda place: abs(place - 0.5))
        times_s = [round(start_s + float(place) * (end_s - start_s), 3) for place in places]
        return Moment(recording, start_s, end_s, times_s, why)

    async def show_each(self, moments: Sequence[Moment], count: int) -> list[list[Part]]:
        """Up to `count` frames of each, as far as the budget goes."""
        count = min(count, self.frame_budget.max_per_call)
        picks = [
            self.frame_budget.afford((m.recording, t) for t in m.times_s[:count]) for m in moments
        ]
        shown = await self.frame_budget.show([frame for frames in picks for frame in frames])
        return [
            self.heading(moment.recording) * bool(frames)
            + [part for frame in sorted(frames, key=lambda f: f[1]) for part in shown[frame]]
            for moment, frames in zip(moments, picks, strict=True)
        ]

    def heading(self, recording: InputRecording) -> list[Part]:
        return [f"\nIn {quoted(Path(recording.path).name)}:"] if len(self.recordings) > 1 else []

    def prompt(self, parts: Sequence[Part], *lines: str, start: str = "") -> Prompt:
        return Prompt([Message("user", [*parts, *(f"\n{line}" for line in lines if line)])], start)

    def note_failure(self, error: Exception) -> None:
        self.trace.warn(f"a call failed, and the search went on without it: {error}")

    async def pick(
        self, role: Role, prompt: Prompt, options: Sequence[str]
    ) -> Sequence[float] | None:
        """Each option's probability, or None if there is no verdict."""
        try:
            return await replies.pick(self.model.client(role), prompt, options)
        except RemoteError as error:
            self.note_failure(error)
            return None

    async def say(self, role: Role, prompt: Prompt, max_tokens: int, until: str) -> str:
        """One line, or nothing."""
        try:
            reply = await replies.say(self.model.client(role), prompt, max_tokens, until)
        except RemoteError as error:
            self.note_failure(error)
            return ""
        return first_line_of(reply.text)

    async def remark(self, role: Role, parts: Sequence[Part], question: str, start: str) -> str:
        """The rest of a short sentence, or nothing."""
        prompt = self.prompt(parts, question, start=f" {start}")
        return (await self.say(role, prompt, _REMARK_TOKENS, ".\n")).strip(" .:")
