"""The Planning agent: Algorithm 1 of the Symphony paper. It sees every observation so far."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from magus.agents.replies import quoted
from magus.agents.structured import BadReplyError, Structured, ask_for, schema_of
from magus.agents.symphony import caption, chapters, prompts, visual_perception
from magus.agents.symphony.context import Moment, QuestionContext, Span
from magus.agents.symphony.grounding import ground
from magus.agents.symphony.observation import Observation, named
from magus.agents.symphony.reflection import Verdict, reflect
from magus.agents.symphony.retrieval import Retrieval
from magus.pipeline.recording import InputRecording
from magus.pipeline.step_inputs import SearchResult
from magus.result import Node
from magus_engines.errors import first_line
from magus_runtime.auxiliary import ocr
from magus_runtime.auxiliary.ocr import OcrError
from magus_runtime.concurrency import in_thread
from magus_runtime.llm.client import PromptTooLongError, RemoteError
from magus_runtime.llm.messages import Message, Prompt
from magus_runtime.media import Subtitles
from magus_runtime.media.clips import clock

Tool = Callable[[QuestionContext, str, Sequence[Span]], Awaitable[Observation]]

_TIME = re.compile(r"(\d{1,6}:){0,2}\d{1,6}(\.\d+)?")
_STEP_TOKENS = 400  # beside the answer's own
_RESULT_CHARS = (16_000, 3000, 600)  # of each observation; less is kept if the prompt is too long
_SPARE_CALLS = 4  # of the remote ones, for a tool, the answer and the critic
_UNJUDGED_SCORE = 0.5


class Range(BaseModel):
    recording: int = 1
    start: str
    end: str


class Step(BaseModel):
    reason: str
    tool: str
    query: str = ""
    ranges: list[Range] = []
    answer: str = ""
    absent: bool = False


class _Done(NamedTuple):
    tool: str
    call: str  # its arguments, as Planning is reminded of them
    observation: Observation


class _Proposal(NamedTuple):
    node: Node
    evidence: list[Moment]
    is_absent: bool
    verdict: Verdict | None


class Planning:
    def __init__(self, context: QuestionContext, retrieval: Retrieval) -> None:
        self._context, self._tools = context, _tools(context, retrieval)
        self._done: list[_Done] = []
        self._proposals: list[_Proposal] = []
        self._result_chars = list(_RESULT_CHARS)
        self._raw_transcript = ""

    async def run(self) -> SearchResult:
        """One answer is always finished, even past a limit or the deadline."""
        context = self._context
        if not context.has("caption"):
            self._raw_transcript = await in_thread(_raw_transcript, context)
        while True:
            try:
                stop = await self._round()
            except (RemoteError, BadReplyError, PromptTooLongError) as error:
                if not self._proposals:
                    raise
                context.trace.warn(f"the search ended early: {first_line(error)}")
                stop = "failed"
            if stop:
                return self._conclude(stop)

    async def _round(self) -> str | None:
        """Calls tools until there is an answer for the critic. Gives any reason to stop."""
        context, first = self._context, len(self._done)
        while True:
            limit = self._limit
            reply = await self._next_step(is_last=bool(limit))
            if (step := reply.value).tool not in self._tools:
                break
            await self._call(step)

        verdict, confidence = None, reply.confidence_of(step.answer)
        if step.tool == "transcript":
            text, evidence = await in_thread(caption.transcript_of, context, self._spans(step))
            text, confidence = text or "Nothing is said there.", 1.0
        elif step.tool == "chapters":
            with context.trace.timing("long video: chapters"):
                text, evidence = await chapters.chapters_of(context, self._spans(step))
            confidence = 1.0
        else:
            text = context.options.get(step.answer) or step.answer.strip()
            evidence = [self._explained(span) for span in self._spans(step) if step.ranges]
        is_judged = context.has("reflection") and step.tool == "answer" and not context.is_late
        if is_judged:
            with context.trace.timing("long video: reflection"):
                verdict = await reflect(context, self._state(), [*self._tools], text, evidence)

        done = self._done[first:]
        notes = {
            f"{first + n}. {d.tool}": f"{d.call}\n{d.observation.text}"
            for n, d in enumerate(done, 1)
        }
        if verdict:
            notes["reflection"] = "credible" if verdict.credible else verdict.critique
        index, actions = len(self._proposals), [*(d.tool for d in done), step.tool]
        parent, thoughts = index - 1 if index else None, reply.generation.thoughts
        node = Node(0, actions, parent, confidence, text, notes, thoughts)
        self._proposals.append(_Proposal(node, evidence, step.absent, verdict))
        context.trace.announce("node", {"id": index} | asdict(node))
        if not verdict or verdict.credible:
            return limit or ("absent" if step.absent else "accepted" if verdict else "unjudged")
        veto = Observation(f"The critic rejected this answer: {quoted(verdict.critique)}")
        self._done.append(_Done("answer", quoted(text), veto))
        return self._limit or ("doubted" if index >= context.settings.reflections else None)

    @property
    def _num_left(self) -> int:
        return self._context.settings.max_actions - sum(d.tool != "answer" for d in self._done)

    @property
    def _limit(self) -> str | None:
        if self._context.is_late:
            return "deadline"
        is_spent = self._context.model.usage.remote_calls_left < _SPARE_CALLS
        is_spent &= "planning" in self._context.model.model.remotes
        return "limit" if self._num_left <= 0 or is_spent else None

    async def _next_step(self, is_last: bool) -> Structured[Step]:
        context, schema = self._context, schema_of(Step)
        can_quote = any(r.cues for r in context.recordings) and not context.options
        offered = [*self._tools] * (not is_last) + ["transcript"] * can_quote
        offered += ["chapters"] * (not context.options) + ["answer"]
        schema["properties"]["tool"]["enum"] = offered

        def check(step: Step) -> None:
            self._spans(step)
            if step.tool not in offered:
                raise ValueError(f"tool must be one of {offered}")
            if step.tool in ("ground", "scan", "inspect", "listen") and not step.query.strip():
                raise ValueError("query is empty")
            if step.tool == "answer" and not step.answer.strip():
                raise ValueError("answer is empty")
            if step.tool == "answer" and context.options and step.answer not in context.options:
                raise ValueError(f"answer must be one of {[*context.options]}")

        model, has_failed = context.model.client("planning"), False
        max_tokens = _STEP_TOKENS + context.search.answer_tokens
        while True:
            try:
                with context.trace.timing("long video: planning"):
                    prompt = self._prompt(offered, is_last)
                    return await ask_for(model, prompt, Step, max_tokens, check, schema)
            except PromptTooLongError:
                if len(self._result_chars) == 1:
                    raise
                del self._result_chars[0]
            except RemoteError as error:
                if has_failed:
                    raise
                context.note_failure(error)
                has_failed = True

    async def _call(self, step: Step) -> None:
        context, spans = self._context, self._spans(step)
        where = "; ".join(named(context, span) for span in spans) if step.ranges else "the whole"
        try:
            with context.trace.timing(f"long video: {step.tool}"):
                async with asyncio.timeout_at(context.expires_at if self._done else None):
                    observation = await self._tools[step.tool](context, step.query, spans)
        except TimeoutError:
            observation = Observation("The time ran out.")
        except (RemoteError, PromptTooLongError, OcrError) as error:
            context.note_failure(error)
            observation = Observation("The call failed, so nothing is known from it.")
        call = f"{quoted(step.query)} in {where}, because {quoted(step.reason)}"
        self._done.append(_Done(step.tool, call, observation))

    def _prompt(self, offered: Sequence[str], is_last: bool) -> Prompt:
        """All but its ending grows only at the end, so a step prefills just the last result."""
        context = self._context
        names = dict.fromkeys([*self._tools, *offered])
        tools = "\n".join(f"- {name}: {prompts.TOOLS[name]}" for name in names)
        tools = tools.format(max_frames=context.frame_budget.max_per_call)
        form = prompts.OPEN_ANSWER
        if context.options:
            form = prompts.CLOSED_ANSWER.format(", ".join(context.options))
        ending = prompts.NEXT_STEP.format(number=len(self._done) + 1, num_left=self._num_left)
        so_far = f"{prompts.PLANNING.format(tools=tools)}\n\n{self._state()}"
        rest = f"\n\n{form}\n\n{prompts.LAST_STEP if is_last else ending}"
        return Prompt([Message("user", [so_far, rest])], num_shared_parts=1)

    def _state(self) -> str:
        """In text alone, which is all that some reasoning models take."""
        context = self._context
        lines = [_described(n, recording) for n, recording in enumerate(context.recordings, 1)]
        if texts := [part for part in context.short_media if isinstance(part, str)]:
            lines.append(f"The user's other files say: {_whole(''.join(texts))}")
        if len(texts) < len(context.short_media):
            lines.append("The user also gave pictures, which ground and inspect see each time.")
        lines += [self._raw_transcript] * bool(self._raw_transcript)
        lines += [f"Earlier, the {m.role} said: {_whole(m.text)}" for m in context.history]
        lines.append(f"\nQuestion: {_whole(context.question.text)}")
        for number, (tool, call, (result, _)) in enumerate(self._done, 1):
            if len(result) > (max_chars := self._result_chars[0]):
                result = f"{result[:max_chars]} (cut short)"
            lines.append(f"\nStep {number}: {tool} {call}\n{result}")
        return "\n".join(lines)

    def _spans(self, step: Step) -> list[Span]:
        """Raises `ValueError`, in words for the model."""
        recordings, spans = self._context.recordings, []
        for range_ in step.ranges:
            if not 1 <= range_.recording <= len(recordings):
                raise ValueError(f"recording must be from 1 to {len(recordings)}")
            recording = recordings[range_.recording - 1]
            start_s, end_s = sorted(map(_seconds, (range_.start, range_.end)))
            if start_s >= (duration_s := recording.duration_s):
                raise ValueError(f"{range_.start} is past the end, {clock(duration_s)}")
            spans.append(Span(recording, start_s, min(max(end_s, start_s + 1), duration_s)))
        return spans or [Span(recording, 0, recording.duration_s) for recording in recordings]

    def _explained(self, span: Span) -> Moment:
        """With the reason of the observation that fits it best."""

        def fit(moment: Moment) -> float:
            union_s = max(moment.end_s, span.end_s) - min(moment.start_s, span.start_s)
            return moment.shared_s(span) / union_s

        seen = [moment for done in self._done for moment in done.observation.moments]
        if (best := max(seen, key=fit, default=None)) and fit(best) > 0:
            return replace(best, start_s=span.start_s, end_s=span.end_s)
        return Moment(*span, [], "named by the planning agent")

    def _conclude(self, stop: str) -> SearchResult:
        """The last answer is the best, since it knows all that the others did."""
        trace, (_, moments, is_absent, verdict) = self._context.trace, self._proposals[-1]
        if verdict and not verdict.credible:
            trace.warn(
                f"this is the best answer found, but the critic says {quoted(verdict.critique)}"
            )
        if is_absent and self._context.question.stem is not None:
            trace.warn("what the question is about was not found; this is a guess")
        if stop == "limit":
            key = "long_video.max_actions" if self._num_left <= 0 else "search.max_remote_calls"
            trace.warn(f"{key} ended the search")
        score = 1.0 if verdict and verdict.credible else _UNJUDGED_SCORE
        nodes, evidence = [p.node for p in self._proposals], [m.evidence(score) for m in moments]
        return SearchResult(nodes, [[] for _ in nodes], len(nodes) - 1, stop, evidence)


def _tools(context: QuestionContext, retrieval: Retrieval) -> dict[str, Tool]:
    """Those that these recordings and the profile's agents allow. `prompts.TOOLS` explains each."""
    tools: dict[str, Tool] = {}
    if any(recording.frames for recording in context.recordings):
        if context.has("grounding"):
            tools["ground"] = partial(ground, retrieval=retrieval)
            tools["scan"] = partial(ground, retrieval=retrieval, must_scan=True)
        if context.has("perception"):
            tools |= {"inspect": visual_perception.inspect, "scenes": visual_perception.list_scenes}
            tools |= {"read": visual_perception.read} if ocr.is_installed() else {}
    if context.has("caption") and any(recording.cues for recording in context.recordings):
        tools["listen"] = caption.listen
    if tools:
        tools["outline"] = chapters.outline
    return tools


def _described(number: int, recording: InputRecording) -> str:
    frames = f"{len(recording.frames.scenes)} scenes" if recording.frames else "no frames"
    words = "a transcript" if recording.cues else "no speech or subtitles"
    name, length = quoted(Path(recording.path).name), clock(recording.duration_s + 0.5)
    return f"Recording {number}: {name}, {length} long, with {frames} and {words}."


def _raw_transcript(context: QuestionContext) -> str:
    """Without the Caption agent: as much as fits."""
    parts = []
    for recording in (recording for recording in context.recordings if recording.cues):
        percept = context.perception.perceive(
            Subtitles(recording.cues), 2 * len(context.recordings)
        )
        context.trace.warn(*percept.warnings)
        parts += [*context.heading(recording), *percept.parts]
    return "".join(map(str, parts)).strip()


def _seconds(time: str) -> float:
    if not _TIME.fullmatch(time := time.strip()):
        raise ValueError(f"{time!r:.40} is no time; write MM:SS or H:MM:SS")
    return sum(float(part) * 60**power for power, part in enumerate(reversed(time.split(":"))))


def _whole(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
