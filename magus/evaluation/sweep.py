"""The MAGUS paper's figure 5, from one run that never stopped early.

The threshold decides only where a search ends. So a search at any threshold is a prefix of the one
at 1, in the order of its nodes.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from magus.agents.reasoning.actions import CLOSER_LOOKS
from magus.batch.output import OutputRow

THRESHOLDS = [*(step / 20 for step in range(20)), 0.97, 0.99, 1.0]
_NUM_BINS = 20


def at_threshold(row: OutputRow, threshold: float) -> OutputRow:
    """The row with the `text` and `cost` that its search would have ended with."""
    costs = row.get("node_costs")  # none if it failed, or if Symphony answered
    if not costs or threshold >= 1:
        return row
    nodes = row["trace"]["nodes"]
    looks_closer = any(action in CLOSER_LOOKS for action in nodes[-1]["actions"])
    for index, node in enumerate(nodes):
        if index == 0 and looks_closer and threshold > 0:
            continue  # however sure the root is of print that it could not read
        if (node["score"] or 0) >= threshold:
            # It beats all before it. The search also waits for those, and for none after it.
            cost = max(costs[: index + 1], key=lambda cost: cost["seconds"])
            return row | {"text": node["text"], "cost": cost}
    return row


def histogram(rows: Sequence[OutputRow], is_right: Sequence[bool]) -> dict[str, list[Any]]:
    """Of the plain answers' confidence."""
    scores: dict[str, list[float]] = {"right": [], "wrong": []}
    for row, right in zip(rows, is_right, strict=True):
        if row.get("node_costs") and (score := row["trace"]["nodes"][0]["score"]) is not None:
            scores["right" if right else "wrong"].append(score)
    edges = np.arange(_NUM_BINS + 1) / _NUM_BINS
    counts = {name: np.histogram(values, edges)[0].tolist() for name, values in scores.items()}
    return {"edges": edges.tolist()} | counts


def draw(sweep: dict[str, Any], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((13, 3.8), layout="constrained")
    figure.suptitle(title)
    confidence, accuracy, calls = figure.subplots(1, 3)
    edges, right, wrong = (sweep["histogram"][key] for key in ("edges", "right", "wrong"))
    confidence.bar(edges[:-1], right, 1 / _NUM_BINS, align="edge", label="right")
    confidence.bar(edges[:-1], wrong, 1 / _NUM_BINS, right, align="edge", label="wrong")
    confidence.set(xlabel="confidence of the plain answer", ylabel="questions")
    confidence.legend()

    points = sweep["points"]
    thresholds = [point["threshold"] for point in points]
    name, plain = next(iter(points[0]["scores"].items()))
    scores = [point["scores"][name] for point in points]
    accuracy.plot(thresholds, [score["value"] for score in scores], ".-")
    if plain["low"] is not None:
        low, high = ([plain["value"] + s["gain"][end] for s in scores] for end in ("low", "high"))
        label = "95% interval of the gain"
        accuracy.fill_between(thresholds, low, high, alpha=0.2, label=label)
    accuracy.axhline(plain["value"], color="grey", linestyle=":", label="plain answer")
    accuracy.set(xlabel="threshold", ylabel=name)
    accuracy.legend()

    for axes, key, colour in ((calls, "calls", "C0"), (calls.twinx(), "seconds", "C1")):
        axes.plot(thresholds, [point["cost"][key] for point in points], ".-", color=colour)
        axes.set_ylabel(f"{key} a question", color=colour)
        axes.set(xlabel="threshold", ylim=(0, None))
    figure.savefig(path, dpi=120)
