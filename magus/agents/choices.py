"""Asking a closed question in several forms, and pooling the answers.

A model favours some letters and wordings. Its most confident reading is the one with the strongest
lean, while in their mean the leans cancel. The media's KV is shared, so a form costs only its text.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from magus.pipeline.question import Question
from magus_runtime.concurrency import together
from magus_runtime.llm.client import ModelClient
from magus_runtime.llm.messages import Prompt

Beliefs = dict[str, float]  # answer -> probability

_LEAST_PROBABILITY = 1e-4  # so that no one reading has a veto


async def read_each(
    model: ModelClient, forms: Iterable[Question], prompt_of: Callable[[Question], Prompt]
) -> tuple[list[Beliefs], bool]:
    """In one batch. False if a remote model only named an answer, and gave no probabilities."""
    forms = list(forms)
    choices = await together(model.choose(prompt_of(form), list(form.options)) for form in forms)
    readings = [
        dict(zip(form.options.values(), choice.probabilities, strict=True))
        for form, choice in zip(forms, choices, strict=True)
    ]
    return readings, all(choice.is_scored for choice in choices)


def pool_beliefs(
    readings: Sequence[Beliefs],
    weights: Sequence[float] | None = None,
    floors: ArrayLike = _LEAST_PROBABILITY,
) -> tuple[str, float]:
    """The best answer by the geometric mean, or by these weights of the logs, and its share."""
    answers = list(readings[0])
    logs = np.log(np.maximum([[own[answer] for answer in answers] for own in readings], floors))
    merits = logs.mean(axis=0) if weights is None else np.array(weights) @ logs
    return answers[merits.argmax()], float(1 / np.exp(merits - merits.max()).sum())
