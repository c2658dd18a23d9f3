"""Where a sound falls silent and starts again, as between the tracks of an album."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from magus_runtime.concurrency import check_cancelled
from magus_runtime.media.clips import Samples

RATE_HZ = 8000

_TICK_S, _MIN_SILENCE_S = 0.1, 1.5
_SILENT_SHARE = 0.02  # of the median peak of a tick: -34 dB


def silences(blocks: Iterable[Samples]) -> list[tuple[float, float]]:
    """Those with sound on both sides, in seconds. It blocks."""
    peaks = np.concatenate([[], *_peaks(blocks)])
    if not peaks.any():
        return []
    sounding_s = _TICK_S * np.flatnonzero(peaks > _SILENT_SHARE * np.median(peaks[peaks > 0]))
    gaps = ((before + _TICK_S, after) for before, after in pairwise(sounding_s.tolist()))
    return [(start_s, end_s) for start_s, end_s in gaps if end_s - start_s >= _MIN_SILENCE_S]


def _peaks(blocks: Iterable[Samples]) -> Iterator[NDArray[np.float32]]:
    held, tick = np.zeros(0, np.float32), round(_TICK_S * RATE_HZ)
    for block in blocks:
        check_cancelled()
        held = np.concatenate([held, block])
        whole, held = np.split(held, [len(held) // tick * tick])
        yield np.abs(whole).reshape(-1, tick).max(axis=1)
