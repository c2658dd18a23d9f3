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

    embeddings: Tensor  # (tokens, the config's `input_size`)
    positions: Indices  # (the config's `num_axes`, tokens)
    paths: Sequence[Indices]  # for each chunk, the slots that it sees: from the root to its own
    lengths: Sequence[int]  # of the chunks, in tokens
    new_slots: Indices  # (tokens,): each token's own slot, or NO_SLOT if that has its KV already
    logit_rows: Indices  # the tokens whose logits are wanted, ascending
    # Rows that see each other under `MaskSpec.sees_whole_images`. Each range lies in one chunk.
    bidirectional: Sequence[range] = ()
    # For a recurrent model, the state that each chunk starts from and the one that it writes, or
    # NO_STATE. The two may be the same, but no chunk writes one that another reads.
    states: Sequence[tuple[int, int]] = ()

    @property
    def chunks(self) -> Indices:
        """(chunks, 4), as `magus_kernels.delta_net.gated_delta_net` takes them."""
        first_rows = np.cumsum(self.lengths) - self.lengths
        return np.column_stack([first_rows, self.lengths, self.states]).astype(np.int32)


class Group(NamedTuple):
    """Siblings that attend together, so that the prefix they share is read once."""

    rows: Indices  # its tokens in the step
    slots: Indices  # the slots that any of them sees
    masks: NDArray[np.bool_]  # (the config's masks, rows, slots + rows): who sees what
    depths: Indices | None = None  # (slots + rows,): how many tokens come before each
