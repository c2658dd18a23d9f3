"""How often the Planner names the right media, and what cognition adds to a plain question."""

import json
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bench import report
from magus.api import Magus
from magus.evaluation.run import evaluate
from magus.service import Service

LABELS = Path(__file__).parent / "labels"
_QUESTIONS = ("Is there a person in the image?", "Is it daytime?", "Are there any animals?")


def read_labels(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (LABELS / name).read_text("utf-8").splitlines()]


def accuracy(service: Service, rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """`magus eval instructions`, as counts."""
    with tempfile.TemporaryDirectory() as scratch:
        (data := Path(scratch, "instructions.json")).write_text(json.dumps(list(rows)))
        figures = evaluate("instructions", data, Path(scratch, "out"), service.profile, {})
    scores = figures["arms"]["plan"]["scores"]
    num_plain = sum(not row["generate"] for row in rows)

    def count(name: str, total: int) -> int:
        return total and round(scores[name]["value"] * total / 100)

    return {
        "instructions": len(rows),
        "strict": count("strict", len(rows)),
        "flexible": count("flexible", len(rows)),
        "without_media": num_plain,
        "without_media_strict": count("without media", num_plain),
    }


def overhead(photos: Sequence[Path]) -> dict[str, Any]:
    """On the cheapest request: a new photo, a yes-or-no question, and no search."""
    times_s: dict[str, list[float]] = {"answer": [], "auto": []}
    with Magus() as magus:
        magus.ask("Is this a test?", photos[0], threshold=0)
        for index, photo in enumerate(photos[1:]):
            task = list(times_s)[index % 2]
            # Numbered, so that the gate never finds the whole question in its cache.
            question = f"Photo {index}. {_QUESTIONS[index // 2 % len(_QUESTIONS)]}"
            times_s[task].append(report.seconds(magus.ask, question, photo, threshold=0, task=task))
    medians_s = {task: statistics.median(times) for task, times in times_s.items()}
    return {"median_s": medians_s, "added_share": medians_s["auto"] / medians_s["answer"] - 1}
