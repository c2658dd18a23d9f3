"""A step's indices as the kernels read them, packed so that one upload carries them all."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from magus_engines.layers.step import NO_SLOT, Step
from magus_engines.utils.transfer import staging_words
from magus_kernels.attention_plan import ITEM_HEADER, Array, Tiling, Work

# Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.
_ALIGNMENT_WORDS = 4


class StepTensors(NamedTuple):
    positions: Tensor  # (axes, tokens)
    new_slots: Tensor  # (tokens,)
    logit_rows: Tensor  # (tokens,): the step's, then zeros
    work: Work[Tensor]


class Layout:
    """Where a `StepTensors` lies in one int32 buffer.

    The keys come last and take the rest, so that only those in use have to be sent.
    """

    def __init__(self, num_axes: int, num_tokens: int, num_items: int, tiling: Tiling) -> None:
        self.num_tokens, self.tiling = num_tokens, tiling
        items = num_items, ITEM_HEADER + tiling.tile_size
        self._fields: list[tuple[slice, tuple[int, ...]]] = []
        start = 0
        for shape in (num_axes, num_tokens), (num_tokens,), (num_tokens,), items, (num_tokens, 3):
            self._fields.append((slice(start, stop := start + math.prod(shape)), shape))
            start = stop + -stop % _ALIGNMENT_WORDS
        self._keys_start = start

    def num_words(self, num_keys: int) -> int:
        return self._keys_start + 2 * num_keys

    def pack(
        self, step: Step, work: Work[np.ndarray], discard_slot: int, device: torch.device
    ) -> Tensor:
        """On the host. Tokens past the step's see nothing, and their KV goes to `discard_slot`."""
        staged = staging_words(self.num_words(len(work.keys)), device)
        words = staged.numpy()
        words[: self._keys_start] = 0
        positions, new_slots, logit_rows, items, parts, keys = self._views(words)
        num_tokens = len(step.new_slots)
        positions[:, :num_tokens] = step.positions
        new_slots[:] = discard_slot
        np.copyto(new_slots[:num_tokens], step.new_slots, where=step.new_slots != NO_SLOT)
        logit_rows[: len(step.logit_rows)] = step.logit_rows
        items[: len(work.items)], parts[:num_tokens], keys[:] = work
        return staged

    def unpack(self, words: Tensor) -> StepTensors:
        """Views, which show whatever `words` holds later."""
        positions, new_slots, logit_rows, *work = self._views(words)
        return StepTensors(positions, new_slots, logit_rows, Work(*work))

    def _views(self, words: Array) -> list[Array]:
        num_keys = (len(words) - self._keys_start) // 2
        keys = slice(self._keys_start, self.num_words(num_keys)), (num_keys, 2)
        return [words[part].reshape(shape) for part, shape in (*self._fields, keys)]
