"""A picture cut as SmolVLM2 reads it, for the peers that are handed pixels."""

import math
from pathlib import Path

import numpy as np
from PIL import Image

TILE_PX = 512


def cut(path: Path, tiles_per_side: int = 1) -> np.ndarray:
    """Bytes as (tile, row, column, colour): a grid, if there is one, then the whole picture."""
    picture, grid = Image.open(path).convert("RGB"), []
    if tiles_per_side > 1:
        columns, rows = (
            math.ceil(tiles_per_side * side_px / max(picture.size)) for side_px in picture.size
        )
        picture = picture.resize((columns * TILE_PX, rows * TILE_PX), Image.Resampling.LANCZOS)
        strips = np.split(np.asarray(picture), rows)
        grid = [tile for strip in strips for tile in np.split(strip, columns, axis=1)]
    whole = picture.resize((TILE_PX, TILE_PX), Image.Resampling.LANCZOS)
    return np.stack([*grid, np.asarray(whole)])
