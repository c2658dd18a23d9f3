"""One request from plan to reply: the paper's Cognition, then its Deliberation."""

import asyncio
import json
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from magus.agents import cognition
from magus.agents.action_registry import ActionRegistry
from magus.agents.cognition import Plan
from magus.agents.generation.prompt_writing import describe_goal
from magus.agents.generation.search import GenerationSearch, Goal
from magus.agents.reasoning.answering import AnswerAgent
from magus.agents.reasoning.default_search import DefaultSearch
from magus.agents.reasoning.expert_search import ExpertSearch
from magus.agents.replies import quoted
from magus.agents.symphony import Symphony
from magus.pipeline import trace_page
from magus.pipeline.media_generator import MediaGenerator
from magus.pipeline.question import Question
from magus.pipeline.recording import InputRecording
from magus.pipeline.request import AskRequest, RequestHooks
from magus.pipeline.step_inputs import SearchResult, StepInputs
from magus.pipeline.trace import RequestTrace, current_step
from magus.profile import SearchSettings
from magus.result import Artifact, Evidence, Node, PlanStep, Result, Trace
from magus_engines.errors import InputError, first_line
from magus_runtime.concurrency import cancel_all, in_thread
from magus_runtime.llm.local import ModelSession
from magus_runtime.llm.messages import Message, Prompt
from magus_runtime.media import Picture
from magus_runtime.media.layout import Box

_AS_JSON = "\nYour answer was: {}\nGive it as JSON that fits this schema: {}"


class _Delivery(NamedTuple):
    searched: SearchResult
    artifact: Artifact | None = None
    goal: str = ""  # what the artifact was to be

    @property
    def best(self) -> Node:
        return self.searched.nodes[self.searched.best]


