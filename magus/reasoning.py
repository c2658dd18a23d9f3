"""The reasoning search of the MAGUS paper (section 3.2 and appendix 1).

The Answer agent makes the root. Any other node is the Summarizer's answer, given the advice of the
node's actions. Advice and the Selector's ranking depend only on the question and its media, so each
is made once a search. Under `expansion = "auto"`, a closed answer is reread instead.
"""

import asyncio
import inspect
from collections import Counter
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

from magus import rereading, roles
from magus.generation.prompting import imagine
from magus.journal import Journal
from magus.profile import SearchSettings
from magus.question import Question
from magus.result import Node
from magus.scene import Scene, Searched
from magus.search import Grown, Outcome, Scored, Sprout, StopSearch, search, seed_of
from magus.studio import Studio
from magus.tasks import cancel_all, together
from magus_engines.errors import InputError, first_line
from magus_runtime.calls import Generation
from magus_runtime.model import Request
from magus_runtime.player import NoChoiceError, PromptTooLongError, RemoteError, Role
from magus_runtime.processors.base import Source
from magus_runtime.prompt import Message, Part, Prompt

_REDRAW_STRENGTH = 0.3  # the visual augmenter is to clean the picture up, not to replace it


class Answer(NamedTuple):
    text: str
    is_complete: bool = True
    is_scored: bool = True  # a remote model may give no probabilities
    beliefs: rereading.Beliefs | None = None  # of a closed one


class Advice(NamedTuple):
    text: str  # an augmenter's is its generator's prompt
    parts: Sequence[Part] = ()  # its media as the model perceives it
    media: Sequence[Source] = ()


class _ActionFailed(Exception):
    def __init__(self, action: roles.Action, cause: Exception) -> None:
        super().__init__(f"{action.name} was left out: {first_line(cause)}")
        self.action = action


