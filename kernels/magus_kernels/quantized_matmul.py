"""`x @ weight.T` for weights that are held in 8 or 4 bits, with one scale for a block of inputs.

A weight is `(code - zero) * scale`. `x` may have any leading axes, and gives the result its dtype.
The same arguments always give the same bits.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from magus_kernels.dispatch import uses_triton

_STRIPE_BYTES = 2**24  # of codes


def int8_matmul(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """Every zero is 128, and the last block may reach past the end of `x`.

    codes    (outputs, blocks, 128), uint8
    scales   (outputs, blocks), float32
    """
    if uses_triton(x.device):
        from magus_kernels.quantized_matmul_triton import quantized_matmul_triton

        return quantized_matmul_triton(x, codes, scales, None)
    return int8_matmul_torch(x, codes, scales)


def int4_matmul(x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    """A block is 32, 64 or 128 inputs, and the blocks cover `x` exactly.

    codes    (outputs, blocks, block / 2), uint8: two inputs a byte, the low nibble first
    scales   (outputs, blocks), float32
    zeros    (outputs, blocks), uint8
    """
    if uses_triton(x.device):
        from magus_kernels.quantized_matmul_triton import quantized_matmul_triton

        return quantized_matmul_triton(x, codes, scales, zeros)
    return int4_matmul_torch(x, codes, scales, zeros)


def int8_matmul_torch(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    def stripe(codes: Tensor, scales: Tensor) -> Tensor:
        weight = codes.float().sub_(128).mul_(scales[..., None])
        return F.linear(x, weight.flatten(1)[:, : x.shape[-1]].to(x.dtype))

    return _in_stripes(stripe, codes, scales)


def int4_matmul_torch(x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    def stripe(codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        nibbles = torch.stack([codes & 15, codes >> 4], dim=3).flatten(2)
        weight = nibbles.float().sub_(zeros[..., None]).mul_(scales[..., None])
        return F.linear(x, weight.flatten(1).to(x.dtype))

    return _in_stripes(stripe, codes, scales, zeros)


def _in_stripes(multiply: Callable[..., Tensor], *parts: Tensor) -> Tensor:
    """A whole output layer in fp32 would take gigabytes, which a card that needs int8 lacks."""
    outputs = max(1, _STRIPE_BYTES // parts[0][0].nbytes)
    return torch.cat(list(map(multiply, *(part.split(outputs) for part in parts))), dim=-1)
