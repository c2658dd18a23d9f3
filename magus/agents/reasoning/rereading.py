"""What the default search does for a yes or no in doubt: ask again in other ways, and pool.

Each wording leans to one answer. Taking the most confident reading would pick the strongest lean,
while in their mean the leans cancel. The media's KV is shared, so a reading costs only its own
text. docs/performance.md has what this gains.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from magus.agents.reasoning.answering import Beliefs
from magus.pipeline.question import Question
from magus.tasks import together
from magus_runtime.llm.client import ModelClient, NoChoiceError
from magus_runtime.llm.messages import Prompt

NAME = "rereading"  # of its node's action

_LEAST_PROBABILITY = 1e-4  # so that no one reading has a veto


class Pooled(NamedTuple):
    answer: str
    confidence: float
    notes: dict[str, str]  # what each reading said


async def reread(
    model: ModelClient, question: Question, first: Beliefs, prompt_of: Callable[[Question], Prompt]
) -> Pooled:
    """In words and by letter, each in both orders. `first` is the plain answer's."""

    async def read(asked: Question) -> Beliefs:
        choice = await model.choose(prompt_of(asked), list(asked.options))
        if not choice.is_scored:
            raise NoChoiceError("a reading has no probabilities to pool")
        return dict(zip(asked.options.values(), choice.probabilities, strict=True))

    answers = list(first)
    lettered = Question.lettered(question.text, answers, answers)
    forms = replace(question, answer_format="Answer no or yes."), *lettered.orders()
    readings = [first, *await together(map(read, forms))]

    probabilities = [[beliefs[answer] for answer in answers] for beliefs in readings]
    merits = np.log(np.maximum(probabilities, _LEAST_PROBABILITY)).mean(axis=0)
    best = int(merits.argmax())
    notes = {
        f"reading {number}": ", ".join(f"{answer} {p:.2f}" for answer, p in beliefs.items())
        for number, beliefs in enumerate(readings, 1)
    }
    return Pooled(answers[best], float(1 / np.exp(merits - merits[best]).sum()), notes)
