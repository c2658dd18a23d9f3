"""What cognition hands to deliberation, and how labelled phrases become it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from magus.result import PlanStep

MEDIA = ("image", "video", "audio")

_POINTS_BACK = re.compile(
    r"\b(it|its|this|that|these|those|them|their|him|his|her|same|match\w*|answer)\b", re.IGNORECASE
)
_LEADING_LINK = re.compile(r"^((and|then|plus|but|also|along with|with|including)\b[\s,]*)+", re.I)


@dataclass(frozen=True)
class Plan:
    intent: str
    steps: list[PlanStep]


def plain_plan(text: str, kinds: Sequence[str]) -> Plan:
    return Plan(text, [PlanStep("understand", _richest(kinds), text, [])])


def steps_of(phrases: Sequence[str], labels: Sequence[str], kinds: Sequence[str]) -> list[PlanStep]:
    """At most one step for the answer and for each medium, so that a slip has a bounded cost."""
    words: dict[str, str] = {}
    owner = next(label for label in labels if label != "nothing")
    for phrase, label in zip(phrases, labels, strict=True):
        owner = owner if label == "nothing" else label
        words[owner] = words.get(owner, "") + phrase

    steps: list[PlanStep] = []
    for index, (label, text) in enumerate(words.items()):
        instruction = _LEADING_LINK.sub("", text.strip()).rstrip(",;:") or text
        earlier = list(words)[:index]
        if label == "text":  # with no file of the user's, it can only be about what was made
            uses = [] if kinds else list(range(index))
            steps.append(PlanStep("understand", _richest(kinds or earlier), instruction, uses))
        else:
            uses = _sources(label, earlier) if _POINTS_BACK.search(text) else []
            steps.append(PlanStep("generate", label, instruction, uses))
    return steps


def _sources(modality: str, earlier: list[str]) -> list[int]:
    """What "it" stands for: the answer, or else the step before. A video starts from the image."""
    wanted = ("text", "image") if modality == "video" else ("text",)
    found = [index for index, label in enumerate(earlier) if label in wanted]
    return found or list(range(len(earlier)))[-1:]


def _richest(kinds: Sequence[str]) -> str:
    kinds = [{"subtitles": "audio", "document": "image"}.get(kind, kind) for kind in kinds]
    return next((kind for kind in ("video", "audio", "image") if kind in kinds), "text")
