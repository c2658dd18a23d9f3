"""The paper's Deliberation: a search for each step of a plan."""

import asyncio
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

from magus.agents import cognition
from magus.agents.action_registry import ActionRegistry
from magus.agents.cognition import Plan
from magus.agents.generation.prompt_writing import describe_goal
from magus.agents.generation.search import GenerationSearch, Goal
from magus.agents.policy import model_leads
from magus.agents.reasoning.answering import AnswerAgent
from magus.agents.reasoning.default_search import DefaultSearch
from magus.agents.reasoning.expert_search import ExpertSearch
from magus.agents.replies import quoted, quoted_whole
from magus.agents.symphony import Symphony
from magus.pipeline.media_generator import MediaGenerator
from magus.pipeline.question import Question
from magus.pipeline.recording import InputRecording
from magus.pipeline.request import AskRequest, RequestHooks
from magus.pipeline.step_inputs import SearchResult, StepInputs
from magus.pipeline.trace import RequestTrace, current_step
from magus.profile import SearchSettings
from magus.result import Artifact, Evidence, Node
from magus_engines.errors import InputError, MagusError, first_line
from magus_runtime.concurrency import cancel_all, in_thread
from magus_runtime.llm.local import ModelSession
from magus_runtime.media import Picture
from magus_runtime.media.layout import Box

# What an answering step is told of the rest of its plan.
_WHOLE_REQUEST = "The user wrote: {}\nOthers see to the rest of that. Do only what is asked last.\n"
_ANSWERED = "The answer to {} was: {}\n"
_MADE = "This {} was made of {}:\n"
_NOT_MADE = "The {} for {} could not be made.\n"


class Delivery(NamedTuple):
    searched: SearchResult
    text: str  # the answer, or what the artifact was to be
    artifact: Artifact | None = None
    is_closed: bool = False

    @property
    def best(self) -> Node:
        return self.searched.nodes[self.searched.best]


