"""The Judgers and the Scorer of the MAGUS paper (section 3.2 and appendix 1).

A Judger asks one question for each dimension. The media and the description come first, so the
questions are branches on one encoding. The Scorer sees only the findings, which are words.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from magus.agents.generation import prompts
from magus.agents.replies import clipped, pick, quoted, say
from magus_engines.errors import MagusError
from magus_runtime.concurrency import together
from magus_runtime.llm.client import ModelClient
from magus_runtime.llm.local import ModelSession
from magus_runtime.llm.messages import Message, Part, Prompt


class Judgement(NamedTuple):
    score: float  # 0 to 1
    report: dict[str, str]  # dimension -> "grade" or "grade: reason", for those that were judged


async def judge(
    model: ModelSession,
    modality: str,
    description: str,
    parts: Sequence[Part],
    *,
    finding_tokens: int,
) -> Judgement:
    """Raises `MagusError` if the model gives no verdict."""
    description, questions = quoted(description), prompts.DIMENSIONS[modality]
    shared = parts if modality == "audio" else [*parts, f"\nDescription: {description}\n"]
    findings = await together(
        _find(model.client("judger"), [*shared, question.format(description)], finding_tokens)
        for question in questions.values()
    )
    report = {name: found for name, found in zip(questions, findings, strict=True) if found}
    if (
        2 * len(report) < len(questions)
        or (score := await _score(model.client("scorer"), report)) is None
    ):
        raise MagusError("the model gave no verdict, or the prompt was too long for it")
    return Judgement(score, report)


def faults(report: Mapping[str, str], limit: int) -> list[str]:
    """The report's worst findings, worst first, a line each."""
    worst = sorted(report, key=lambda name: prompts.GRADES.index(report[name].partition(":")[0]))
    return [f"{dimension}: {report[dimension]}" for dimension in worst[:limit]]


async def _find(model: ModelClient, question: Sequence[Part], reason_tokens: int) -> str | None:
    asked = Message("user", [*question, " Answer yes or no."])
    if (beliefs := await pick(model, Prompt([asked]), ["yes", "no"])) is None:
        return None
    yes, no = beliefs
    grade = prompts.GRADES[min(int(yes * len(prompts.GRADES)), len(prompts.GRADES) - 1)]
    if not reason_tokens:
        return grade
    answered = Message("assistant", ["Yes." if yes >= no else "No."])
    prompt = Prompt([asked, answered, Message("user", [prompts.REASON])])
    reason = clipped((await say(model, prompt, reason_tokens)).text)
    return f"{grade}: {reason}" if reason else grade


async def _score(model: ModelClient, report: Mapping[str, str]) -> float | None:
    """The expected grade."""
    lines = [f"{dimension}: {finding}" for dimension, finding in report.items()]
    asked = Message("user", ["\n".join([prompts.SCORER, *lines])])
    beliefs = await pick(model, Prompt([asked], " Overall, the result is"), prompts.GRADES)
    if beliefs is None:
        return None
    return min(1.0, sum(grade * p for grade, p in enumerate(beliefs)) / (len(beliefs) - 1))
