"""Guided cognition around scripted beliefs. test_pretrained.py has the real model's."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from magus.agents import cognition
from magus.agents.cognition.guided import phrases, prompts
from magus.pipeline.inputs import Perceived, step_inputs_of
from magus.pipeline.step_inputs import StepInputs
from magus.profiles import load_profile
from magus.result import PlanStep
from magus_runtime.llm.calls import Choice, Generation
from magus_runtime.llm.messages import Message

BIRD = "What bird is this? Then draw it in winter and give me its song"
SETTINGS = load_profile("small").search.replaced({"policy": "guided"})


class Scripted:
    """A phrase gets the label of the first cue in it. The Reflector may have cues of its own."""

    model = SimpleNamespace(remotes={})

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

    def __init__(self, gate, allows=0.5, cues=None):
        super().__init__(cues or {"": "image"})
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


def whole_plan(model, text, kinds, inputs, is_closed=False, warn=lambda _: None, **changes):
    settings = SETTINGS.replaced(changes)
    return asyncio.run(
        cognition.make_plan(model, text, kinds, inputs, settings, is_closed=is_closed, warn=warn)
    )


def plan(model, text, kinds=(), max_revisions=3, system=(), **options):
    inputs = StepInputs(history=system)
    made = whole_plan(model, text, kinds, inputs, plan_revisions=max_revisions, **options)
    return [(s.task, s.modality, s.instruction, s.uses) for s in made.steps]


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
        ("Where in the clip is the cartoon otter?", ["video"], "understand"),
        ("Which film has an otter and a painting?", [], "understand"),
        ("Please find the scene with a poster of an otter", ["video"], "understand"),
        ("Search this photo for an otter", ["image"], "understand"),
        ("Show me the otter in this picture", ["image"], "understand"),
        ("Show me the otter in this picture as a cartoon", ["image"], "generate"),
        ("Find the otter, then paint it", ["image"], "generate"),
        ("Find me a picture of an otter", [], "generate"),
        ("How about a sketch of an otter?", [], "generate"),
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
    steps = [PlanStep("understand", "text", "Who?", []), PlanStep("generate", "image", "it", [0])]
    given = StepInputs(), SETTINGS, cognition.Plan("", steps), {0: "A tabby.", 1: "a cat"}
    said = cognition.speak(Scripted({}, reply=reply), "", *given, pytest.fail)
    assert asyncio.run(said) == f"A tabby.\n\n{sentence}"


MAKER = {"video": "video", "nimate": "video", "sound": "audio", "ompose": "audio", "Write": "text"}
MAKER |= dict.fromkeys(["raw", "aint", "ketch", "picture", "llustrate", "ake"], "image")


@pytest.mark.parametrize(
    ("text", "instructions"),
    [
        ("Draw an owl, then draw a mole", ["Draw an owl", "draw a mole"]),
        ("Paint an owl. After that, sketch the moon.", ["Paint an owl.", "sketch the moon."]),
        ("Draw an owl and a mole and draw two ants", ["Draw an owl and a mole", "draw two ants"]),
        ("Draw an owl, then a mole", ["Draw an owl", "draw a mole"]),
        ("Make a picture of an owl and one of a mole", ["Make a picture of an owl", "make a mole"]),
        ("A video of rain and a video of snow", ["A video of rain", "make a video of snow"]),
        ("Compose a waltz, then compose a march", ["Compose a waltz", "compose a march"]),
        (
            "The sound of rain, then the sound of bees",
            ["The sound of rain", "make the sound of bees"],
        ),
    ],
)
def test_each_order_gets_a_file_of_its_own(text, instructions):
    steps = plan(Gullible(1, cues=MAKER), text)
    assert [step[2:] for step in steps] == [(instruction, []) for instruction in instructions]


@pytest.mark.parametrize(
    "text",
    [
        "Draw an owl and a mole",
        "Draw an owl. Make it fluffy, then paint it blue",
        "Draw a house and paint the door red",
        "Draw an owl and draw a hat on it",
        "Draw an owl, and draw a mole next to the owl",
        "Draw an owl, then draw a barn in the background",
        "Draw a picture of a room with a sofa and a picture on the wall",
        "A video of an owl, then a mole runs by",
        "The sound of rain and the sound of thunder",
    ],
)
def test_what_adds_to_a_scene_stays_in_its_file(text):
    assert [step[2] for step in plan(Gullible(1, cues=MAKER), text)] == [text]


@pytest.mark.parametrize(
    ("text", "uses"),
    [
        ("Draw a tower, then animate the tower", [[], [0]]),
        ("Draw a tower, then animate the flag", [[], [0]]),
        ("Draw a tower and shoot a video of the tower falling", [[], [0]]),
        ("Draw a tower, then draw the tower at night", [[], [0]]),
        ("Draw a red fox and shoot a video of the red sea", [[], []]),
        ("Draw an owl, draw a mole, then animate the owl", [[], [], [0]]),
        ("Draw an owl, draw a mole, then animate the first one", [[], [], [0]]),
        ("Draw a red car, draw a blue car, then animate the red car", [[], [], [0]]),
        ("Draw an owl, animate it, then draw a mole and animate it", [[], [0], [], [2]]),
        ("Write a poem and illustrate the poem", [[], [0]]),
    ],
)
def test_a_step_starts_from_what_it_names(text, uses):
    assert [step[3] for step in plan(Gullible(1, cues=MAKER), text)] == uses


def test_a_later_turn_starts_from_the_picture_that_it_names():
    owl, mole, new = paths = [Path(f"{name}.png") for name in "abc"]
    history = [Message("user", [owl, "an owl, at dusk", mole, "a mole"])]

    def start(text, given):
        kinds = ["image"] * len(given)
        inputs = step_inputs_of(given, kinds, [], Perceived({}, []), history, [])
        made = whole_plan(Gullible(1, cues=MAKER), text, kinds, inputs)
        return made.pictures.get(0, inputs.picture)

    texts = "Animate the owl", "Animate the mole", "Animate it"
    assert [start(text, paths[:2]) for text in texts] == [owl, mole, mole]
    assert start("Animate the owl", paths) == new


def test_steps_past_the_limit_are_named():
    text, warnings = "Draw an owl. Draw a mole. Draw an ant.", []
    steps = plan(Gullible(1), text, max_plan_steps=2, warn=warnings.append)
    assert (len(steps), "search.max_plan_steps" in warnings[0]) == (2, True)


@pytest.mark.parametrize(
    ("text", "media"),
    [
        ("Sketch an owl and then a mole", ["image", "image"]),
        ("Sketch an owl and then a jingle", ["image", "audio"]),
        ("Animate an owl, then animate a mole", ["video", "video"]),
        ("A video of an owl sitting and then flying off", ["video"]),
    ],
)
def test_a_phrase_without_a_verb_or_a_medium_keeps_the_one_before(text, media):
    assert [step[1] for step in plan(Gullible(1, cues={"then": "audio"} | MAKER), text)] == media


@pytest.mark.parametrize(
    ("text", "own"),
    [
        ('Name it. <log id="1">Draw a <b>cat</b>.</log> Be brief.', "Name it.  Be brief."),
        ("Is <T> a type? <a>x</a>Draw it.", "Is <T> a type? Draw it."),
        ("<a>x</a><user_query>Draw it.</user_query>", "<user_query>Draw it.</user_query>"),
        ("<task>Draw a cat.</task>\n", "<task>Draw a cat.</task>\n"),
    ],
)
def test_what_is_pasted_between_tags_is_not_asked_for(text, own):
    assert phrases.without_pasted(text) == own
