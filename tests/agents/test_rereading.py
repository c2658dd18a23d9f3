"""Rereading, on a scripted model whose leans are known."""

import asyncio
import math
import re

import pytest

from magus.agents.action_registry import ActionRegistry
from magus.agents.reasoning.answering import AnswerAgent
from magus.agents.reasoning.default_search import DefaultSearch
from magus.pipeline.question import Question
from magus.pipeline.step_inputs import StepInputs
from magus.pipeline.trace import RequestTrace
from magus.profiles import load_profile
from magus_runtime.llm.calls import Choice, Generation
from magus_runtime.llm.client import PromptTooLongError
from magus_runtime.multimodal.pieces import Media

PHOTO = Media("image", 0, (), (), None, 0)
COLOURS = ["red", "green", "blue"]


class Leaning:
    """Its logit for an answer is what it sees, plus a liking for "yes" when it is first asked."""

    def __init__(self, sees=None, first_yes=0.0, later=None):
        self.sees, self.first_yes, self.later, self.prompts = sees or {}, first_yes, later, []

    def client(self, role):
        return self

    async def generate(self, prompt, max_tokens, **_):
        return Generation("advice", [0], [0.5], True)

    async def choose(self, prompt, options):
        self.prompts.append(parts := prompt.messages[-1].parts)
        if self.later and len(self.prompts) > 1:
            return await self.later()
        text = "".join(part for part in parts if isinstance(part, str))
        meanings = dict(re.findall(r"^([A-Z])\. (.*)$", text, re.MULTILINE))
        odds = [
            math.exp(
                self.sees.get(meanings.get(option, option), 0)
                + self.first_yes * (option == "yes" and len(self.prompts) == 1)
            )
            for option in options
        ]
        probabilities = [each / sum(odds) for each in odds]
        return Choice(probabilities, probabilities)


def ask(model, text="Which colour?", choices=None, deadline_s=None, kinds=("image",), **changes):
    async def search():
        now = asyncio.get_running_loop().time()
        return await DefaultSearch(answering, None).run(
            None if deadline_s is None else now + deadline_s
        )

    settings, trace = load_profile("small").search.replaced(changes), RequestTrace()
    scene = StepInputs(parts=[PHOTO], kinds=set(kinds))
    answering = AnswerAgent(model, trace, settings, Question.parse(text, choices), scene)
    searched = asyncio.run(search())
    return searched.nodes[searched.best], searched, trace.warnings


def test_a_confident_answer_costs_one_call():
    best, trace, _ = ask(model := Leaning({"yes": 3}), "Is it red?")
    assert (best.text, trace.stop, len(model.prompts)) == ("yes", "threshold", 1)


def test_one_wordings_lean_is_outvoted_though_it_is_the_most_confident():
    best, trace, _ = ask(model := Leaning({"no": 0.5}, first_yes=1.5), "Is it red?")
    assert [node.text for node in trace.nodes] == ["yes", "no"]
    assert (best.text, best.actions, best.parent) == ("no", ["rereading"], 0)
    assert best.score == pytest.approx(1 / (1 + math.exp(1.5 / 4 - 0.5)))
    assert best.score < trace.nodes[0].score
    assert len({tuple(parts[1:]) for parts in model.prompts}) == len(best.notes) == 4
    assert all(parts[0] is PHOTO and parts[1].startswith("Is it red?") for parts in model.prompts)


@pytest.mark.parametrize(
    "asked", [{"choices": COLOURS}, {"text": "Describe it."}, {"text": "Is it?", "kinds": []}]
)
def test_nothing_else_in_doubt_is_asked_again(asked):
    _, trace, _ = ask(Leaning(), **asked)
    assert (len(trace.nodes), trace.stop) == (1, "exhausted")


@pytest.mark.parametrize("choices", [["A", "B"], ["(a)", "(b)"], ["A. red", "B. blue"]])
def test_choices_with_letters_of_their_own_keep_their_places(choices):
    assert len(Question.parse("Which?", choices).orders()) == 1
    assert len(Question.parse("Which?", ["A cat", "A dog"]).orders()) == 2


@pytest.mark.parametrize("last", ["None of the above", "Both A and B"])
def test_choices_that_refer_to_others_keep_their_order(last):
    assert len(Question.parse("Which?", ["red", "blue", last]).orders()) == 1


@pytest.mark.parametrize(
    ("changes", "advises"),
    [
        ({}, False),
        ({"actions": ["zoom"]}, False),
        ({"actions": ["image_scene_expert"]}, False),
        ({"expansion": "selector"}, True),
        ({"actions": ["general_vision_expert"]}, True),
        ({"augmenters": True}, True),
    ],
)
def test_experts_advise_only_if_they_are_asked_for(changes, advises):
    settings = load_profile("small").search.replaced(changes)
    assert ActionRegistry({}).takes_advice({"image"}, settings) == advises


@pytest.mark.parametrize("changes", [{"depth": 0}, {"deadline_s": 0}, {"threshold": 0}])
def test_the_limits_of_a_search_hold(changes):
    _, trace, _ = ask(model := Leaning(), "Is it red?", **changes)
    assert (len(trace.nodes), len(model.prompts)) == (1, 1)


def test_a_deadline_during_the_readings_leaves_the_plain_answer():
    model = Leaning({"yes": 1}, later=asyncio.Event().wait)
    best, trace, _ = ask(model, "Is it red?", deadline_s=0.3)
    assert (best.text, trace.stop, len(trace.nodes)) == ("yes", "deadline", 1)


def test_a_reading_that_does_not_fit_leaves_the_plain_answer():
    async def too_long():
        raise PromptTooLongError("the prompt is too long")

    best, trace, warnings = ask(Leaning({"yes": 1}, later=too_long), "Is it red?")
    assert (best.text, len(trace.nodes)) == ("yes", 1)
    assert warnings == ["the search ended early: the prompt is too long"]
