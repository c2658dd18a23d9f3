"""Which frames of a video are worth a vector. Thumbnails decide, at a hundredth of the cost."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from magus_runtime.media.clips import Frames

VERSION = 1  # part of an index's key: raise it when other frames would be picked
PROBES_PER_S = 5
LOOKBACK_PROBES = 2  # whether a probe is a cut depends on this many before it

_THUMBNAIL_PX = 32
# In levels of 255. A cut changes the mean pixel by more than this, and by far more than the probe
# before did, which fast motion does not.
_CUT_LEVELS = 20
_STILL_LEVELS = 12  # the most that any pixel of a thumbnail moves by noise alone


class Probe(NamedTuple):
    time_s: float
    frame: Frames
    thumbnail: NDArray[np.int16]
    is_cut: bool  # a new shot starts here


class SampledFrame(NamedTuple):
    time_s: float
    frame: Frames
    cut_s: float  # when its shot began, or NaN unless it is that shot's first sample


def probe_times(duration_s: float, from_s: float = 0) -> list[float]:
    """With those before `from_s` that decide about the first cut."""
    first = max(0, round(from_s * PROBES_PER_S) - LOOKBACK_PROBES)
    count = max(1, math.ceil(round(duration_s * PROBES_PER_S, 3)))
    return [index / PROBES_PER_S for index in range(first, count)]


def probes(times_s: Iterable[float], frames: Iterable[Frames]) -> Iterator[Probe]:
    previous, last_change = None, 0.0
    for time_s, frame in zip(times_s, frames, strict=True):
        small = Image.fromarray(frame).resize((_THUMBNAIL_PX,) * 2, Image.Resampling.BOX)
        thumbnail = np.asarray(small, np.int16)
        change = 0.0 if previous is None else float(np.abs(thumbnail - previous).mean())
        is_cut = change > max(_CUT_LEVELS, last_change + min(last_change, _CUT_LEVELS))
        yield Probe(time_s, frame, thumbnail, is_cut or previous is None)
        previous, last_change = thumbnail, change


def samples(run: Iterable[Probe], gap_s: float) -> Iterator[SampledFrame]:
    """Half a gap into each shot, or at the middle of a shorter one; then once a gap if it changed.

    A run that starts inside a shot is sampled at once, as it cannot know of the sample before.
    """
    gap = max(1, int(gap_s * PROBES_PER_S))
    opening: list[Probe] = []  # of a shot that has no sample yet
    taken: Probe | None = None
    num_since = 0

    def first_sample(probe: Probe) -> SampledFrame:
        return SampledFrame(probe.time_s, probe.frame, opening[0].time_s)

    for probe in run:
        num_since += 1
        if probe.is_cut and opening:
            yield first_sample(opening[len(opening) // 2])
            opening = []
        if probe.is_cut or opening:
            opening.append(probe)
            if len(opening) > gap // 2:
                yield first_sample(probe)
                opening, taken, num_since = [], probe, 0
        elif taken is None or (
            num_since >= gap and np.abs(probe.thumbnail - taken.thumbnail).max() > _STILL_LEVELS
        ):
            yield SampledFrame(probe.time_s, probe.frame, math.nan)
            taken, num_since = probe, 0
    if opening:
        yield first_sample(opening[len(opening) // 2])
