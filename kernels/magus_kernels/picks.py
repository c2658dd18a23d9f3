"""What `confidence.py` and its Triton kernels are asked for."""

from typing import NamedTuple

from torch import Tensor

NO_TOKEN = -1
NO_MASK = -1


class Picks(NamedTuple):
    """One entry per pick, except `masks`."""

    rows: Tensor  # int32: the row of logits to read
    given: Tensor  # int32: the token to score, or NO_TOKEN to have one picked
    temperatures: Tensor  # float32: 0 picks the best token, ties going to the lowest id
    seeds: Tensor  # int64: with the logits, this alone decides a sample
    mask_rows: Tensor  # int32: the row of `masks` that limits the pick, or NO_MASK
    masks: Tensor  # int32 (masks, ceil(vocab / 32)): bit t % 32 of word t // 32 allows token t