@dataclass(frozen=True)
class Job:
    """A request whose files are read and whose model is loaded."""

    request: AskRequest
    hooks: RequestHooks
    session: ModelSession
    trace: RequestTrace
    inputs: StepInputs
    kinds: list[str]  # of its files
    registry: ActionRegistry
    generator: MediaGenerator
    symphony: Symphony | None  # if a recording is long

    @property
    def settings(self) -> SearchSettings:
        return self.request.settings

    async def run(self) -> Result:
        plan = await self._plan()
        self.trace.listener("plan", asdict(plan))
        deliveries = {} if self.settings.plan_only else await self._deliberate(plan.steps)
        text, confidence = await self._reply(plan, deliveries)
        if self.request.schema is not None and not self.settings.plan_only:
            text = await self._as_json(text, self.request.schema)

        nodes: list[Node] = []
        for step, (searched, _, _) in deliveries.items():
            first = len(nodes)
            for node in searched.nodes:
                parent = None if node.parent is None else first + node.parent
                nodes.append(replace(node, step=step, parent=parent))
        stops = [
            deliveries[step].searched.stop if step in deliveries else "skipped"
            for step in range(len(plan.steps))
        ]
        if "deadline" in stops:
            self.trace.warn("the deadline ended the search; this is the best found by then")
        result = Result(
            text=text,
            confidence=confidence,
            plan=plan.steps,
            artifacts=[d.artifact for d in deliveries.values() if d.artifact],
            evidence=[e for delivery in deliveries.values() for e in delivery.searched.evidence],
            warnings=self.trace.warnings,
            trace=Trace(plan.intent, nodes, stops),
            usage=self.trace.usage(self.session),
        )
        if path := self.request.outputs.trace:
            searches = {step: delivery.searched for step, delivery in deliveries.items()}
            try:
                page = await asyncio.to_thread(
                    trace_page.render, self.request.text, result, searches, self.trace, self.inputs
                )
                path.write_text(page, "utf-8")
            except OSError as error:  # no reason to lose the result
                result.warnings.append(f"cannot write the trace {path}: {error.strerror}")
        return result

    async def _plan(self) -> Plan:
        text, choices, kinds = self.request.text, self.request.choices, self.kinds
        if (task := self.settings.task) in ("answer", "long-video"):
            return cognition.plain_plan(text, kinds)
        if task != "auto":
            return Plan(text, [PlanStep("generate", task, text, [])])
        with self.trace.timing("planning"):
            return await cognition.make_plan(
                self.session,
                text,
                kinds,
                self.inputs.parts,
                is_closed=bool(choices),
                max_revisions=self.settings.plan_revisions,
                system=[message for message in self.inputs.history if message.role == "system"],
                warn=self.trace.warn,
            )

    async def _deliberate(self, steps: list[PlanStep]) -> dict[int, _Delivery]:
        """Runs each step as soon as those that it uses have ended. A step fails alone."""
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

        expires_at = None
        if (deadline_s := self.settings.deadline) is not None:
            expires_at = asyncio.get_running_loop().time() + deadline_s - self.trace.elapsed_s
        deliveries: dict[int, _Delivery] = {}
        streams = self.request.streams and self.request.schema is None and len(steps) == 1

        async def carry_out(index: int, step: PlanStep) -> None:
            current_step.set(index)
            if awaited := [tasks[used] for used in step.uses if used in tasks]:
                await asyncio.wait(awaited)
            try:
                used = [deliveries[i] for i in step.uses if i in deliveries]
                inputs = await self._inputs_with(used)
                deliveries[index] = await (
                    self._generate(step, inputs, max_samples[index], expires_at)
                    if step.task == "generate"
                    else self._understand(step, inputs, expires_at, streams)
                )
                for evidence in deliveries[index].searched.evidence:
                    self.trace.announce("evidence", asdict(evidence))
            except Exception as error:
                errors[index] = error

        tasks = {
            index: asyncio.create_task(carry_out(index, step))
            for index, step in enumerate(steps)
            if index not in errors
        }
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
            what = "answer" if is_answer else steps[index].modality
            self.trace.warn(f"the {what} was skipped: {first_line(cause)}")
        return dict(sorted(deliveries.items()))

    async def _inputs_with(self, used: list[_Delivery]) -> StepInputs:
        inputs = self.inputs
        for delivery in used:
            result = StepInputs(texts=[delivery.goal or delivery.best.text])
            if delivery.artifact:
                (media,) = delivery.searched.media[delivery.searched.best]
                percept = await self.generator.perceive(media, len(inputs.paths) + len(used))
                picture = media if isinstance(media, Picture) else None
                result = replace(result, kinds=percept.kinds, parts=percept.parts, picture=picture)
            inputs = inputs.followed_by(result)
        return inputs

    async def _understand(
        self, step: PlanStep, inputs: StepInputs, expires_at: float | None, streams: bool
    ) -> _Delivery:
        question = self._question(step.instruction)
        inputs = await self._glancing_at(inputs, [r for r in inputs.recordings if not r.is_indexed])
        if self.symphony and any(recording.is_indexed for recording in inputs.recordings):
            return _Delivery(
                await self.symphony.answer(
                    self.session,
                    self.settings,
                    step.instruction,
                    self.request.choices,
                    list(question.options.values()),
                    inputs,
                    expires_at,
                )
            )
        actions, warnings = self.registry.for_reasoning(inputs.kinds, self.settings)
        self.trace.warn(*warnings)
        agent = AnswerAgent(self.session, self.trace, self.settings, question, inputs)
        if self.registry.takes_advice(inputs.kinds, self.settings):
            searched = await ExpertSearch(agent, self.generator, actions).run(expires_at)
        else:
            search = DefaultSearch(agent, self.generator.perception)
            searched = await search.run(expires_at, streams)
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
        return _Delivery(searched._replace(evidence=[*pages, *evidence]))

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

    async def _generate(
        self, step: PlanStep, inputs: StepInputs, max_samples: float, expires_at: float | None
    ) -> _Delivery:
        modality, inputs = step.modality, await self._glancing_at(inputs, inputs.recordings)
        description = step.instruction
        if not self.request.is_bare:
            with self.trace.timing(f"{modality}: prompts"):
                description = await describe_goal(
                    self.session.client("prompter"),
                    step.instruction,
                    self.request.text,
                    inputs.parts,
                    inputs.texts,
                )
        reference = None if modality == "audio" else await inputs.reference()
        goal = Goal(modality, description, reference, max_samples, self.request.effort)
        experts = self.registry.for_generation(modality, self.settings)
        search = GenerationSearch(
            self.session, self.generator, self.trace, self.settings, goal, experts
        )
        try:
            searched = await search.run(expires_at)
        except asyncio.CancelledError:
            if kept := search.best_so_far:
                self.hooks.on_saved(self.request.outputs.save(kept.content.media, description))
            raise
        best = searched.nodes[searched.best]
        path = self.request.outputs.save(searched.media[searched.best][0], description)
        self.hooks.on_saved(path)
        artifact = Artifact(modality, str(path), best.text, best.score)
        return _Delivery(searched, artifact, description)

    async def _reply(
        self, plan: Plan, deliveries: dict[int, _Delivery]
    ) -> tuple[str, float | None]:
        """The text, and the answer's confidence, or without an answer the files' lowest score."""
        made = [delivery.artifact for delivery in deliveries.values() if delivery.artifact]
        scores = [artifact.score for artifact in made if artifact.score is not None]
        answer, confidence, is_closed = None, min(scores, default=None), False
        for step, delivery in deliveries.items():
            if not delivery.artifact:
                answer, confidence = delivery.best.text, delivery.best.score
                is_closed = bool(self._question(plan.steps[step].instruction).options)
                if confidence is not None and confidence < (threshold := self.settings.threshold):
                    shown = max(0, min(confidence, threshold - 0.01))  # never rounded up to it
                    self.trace.warn(
                        f"the answer may be wrong: its confidence, {shown:.2f}, is below the "
                        f"threshold of {threshold:g}"
                    )
        if is_closed or self.request.is_bare or not made:
            return answer or "", confidence
        with self.trace.timing("speaking"):
            goals = {d.artifact.modality: d.goal for d in deliveries.values() if d.artifact}
            speaker, max_tokens = self.session.client("speaker"), self.settings.advice_tokens
            text = await cognition.speak(speaker, answer, goals, max_tokens, self.trace.warn)
        return text, confidence

    async def _as_json(self, answer: str, schema: dict[str, Any]) -> str:
        """The agents answer in words, so one more call gives their answer its form."""
        asked = _AS_JSON.format(quoted(answer), json.dumps(schema, ensure_ascii=False))
        message = Message("user", [*self.inputs.new_parts, self.request.text, asked])
        prompt, max_tokens = Prompt([*self.inputs.history, message]), self.settings.answer_tokens
        reply = await self.session.client("answer").generate(prompt, max_tokens, schema)
        self.trace.is_cut_off = not reply.is_complete
        return reply.text

    def _question(self, text: str) -> Question:
        infers_yes_no = bool(self.inputs.paths) and not self.request.is_conversation
        return Question.parse(text, self.request.choices, infers_yes_no)
