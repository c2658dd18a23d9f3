"""The decoder as the runtime uses it, whatever runs it: steps in, logits out, KV kept."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from magus_engines.errors import ModelError
from magus_engines.layers.step import Indices, Step
from magus_engines.layers.weight_loader import Weights
from magus_engines.utils.transfer import to_device


class DecoderEngine(ABC):
    def __init__(self, weights: Weights, pool_tokens: int) -> None:
        self.config = config = weights.checkpoint.config.decoder
        self.placement = placement = weights.placement
        # Left as the checkpoint has it, so that on a CPU only the rows in use are ever read.
        table = weights.checkpoint.tensor(f"{config.embedding_name}.weight")
        self._embedding_table = table.to(placement.device)

        # Two slots past the runtime's: zeros to pad with, and one to drop unwanted KV into.
        self._padding_slot, self._discard_slot = pool_tokens, pool_tokens + 1
        shape = (2 * config.num_layers, pool_tokens + 2, config.num_kv_heads, config.head_size)
        try:
            self._pool = torch.empty(shape, dtype=placement.dtype, device=placement.device)
        except RuntimeError as error:
            pool_gib = np.prod(shape, dtype=float) * placement.dtype.itemsize / 2**30
            raise ModelError(
                f"no memory for a KV pool of {pool_gib:.1f} GiB; lower runtime.kv_pool_tokens"
            ) from error
        self._pool[:, self._padding_slot] = 0

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embedding_table.index_select(0, tokens).to(self.placement.dtype)

    def spoil(self, slots: Indices) -> None:
        """Fills them with NaN, for checks that a step writes what it reads."""
        self._pool.index_fill_(1, self._to_device(slots.astype(np.int64)), torch.nan)

    @abstractmethod
    def run(self, step: Step) -> Tensor:
        """Writes the step's KV into the pool, and returns the logits of `step.logit_rows`."""

    def _to_device(self, array: np.ndarray) -> Tensor:
        return to_device(array, self.placement.device)
