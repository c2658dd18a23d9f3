"""Questions on print: what looking closer gains and costs, and what its confidence is worth."""

import json
import os
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby, pairwise
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from bench import report
from bench.planning import read_labels
from magus.api import Magus

_FILLER = "Staff check the housing for rust and leaks, and note what they find in the log."
_BINS = (0, 0.5, 0.8, 0.9, 1.01)
_FIELDS = {"total": "What is the total?", "date": "What is the date?"}


class Asked(NamedTuple):
    media: Path | None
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


def facts() -> Iterator[Asked]:
    return (
        Asked(None, row["question"], row["contains"], "fact") for row in read_labels("facts.jsonl")
    )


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


def length(scratch: Path, runs: int = 5) -> dict[str, Any]:
    """A process for each question, on a PDF that an earlier question has indexed."""
    from tests.helpers import printed

    def page(number: int) -> list[str]:
        fact = f"The relief valve of pump {number} opens at {number % 7 + 2}.5 bar."
        return [*[_FILLER] * 12, fact, *[_FILLER] * 12]

    def ask(path: Path, number: int) -> tuple[float, float]:
        question = f"At what pressure does the relief valve of pump {number} open?"
        command = [sys.executable, "-m", "magus", "ask", question, "-i", str(path), "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            assert process.stdout
            result, (*_, usage) = json.load(process.stdout), os.wait4(process.pid, 0)
        if not has_value(result["text"], f"{number % 7 + 2}.5"):
            raise RuntimeError(f"a wrong answer on {path.name}: {result['text']}")
        return result["usage"]["seconds"], usage.ru_maxrss / 2**20

    lengths = (1, 300, 2000)
    paths = {
        n: printed.pdf(scratch / f"{n}.pdf", [page(101 + i) for i in range(n)]) for n in lengths
    }
    first = {n: report.seconds(ask, path, 101) for n, path in paths.items()}
    later = [{n: ask(paths[n], 101 + 41 * run % n) for n in lengths} for run in range(1, runs + 1)]
    return {
        f"{n}_pages": {
            "first_process_s": first[n],
            "later_s": median(run[n][0] for run in later),
            "peak_gib": max(run[n][1] for run in later),
        }
        for n in lengths
    }
