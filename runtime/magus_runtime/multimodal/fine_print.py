"""Telling in milliseconds whether a picture has print that scaling it down would blur.

Fur, leaves and gravel lose as much in scaling as print does, but seeing more of them changes no
answer. Print differs in having strokes on an even ground, and in running along lines.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from magus_runtime.media import Picture

_SEARCHED_PIXELS = 1e6
_CELL_PX = 16
_MIN_CONTRAST = 48  # of 255, between a cell's ink and its ground
_GROUND_TOLERANCE = 0.03  # of that contrast
_MIN_GROUND, _MIN_INK = 0.35, 0.04  # shares of a cell
_MIN_CROSSINGS = 0.5  # of strokes, by a line through the cell in either direction
_RUN_CELLS = 3
# A page has 30 runs or more, and a photo seldom 10. The more is scaled away, the fewer will do.
_MIN_RUNS, _MIN_RUNS_TIMES_LOSS = 3, 6
_OBLONG = 3

SQUEEZED = "it is so tall or wide that it was scaled down too far to read; crop it"


def is_squeezed(picture: Picture, reduction: float) -> bool:
    """Whether it is so tall or wide that the model sees little of it, with print or without."""
    short_px, long_px = sorted((picture.width, picture.height))
    return min(long_px / short_px, reduction) >= _OBLONG


def has_fine_print(picture: Picture, reduction: float) -> bool:
    """If the model sees one pixel for `reduction` of the picture's."""
    if reduction <= 1:
        return False
    grey = picture.grey(_SEARCHED_PIXELS)
    num_runs = max(_runs(np.asarray(image)) for image in (grey, grey.reduce(2)))
    return num_runs >= max(_MIN_RUNS, _MIN_RUNS_TIMES_LOSS / (reduction - 1))


def _runs(grey: NDArray[np.uint8]) -> int:
    rows, columns = (side // _CELL_PX for side in grey.shape)
    if min(rows, columns) < _RUN_CELLS:
        return 0
    cut = grey[: rows * _CELL_PX, : columns * _CELL_PX]
    cells = cut.reshape(rows, _CELL_PX, columns, _CELL_PX).swapaxes(1, 2).reshape(rows, columns, -1)
    is_print = np.ptp(cells, axis=2) >= _MIN_CONTRAST
    cells = cells[is_print].astype(np.int16)
    ranked, middle = np.sort(cells), _CELL_PX**2 // 2
    # Both in half levels, so that a median is whole.
    contrast = 2 * (ranked[:, -1:] - ranked[:, :1])
    off_ground = np.abs(2 * cells - ranked[:, middle - 1 : middle + 1].sum(1, np.int16)[:, None])
    is_ground = off_ground < np.ceil(_GROUND_TOLERANCE * contrast).astype(np.int16)
    is_print[is_print] = has_ground = is_ground.mean(axis=1) >= _MIN_GROUND  # few of a photo's

    ink = (off_ground[has_ground] > 0.4 * contrast[has_ground]).reshape(-1, _CELL_PX, _CELL_PX)
    crossings = [np.diff(ink, axis=axis).sum(axis=(1, 2)) / _CELL_PX for axis in (1, 2)]
    has_strokes = np.minimum(*crossings) >= _MIN_CROSSINGS
    is_print[is_print] = has_strokes & (ink.mean(axis=(1, 2)) >= _MIN_INK)
    runs = (sliding_window_view(is_print, _RUN_CELLS, axis).all(axis=2) for axis in (0, 1))
    return max(int(each.sum()) for each in runs)
