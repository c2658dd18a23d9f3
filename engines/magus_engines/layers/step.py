"""One step of work, as every decoder backend receives it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int32]

NO_SLOT = -1


@dataclass(frozen=True)
class Step:
    """Its tokens are *chunks* laid end to end, each of consecutive tokens of one sequence."""

    embeddings: Tensor  # (tokens, hidden)
    positions: Indices  # (axes, tokens): an axis for each of the config's `rope_sections`
    paths: Sequence[Indices]  # for each chunk, the slots that it sees: from the root to its own
    lengths: Sequence[int]  # of the chunks, in tokens
    new_slots: Indices  # (tokens,): each token's own slot, or NO_SLOT if that has its KV already
    logit_rows: Indices  # the tokens whose logits are wanted, ascending


class Group(NamedTuple):
    """Siblings that attend together, so that the prefix they share is read once."""

    rows: Indices  # its tokens in the step
    slots: Indices  # the slots that any of them sees
    mask: NDArray[np.bool_]  # (rows, slots + rows): who sees what