@dataclass
class Deliberation:
    plan: Plan
    request: AskRequest
    hooks: RequestHooks
    session: ModelSession
    trace: RequestTrace
    inputs: StepInputs
    registry: ActionRegistry
    generator: MediaGenerator
    symphony: Symphony | None
    _deliveries: dict[int, Delivery] = field(default_factory=dict)
    _expires_at: float | None = None

    @property
    def settings(self) -> SearchSettings:
        return self.request.settings

    async def run(self) -> dict[int, Delivery]:
        """Runs each step as soon as those that it uses have ended. A step fails alone."""
        steps, deliveries = self.plan.steps, self._deliveries
        errors: dict[int, Exception] = {}
        max_samples: dict[int, float] = {}
        for index, step in enumerate(steps):  # first, so that no one waits to be asked
            if step.task == "generate":
                try:
                    self.request.outputs.require_folder()
                    max_samples[index] = await self.generator.admit(
                        step.modality, self.hooks.confirm
                    )
                except Exception as error:
                    errors[index] = error

        if self.symphony and any(step.task == "understand" for step in steps):
            await self.symphony.index(self.inputs.recordings)
        if (deadline_s := self.settings.deadline) is not None:
            self._expires_at = asyncio.get_running_loop().time() + deadline_s - self.trace.elapsed_s

        async def carry_out(index: int) -> None:
            current_step.set(index)
            if awaited := [tasks[used] for used in steps[index].uses if used in tasks]:
                await asyncio.wait(awaited)
            missing = [used for used in steps[index].uses if used not in deliveries]
            try:
                for used in (used for used in missing if steps[used].task == "understand"):
                    raise MagusError(f"it needs the {self._name(used)}")
                deliveries[index] = await (
                    self._generate(index, max_samples[index])
                    if steps[index].task == "generate"
                    else self._understand(index)
                )
                for name in map(self._name, missing):
                    self.trace.warn(f"the {self._name(index)} was made without the {name}")
                for evidence in deliveries[index].searched.evidence:
                    self.trace.announce("evidence", asdict(evidence))
            except Exception as error:
                errors[index] = error

        tasks = {i: asyncio.create_task(carry_out(i)) for i in range(len(steps)) if i not in errors}
        try:
            await asyncio.gather(*tasks.values())
        finally:
            await cancel_all(tasks.values())

        for index, cause in sorted(errors.items()):
            is_answer = steps[index].task == "understand"
            if not deliveries or (is_answer and self.request.choices):
                if isinstance(cause, InputError) and not is_answer and self.settings.task == "auto":
                    raise type(cause)(f"{cause} (for text alone, use the task answer)") from cause
                raise cause
            self.trace.warn(f"the {self._name(index)} was skipped: {first_line(cause)}")
        return dict(sorted(deliveries.items()))

    def _name(self, index: int) -> str:
        outputs = self._outputs
        return outputs[index] + f" of step {index + 1}" * (outputs.count(outputs[index]) > 1)

    @property
    def _outputs(self) -> list[str]:
        return [step.modality if step.task == "generate" else "answer" for step in self.plan.steps]

    async def _inputs_of(self, index: int) -> StepInputs:
        """The request's, and then the results of the steps that it uses."""
        step, inputs, is_reworded = self.plan.steps[index], self.inputs, self.plan.is_reworded
        if index in self.plan.pictures:
            named = self.plan.pictures[index]
            texts = [caption for path, caption in inputs.captions.items() if path == named]
            inputs = replace(inputs, picture=named, texts=texts or inputs.texts)
        is_answer = step.task == "understand"

        def told(line: str, *fields: str) -> StepInputs:
            return inputs.followed_by(StepInputs(parts=[line.format(*fields)] * is_answer))

        for used in step.uses:
            modality, wanted = self.plan.steps[used].modality, self.plan.steps[used].instruction
            if (delivery := self._deliveries.get(used)) is None:
                inputs = told(_NOT_MADE, modality, quoted(wanted))
                continue
            result = StepInputs(texts=[delivery.text])
            if not delivery.artifact:
                inputs = told(_ANSWERED, quoted(wanted), quoted_whole(delivery.text))
            else:
                (media,) = delivery.searched.media[delivery.searched.best]
                result = replace(result, picture=media if isinstance(media, Picture) else None)
                if is_reworded:
                    inputs = told(_MADE, modality, quoted(delivery.text))
                if is_answer or not is_reworded:
                    seen = await self.generator.perceive(media, len(inputs.paths) + len(step.uses))
                    result = replace(result, kinds=seen.kinds, parts=seen.parts)
            inputs = inputs.followed_by(result)
        return told(_WHOLE_REQUEST, quoted_whole(self.request.text)) if is_reworded else inputs

    async def _understand(self, index: int) -> Delivery:
        request, text = self.request, self.plan.steps[index].instruction
        wants_prose = request.is_conversation or self.plan.is_reworded
        question = Question.parse(
            text, request.choices, bool(self.inputs.paths) and not wants_prose
        )
        inputs = await self._inputs_of(index)
        if self.symphony and self.plan.wants_chapters:
            searched = await self.symphony.chapters(self.session, self.settings, inputs.recordings)
            return Delivery(searched, searched.nodes[searched.best].text)
        inputs = await self._glancing_at(inputs, [r for r in inputs.recordings if not r.is_indexed])
        if self.symphony and any(recording.is_indexed for recording in inputs.recordings):
            answers = list(question.options.values())
            searched = await self.symphony.answer(
                self.session,
                self.settings,
                text,
                request.choices,
                answers,
                inputs,
                self._expires_at,
            )
        else:
            searched = await self._reason(question, inputs)
        is_closed = bool(question.options) and not self.plan.is_reworded
        return Delivery(searched, searched.nodes[searched.best].text, is_closed=is_closed)

    async def _reason(self, question: Question, inputs: StepInputs) -> SearchResult:
        actions, warnings = self.registry.for_reasoning(inputs.kinds, self.settings)
        self.trace.warn(*warnings)
        agent = AnswerAgent(self.session, self.trace, self.settings, question, inputs)
        if self.registry.takes_advice(inputs.kinds, self.settings):
            searched = await ExpertSearch(agent, self.generator, actions).run(self._expires_at)
        else:
            streams = self.request.streams and self.request.schema is None and self.plan.is_plain
            search = DefaultSearch(agent, self.generator.perception)
            searched = await search.run(self._expires_at, streams)
        score = searched.nodes[searched.best].score or 0.0
        evidence = [
            Evidence(recording.name, 0.0, recording.duration_s, score, "taken as a whole")
            for recording in inputs.recordings
        ]
        pages = searched.evidence or [
            Evidence(page.file, 0.0, 0.0, score, "taken as a whole", page.number, [*Box()])
            for page in inputs.pages
            if page.lines is not None
        ]
        return searched._replace(evidence=[*pages, *evidence])

    async def _glancing_at(
        self, inputs: StepInputs, recordings: list[InputRecording]
    ) -> StepInputs:
        """With the long ones among these perceived as if they were short."""
        for recording in (recording for recording in recordings if recording.is_long):
            percept = await in_thread(
                recording.perceive, self.generator.perception, len(inputs.paths)
            )
            self.trace.backends |= percept.backends
            self.trace.warn_of(recording.path, percept.warnings)
            inputs = inputs.followed_by(StepInputs(kinds=percept.kinds, parts=percept.parts))
        return inputs

    async def _describe(self, index: int, inputs: StepInputs) -> str:
        """What a step's file is to be."""
        step = self.plan.steps[index]
        used = (self._deliveries[used] for used in step.uses if used in self._deliveries)
        answers = [delivery.text for delivery in used if not delivery.artifact]
        if self.request.is_bare or (self.plan.is_reworded and not answers):
            return step.instruction
        if not self.plan.is_reworded:
            inputs = await self._glancing_at(inputs, inputs.recordings)
        request, so_far = self.request.text, self._outputs[: index + 1]
        if len(set(so_far)) < len(so_far):  # the request has other subjects than this step's
            request = ". ".join(self.plan.steps[each].instruction for each in [*step.uses, index])
        with self.trace.timing(f"{step.modality}: prompts"):
            if self.plan.is_reworded:
                planner = self.session.client("planner")
                return await cognition.fill_in(planner, step, answers, self.trace.warn)
            return await describe_goal(
                self.session.client("prompter"),
                step.instruction,
                request,
                inputs.parts,
                inputs.texts,
                leads=model_leads(self.session.model, self.settings, "prompter"),
                warn=self.trace.warn,
            )

    async def _generate(self, index: int, max_samples: float) -> Delivery:
        modality, inputs = self.plan.steps[index].modality, await self._inputs_of(index)
        description = await self._describe(index, inputs)
        reference = None if modality == "audio" else await inputs.reference()
        goal = Goal(modality, description, reference, max_samples, self.request.effort)
        # Or "two pictures of a cat" would be the same picture twice.
        seed = self.settings.seed + self._outputs[:index].count(modality)
        settings = self.settings.replaced({"seed": seed})
        experts = self.registry.for_generation(modality, settings)
        search = GenerationSearch(self.session, self.generator, self.trace, settings, goal, experts)
        try:
            searched = await search.run(self._expires_at)
        except asyncio.CancelledError:
            if kept := search.best_so_far:
                self.hooks.on_saved(self.request.outputs.save(kept.content.media, description))
            raise
        best = searched.nodes[searched.best]
        path = self.request.outputs.save(searched.media[searched.best][0], description)
        self.hooks.on_saved(path)
        return Delivery(searched, description, Artifact(modality, str(path), best.text, best.score))
