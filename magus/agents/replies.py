"""Asking a model that may talk nonsense, and showing it text that must stay text."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import TypeVar

import numpy as np

from magus_runtime.llm.calls import Choice, Generation
from magus_runtime.llm.client import ModelClient, NoChoiceError, PromptTooLongError, VocabularyError
from magus_runtime.llm.messages import Message, Prompt

T = TypeVar("T")

# About the 512 tokens that Wan reads. In bytes, because those bound the tokens in any script.
_MAX_TEXT_BYTES = 2000
# A model that gives all the options less than this was about to say something else.
_MIN_OPTIONS_PROBABILITY = 0.005
# Of the mean token. Sentences are well above it, and a broken model's output is well below.
_MIN_CONFIDENCE = 0.05
# Of a long text, only its two ends are labelled: a wish stands before or after a paste.
_END_CHARS = 200


async def pick(
    model: ModelClient, prompt: Prompt, options: Sequence[str]
) -> Sequence[float] | None:
    """Each option's probability, or None if the model wanted none or cannot be asked."""
    try:
        choice = await model.choose(prompt, options)
    except (PromptTooLongError, NoChoiceError, VocabularyError):
        return None
    return choice.probabilities if is_meant(choice) else None


def is_meant(choice: Choice) -> bool:
    return sum(choice.raw_probabilities) >= _MIN_OPTIONS_PROBABILITY


async def say(model: ModelClient, prompt: Prompt, max_tokens: int, until: str = "") -> Generation:
    """The model's reply, which is empty if it is garbage or if the prompt does not fit."""
    nothing = Generation("", [], [], is_complete=True)
    try:
        reply = await model.generate(prompt, max_tokens, until=until)
    except PromptTooLongError:
        return nothing
    words = reply.text.lower().split()
    is_loop = len(words) > 3 * len(set(words))
    is_noise = reply.confidence is not None and reply.confidence < _MIN_CONFIDENCE
    return nothing if is_loop or is_noise else reply


def few_shot(task: str, examples: Iterable[tuple[str, str]], asked: str, start: str) -> Prompt:
    """All but the last turn is the same for every request, so its KV is computed once."""
    messages = [Message("system", [task])]
    for question, answer in examples:
        messages += [Message("user", [question]), Message("assistant", [f"{start} {answer}"])]
    return Prompt([*messages, Message("user", [asked])], f" {start}")


def labelling(task: str, lines: str, text: str) -> Prompt:
    """In the model's own turn, where a small one follows a pattern best."""
    return Prompt([Message("user", [task])], f"\n{lines}{_shown(text)} ->")


def labelled(examples: Iterable[tuple[str, str]]) -> str:
    return "".join(f"{_shown(text)} -> {label}\n" for text, label in examples)


def _shown(text: str) -> str:
    if len(text) > 2 * _END_CHARS:
        text = f"{text[:_END_CHARS]} ... {text[-_END_CHARS:]}"
    return json.dumps(clipped(text).rstrip(",.;:"), ensure_ascii=False)


def clipped(text: str, max_bytes: int = _MAX_TEXT_BYTES) -> str:
    """On one line, so that it cannot pose as an example or a finding."""
    return " ".join(text.split()).encode(errors="ignore")[:max_bytes].decode(errors="ignore")


def quoted(text: str) -> str:
    return json.dumps(clipped(text), ensure_ascii=False)


def quoted_whole(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def evenly(items: Sequence[T], limit: int) -> Sequence[T]:
    """All of them, or as many as `limit` from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(limit, len(items)))
    return [items[round(place)] for place in places]


def first_line_of(text: str) -> str:
    return clipped(text.strip().partition("\n")[0]).strip('"')


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())
