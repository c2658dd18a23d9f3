"""How far the default precision is from Transformers in fp32, and what that costs in answers."""

import asyncio
import json
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from bench.forced import forced_logits, mean_kl, user_prompt
from bench.reference import Reference
from magus.api import Magus
from magus.pipeline.question import Question
from magus.result import Result
from magus_runtime.llm.local import LocalModel

_PROMPTS = ("Describe the image in detail.", "What is happening here, and why?")
_FORCED_TOKENS = 48
_THINGS = ("person", "car", "chair", "dog")


def divergence(model: LocalModel, peer: Reference, photos: Sequence[Path]) -> dict[str, Any]:
    """Over Transformers' own greedy continuations."""
    by_photo = []
    for i, photo in enumerate(photos):
        text = _PROMPTS[i % len(_PROMPTS)]
        inputs = peer.inputs(text, [photo])
        forced = peer.generate(inputs, _FORCED_TOKENS, exact=True)
        ours = forced_logits(model, user_prompt(model, text, [photo]), forced)
        by_photo.append(mean_kl(peer.logits(inputs, forced), ours))
    return {
        "mean_kl": fmean(by_photo),
        "tokens": _FORCED_TOKENS * len(photos),
        "by_photo": by_photo,
    }


def batch_effect(photos: Sequence[Path]) -> dict[str, Any]:
    """How far a plain answer's confidence moves between running alone and in a crowd."""
    cases = [(f"Is there a {thing} in the image?", photo) for photo in photos for thing in _THINGS]

    async def together(magus: Magus) -> list[Result]:
        return await asyncio.gather(*(magus.ask_async(*case, threshold=0) for case in cases))

    with Magus() as magus:
        alone = [magus.ask(*case, threshold=0) for case in cases]
    with Magus() as magus:
        batched = asyncio.run(together(magus))
    pairs = list(zip(alone, batched, strict=True))
    changes = [abs((a.confidence or 0) - (b.confidence or 0)) for a, b in pairs]
    return {
        "questions": len(cases),
        "mean_change": fmean(changes),
        "max_change": max(changes),
        "answers_changed": sum(a.text != b.text for a, b in pairs),
    }


def read_questions(path: Path) -> list[dict[str, Any]]:
    rows = map(json.loads, path.read_text("utf-8").splitlines())
    return [row | {"media": path.parent / row["media"]} for row in rows]


def presence_questions(folder: Path) -> list[dict[str, Any]]:
    rows = read_questions(folder / "questions.jsonl")
    return [row for row in rows if row["category"] == "presence"]


def num_right(magus: Magus, rows: list[dict[str, Any]], threshold: float | None) -> int:
    answers = (magus.ask(row["question"], row["media"], threshold=threshold) for row in rows)
    return sum(answer.text == row["answer"] for answer, row in zip(answers, rows, strict=True))


def num_right_in_transformers(peer: Reference, rows: list[dict[str, Any]]) -> int:
    """The same prompt as our plain answer, and the first word that the model generates."""
    right = 0
    for row in rows:
        question = Question.parse(row["question"])
        inputs = peer.inputs(f"{question.text}\n{question.answer_format}", [row["media"]])
        word = peer.processor.tokenizer.decode(peer.generate(inputs, max_tokens=1))
        right += word.strip().lower() == row["answer"]
    return right
