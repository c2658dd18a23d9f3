"""The generation search of the MAGUS paper (section 3.2 and appendix 1).

The root is made from the extended prompt, and any other node from an expert's rewriting of its
parent's. So a node is its ordered list of actions, and nodes share nothing.
"""

from collections.abc import Coroutine, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from magus.agents.generation import prompt_writing
from magus.agents.generation.judging import judge
from magus.agents.generation.prompts import PromptExpert
from magus.agents.search import PendingNode, Scored, ScoredNode, StopSearch, search, seed_of
from magus.pipeline.media_generator import MediaGenerator
from magus.pipeline.request import Effort
from magus.pipeline.step_inputs import SearchResult
from magus.pipeline.trace import RequestTrace
from magus.profile import SearchSettings
from magus.result import Node
from magus_engines.errors import first_line
from magus_runtime.concurrency import together
from magus_runtime.llm.local import ModelSession
from magus_runtime.media import Picture
from magus_runtime.multimodal.processors.base import Source


class Goal(NamedTuple):
    modality: str
    description: str  # what the Judger compares each sample with
    reference: Picture | None
    max_samples: float
    effort: Effort = "searched"


class Sample(NamedTuple):
    prompt: str
    media: Source
    report: dict[str, str]  # empty if it could not be judged


class GenerationSearch:
    def __init__(
        self,
        model: ModelSession,
        generator: MediaGenerator,
        trace: RequestTrace,
        settings: SearchSettings,
        goal: Goal,
        experts: Sequence[PromptExpert],
    ) -> None:
        self._model, self._generator, self._trace = model, generator, trace
        self._settings, self._goal, self._experts = settings, goal, experts
        self._num_samples = 0
        self._rankings: dict[tuple[str, ...], list[int]] = {}  # by findings
        self.best_so_far: Scored[Sample] | None = None  # what an interrupted search leaves

    async def run(self, expires_at: float | None = None) -> SearchResult:
        settings, threshold = self._settings, self._settings.generation_threshold
        grown, best, stop = await search(
            self, len(self._experts), settings, threshold, expires_at, True, self._announce
        )
        nodes = list(map(self._node, grown))
        best_index = next(i for i, node in enumerate(grown) if node is best)
        stop = stop if best.content.report else "unjudged"
        return SearchResult(nodes, [[node.content.media] for node in grown], best_index, stop)

    def _node(self, grown: ScoredNode[Sample]) -> Node:
        prompt, _, report = grown.content
        actions = [self._experts[action].name for action in grown.actions]
        return Node(0, actions, grown.parent, grown.score if report else None, prompt, report)

    def _announce(self, id_: int, grown: ScoredNode[Sample]) -> None:
        self._trace.announce("node", {"id": id_} | asdict(self._node(grown)))

    async def grow(
        self, unscored: list[PendingNode[Sample]]
    ) -> list[Coroutine[Any, Any, Scored[Sample]]]:
        """Siblings wait for each other's prompts, to be denoised in one batch."""
        modality, is_root = self._goal.modality, not self._num_samples
        if not is_root:
            self._require_judged()
        self._num_samples += len(unscored)
        if self._num_samples > self._goal.max_samples:
            self._trace.warn(
                f"the search for a better {modality} would pass runtime.max_generation_s; "
                "this is the best found within it"
            )
            raise StopSearch("limit")
        paths = [[self._experts[action].name for action in pending.actions] for pending in unscored]
        seeds = [seed_of(self._settings, [modality, *path]) for path in paths]
        try:
            with self._trace.timing(f"{modality}: prompts"):
                prompts = await together(map(self._write_prompt, unscored))
            made = await self._generator.make(modality, prompts, seeds, self._goal.reference)
        except Exception as error:  # such as memory running out, which must not cost the root
            if is_root:
                raise
            self._trace.warn(f"the search for a better {modality} failed: {first_line(error)}")
            raise StopSearch("failed") from error
        self.best_so_far = self.best_so_far or Scored(Sample(prompts[0], made[0], {}), 0.0)
        return [self._judge(prompt, media) for prompt, media in zip(prompts, made, strict=True)]

    async def rank(self, node: Sample) -> list[int]:
        self._require_judged()
        if (findings := tuple(node.report.values())) not in self._rankings:
            with self._trace.timing(f"{self._goal.modality}: selecting"):
                selector = self._model.client("selector")
                self._rankings[findings] = await prompt_writing.rank(
                    selector, self._experts, self._goal.description, node.report
                )
        return self._rankings[findings]

    def _require_judged(self) -> None:
        if not (self.best_so_far and self.best_so_far.content.report):
            raise StopSearch("unjudged")

    async def _write_prompt(self, pending: PendingNode[Sample]) -> str:
        goal, max_tokens = self._goal, self._settings.rewrite_tokens
        if goal.effort == "given":
            return goal.description
        prompter = self._model.client("prompter")
        if (parent := pending.parent) is None:
            return await prompt_writing.extend(
                prompter, goal.modality, goal.description, max_tokens
            )
        expert = self._experts[pending.actions[-1]]
        return await prompt_writing.rewrite(
            prompter, expert, goal.description, parent.prompt, parent.report, max_tokens
        )

    async def _judge(self, prompt: str, media: Source) -> Scored[Sample]:
        modality, description, *_ = self._goal
        if self._goal.effort != "searched":
            return Scored(Sample(prompt, media, {}), 0.0)
        try:
            with self._trace.timing(f"{modality}: judging"):
                percept = await self._generator.perceive(media)
                if modality not in percept.kinds:
                    raise LookupError(" ".join(percept.warnings) or "nothing in it was perceived")
                tokens = self._settings.finding_tokens
                score, report = await judge(
                    self._model, modality, description, percept.parts, finding_tokens=tokens
                )
        except Exception as error:  # a sample that took minutes is worth having without a score
            self._trace.warn(f"the {modality} could not be judged: {first_line(error)}")
            return Scored(Sample(prompt, media, {}), 0.0)
        scored, best = Scored(Sample(prompt, media, report), score), self.best_so_far
        if not (best and best.content.report and best.score >= score):
            self.best_so_far = scored
        return scored
