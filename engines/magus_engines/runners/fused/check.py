"""Comparing the fused decoder, at each size that has a graph, with the plain module.

All steps end in the same tokens of one tree: a trunk, and a few siblings that leave it early. So
one pass of the plain module, on the same weights, is the reference for all of them.

How far rounding moves the logits depends on the model, so that is measured too. Attention sees only
differences of positions, and at shifted ones the plain module only rounds differently.
"""

import numpy as np
import torch
from torch import Tensor

from magus_engines.layers.step import Group, Step
from magus_engines.runners.fused.runner import WHOLE_GRAPH_TOKENS, FusedDecoder
from magus_engines.runners.padding import pad
from magus_engines.utils.transfer import to_device

_FORK = 4  # where the siblings leave the trunk
_SIBLINGS = 3
_SHIFTS = (5, 11)
_ROUNDING_MARGIN = 3  # times the most that a shift changed
_MOST_ROUNDING = 0.25  # in SmolLM2 and SmolVLM2, bf16 gives up to 0.04, and lost keys 0.36 or more


@torch.inference_mode()
def decoder_error(decoder: FusedDecoder, pool_tokens: int) -> float:
    """The greatest relative error of a token's logits, less rounding's. It overwrites the pool."""
    # The fewest tokens that reach each graph, which also pads them most. One more step lies past
    # the graphs that are whole, and has a chunk for flash attention.
    sizes = {1, _FORK, WHOLE_GRAPH_TOKENS[-1] + 1 + _SIBLINGS}
    sizes |= {size + 1 for size in decoder.graph_sizes[:-1]}
    sizes = {size for size in sizes if _FORK + size + _SIBLINGS <= pool_tokens}
    if not sizes:  # nor does any prompt fit
        return 0.0
    tree = _Tree(decoder, trunk_tokens=_FORK + max(sizes))
    want = tree.plain_logits(shift=0)

    def error(got: Tensor) -> Tensor:
        own = want[: len(got)]  # a constant that is added to all logits changes nothing
        return ((got - own).std(dim=1) / own.std(dim=1)).max()

    rounding = torch.stack([error(tree.plain_logits(shift)) for shift in _SHIFTS]).max()
    tree.fused_logits(0, num_siblings=0)
    errors = []
    for size in sorted(sizes):
        num_siblings = min(_SIBLINGS, size - 1)
        errors.append(
            error(tree.fused_logits(tree.trunk_tokens - size + num_siblings, num_siblings))
        )
    allowed = (_ROUNDING_MARGIN * rounding).clamp_max(_MOST_ROUNDING)
    return float((torch.stack(errors).max() - allowed).clamp_min(0))


class _Tree:
    """A token's slot is its number: first the trunk's, then the siblings'."""

    def __init__(self, decoder: FusedDecoder, trunk_tokens: int) -> None:
        self.trunk_tokens, self._decoder = trunk_tokens, decoder
        self._device, config = decoder.placement.device, decoder.config
        self._slots = slots = np.arange(trunk_tokens + _SIBLINGS, dtype=np.int32)
        axes = np.arange(len(config.rope_sections), dtype=np.int32)[:, None]
        self._positions = np.where(slots < trunk_tokens, slots, _FORK) + axes
        tokens = (300 + 7 * slots) % config.vocab_size
        self._embeddings = decoder.embed(to_device(tokens, self._device))

    def plain_logits(self, shift: int) -> Tensor:
        """Of the trunk's last token, and of the siblings."""
        slots, config = self._slots, self._decoder.config
        mask = np.tri(len(slots), dtype=np.bool_)
        mask[self.trunk_tokens :] = (slots < _FORK) | (slots == slots[self.trunk_tokens :, None])
        padded = pad([Group(slots, slots[:0], mask)], padding_slot=0)
        indices = self._positions + shift, *padded, slots[self.trunk_tokens - 1 :]
        pool = self._embeddings.new_zeros(
            2 * config.num_layers, 1, config.num_kv_heads, config.head_size
        )
        inputs = (to_device(array, self._device) for array in indices)
        return self._decoder.module(self._embeddings, *inputs, *pool.unbind())[0].float()

    def fused_logits(self, start: int, num_siblings: int) -> Tensor:
        """Likewise, from a step with the trunk from `start` on."""
        stop = self.trunk_tokens
        siblings = self._slots[self.trunk_tokens :][:num_siblings]
        new_slots = np.concatenate([self._slots[start:stop], siblings])
        step = Step(
            embeddings=self._embeddings.index_select(0, to_device(new_slots, self._device)),
            positions=self._positions[:, new_slots],
            paths=[self._slots[:stop], *(np.append(self._slots[:_FORK], s) for s in siblings)],
            lengths=[stop - start] + [1] * num_siblings,
            new_slots=new_slots,
            logit_rows=self._slots[stop - start - 1 : len(new_slots)],
        )
        self._decoder.spoil(new_slots)  # or an earlier step's KV would hide a failure to write
        return self._decoder.run(step).float()
