"""The Perceiver, the Planner and the Reflector of the paper, for a model that can write a plan.

Most requests want only words. One closed question finds those, and generates no token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from magus.agents.cognition import prompts
from magus.agents.cognition.conversation import prompt_about
from magus.agents.cognition.guided.chapter_hints import wants_chapters
from magus.agents.cognition.guided.planner import guided_plan, perceive
from magus.agents.cognition.plan import Plan, plain_plan, richest
from magus.agents.policy import model_leads
from magus.agents.replies import clipped, is_meant, quoted, quoted_whole, say
from magus.agents.structured import BadReplyError, ask_for, schema_of
from magus.pipeline.step_inputs import StepInputs
from magus.profile import SearchSettings
from magus.result import PlanStep
from magus_engines.errors import first_line
from magus_runtime.llm.client import ModelClient, PromptTooLongError, RemoteError
from magus_runtime.llm.local import ModelSession
from magus_runtime.llm.messages import Message, Prompt

Warn = Callable[[str], object]

FAILURES = (RemoteError, PromptTooLongError, BadReplyError)
_MEDIA_BELIEF = 0.2  # low, since the Planner can still decide on words alone
_INTENT_TOKENS, _STEP_TOKENS, _CRITIQUE_TOKENS = 160, 160, 320


class Step(BaseModel):
    output: Literal["text", "image", "video", "audio"]
    instruction: str
    uses: list[int]
    picture: int | None


class Draft(BaseModel):
    refused: list[Literal["image", "video", "audio"]]
    steps: list[Step]

    @property
    def is_plain(self) -> bool:
        return [step.output for step in self.steps] == ["text"]


class Critique(BaseModel):
    faults: list[str]


class Description(BaseModel):
    description: str


async def make_plan(
    session: ModelSession,
    text: str,
    kinds: Sequence[str],
    inputs: StepInputs,
    settings: SearchSettings,
    *,
    is_closed: bool,
    warn: Warn,
) -> Plan:
    """`kinds` are those of the request's files. A planner that fails leaves the plain plan."""
    try:
        if not model_leads(session.model, settings, "planner"):
            may_divide = _may_divide(inputs) and not is_closed
            if may_divide and await wants_chapters(session.client("planner"), text):
                return replace(plain_plan(text, kinds), wants_chapters=True)
            return await guided_plan(session, text, kinds, inputs, settings, is_closed, warn)
        if not is_closed:
            return await _Planning(session, text, kinds, inputs, settings, warn).run()
    except FAILURES as error:
        warn(f"planning failed, so the request is answered in words: {first_line(error)}")
    return plain_plan(text, kinds)


async def fill_in(model: ModelClient, step: PlanStep, answers: Sequence[str], warn: Warn) -> str:
    """What a generator is to make, now that the answers that its step uses are known."""

    def check(reply: Description) -> None:
        if not reply.description.strip():
            raise ValueError("the description is empty")

    task = prompts.FILLING_IN.format(
        modality=step.modality,
        instruction=quoted(step.instruction),
        results="\n".join(map(quoted_whole, answers)),
    )
    try:
        prompt = Prompt([Message("user", [task])])
        reply, _ = await ask_for(model, prompt, Description, _STEP_TOKENS, check)
    except FAILURES as error:
        warn(f"the {step.modality}'s description takes the answer as it is: {first_line(error)}")
        return clipped(" ".join([step.instruction, *answers]))
    return clipped(reply.description)


def _may_divide(inputs: StepInputs) -> bool:
    """Whether to look out for a wish for chapters. Symphony does, if it is sure to answer."""
    return bool(inputs.recordings) and not any(each.is_searched for each in inputs.recordings)


