"""Reading 4-bit weights from a GPTQ checkpoint.

magus does not round to 4 bits itself: without calibration that gives wrong answers. GPTQ stores,
for a projection of `inputs` x `outputs` weights, (code - zero) * scale:

    qweight  int32 (inputs / 8, outputs)    eight codes a word, the first in the lowest bits
    qzeros   int32 (blocks, outputs / 8)    likewise; less 1 each, unless the format is gptq_v2
    scales         (blocks, outputs)
    g_idx    int32 (inputs,)                each input's block; shuffled if `desc_act` was set
"""

from typing import NamedTuple

import torch
from torch import Tensor

from magus_engines.errors import ModelError
from magus_engines.weights.checkpoint import CheckpointFiles

BLOCK_SIZES = (32, 64, 128)
ONE_IN_EACH_NIBBLE = 0x11111111


class Int4Weight(NamedTuple):
    """In the layout of `magus_kernels.quantized_matmul.int4_matmul`."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor
    input_order: Tensor | None  # the inputs that the columns stand for, if not 0, 1, 2...


def require_precision(checkpoint: CheckpointFiles, precision: str) -> None:
    """A GPTQ checkpoint and the precision int4 each need the other."""
    settings = checkpoint.json("config.json").get("quantization_config")
    if settings is None:
        if precision == "int4":
            raise ModelError(
                f"int4 needs calibrated weights, and model {checkpoint.name} has none; "
                "name a 4-bit GPTQ checkpoint, or set the precision to int8"
            )
        return
    method, bits, block = map(settings.get, ("quant_method", "bits", "group_size"))
    is_plain = _format(checkpoint) in ("gptq", "gptq_v2")
    if (method, bits) != ("gptq", 4) or block not in BLOCK_SIZES or not is_plain:
        raise ModelError(
            f"model {checkpoint.name} has an unsupported quantization ({method}, {bits} bits, "
            f"groups of {block}); use its original, or 4-bit GPTQ with groups of 32, 64 or 128"
        )
    if precision != "int4":
        raise ModelError(f"model {checkpoint.name} has 4-bit weights; set the precision to int4")


def read_int4(checkpoint: CheckpointFiles, names: list[str], device: torch.device) -> Int4Weight:
    """The named projections of one input, fused. The host only sends them; `device` repacks."""

    def fused(part: str) -> Tensor:
        return torch.cat([checkpoint.tensor(f"{name}.{part}").to(device) for name in names], dim=1)

    scales, zero_words = fused("scales").T.float().contiguous(), fused("qzeros")
    if _format(checkpoint) == "gptq":
        zero_words = zero_words + ONE_IN_EACH_NIBBLE

    blocks = [checkpoint.tensor(f"{name}.g_idx") for name in names]
    sizes = blocks[0].bincount()
    if any(not torch.equal(other, blocks[0]) for other in blocks) or (sizes != sizes[0]).any():
        raise ModelError(
            f"model {checkpoint.name} groups the inputs of {names[0]} unevenly, or unlike the "
            "projections beside it; use a checkpoint whose group size divides its widths"
        )
    words, order = fused("qweight"), None
    if (blocks[0].diff() < 0).any():
        words = _reordered(words, order := blocks[0].argsort(stable=True).to(device))
    return Int4Weight(
        # A word's bytes hold its codes in our order already.
        codes=words.T.contiguous().view(torch.uint8).unflatten(1, (len(sizes), -1)),
        scales=scales,
        zeros=_nibbles(zero_words).T.contiguous(),
        input_order=order,
    )


def _reordered(words: Tensor, order: Tensor) -> Tensor:
    """`qweight` with its inputs in that order. Whole rows move, and no code is unpacked."""
    reordered = torch.zeros_like(words)
    for place, inputs in enumerate(order.view(-1, 8).T):
        codes = words.index_select(0, inputs // 8)
        codes >>= 4 * (inputs % 8).int()[:, None]
        reordered |= codes.bitwise_and_(15).bitwise_left_shift_(4 * place)
    return reordered


def _format(checkpoint: CheckpointFiles) -> str:
    settings = checkpoint.json("config.json")["quantization_config"]
    return settings.get("checkpoint_format") or settings.get("format") or "gptq"


def _nibbles(words: Tensor) -> Tensor:
    """int32 (rows, n) -> uint8 (rows, 8 * n)"""
    octets = words.contiguous().view(torch.uint8)
    return torch.stack([octets & 15, octets >> 4], dim=2).flatten(1)
