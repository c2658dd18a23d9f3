"""Rereading, on a scripted model whose leans are known."""

import asyncio
import math
import re
from types import SimpleNamespace

import pytest

from magus.catalogue import Catalogue
from magus.journal import Journal
from magus.profile import load_profile
from magus.question import Question
from magus.reasoning import Reasoning
from magus.scene import Scene
from magus_runtime.calls import Choice, Generation
from magus_runtime.pieces import Media
from magus_runtime.player import PromptTooLongError
from magus_runtime.prompt import Message

PHOTO, GREY = Media("image", 0, (), (), None, 0), Media("image", 1, (), (), None, 0)
COLOURS = ["red", "green", "blue"]


class Leaning:
    """Its logit for an answer is what it sees, plus its guess, plus its liking for the letter A."""

    def __init__(self, sees=None, guesses=None, likes_a=0.0, first_yes=0.0, later=None):
        self.sees, self.guesses, self.likes_a = sees or {}, guesses or {}, likes_a
        self.first_yes, self.later, self.prompts = first_yes, later, []

    def playing(self, role):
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
                self.sees.get(answer := meanings.get(option, option), 0) * (PHOTO in parts)
                + self.guesses.get(answer, 0)
                + self.likes_a * (option == "A")
                + self.first_yes * (option == "yes" and len(self.prompts) == 1)
            )
            for option in options
        ]
        probabilities = [each / sum(odds) for each in odds]
        return Choice(probabilities, probabilities)


def ask(model, text="Which colour?", choices=None, deadline_s=None, scene=None, **changes):
    async def perceive(picture):
        return SimpleNamespace(parts=[GREY])

    async def search():
        now = asyncio.get_running_loop().time()
        return await reasoning.run(None if deadline_s is None else now + deadline_s)

    settings, journal = load_profile("small").search.replaced(changes), Journal()
    scene = Scene(**{"parts": [PHOTO], "kinds": {"image"}} | (scene or {}))
    actions, _ = Catalogue({}).for_reasoning(scene.kinds, settings)
    studio, question = SimpleNamespace(perceive=perceive), Question.parse(text, choices)
    reasoning = Reasoning(model, studio, journal, settings, question, scene, actions)
    searched = asyncio.run(search())
    return searched.nodes[searched.best], searched, journal.warnings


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


@pytest.mark.parametrize("choices", [COLOURS, ["green", "red", "blue"], ["red", "blue", "green"]])
def test_a_liking_for_a_letter_cancels_in_any_order(choices):
    best, trace, _ = ask(Leaning({"blue": 0.5}, likes_a=1.5), choices=choices)
    assert (trace.nodes[0].text, best.text) == (choices[0], "blue")
    assert best.score == pytest.approx(math.exp(0.5) / (math.exp(0.5) + 2))


@pytest.mark.parametrize("choices", [["A", "B"], ["(a)", "(b)"], ["A. red", "B. blue"]])
def test_choices_with_letters_of_their_own_keep_their_places(choices):
    assert len(Question.parse("Which?", choices).orders()) == 1
    assert len(Question.parse("Which?", ["A cat", "A dog"]).orders()) == 2


def test_what_it_sees_beats_what_it_would_guess_blind():
    best, trace, _ = ask(Leaning({"blue": 1}, {"red": 1.5}), choices=COLOURS)
    assert (trace.nodes[0].text, best.text) == ("red", "blue")


def test_knowledge_decides_where_the_picture_tells_nothing():
    assert ask(Leaning(guesses={"green": 1}), choices=COLOURS)[0].text == "green"


@pytest.mark.parametrize(
    "scene", [{"kinds": {"image", "audio"}}, {"history": [Message("user", ["It is red."])]}]
)
def test_no_blind_guess_is_taken_out_where_more_than_pictures_tell(scene):
    best, _, _ = ask(model := Leaning({"blue": 1}, {"red": 1.5}), choices=COLOURS, scene=scene)
    assert (best.text, len(model.prompts)) == ("red", 3)


@pytest.mark.parametrize("last", ["None of the above", "Both A and B"])
def test_choices_that_refer_to_others_keep_their_order(last):
    ask(model := Leaning(), choices=["red", "blue", last])
    assert len({parts[1] for parts in model.prompts}) == 1


def test_26_choices_take_four_orders():
    ask(model := Leaning(), choices=[f"colour {n}" for n in range(26)])
    assert sum(PHOTO in parts for parts in model.prompts) == 4


@pytest.mark.parametrize(
    "changes",
    [{"expansion": "selector"}, {"actions": ["general_vision_expert"]}, {"text": "Describe it."}],
)
def test_experts_advise_if_they_are_asked_for_or_the_question_is_open(changes):
    _, trace, _ = ask(Leaning(), **{"text": "Is it red?", "depth": 1} | changes)
    (action,) = trace.nodes[1].actions
    assert action.endswith("_expert")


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
    assert warnings == ["the question was not reread: the prompt is too long"]