@dataclass
class _Planning:
    session: ModelSession
    text: str
    kinds: Sequence[str]
    inputs: StepInputs
    settings: SearchSettings
    warn: Warn

    def __post_init__(self) -> None:
        self._planner = self.session.client("planner")
        self._shows_media = bool(prompt_about("", self.inputs, "", shows_media=True).media)

    async def run(self) -> Plan:
        # The local model has to read the media anyway, while an endpoint would bill it twice.
        is_local = "planner" not in self.session.model.remotes
        may_divide = _may_divide(self.inputs)
        task = prompts.TRIAGE + prompts.TRIAGE_OF_CHAPTERS * may_divide
        prompt = prompt_about(self.text, self.inputs, task, shows_media=is_local)
        choice = await self._planner.choose(prompt, ["text", "media", *["chapters"] * may_divide])
        if not is_meant(choice):
            raise BadReplyError("the model did not say whether media is wanted")
        divides = may_divide and choice.probabilities[2] > max(choice.probabilities[:2])
        if divides or choice.probabilities[1] < _MEDIA_BELIEF:
            return replace(plain_plan(self.text, self.kinds), wants_chapters=divides)

        intent = await self._perceive()
        rules = prompts.RULES.format(
            max_steps=self.settings.max_plan_steps,
            files=self._files(),
            intent=quoted(intent or self.text),
        )
        draft = await self._reflect(rules, await self._propose(prompts.PLANNER.format(rules=rules)))
        for modality in draft.refused:
            self.warn(f"no {modality} was made, since the system message forbids it")
        plan = plain_plan(self.text, self.kinds) if draft.is_plain else self._plan_of(draft)
        return replace(plan, intent=intent or self.text)

    async def _perceive(self) -> str:
        perceiver, model = self.session.client("perceiver"), self.session.model
        try:
            if not model_leads(model, self.settings, "perceiver"):
                return await perceive(perceiver, self.text, self.inputs.parts)
            prompt = prompt_about(self.text, self.inputs, prompts.PERCEIVER, shows_media=True)
            reply = await say(perceiver, prompt, _INTENT_TOKENS)
        except RemoteError as error:
            self.warn(f"the plan was made without the Perceiver: {first_line(error)}")
            return ""
        return clipped(reply.text)

    async def _propose(self, task: str) -> Draft:
        """An endpoint may take only text, though its profile does not say so."""
        try:
            return await self._write(task)
        except (RemoteError, PromptTooLongError) as error:
            if not self._shows_media:
                raise
            self._shows_media = False
            draft = await self._write(task)
            self.warn(f"the Planner did not see the media: {first_line(error)}")
            return draft

    async def _write(self, task: str) -> Draft:
        schema, max_steps = schema_of(Draft), self.settings.max_plan_steps
        schema["properties"]["steps"] |= {"minItems": 1, "maxItems": max_steps}
        prompt, max_tokens = self._prompt(task), _STEP_TOKENS * (1 + max_steps)
        return (await ask_for(self._planner, prompt, Draft, max_tokens, self._check, schema)).value

    async def _reflect(self, rules: str, draft: Draft) -> Draft:
        try:
            for _ in range(self.settings.plan_revisions):
                if draft.is_plain:
                    break
                plan = draft.model_dump_json()
                prompt = self._prompt(prompts.REFLECTOR.format(rules=rules, plan=plan))
                critique, _ = await ask_for(self._planner, prompt, Critique, _CRITIQUE_TOKENS)
                if not (faults := " ".join(quoted(f) for f in critique.faults if f.strip())):
                    break
                revision = prompts.REVISION.format(plan=plan, faults=faults)
                revised = await self._write(prompts.PLANNER.format(rules=rules) + revision)
                if revised == draft:
                    break
                draft = revised
        except FAILURES as error:
            self.warn(f"the plan could not be revised: {first_line(error)}")
        return draft

    def _check(self, draft: Draft) -> None:
        if not 1 <= len(draft.steps) <= self.settings.max_plan_steps:
            raise ValueError(f"a plan has 1 to {self.settings.max_plan_steps} steps")
        images = [number for number, kind in enumerate(self.kinds, 1) if kind == "image"]
        for number, step in enumerate(draft.steps, 1):
            if not step.instruction.strip():
                raise ValueError(f"step {number} has no instruction")
            if step.output in draft.refused:
                raise ValueError(f"step {number} makes {step.output}, which is refused")
            if not all(1 <= used < number for used in step.uses):
                raise ValueError(f"step {number} can use only earlier steps, numbered from 1")
            if step.output in ("image", "video"):
                if step.picture not in (None, *images):
                    raise ValueError(f"the `picture` of step {number} is none of the given images")
                if sum(draft.steps[used - 1].output == "image" for used in set(step.uses)) > 1:
                    raise ValueError(f"step {number} can start from only one image")

    def _plan_of(self, draft: Draft) -> Plan:
        steps: list[PlanStep] = []
        for step in draft.steps:
            uses, instruction = sorted({used - 1 for used in step.uses}), step.instruction.strip()
            if step.output == "text":
                seen = richest([*self.kinds, *(draft.steps[used].output for used in uses)])
                steps.append(PlanStep("understand", seen, instruction, uses))
            else:
                steps.append(PlanStep("generate", step.output, clipped(instruction), uses))
        paths = dict(enumerate(self.inputs.paths, 1))
        pictures = {index: paths.get(step.picture or 0) for index, step in enumerate(draft.steps)}
        return Plan(self.text, steps, pictures, is_reworded=True)

    def _files(self) -> str:
        long = {Path(recording.path) for recording in self.inputs.recordings if recording.is_long}
        notes = {
            number: " (long: only a text step can see or hear it)"
            for number, path in enumerate(self.inputs.paths, 1)
            if path in long
        }
        listed = (f"{n}: {kind}{notes.get(n, '')}" for n, kind in enumerate(self.kinds, 1))
        return ", ".join(listed) or "none"

    def _prompt(self, task: str) -> Prompt:
        return prompt_about(self.text, self.inputs, task, self._shows_media)
