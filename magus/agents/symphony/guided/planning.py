"""The Planning agent: the action loop over Grounding, Visual Perception and Caption."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import NamedTuple

from magus.agents.replies import labelled, labelling
from magus.agents.symphony.caption import transcript_of
from magus.agents.symphony.chapters import chapters_of
from magus.agents.symphony.context import Moment
from magus.agents.symphony.guided import prompts, showings, timeline, visual_perception
from magus.agents.symphony.guided.action_priors import ActionPriors, action_priors
from magus.agents.symphony.guided.caption import SAID_COVERAGE, Caption
from magus.agents.symphony.guided.context import Finding, GuidedContext
from magus.agents.symphony.guided.grounding import Grounding
from magus.agents.symphony.guided.question_form import counts_slides
from magus.agents.symphony.guided.reflection import Verdict, reflect
from magus.agents.symphony.guided.slides import count_slides
from magus.agents.symphony.retrieval import Retrieval, scenes_of
from magus.pipeline.step_inputs import SearchResult
from magus.result import Evidence, Node
from magus_runtime.concurrency import at_once, in_thread
from magus_runtime.llm.client import RemoteError

# Each action as the history has it.
_DONE = {
    "search": "searched",
    "look": "looked",
    "compare": "compared",
    "overview": "skimmed",
    "listen": "listened",
    "answer": "doubted",
}
_MAX_REPEATS = 4
_PRESUPPOSED_SUPPORT = 0.07  # choices take their subject for granted, so "absent" needs more


class _Proposal(NamedTuple):
    actions: list[str]
    finding: Finding
    verdict: Verdict

    @property
    def score(self) -> float:
        confidence = self.finding.confidence
        return self.verdict.support if confidence is None else confidence

    @property
    def rank(self) -> tuple[bool, bool, float]:
        """Among mere guesses the first is the best, since retrieval ranked it so."""
        _, critique, absence = self.verdict
        return not critique, not absence, 0 if absence else self.verdict.support * self.score


class Planning:
    def __init__(
        self, context: GuidedContext, retrieval: Retrieval, earlier: Sequence[Node] = ()
    ) -> None:
        """`earlier` are the nodes of a search that this one follows."""
        self._context, self._earlier = context, earlier
        self._grounding, self._caption = Grounding(context, retrieval), Caption(context)
        self._first: ActionPriors = {}
        self._later: ActionPriors = {}
        self._history: list[str] = []
        self._leads: list[Moment] = []  # found and not yet looked at, the best first
        self._finding: Finding | None = None  # the newest, until it is proposed
        self._proposals: list[_Proposal] = []

    async def run(self) -> SearchResult:
        """One answer is always finished and judged, even past a limit or the deadline."""
        context = self._context
        coverage = await in_thread(self._caption.coverage)
        is_on_a_slide = not self._computed and await self._grounding.read_slides(coverage)
        self._first, self._later = action_priors(context, coverage >= SAID_COVERAGE, is_on_a_slide)
        stop = await self._round()
        try:
            async with asyncio.timeout_at(context.expires_at) as deadline:
                while stop is None:
                    stop = await self._round()
        except TimeoutError:
            if not deadline.expired():
                raise
            stop = "deadline"
        except RemoteError as error:
            context.trace.warn(f"the search ended early: {error}")
            stop = "failed"
        return self._conclude(stop)

    async def _round(self) -> str | None:
        """Acts until there is an answer for the critic. Gives any reason to stop."""
        context, first = self._context, len(self._history)
        while (action := await self._next_action()) not in ("answer", None):
            with context.trace.timing(f"long video: {action}"):
                await self._act(action)
            self._history.append(action)
        if (finding := self._finding) is None:
            return self._limit or "exhausted"

        with context.trace.timing("long video: reflection"):
            verdict = await reflect(context, finding)
        self._proposals.append(_Proposal(self._history[first:], finding, verdict))
        index = len(self._proposals) - 1
        context.trace.announce(
            "node", {"id": len(self._earlier) + index} | asdict(self._node(index))
        )
        self._finding, self._leads = None, [lead for lead in self._leads if not lead.is_heard]
        if verdict.critique is None:
            passed = "accepted" if context.has("reflection") else "unjudged"
            return "deadline" if context.is_late else passed
        stop = self._limit
        self._history.append("answer")
        return stop or ("doubted" if len(self._proposals) > context.settings.reflections else None)

    @property
    def _limit(self) -> str | None:
        num_actions = len(self._history) - self._history.count("answer")
        if self._context.is_late:
            return "deadline"
        return "limit" if num_actions >= self._context.settings.max_actions else None

    def _offered(self) -> list[str]:
        context, history = self._context, self._history
        if self._limit and (self._finding or self._proposals):
            return ["answer"]
        last = history[-1] if history else None
        has_frames = any(r.frames for r in context.recordings) and context.frame_budget.num_left > 0
        can_see = has_frames and context.can_see
        if self._finding and self._finding.supports is not None:
            return ["answer"]
        if not history and (computed := self._computed):
            return [computed]
        is_first = set(history) <= {"list", "slides"}
        if last == "search" and self._leads:
            return ["look"]
        is_new = not self._finding  # no answer waits for the critic
        can_ground = context.has("grounding")
        offers = {
            "answer": not is_new,
            "look": bool(self._leads) and can_see and last != "look",
            "search": is_new and can_ground and self._grounding.can_search,
            "listen": is_new and self._caption.has_words and "listen" not in history,
            "compare": is_first and can_ground and can_see,
            "overview": is_first or not (self._finding or self._proposals or self._leads),
        }
        if last in ("compare", "overview"):
            return ["answer"] if self._finding else ["overview"]
        if {"compare", "overview"} & set(history) and max(self._first.values()) > 0:
            offers["search"] = False  # the question is not about one scene
        return [action for action, is_offered in offers.items() if is_offered]

    @property
    def _computed(self) -> str | None:
        """The action whose answer comes straight from the index, if there is one."""
        context, form = self._context, self._context.form
        if context.options:
            return None
        if context.want == "words":
            return "quote"
        if context.want == "chapters":
            return "chapters"
        if context.want == "number" and counts_slides(context.text):
            return "slides"
        is_heard = form.is_of_speech or (form.summarises and self._caption.has_words)
        is_of_a_range = (
            context.window and form.is_broad and not (is_heard or context.wants_showings)
        )
        has_scenes = sum(len(scenes_of(span)) for span in context.spans) > 1
        is_wanted = context.want == "list" or is_of_a_range
        return "list" if is_wanted and has_scenes and context.has("perception") else None

    async def _next_action(self) -> str | None:
        offered = self._offered()
        if len(offered) < 2:
            return next(iter(offered), None)
        done = [_DONE[action] for action in self._history if action in _DONE]
        examples = [(_state(q, steps), action) for q, steps, action in prompts.PLANNER_EXAMPLES]
        prompt = labelling(prompts.PLANNER, labelled(examples), _state(self._context.text, done))
        with self._context.trace.timing("long video: planning"):
            beliefs = await self._context.pick("planning", prompt, offered)
        beliefs = beliefs or [1.0] * len(offered)
        priors = self._later if done else self._first
        odds = [
            math.log(p + 1e-4) + priors.get(a, 0) for p, a in zip(beliefs, offered, strict=True)
        ]
        return offered[odds.index(max(odds))]

    async def _act(self, action: str) -> None:
        context, grounding, finding = self._context, self._grounding, None
        if action == "search":
            doubted = [moment for p in self._proposals for moment in p.finding.moments]
            self._leads = await grounding.search(doubted)
        elif action == "look":
            finding = await self._look(self._leads.pop(0))
        elif action == "quote":
            text, moments = await in_thread(transcript_of, context, context.spans)
            text = text or "There is no speech, and there are no subtitles."
            finding = Finding(text, 1.0, moments, [], supports=[1.0] * len(moments))
        elif action == "chapters":
            text, moments = await chapters_of(context, context.spans)
            finding = Finding(text, 1.0, moments, [], supports=[1.0] * len(moments))
        elif action == "slides":
            if not (finding := await count_slides(context)):
                context.want = "thing"  # they may be a playground's
        elif action == "list":
            finding = await timeline.list_scenes(context)
        elif action == "compare":
            if moments := await grounding.locate_each():
                finding = await visual_perception.compare(context, moments)
        elif action == "listen":
            finding = await self._caption.listen()
            self._leads[:0] = [m for m in finding.moments[:1] if m.is_heard and m.recording.frames]
        else:
            (seen, frames), (heard, words, notes) = await at_once(
                visual_perception.survey(context), self._caption.digest()
            )
            parts = [*frames, *words]
            answer = await context.answer("perception" if frames else "caption", parts)
            finding = Finding(*answer, seen + heard, parts, notes)
        if finding:
            self._finding = replace(finding, notes=grounding.notes | finding.notes)
            grounding.notes = {}

    async def _look(self, lead: Moment) -> Finding:
        context, place = self._context, self._context.form.showing
        if context.wants_showings or place is not None:
            shown, belief = await self._grounding.showings(lead)
            if shown and context.wants_showings:
                return await showings.told(context, shown, belief)
            if shown and place is not None:
                lead = replace(shown.pop(place), repeats=shown)
        return await visual_perception.inspect(context, lead)

    def _node(self, index: int) -> Node:
        actions, finding, verdict = proposal = self._proposals[index]
        notes = finding.notes | {"evidence": ", ".join(moment.range for moment in finding.moments)}
        score = finding.confidence
        if self._context.has("reflection"):
            notes["reflection"], score = verdict.critique or "credible", proposal.score
        score = score if self._context.is_scored else None
        id_, thoughts = len(self._earlier) + index, self._context.thoughts.get(finding.text, "")
        return Node(0, actions, id_ - 1 if id_ else None, score, finding.text, notes, thoughts)

    def _conclude(self, stop: str) -> SearchResult:
        context = self._context
        nodes = [*self._earlier, *map(self._node, range(len(self._proposals)))]
        best = max(self._proposals, key=lambda proposal: proposal.rank)
        index, (_, finding, verdict) = len(self._earlier) + self._proposals.index(best), best
        evidence = _evidence(finding, verdict)

        support = max(proposal.verdict.support for proposal in self._proposals)
        is_only_doubted = context.question.stem is not None and support > _PRESUPPOSED_SUPPORT
        if (absence := verdict.absence) and not (is_only_doubted or stop in ("deadline", "limit")):
            stop = "absent"
            means_no = context.is_yes_or_no and not context.form.is_negated
            if context.options:
                context.trace.warn(absence if means_no else f"{absence}; this is a guess")
            if means_no or not context.options:
                is_closed = context.wants_showings and showings.opens_closed(context.text)
                said = f"No, {absence}." if is_closed else f"{absence[0].upper()}{absence[1:]}."
                text = context.options.get("no") or said
                nodes.append(Node(0, ["answer"], len(nodes) - 1, 1 - support, text, {}))
                index, evidence = len(nodes) - 1, []
        elif verdict.critique:
            context.trace.warn(f"this is the best answer found, but {verdict.critique}")
        if stop == "limit":
            context.trace.warn("long_video.max_actions ended the search")
        return SearchResult(nodes, [[] for _ in nodes], index, stop, evidence)


def _state(question: str, done: Sequence[str]) -> str:
    return question if not done else f"{question} ({', '.join(done)})"


def _evidence(finding: Finding, verdict: Verdict) -> list[Evidence]:
    """What the critic saw, the best first, and then what only retrieval vouches for."""
    pairs = sorted(zip(verdict.supports, finding.moments, strict=True), key=lambda pair: -pair[0])
    others = [
        m for _, moment in pairs for m in (moment.anchor, *moment.repeats[:_MAX_REPEATS]) if m
    ]
    seen = [moment.evidence(support) for support, moment in pairs]
    return seen + [moment.evidence(verdict.support / 2) for moment in others]
