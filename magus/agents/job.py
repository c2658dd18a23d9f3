"""One request from plan to reply: the paper's Cognition, then its Deliberation."""

import asyncio
import json
from dataclasses import asdict, dataclass, replace
from typing import Any

from magus.agents import cognition
from magus.agents.action_registry import ActionRegistry
from magus.agents.cognition import Plan
from magus.agents.deliberation import Deliberation, Delivery
from magus.agents.replies import quoted
from magus.agents.symphony import Symphony
from magus.pipeline import trace_page
from magus.pipeline.media_generator import MediaGenerator
from magus.pipeline.request import AskRequest, RequestHooks
from magus.pipeline.step_inputs import StepInputs
from magus.pipeline.trace import RequestTrace
from magus.profile import SearchSettings
from magus.result import Node, PlanStep, Result, Trace
from magus_runtime.llm.local import ModelSession
from magus_runtime.llm.messages import Message, Prompt

_AS_JSON = "\nYour answer was: {}\nGive it as JSON that fits this schema: {}"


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
    symphony: Symphony | None  # if it has a recording

    @property
    def settings(self) -> SearchSettings:
        return self.request.settings

    async def run(self) -> Result:
        self.trace.warn(*self.session.set_thinking(self.request.thinking_tokens))
        plan = await self._plan()
        self.trace.listener("plan", asdict(plan))
        deliveries = {} if self.settings.plan_only else await self._deliberate(plan)
        text, confidence = await self._reply(plan, deliveries)
        if self.request.schema is not None and not self.settings.plan_only:
            text = await self._as_json(text, self.request.schema)

        nodes, winners = list[Node](), list[int]()
        for step, (searched, *_) in deliveries.items():
            first = len(nodes)
            winners.append(first + searched.best)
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
            trace=Trace(plan.intent, nodes, stops, winners),
            usage=self.trace.usage(self.session),
            thoughts="\n\n".join(filter(None, (d.best.thoughts for d in deliveries.values()))),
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
                self.inputs,
                self.settings,
                is_closed=bool(choices),
                warn=self.trace.warn,
            )

    async def _deliberate(self, plan: Plan) -> dict[int, Delivery]:
        of_request = self.request, self.hooks, self.session, self.trace, self.inputs
        searchers = self.registry, self.generator, self.symphony
        return await Deliberation(plan, *of_request, *searchers).run()

    async def _reply(self, plan: Plan, deliveries: dict[int, Delivery]) -> tuple[str, float | None]:
        """The text, and the lowest score of the answers, or without an answer of the files."""
        answers = [delivery for delivery in deliveries.values() if not delivery.artifact]
        scores = [delivery.best.score for delivery in answers or deliveries.values()]
        confidence = min((score for score in scores if score is not None), default=None)
        threshold = self.settings.threshold
        if answers and confidence is not None and confidence < threshold:
            shown = max(0, min(confidence, threshold - 0.01))  # never rounded up to it
            self.trace.warn(
                f"the answer may be wrong: its confidence, {shown:.2f}, is below the "
                f"threshold of {threshold:g}"
            )
        is_closed = any(answer.is_closed for answer in answers)
        if is_closed or plan.is_plain or self.request.is_bare or not deliveries:
            return "\n\n".join(answer.text for answer in answers), confidence
        results = {step: delivery.text for step, delivery in deliveries.items()}
        with self.trace.timing("speaking"):
            text = await cognition.speak(
                self.session,
                self.request.text,
                self.inputs,
                self.settings,
                plan,
                results,
                self.trace.warn,
            )
        return text, confidence

    async def _as_json(self, answer: str, schema: dict[str, Any]) -> str:
        """The agents answer in words, so one more call gives their answer its form."""
        asked = _AS_JSON.format(quoted(answer), json.dumps(schema, ensure_ascii=False))
        message = Message("user", [*self.inputs.new_parts, self.request.text, asked])
        prompt, max_tokens = Prompt([*self.inputs.history, message]), self.settings.answer_tokens
        reply = await self.session.client("answer").generate(prompt, max_tokens, schema)
        self.trace.is_cut_off = not reply.is_complete
        return reply.text
