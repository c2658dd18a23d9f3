"""The print on a video's frames. Edges decide which to read, at a hundredth of the cost.

Print is a row of strokes that hold still, whatever moves behind or beside them. A frame is read
when such a row comes or goes, so a pointer or a speaker beside a slide costs next to nothing.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from PIL import Image

from magus_runtime.media.clips import Frames
from magus_runtime.media.layout import TextLine

VERSION = 3  # part of an index's key: raise it when other frames would be read
PROBE_PIXELS, READ_PIXELS = 640 * 360, 1920 * 1080

_CELL_PX = 16  # so that a cell's row of edges is one uint16
_STRONG_LEVELS, _FAINT_LEVELS = 48, 20  # of 255. The gap keeps noise from making or ending an edge
_MIN_EDGES, _MIN_HELD_SHARE = 10, 0.6  # of a cell with print
_ROW_CELLS, _MIN_IN_ROW = 5, 3  # a pointer is narrower
_EVEN_LEVELS, _MIN_EVEN_SHARE = 3, 0.4  # within a cell; of the cells of a plain ground
_MIN_STILL_SHARE = 0.98  # of the cells of a slide that is set on a photo
# A token bucket, for tickers and burnt-in captions: at most 60 reads, and 360 more for each hour.
_BURST_READS, _SECONDS_PER_READ = 60, 10

Edges = NDArray[np.uint16]  # (rising and falling, height, columns of cells), a bit for each pixel
Cells = NDArray[np.bool_]


class Screen(NamedTuple):
    """A stretch in which the same print is shown."""

    start_s: float
    end_s: float
    lines: list[TextLine]
    time_s: float  # of the frame that was read
    is_plain: bool = False  # its ground is mostly even or still, unlike a camera's

    @property
    def text(self) -> str:
        return " ".join(line.text for line in self.lines)


class _Probe(NamedTuple):
    time_s: float
    grey: NDArray[np.int16]
    strong: Edges
    faint: Edges


def probe_times(duration_s: float) -> list[float]:
    """The middle of each second, so that a change is put at the whole second between two."""
    return np.arange(0.5, duration_s).tolist() if duration_s > 1.5 else [duration_s / 2] * 2


def screens(
    frames: Iterable[Frames], duration_s: float, read: Callable[[float], list[TextLine]]
) -> list[Screen]:
    """`frames` are those of `probe_times`, and `read` recognises the frame of a time."""
    shown: list[Screen] = []
    is_plain: list[bool] = []  # for each second

    def pairs() -> Iterator[tuple[_Probe, _Probe]]:
        for now, after in pairwise(map(_probe, probe_times(duration_s), frames)):
            yield now, after
            is_plain.append(bool(shown and shown[-1].lines) and _is_plain(now.grey, after.grey))

    def until(screen: Screen, end_s: float) -> Screen:
        votes = is_plain[int(screen.start_s) : math.ceil(end_s)]
        return screen._replace(end_s=end_s, is_plain=2 * sum(votes) >= len(votes))

    for screen in _changes(pairs(), read):
        if not shown or screen.text != shown[-1].text:
            shown.append(screen)
    bounds_s = [*(screen.start_s for screen in shown), round(duration_s, 3)]
    return [until(s, end_s) for s, end_s in zip(shown, bounds_s[1:], strict=True) if s.lines]


def _changes(
    pairs: Iterable[tuple[_Probe, _Probe]], read: Callable[[float], list[TextLine]]
) -> Iterator[Screen]:
    """Each with no end yet, and with no lines where the print has gone."""
    num_reads_left, earliest_s = float(_BURST_READS), 0.0
    for number, (now, after) in enumerate(pairs):
        if not number:
            # Of the frame that was read last: all its lasting edges, and those of its lines.
            known = lettering = np.zeros_like(now.strong)
            is_in_line, changed_s = _count(known) > 0, np.zeros(_count(known).shape)
        num_reads_left = min(num_reads_left + 1 / _SECONDS_PER_READ, _BURST_READS)
        held = now.strong & after.faint
        num_held = _count(held)
        is_print = num_held >= np.maximum(_MIN_EDGES, _MIN_HELD_SHARE * _count(now.strong))
        is_new = is_print & (_count(held & ~known) >= _MIN_EDGES)
        num_gone = _count(lettering & ~now.faint & ~after.faint)
        is_gone, is_wiped = num_gone >= _MIN_EDGES, 2 * num_gone.sum() > _count(lettering).sum()
        changed = _in_rows(is_new | is_gone) | is_gone & is_wiped
        # Less than a word may be another figure, but is more often the pointer.
        if not changed.any() and num_reads_left > _BURST_READS / 2:
            changed = is_new & is_gone & is_in_line
        has_print = bool(_in_rows(is_print).any())
        if changed.any() and (num_reads_left >= 1 or not has_print):
            # In the earlier frame, the last slide may still be fading.
            lines = read(after.time_s) if has_print else []
            # A window or a chair is often read as one character.
            lines = [line for line in lines if sum(map(str.isalnum, line.text)) > 1]
            start_s = max(earliest_s, float(np.median(changed_s[changed]) // 1))
            yield Screen(start_s, start_s, lines, after.time_s)
            num_reads_left, earliest_s = num_reads_left - has_print, now.time_s + 0.5
            is_in_line = _covered(lines, is_print.shape)
            known = _only(now.faint, (num_held >= _MIN_EDGES / 2) & has_print)
            lettering = _only(held, is_in_line)
        moved = now.strong & ~after.faint | after.strong & ~now.faint
        changed_s[_count(moved) >= _MIN_EDGES] = after.time_s


def _probe(time_s: float, frame: Frames) -> _Probe:
    size = [max(1, side // _CELL_PX) * _CELL_PX for side in frame.shape[1::-1]]
    grey = np.asarray(Image.fromarray(frame).convert("L").resize((size[0], size[1])), np.int16)
    steps = np.zeros_like(grey)
    steps[:, 1:-1] = grey[:, 2:] - grey[:, :-2]
    strong, faint = (
        np.packbits([steps >= levels, steps <= -levels], axis=2).view(np.uint16)
        for levels in (_STRONG_LEVELS, _FAINT_LEVELS)
    )
    return _Probe(time_s, grey, strong, faint)


def _count(edges: Edges) -> NDArray[np.int_]:
    """In each cell."""
    return np.bitwise_count(edges).reshape(2, -1, _CELL_PX, edges.shape[2]).sum((0, 2), int)


def _only(edges: Edges, cells: Cells) -> Edges:
    return edges * cells.repeat(_CELL_PX, axis=0)


def _in_rows(cells: Cells) -> Cells:
    padded = np.pad(cells, [(0, 0), (_ROW_CELLS // 2,) * 2])
    return cells & (sliding_window_view(padded, _ROW_CELLS, axis=1).sum(axis=2) >= _MIN_IN_ROW)


def _covered(lines: Iterable[TextLine], shape: tuple[int, ...]) -> Cells:
    cells = np.zeros(shape, bool)
    for _, box in lines:
        top, left, bottom, right = np.array([box.top, box.left, box.bottom, box.right]) * (
            2 * shape
        )
        cells[int(top) : int(bottom) + 1, int(left) : int(right) + 1] = True
    return cells


def _is_plain(earlier: NDArray[np.int16], grey: NDArray[np.int16]) -> bool:
    shape = len(grey) // _CELL_PX, _CELL_PX, -1, _CELL_PX
    is_even = np.ptp(grey.reshape(shape), axis=(1, 3)) <= _EVEN_LEVELS
    is_still = np.abs(grey - earlier).reshape(shape).mean(axis=(1, 3)) <= _EVEN_LEVELS
    return bool(is_even.mean() >= _MIN_EVEN_SHARE or is_still.mean() >= _MIN_STILL_SHARE)
