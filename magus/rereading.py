"""What `expansion = "auto"` does for a closed answer in doubt: ask again in other ways, and pool.

Each order of the answers leans to one of them. Taking the most confident reading would pick the
strongest lean, while in their mean the leans cancel. The media's KV is shared, so a reading costs
only its own text. docs/performance.md has what this gains.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from magus.question import Question
from magus.tasks import together
from magus_runtime.media import Picture
from magus_runtime.player import NoChoiceError, Player
from magus_runtime.prompt import Prompt

NAME = "rereading"  # of its node's action
BLANK = Picture(Image.new("RGB", (64, 64), "gray"))

# How much of a blind guess is taken out. Not all, so that knowledge still decides where the picture
# tells nothing.
_BLIND_SHARE = 0.75
_LEAST_PROBABILITY = 1e-4  # so that no one reading has a veto

Beliefs = dict[str, float]  # answer -> probability
Asking = Callable[[Question], Prompt]


class Pooled(NamedTuple):
    answer: str
    confidence: float
    notes: dict[str, str]  # what each reading said


async def reread(
    model: Player, question: Question, first: Beliefs, seeing: Asking, blind: Asking | None
) -> Pooled:
    """`first` is the plain answer's. `blind` asks with the pictures blanked out, if they can be."""

    async def read(asking: Asking, asked: Question) -> Beliefs:
        choice = await model.choose(asking(asked), list(asked.options))
        if not choice.is_scored:
            raise NoChoiceError("a reading has no probabilities to pool")
        return dict(zip(asked.options.values(), choice.probabilities, strict=True))

    forms = _yes_no_forms(question) if question.stem is None else question.orders()
    # With nothing to see, "no" is the right guess and not a lean.
    blindly = [(blind, form) for form in forms] if blind and question.stem is not None else []
    work = [*((seeing, form) for form in forms[1:]), *blindly]
    readings = [first, *await together(read(*each) for each in work)]
    seen, guessed = readings[: len(forms)], readings[len(forms) :]

    answers = list(first)
    merits = _mean_logs(seen, answers)
    if guessed:
        merits -= _BLIND_SHARE * _mean_logs(guessed, answers)
    best = int(merits.argmax())
    notes = {
        f"{kind} {number}": ", ".join(f"{answer} {p:.2f}" for answer, p in beliefs.items())
        for kind, group in (("reading", seen), ("blind guess", guessed))
        for number, beliefs in enumerate(group, 1)
    }
    return Pooled(answers[best], float(1 / np.exp(merits - merits[best]).sum()), notes)


def _yes_no_forms(question: Question) -> list[Question]:
    """In words and by letter, each in both orders."""
    answers = list(question.options.values())
    lettered = Question.lettered(question.text, answers, answers)
    return [question, replace(question, answer_format="Answer no or yes."), *lettered.orders()]


def _mean_logs(readings: Sequence[Beliefs], answers: Sequence[str]) -> np.ndarray:
    probabilities = [[beliefs[answer] for answer in answers] for beliefs in readings]
    return np.log(np.maximum(probabilities, _LEAST_PROBABILITY)).mean(axis=0)
