import pytest

from magus import InputError
from magus.pipeline.question import Question, asks_yes_or_no
from magus.pipeline.typed_choices import split_choices


@pytest.mark.parametrize(
    "text",
    [
        "Is there a dog in the image?",
        "is the door open",
        "Isn't that a cat?",
        "Do the socks match?",
        "Can you see a bird?",
        "Is it a cat or a dog? Please answer yes or no.",
        "Look closely. Are both lamps on?",
        'Is this statement true? "one box is blue or yellow. Which is odd"',
        "Hay un perro? (yes/no)",
        'Is there a cat or a dog? Answer "yes" or "no".',
        "Yes or no: is it red?",
        "A dog (Y/N)",
        "Is there a dog\nin the picture?",
    ],
)
def test_yes_or_no_questions(text):
    assert asks_yes_or_no(text)


@pytest.mark.parametrize(
    "text",
    [
        "What colour is the roof?",
        "Is the cup on the left or the right?",
        "Can you describe this picture?",
        "Could you count the sheep?",
        "Do you know what this is?",
        "Is there a dog? What breed is it?",
        "Is there a dog? Explain.",
        "Is it day? Is it raining?",
        "Is there a dog, and if so is it asleep?",
        "Do a summary of this page",
        "Is it safe? Answer yes or no and give your reasons.",
        "Does the sign say yes or no?",
        "Island or peninsula",
        "Which city in the U.S. is this?",
        "How many people\nare in the picture?",
        "Can someone identify this plant?",
        "Do you know the name of this building?",
        "Is this a cat/dog?",
        "Is it day vs night?",
        "Describe the image. Is there a dog?",
        "Is there a dog, and name its breed",
        '"Is it?"',
    ],
)
def test_open_questions(text):
    assert not asks_yes_or_no(text)


def test_choices_are_lettered_and_come_back_exactly():
    question = Question.parse("Which?", [" a cat ", "a dog\nC. a trick"])
    assert question.text == "Which?\nChoices:\nA. a cat\nB. a dog C. a trick"
    assert question.options == {"A": " a cat ", "B": "a dog\nC. a trick"}


def test_yes_and_no_as_choices_are_scored_by_the_word():
    assert Question.parse("A dog?", ["No", "YES"]).options == {"no": "No", "yes": "YES"}


@pytest.mark.parametrize(
    ("text", "choices", "message"),
    [
        (" \n", None, "question is empty"),
        ("caf\udce9?", None, "not valid Unicode"),
        ("Which?", ["only"], "2 to 26"),
        ("Which?", "ab", "a list"),
        ("Which?", [str(i) for i in range(27)], "2 to 26"),
        ("Which?", ["a", "b", "a "], "'a' is repeated"),
        ("Which?", ["a", ""], "a choice is empty"),
    ],
)
def test_bad_questions(text, choices, message):
    with pytest.raises(InputError, match=message):
        Question.parse(text, choices)


def test_in_a_conversation_a_bare_yes_or_no_must_be_asked_for():
    assert not Question.parse("Are you sure?", infers_yes_no=False).options
    assert Question.parse("Are you sure? Answer yes or no.", infers_yes_no=False).options


@pytest.mark.parametrize(
    "text",
    [
        "Which animal? A) an owl B) a red fox C) a cat",
        "Which animal? A) an owl B) a red fox C) a cat?",
        "Which animal? A. an owl B. a red fox C. a cat. Think carefully.",
        "Which animal? (a) an owl, (b) a red fox, or (c) a cat",
        "Which animal?\r\nOptions:\r\nA. an owl\r\nB. a red fox\r\nC. a cat\r\n",
        "Which animal?\n\nA: an owl\n\nB: a red fox\n\nC: a cat\nAnswer:",
        "Which animal? [A] an owl [B] a red fox [C] a cat Choose the best option.",
    ],
)
def test_typed_choices_are_choices(text):
    assert split_choices(text) == ("Which animal?", ["an owl", "a red fox", "a cat"])


def test_typed_choices_give_a_letter_if_one_is_asked_for():
    text = "Which? A) owl B) fox\nAnswer with the letter."
    assert split_choices(text) == ("Which? A) owl B) fox", ["A", "B"])


@pytest.mark.parametrize(
    "text",
    [
        "Who were A. Lincoln and B. Franklin?",
        "Do two things: a) translate it b) shorten it",
        "Which is better, and why? A) tea B) coffee",
        "Which is better? A) tea B) coffee. Explain.",
        "Can you help? a) what is it? b) how old is it?",
        "Can you help me with two things? a) name the bird b) describe its nest",
        "Which? A) tea C) coffee",
        "Which? A) tea B) tea",
        "What does f(a) + g(b) mean?",
        "What is a) the total b) the date",
        "What do these words mean?\na) ubiquitous\nb) ephemeral",
        "What does this do?\ndef f(x, a: int, b: int): return a + b",
        "What is wrong with this dialogue?\nA: How are you\nB: I has fine",
        "Who were A. Lincoln and B. Franklin",
        "Why is B wrong? A) 2 B) 3",
        "What should I do? Plan A: stay Plan B: go",
        pytest.param("Which? A) x" + " " * 19_000 + "y B) z", id="spaces"),
    ],
)
def test_other_lettered_text_stays_open(text):
    assert split_choices(text) == (text, None)
