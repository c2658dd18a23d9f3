"""What the default search does for a yes or no in doubt. docs/performance.md has what it gains."""

from collections.abc import Callable
from dataclasses import replace

from magus.agents.choices import Beliefs, pool_beliefs, read_each
from magus.pipeline.question import Question
from magus_runtime.llm.client import ModelClient, NoChoiceError
from magus_runtime.llm.messages import Prompt

NAME = "rereading"  # of its node's action


async def reread(
    model: ModelClient, question: Question, first: Beliefs, prompt_of: Callable[[Question], Prompt]
) -> tuple[str, float, dict[str, str]]:
    """In words and by letter, each in both orders. The answer, its confidence, and each reading."""
    answers = list(first)
    lettered = Question.lettered(question.text, answers, answers)
    forms = replace(question, answer_format="Answer no or yes."), *lettered.orders()
    readings, is_scored = await read_each(model, forms, prompt_of)
    if not is_scored:
        raise NoChoiceError("a reading has no probabilities to pool")
    notes = {
        f"reading {number}": ", ".join(f"{answer} {p:.2f}" for answer, p in beliefs.items())
        for number, beliefs in enumerate([first, *readings], 1)
    }
    return *pool_beliefs([first, *readings]), notes