class Reasoning:
    def __init__(
        self,
        model: Request,
        studio: Studio,
        journal: Journal,
        settings: SearchSettings,
        question: Question,
        scene: Scene,
        actions: Sequence[roles.Action],
    ) -> None:
        self._model, self._studio, self._journal, self._settings = model, studio, journal, settings
        self._question, self._scene, self._actions = question, scene, list(actions)
        self._advice_tasks: dict[str, asyncio.Task[None]] = {}
        self._num_waiting = Counter[str]()
        self._advice: dict[str, Advice] = {}
        self._answers: dict[tuple[str, ...], Scored[Answer]] = {}
        self._ranking: list[int] | None = None

    async def run(self, expires_at: float | None = None) -> Searched:
        if self._rereads:
            return await self._reread(expires_at)
        grown, best, stop = await self._search(expires_at)
        if not best.content.is_complete:
            self._journal.is_cut_off = True
            self._journal.warn(
                "the answer was cut off by search.answer_tokens or by the context window"
            )
        nodes = list(map(self._node, grown))
        media = [[s for name in node.notes for s in self._advice[name].media] for node in nodes]
        return Searched(nodes, media, grown.index(best), stop)

    @property
    def _rereads(self) -> bool:
        """Not if the user has named, added or switched on any action."""
        are_stock_experts = all(
            isinstance(action, roles.Expert) and action.name in roles.ACTIONS
            for action in self._actions
        )
        is_auto = self._settings.expansion == "auto" and self._settings.actions is None
        return is_auto and are_stock_experts and bool(self._question.options)

    async def _reread(self, expires_at: float | None) -> Searched:
        """The pooled node includes the root's reading, so it wins even if it is less confident."""
        self._actions = []
        _, root, stop = await self._search(expires_at)
        nodes = [self._node(root)]
        if not root.content.is_scored:
            stop = "unjudged" if stop == "exhausted" else stop
        elif stop == "exhausted":
            try:
                async with asyncio.timeout_at(expires_at) as deadline:
                    await asyncio.sleep(0)  # a deadline that has passed fires before any work
                    answer, score, notes = await self._pool(root.content)
            except (PromptTooLongError, RemoteError) as error:
                self._journal.warn(f"the question was not reread: {first_line(error)}")
            except TimeoutError:
                if not deadline.expired():
                    raise
                stop = "deadline"
            else:
                nodes.append(Node(0, [rereading.NAME], 0, score, answer, notes))
                self._journal.announce("node", {"id": 1} | asdict(nodes[1]))
        return Searched(nodes, [[] for _ in nodes], len(nodes) - 1, stop)

    async def _pool(self, root: Answer) -> rereading.Pooled:
        scene, blind = self._scene, None
        with self._journal.timing("answer: rereading"):
            # Anything else that was perceived, or said before, would be taken out with the guess.
            if self._question.stem is not None and scene.kinds == {"image"} and not scene.history:
                (blank,) = (await self._studio.perceive(rereading.BLANK)).parts
                blanks = [part if isinstance(part, str) else blank for part in scene.parts]
                blind = partial(self._plain_prompt, seen=blanks)
            assert root.beliefs
            model = self._model.playing("answer")
            return await rereading.reread(
                model, self._question, root.beliefs, self._plain_prompt, blind
            )

    def _node(self, grown: Grown[Answer]) -> Node:
        names = [self._actions[action].name for action in sorted(grown.actions)]
        notes = {name: self._advice[name].text for name in names if name in self._advice}
        score = grown.score if grown.content.is_scored else None
        return Node(0, names, grown.parent, score, grown.content.text, notes)

    def _announce(self, id_: int, grown: Grown[Answer]) -> None:
        self._journal.announce("node", {"id": id_} | asdict(self._node(grown)))

    def _require_scores(self) -> None:
        if (root := self._answers.get(())) and not root.content.is_scored:
            raise StopSearch("unjudged")

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        """An endpoint that fails after the root must not cost the answers so far."""
        try:
            yield
        except RemoteError as error:
            self._journal.warn(f"the search ended early: {error}")
            raise StopSearch("failed") from error

    async def _search(self, expires_at: float | None) -> Outcome[Answer]:
        """After an action fails it starts again without it, keeping all advice and answers."""
        settings = self._settings
        while True:
            try:
                return await search(
                    self,
                    len(self._actions),
                    settings,
                    settings.threshold,
                    expires_at,
                    on_scored=self._announce,
                )
            except _ActionFailed as failure:
                self._journal.warn(str(failure))
                self._actions.remove(failure.action)
                self._ranking = None
            finally:
                await cancel_all(self._advice_tasks.values())
                self._advice_tasks.clear()

    async def grow(
        self, sprouts: list[Sprout[Answer]]
    ) -> list[Coroutine[Any, Any, Scored[Answer]]]:
        self._require_scores()
        # Always in the order of the actions, so that the prompt of {a} is a prefix of {a, b}'s.
        return [self._evaluate([self._actions[a] for a in sorted(s.actions)]) for s in sprouts]

    async def rank(self, node: Answer) -> list[int]:
        self._require_scores()
        if self._ranking is None:
            self._ranking = list(range(len(self._actions)))
            if len(self._actions) > 1:
                names = [action.name for action in self._actions]
                shown = [f"{action.name}: {action.skill}" for action in self._actions]
                menu = Question.lettered("", shown, names)
                ending = [menu.text.strip(), menu.answer_format]
                prompt = self._prompt(roles.SELECTOR, ending=ending, reply_start=menu.reply_start)
                selector = self._model.playing("selector")
                # Too long a prompt leaves the given order.
                with (
                    self._ending_on_failure(),
                    suppress(PromptTooLongError, NoChoiceError),
                    self._journal.timing("answer: selecting"),
                ):
                    self._ranking = (await selector.choose(prompt, list(menu.options))).ranking
        return self._ranking

    async def _evaluate(self, actions: list[roles.Action]) -> Scored[Answer]:
        names = tuple(action.name for action in actions)
        if names not in self._answers:
            with self._ending_on_failure() if actions else nullcontext():
                self._answers[names] = await (self._summarize(actions) if actions else self._root())
        return self._answers[names]

    async def _root(self) -> Scored[Answer]:
        return await self._answer(self._plain_prompt(self._question), ["answer"])

    def _plain_prompt(self, question: Question, seen: Sequence[Part] | None = None) -> Prompt:
        ending = [question.answer_format]
        return self._prompt(None, (), ending, question.reply_start, question.text, seen)

    async def _summarize(self, actions: list[roles.Action]) -> Scored[Answer]:
        question, names = self._question, [action.name for action in actions]
        try:
            await together(map(self._consult, actions))
            notes: list[Part] = ["\nNotes from experts:"]
            for advice in (self._advice[name] for name in names):
                notes += [f"\n- {roles.GENERATED if advice.parts else advice.text}", *advice.parts]
            ending = [question.text, question.answer_format]
            prompt = self._prompt(roles.SUMMARIZER, notes, ending, question.reply_start)
            return await self._answer(prompt, ["summary", *sorted(names)])
        except PromptTooLongError:
            self._journal.warn(
                "the prompt left no room for some experts' advice; those nodes score 0"
            )
            return Scored(Answer(""), 0.0)

    async def _answer(self, prompt: Prompt, identity: list[str]) -> Scored[Answer]:
        with self._journal.timing("answer: answering"):
            if not (options := self._question.options):
                reply = await self._generate(
                    "answer", prompt, self._settings.answer_tokens, identity
                )
                answer = Answer(reply.text.strip(), reply.is_complete, reply.confidence is not None)
                return Scored(answer, reply.confidence or 0.0)
            choice = await self._model.playing("answer").choose(prompt, list(options))
        winner = choice.ranking[0]
        is_raw = self._settings.closed_confidence == "raw"
        scores = choice.raw_probabilities if is_raw else choice.probabilities
        beliefs = dict(zip(options.values(), choice.probabilities, strict=True))
        return Scored(
            Answer(list(beliefs)[winner], True, choice.is_scored, beliefs),
            scores[winner] * choice.is_scored,
        )

    async def _consult(self, action: roles.Action) -> None:
        """Waits for the action's advice, which is cancelled only when no node wants it any more."""
        if (name := action.name) in self._advice:
            return

        async def advise() -> None:
            with self._journal.timing("answer: advice"):
                self._advice[name] = await self._advise(action)

        if name not in self._advice_tasks:
            self._advice_tasks[name] = asyncio.create_task(advise())
        task = self._advice_tasks[name]
        self._num_waiting[name] += 1
        try:
            await asyncio.shield(task)
        finally:
            self._num_waiting[name] -= 1
            if not self._num_waiting[name]:
                task.cancel()

    async def _advise(self, action: roles.Action) -> Advice:
        if isinstance(action, roles.Expert):
            prompt = self._prompt(action.instruction)
            reply = await self._generate(
                "expert", prompt, self._settings.advice_tokens, [action.name]
            )
            return Advice(" ".join(reply.text.split()))
        try:
            if isinstance(action, roles.Tool):
                return await self._call(action)
            return await self._augment(action)
        except Exception as error:  # a user's code, or a generator: the answer needs neither
            raise _ActionFailed(action, error) from error

    async def _call(self, tool: roles.Tool) -> Advice:
        text = await asyncio.to_thread(tool.function, self._question.text, list(self._scene.paths))
        if inspect.isawaitable(text):
            text = await text
        if not isinstance(text, str):
            raise InputError(f"its function returned {type(text).__name__}; return a string")
        return Advice(" ".join(text.encode(errors="replace").decode().split()))

    async def _augment(self, augmenter: roles.Action) -> Advice:
        (modality,), scene = augmenter.inputs, self._scene
        await self._studio.admit(modality)
        if modality == "image":
            prompt, reference = roles.REDRAWING, await scene.reference()
        else:
            question, max_tokens = self._question.text, self._settings.rewrite_tokens
            prompt = await imagine(
                self._model.playing("prompter"), modality, question, scene.parts, max_tokens
            )
            reference = None
        seed = seed_of(self._settings, [augmenter.name])
        (source,) = await self._studio.make(modality, [prompt], [seed], reference, _REDRAW_STRENGTH)
        percept = await self._studio.perceive(source, len(scene.paths) + 1)
        if modality not in percept.kinds:
            raise InputError(f"its {modality} was not perceived: {' '.join(percept.warnings)}")
        return Advice(prompt, percept.parts, [source])

    def _prompt(
        self,
        instruction: str | None,
        notes: Sequence[Part] = (),
        ending: Sequence[str] = (),
        reply_start: str = "",
        text: str | None = None,
        seen: Sequence[Part] | None = None,
    ) -> Prompt:
        """What the calls share comes first, so that its KV is computed once.

        In the paper's order the role is a system message, and each role has its own copy.
        """
        system: list[Message] = []
        if self._settings.prompt_order == "role_first":
            system, instruction = [Message("system", [instruction or roles.ANSWER])], None
        rest = [f"\n{line}" for line in (instruction, *ending) if line]
        seen = self._scene.new_parts if seen is None else seen
        lead = "Question: " if seen and isinstance(seen[-1], str) else ""  # as after a transcript
        parts = [*seen, lead + (text or self._question.text), *notes, *rest]
        return Prompt([*system, *self._scene.history, Message("user", parts)], reply_start)

    async def _generate(
        self, role: Role, prompt: Prompt, max_tokens: int, identity: list[str]
    ) -> Generation:
        settings = self._settings
        return await self._model.playing(role).generate(
            prompt,
            max_tokens,
            temperature=settings.temperature,
            top_p=settings.top_p,
            seed=seed_of(settings, identity),
        )
