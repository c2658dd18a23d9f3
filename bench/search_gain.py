"""Paired errors on closed questions: what each rule of search gains, and what rounding costs."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from bench.reading import reliability
from magus.api import Magus
from magus.evaluation.item import Item
from magus.evaluation.scores import Resamples
from magus.result import Result

PLAIN_AND_DEFAULT: dict[str, dict[str, Any]] = {"plain": {"threshold": 0}, "default": {}}
WITH_PAPERS_RULE = PLAIN_AND_DEFAULT | {"selector": {"expansion": "selector"}}


def measure(rows: list[dict[str, Any]], arms: Mapping[str, dict[str, Any]]) -> dict[str, Any]:
    """Each arm has caches of its own, so a photo is new to it at its first question."""
    items = _items(rows)
    is_wrong, times_s, outcomes = defaultdict(list), defaultdict(list), defaultdict(list)
    with ExitStack() as stack:
        runtimes = {arm: stack.enter_context(Magus()) for arm in arms}
        for _, (*on_photo,) in groupby(items, key=lambda item: item.cluster):
            for arm, options in arms.items():
                for item in on_photo:
                    result = _ask(runtimes[arm], item, **options)
                    is_wrong[arm].append(result.text != item.answer)
                    times_s[arm].append(result.usage.seconds)
                    outcomes[arm].append((result.confidence or 0, result.text == item.answer))

    resamples = Resamples(items)
    plain = resamples.mean(is_wrong["plain"])
    return {
        "photos": resamples.num_clusters,
        "questions": {group: int(is_in.sum()) for group, is_in in resamples.groups.items()},
        "errors": {
            arm: {group: int(is_in[wrong].sum()) for group, is_in in resamples.groups.items()}
            for arm, wrong in is_wrong.items()
        },
        "share_of_errors_saved": {
            arm: resamples.summary(1 - resamples.mean(wrong) / plain)
            for arm, wrong in is_wrong.items()
        },
        "mean_s": {arm: float(np.mean(times)) for arm, times in times_s.items()},
        "reliability": reliability(outcomes["default"]),
    }


def against_fp32(rows: list[dict[str, Any]], scratch: Path) -> dict[str, Any]:
    """The plain answer's accuracy in percent, in the default precision and without rounding."""
    (exact := scratch / "fp32.toml").write_text('[model]\nprecision = "fp32"')
    items, points = _items(rows), {}
    for name, profile in {"default": "small", "fp32": str(exact)}.items():
        with Magus(profile) as magus:
            points[name] = [100 * (_ask(magus, i, threshold=0).text == i.answer) for i in items]
    resamples = Resamples(items)
    accuracy = {name: resamples.mean(each) for name, each in points.items()}
    accuracy["difference"] = accuracy["default"] - accuracy["fp32"]
    return {"questions": len(items)} | {k: resamples.summary(v) for k, v in accuracy.items()}


def _items(rows: list[dict[str, Any]]) -> list[Item]:
    return [
        Item(
            r["id"], r["question"], [r["media"]], r.get("choices", ()), r["answer"], [r["category"]]
        )
        for r in sorted(rows, key=lambda row: row["media"])
    ]


def _ask(magus: Magus, item: Item, **options: Any) -> Result:
    return magus.ask(item.text, item.media, choices=item.options or None, task="answer", **options)
