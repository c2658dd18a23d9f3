"""Questions on print: what looking closer gains and costs, and what its confidence is worth."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby, pairwise
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from magus.api import Magus

_BINS = (0, 0.5, 0.8, 0.9, 1.01)
_FIELDS = {"total": "What is the total?", "date": "What is the date?"}


class Asked(NamedTuple):
    media: Path
    question: str
    value: str  # which a right answer has in it
    kind: str


def receipts(folder: Path, numbers: Sequence[int]) -> Iterator[Asked]:
    """From a clone of zzzDavid/ICDAR-2019-SROIE."""
    for number in numbers:
        key = json.loads((folder / f"data/key/{number:03}.json").read_text("utf-8"))
        for field, question in _FIELDS.items():
            if value := re.sub(r"^(RM|\$)\s*", "", key[field]):
                yield Asked(folder / f"data/img/{number:03}.jpg", question, value, field)


def documents(folder: Path) -> Iterator[Asked]:
    for row in map(json.loads, (folder / "questions.jsonl").read_text("utf-8").splitlines()):
        kind = "video" if row["media"].endswith(".mp4") else "page"
        yield Asked(folder / row["media"], row["question"], row["contains"], kind)


def has_value(answer: str, value: str) -> bool:
    """Whatever its case and its commas, but not as a part of a longer number."""
    pattern = r"\s*".join(map(re.escape, value.replace(",", "").split()))
    return bool(re.search(rf"(?<!\d){pattern}(?!\d)", answer.replace(",", ""), re.IGNORECASE))


def reliability(outcomes: Sequence[tuple[float, bool]]) -> dict[str, dict[str, int]]:
    """Of confidences, and whether each answer was right."""
    table = {}
    for low, high in pairwise(_BINS):
        inside = [is_right for confidence, is_right in outcomes if low <= confidence < high]
        table[f"{low:g} to {min(high, 1):g}"] = {"answers": len(inside), "right": sum(inside)}
    return table


def measure(questions: Sequence[Asked], scratch: Path, arms: Sequence[str]) -> dict[str, Any]:
    """The arms take turns on each file, and each has caches of its own."""
    (tiled := scratch / "tiled.toml").write_text("[model]\nimage_tokens = 640")
    ways: dict[str, tuple[str | Path, dict[str, Any]]] = {
        "plain": ("small", {"threshold": 0}),
        "default": ("small", {}),
        "ten_tiles": (tiled, {"threshold": 0, "detail": "low"}),
    }
    rows = defaultdict(list)
    with ExitStack() as stack:
        runtimes = {arm: stack.enter_context(Magus(ways[arm][0])) for arm in arms}
        for _, (*on_file,) in groupby(questions, lambda asked: asked.media):
            for arm, runtime in runtimes.items():
                for asked in on_file:
                    result = runtime.ask(asked.question, asked.media, **ways[arm][1])
                    rows[arm].append((asked.kind, result, has_value(result.text, asked.value)))
    kinds = dict.fromkeys(asked.kind for asked in questions)
    return {"questions": {kind: sum(q.kind == kind for q in questions) for kind in kinds}} | {
        arm: {
            "right": {kind: sum(ok for own, _, ok in done if own == kind) for kind in kinds},
            "mean_s": fmean(result.usage.seconds for _, result, _ in done),
            "reliability": reliability([(result.confidence or 0, ok) for _, result, ok in done]),
        }
        for arm, done in rows.items()
    }
