"""What cognition hands to deliberation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from magus.result import PlanStep

MEDIA = ("image", "video", "audio")


@dataclass(frozen=True)
class Plan:
    intent: str
    steps: list[PlanStep]
    # Step -> the given picture that it starts from, where that is not left to the default.
    pictures: Mapping[int, Path | None] = field(default_factory=dict)
    is_reworded: bool = False  # its instructions are the Planner's, and each stands alone
    wants_chapters: bool = False  # of its recordings, and nothing else

    @property
    def is_plain(self) -> bool:
        return [step.task for step in self.steps] == ["understand"]


def plain_plan(text: str, kinds: Sequence[str]) -> Plan:
    return Plan(text, [PlanStep("understand", richest(kinds), text, [])])


def richest(kinds: Sequence[str]) -> str:
    kinds = [{"subtitles": "audio", "document": "image"}.get(kind, kind) for kind in kinds]
    return next((kind for kind in ("video", "audio", "image") if kind in kinds), "text")
