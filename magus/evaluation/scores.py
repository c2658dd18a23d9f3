"""Scores with paired intervals, by a bootstrap over the media."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from magus.evaluation.item import Item

# A figure on the items as they are, and then on each resample. Sums and differences keep the pairs.
Draws = NDArray[np.float64]

_NUM_RESAMPLES = 2000


class Resamples:
    """Each takes or leaves all the questions on a photo or video together."""

    def __init__(self, items: Sequence[Item]) -> None:
        numbers: dict[object, int] = {}
        self.items = items
        self._clusters = np.array([numbers.setdefault(i.cluster, len(numbers)) for i in items])
        self.num_clusters = count = len(numbers)
        self.groups = {
            group: np.array([group in item.groups for item in items])
            for group in sorted({group for item in items for group in item.groups})
        }

        drawn = np.random.default_rng(0).multinomial(count, [1 / count] * count, _NUM_RESAMPLES)
        self._weights = np.vstack([np.ones(count), drawn])

    def mean(self, values: Sequence[float], group: str | None = None) -> Draws:
        is_in = np.ones(len(values)) if group is None else self.groups[group]
        sums, sizes = (
            self._weights @ np.bincount(self._clusters, per_item)
            for per_item in (is_in * np.asarray(values, float), is_in)
        )
        # A resample that has none of a small group leaves its figure as it is.
        return np.where(sizes > 0, sums / np.maximum(sizes, 1), sums[0] / sizes[0])

    def summary(self, draws: Draws) -> dict[str, float | None]:
        """With its 95% interval, of which one photo can tell nothing."""
        low, high = np.percentile(draws[1:], [2.5, 97.5]).tolist()
        if self.num_clusters < 2:
            low = high = None
        return {"value": float(draws[0]), "low": low, "high": high}


class Sheet:
    """One arm's replies, marked."""

    def __init__(self, resamples: Resamples, replies: Sequence[str], right: Sequence[bool]) -> None:
        self._resamples = resamples
        self.items, self.replies, self.right = resamples.items, replies, right

    def percent(self, values: Sequence[float], group: str | None = None) -> Draws:
        return 100 * self._resamples.mean(values, group)

    def by_group(self, values: Sequence[float]) -> dict[str, Draws]:
        return {group: self.percent(values, group) for group in self._resamples.groups}
