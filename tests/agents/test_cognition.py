"""Cognition around scripted beliefs. test_pretrained.py has the real model's."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from magus.agents import cognition
from magus.agents.cognition import phrases, prompts
from magus_runtime.llm.calls import Choice, Generation
from magus_runtime.llm.messages import Message

BIRD = "What bird is this? Then draw it in winter and give me its song"


class Scripted:
    """A phrase gets the label of the first cue in it. The Reflector may have cues of its own."""

    def __init__(self, cues, second_thoughts=None, reply="a thing.", weight=1.0):
        self.cues = {prompts.PLANNER: cues, prompts.REFLECTOR: (second_thoughts or {}) | cues}
        self.cues[prompts.REFLECTOR] |= second_thoughts or {}
        self.reply, self.weight, self.tasks = reply, weight, []

    def client(self, role):
        return self

    async def choose(self, prompt, options):
        (task,), text = (
            prompt.messages[0].parts,
            json.loads(prompt.reply_start.splitlines()[-1][:-3]),
        )
        self.tasks.append(task)
        if task == prompts.GATE:
            wanted = {label for cue, label in self.cues[prompts.PLANNER].items() if cue in text}
            label = "make" if wanted - {"text"} else "tell"
        else:
            label = next((v for cue, v in self.cues[task].items() if cue in text), "nothing")
        sure = 0.7 if task == prompts.PLANNER else 1.0
        beliefs = [sure if o == label else (1 - sure) / (len(options) - 1) for o in options]
        return Choice(beliefs, [self.weight * belief for belief in beliefs])

    async def generate(self, prompt, max_tokens, until):
        return Generation(self.reply, [0], [0.9], is_complete=True)


class Gullible(Scripted):
    """It takes everything for a wish for a picture, and knows only a few things as drawable."""

    def __init__(self, gate, allows=0.5):
        super().__init__({"": "image"})
        self.gate, self.allows = gate, allows

    async def choose(self, prompt, options):
        if options == ["yes", "no"]:
            belief = 1 - self.allows
        elif prompt.messages[0].parts == [prompts.GATE]:
            belief = self.gate
        elif prompt.messages[0].parts == [prompts.FORM]:
            belief = 0.95 if "otter" in prompt.reply_start.splitlines()[-1] else 0.5
        else:
            return await super().choose(prompt, options)
        return Choice([1 - belief, belief], [1 - belief, belief])


def plan(model, text, kinds=(), is_closed=False, max_revisions=3, system=()):
    made = cognition.make_plan(
        model, text, kinds, [], is_closed=is_closed, max_revisions=max_revisions, system=system
    )
    return [(s.task, s.modality, s.instruction, s.uses) for s in asyncio.run(made).steps]


def test_a_plain_question_costs_one_choice():
    model = Scripted({"What": "text"})
    assert plan(model, "What is it, and why?", ["image"]) == [
        ("understand", "image", "What is it, and why?", [])
    ]
    assert model.tasks == [prompts.GATE]


def test_steps_use_the_answer_and_not_each_other():
    model = Scripted({"What": "text", "draw": "image", "song": "audio"})
    assert plan(model, BIRD, ["image"]) == [
        ("understand", "image", "What bird is this?", []),
        ("generate", "image", "draw it in winter", [0]),
        ("generate", "audio", "give me its song", [0]),
    ]
    assert model.tasks.count(prompts.REFLECTOR) == 3  # it agreed at once


def test_a_step_can_use_what_was_made():
    model = Scripted({"Draw": "image", "animate": "video", "rain": "audio", "caption": "text"})
    assert plan(model, "Draw a fox and a crow, then animate them. Add rain and a caption") == [
        ("generate", "image", "Draw a fox and a crow", []),
        ("generate", "video", "animate them.", [0]),
        ("generate", "audio", "Add rain", []),
        ("understand", "video", "a caption", [0, 1, 2]),
    ]


def test_the_reflector_drops_and_adds_steps_within_its_bound():
    model = Scripted({"Draw": "image", "guitar": "audio"}, {"guitar": "nothing", "move": "video"})
    text = "Draw a girl and her guitar, and make her move"
    assert [step[1] for step in plan(model, text, max_revisions=0)] == ["image", "audio"]
    assert [step[1] for step in plan(model, text)] == ["image", "video"]


def test_the_gate_decides_whether_a_whole_question_is_a_wish():
    model = Scripted({"What": "text", "Draw": "image", "hear": "audio"}, {"What": "video"})
    assert [
        step[:2] for step in plan(model, "What film is it? Draw its hero. May I hear him?")
    ] == [
        ("understand", "text"),
        ("generate", "image"),
        ("generate", "audio"),
    ]


@pytest.mark.parametrize(
    ("text", "indexes"),
    [
        ("Who is it? Draw him. Is he tall?", [0, 2]),
        ("Draw him\nis he tall?\n", [1]),
        ("これは何\uff1f描いて。", [0]),
        ("Can you film a wood with birdsong?", []),
    ],
)
def test_the_end_of_a_question_is_not_a_whole_one(text, indexes):
    assert phrases.whole_questions(phrases.split(text)) == indexes


@pytest.mark.parametrize(
    ("text", "kinds", "task"),
    [
        ("Make a table of tides", [], "understand"),
        ("Draw an analogy between an otter and a boat", [], "understand"),
        ("Illustrate an otter's diet with an example", [], "understand"),
        ("Make my reply sound kinder: no, send a photo", [], "understand"),
        ("Create a mortgage", [], "understand"),
        ("Sketch out an answer", [], "understand"),
        ("Write a script for a video, no pictures", [], "understand"),
        ("Make it shorter", [], "understand"),
        ("Make it shorter", ["image"], "generate"),
        ("Create an otter", [], "generate"),
        ("Here is my wish: draw an otter with a name tag", [], "generate"),
        ("Don't forget to draw an otter", [], "generate"),
        ("A poster of a list of rules", [], "generate"),
    ],
)
def test_in_doubt_a_request_is_for_text_but_a_sure_model_decides(text, kinds, task):
    assert plan(Gullible(0.9), text, kinds)[0][0] == task
    assert plan(Gullible(0.99), text, kinds)[0][0] == "generate"
    assert plan(Gullible(0.6), text, kinds)[0][0] == "understand"


@pytest.mark.parametrize(
    ("system", "allows", "task"),
    [
        ("Be brief. Don't be rude.", 0.5, "generate"),
        ("Never make music.", 0.5, "generate"),
        ("Never produce offensive images.", 0.5, "generate"),
        ("Image generation is disabled.", 0.5, "understand"),
        ("You must not produce images.", 0.9, "understand"),
        ("Reply in plain text.", 0.9, "understand"),
        ("Keine Bilder.", 0.001, "understand"),
        ("Never refuse to make images.", 0.999, "generate"),
    ],
)
def test_a_system_message_reaches_the_plan(system, allows, task):
    steps = plan(Gullible(0.9, allows), "Draw an otter", system=[Message("system", [system])])
    assert [step[0] for step in steps] == [task]


def test_choices_get_their_answer_whatever_the_plan():
    steps = plan(Scripted({"Draw": "image"}), "Draw it", ["image"], is_closed=True)
    assert [step[0] for step in steps] == ["generate", "understand"]


def test_a_model_that_wants_none_of_the_labels_plans_no_media():
    assert plan(Scripted({"Draw": "image"}, weight=1e-4), "Draw a cat")[0][0] == "understand"


@given(
    st.lists(st.sampled_from(["a cat", " and ", ", ", '"', ". ", "\n", "then", "。"]), min_size=1)
)
def test_phrases_lose_nothing_and_are_few(pieces):
    cut = phrases.split(text := "".join(pieces))
    assert "".join(cut) == text
    assert len(cut) <= phrases.MAX_PHRASES


def test_a_quotation_is_not_cut():
    assert phrases.split('Say "hi, and sing", and then bow') == [
        'Say "hi, and sing", ',
        "and then bow",
    ]


@pytest.mark.parametrize(
    ("reply", "sentence"),
    [
        ("is a picture of a cat.", "Here is a picture of a cat."),
        ("is a picture of a dog.", "Here is the picture."),
        ("is a cat.", "Here is the picture."),
        ("", "Here is the picture."),
    ],
)
def test_the_speaker_keeps_the_answer_and_invents_nothing(reply, sentence):
    said = cognition.speak(
        Scripted({}, reply=reply), "A tabby.", {"image": "a cat"}, 20, pytest.fail
    )
    assert asyncio.run(said) == f"A tabby.\n\n{sentence}"
