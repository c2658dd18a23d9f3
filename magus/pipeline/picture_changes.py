"""Where a video turns to something else, and not merely to another shot of the same."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from magus_runtime.concurrency import check_cancelled
from magus_runtime.index.frame_index import FrameIndex

# The cosine distances that part two long stretches. A camera that only pans needs more.
_AT_A_CUT, _IN_A_SHOT = 0.05, 0.25
# Shots of one scene lie 0.1 to 0.3 apart, so the shorter of two stretches adds to that.
_LENGTHS_S, _ADDED = (0, 5, 20), (0.45, 0.15, 0)
_SAME_VIEW, _RECENT = 0.9, 3  # a cosine; the stretches within which a view counts as coming back
_TURN_S = 30  # views that take longer turns are no dialogue


class PictureChange(NamedTuple):
    time_s: float
    distance: float
    recurs: bool  # one side's picture is also shown on the other


def picture_changes(
    index: FrameIndex, start_s: float, end_s: float, min_s: float
) -> list[PictureChange]:
    """Neighbours are merged, the most alike first. Cutting to and fro is no change. It blocks."""
    first, stop = (
        bisect_left(index.segments, time_s, key=lambda s: (s.start_s + s.end_s) / 2)
        for time_s in (start_s, end_s)
    )
    stretches = index.segments[first:stop]
    sums = [index.vectors[s.samples].float().numpy().sum(axis=0) for s in stretches]

    def distance(one: int, other: int) -> float:
        return 1 - float(_unit(sums[one]) @ _unit(sums[other]))

    def shorter_s(seam: int) -> float:
        return min(each.end_s - each.start_s for each in stretches[seam : seam + 2])

    def contrast(seam: int) -> float:
        """Below 1, the stretches on its two sides belong together."""
        least = _AT_A_CUT if stretches[seam + 1].starts_shot else _IN_A_SHOT
        least += float(np.interp(shorter_s(seam), _LENGTHS_S, _ADDED))
        return distance(seam, seam + 1) / (least if shorter_s(seam) >= min_s else 2)

    contrasts = np.array([contrast(seam) for seam in range(len(stretches) - 1)])
    while len(contrasts) and contrasts[seam := int(contrasts.argmin())] < 1:
        check_cancelled()
        sums[seam] = sums[seam] + sums.pop(seam + 1)
        stretches[seam] = stretches[seam]._replace(end_s=stretches.pop(seam + 1).end_s)
        contrasts = np.delete(contrasts, seam)
        for beside in range(max(0, seam - 1), min(seam + 1, len(contrasts))):
            contrasts[beside] = contrast(beside)

    def comes_back(one: int, step: int) -> bool:
        others = (one + step * count for count in range(2, _RECENT + 1))
        return any(0 <= n < len(sums) and 1 - distance(one, n) > _SAME_VIEW for n in others)

    sides = {n: (comes_back(n - 1, 1), comes_back(n, -1)) for n in range(1, len(stretches))}
    return [
        PictureChange(stretches[n].start_s, distance(n - 1, n), any(both))
        for n, both in sides.items()
        if not all(both) or shorter_s(n - 1) > _TURN_S
    ]


def typical_time(index: FrameIndex, start_s: float, end_s: float) -> float:
    """Of the frame that is most like the others of that range."""
    samples = index.samples_in(start_s, end_s)
    vectors = index.vectors[samples.start : samples.stop].float()
    time_s = float(index.times_s[samples[int((vectors @ vectors.mean(dim=0)).argmax())]])
    return time_s if start_s <= time_s < end_s else (start_s + end_s) / 2


def _unit(vector: NDArray[np.float32]) -> NDArray[np.float32]:
    return vector / np.linalg.norm(vector)
