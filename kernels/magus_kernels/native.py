"""The C++ kernels for x86 processors (`csrc/cpu/`): their weights' format, and their twin.

A product has one scale for each token and one for each output, so that it is a single run of
integer dot products. A few channels of a trained model are far larger than the rest, and would
cost all the others their precision. So both sides are first multiplied by one orthogonal matrix R,
which spreads every channel over all of them: x W' = (x R) (W R)'.

R is random signs, a Hadamard transform of each block (the largest power of two that divides the
width), and a cosine transform across the blocks.

Error feedback. A few directions, such as that of the attention sink, recur in all of a decoder's
inputs, so a weight's rounding error along them is a bias that no sum averages out. Given sample
inputs, the columns are rounded in stages, and each makes up for the error that those before it
left on the samples. This is GPTQ with a covariance of low rank.

Sums of 16 bits. Without VNNI, 16 products of a run of 32 channels are added in 16 bits before they
are widened. By Cauchy and Schwarz that sum is at most the product of the two sides' lengths, which
the scales keep to 204 and 160, rounding included. One instruction also saturates on a pair of
products, so a pair of inputs may not sum to more than 128. Packed weights suit every processor.
With VNNI, whose sums have 32 bits, the inputs are free of both limits and are rounded more finely.
"""

import math
from collections.abc import Callable
from enum import IntEnum
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from types import ModuleType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# The best first, each with the features that it needs.
_INSTRUCTION_SETS = {
    "avx512_vnni": ("avx512_bw", "avx512_dq", "avx512_vl", "avx512_vnni"),
    "avx512": ("avx512_bw", "avx512_dq", "avx512_vl"),
    "avx2": ("avx2", "fma3"),
}
_LINE = 64  # inputs are padded to whole cache lines
_PANEL = 32  # outputs whose weights lie together
_RUN = 32
# Rounding 16 numbers adds at most 2 to their length, and error feedback as much again.
_MAX_WEIGHT_LENGTH, _MAX_INPUT_LENGTH = 200, 158
_STAGE_ENDS = 8, 11, 13, 14, 15, 16  # in sixteenths; nothing makes up for the last, so it is short
_DAMPING = 0.25  # of the covariance's mean diagonal, for the inputs that no sample resembles
_PACKED_ROWS = 512  # at a time, so that they stay in the cache


class Norm(IntEnum):
    NONE, RMS, LAYER = range(3)


class Activation(NamedTuple):
    """x * sigmoid(slope * x + cubic * x^3). With no slope, there is none."""

    slope: float = 0.0
    cubic: float = 0.0
    is_gated: bool = False  # the first half of the outputs, activated, multiplies the second


IDENTITY, SWIGLU = Activation(), Activation(1.0, is_gated=True)
_GELU = Activation(math.sqrt(8 / math.pi), math.sqrt(8 / math.pi) * 0.044715)
# By Transformers' names. The two forms of GELU differ by at most 0.0005.
ACTIVATIONS = {
    "gelu": _GELU,
    "gelu_pytorch_tanh": _GELU,
    "quick_gelu": Activation(1.702),
    "silu": Activation(1.0),
}


class Packed(NamedTuple):
    gains: Tensor  # (width,): of the inputs, with R's signs
    block_mixer: Tensor  # (blocks, blocks)
    codes: Tensor  # uint8 (panels, width / 4, 32, 4), where 128 is zero
    scales: Tensor  # (panels * 32,)
    bias: Tensor


@cache
def instruction_sets() -> list[str]:
    """Those that were built and that this processor has, the best first."""
    has = torch.cpu.get_capabilities().get
    return [
        name
        for name, features in _INSTRUCTION_SETS.items()
        if all(map(has, features)) and find_spec(f"magus_kernels._{name}")
    ]


def kernels() -> ModuleType:
    return import_module(f"magus_kernels._{instruction_sets()[0]}")


def pack(
    weight: Tensor,
    bias: Tensor,
    gains: Tensor,
    is_gated: bool = False,
    samples: Tensor | None = None,
) -> Packed:
    """For the product of `x * gains` with `weight` (outputs, inputs), of any float type.

    Only a few of its rows are in fp32 at a time. `samples` are some rows of `x * gains`.
    """
    padding = -len(gains) % _LINE
    order = _output_order(len(weight), is_gated)
    is_real = order < len(weight)
    order = order * is_real

    # Rounding's noise goes with the lengths of both sides. Large weights hand half their size over.
    squares = torch.zeros_like(gains)
    for rows in weight.split(_PACKED_ROWS):
        squares += rows.float().square().sum(dim=0)
    lengths = squares.sqrt().clamp_min(1e-12)
    # A small gain does not count: it may be what tames a massive activation.
    balance = (lengths / gains.abs().clamp_min(gains.abs().median() + 1e-12)).sqrt()
    signs = torch.randint(2, gains.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    balance = balance / balance.median() * signs

    to_codes: Callable[[Tensor], Tensor] = torch.round
    if samples is not None:
        to_codes = _rounding_with_feedback(rotate(F.pad(samples * balance, (0, padding))))

    width = len(gains) + padding
    codes = torch.empty(len(order) // _PANEL, width // 4, _PANEL, 4, dtype=torch.uint8)
    scales = torch.empty(len(order))
    parts = order.split(_PACKED_ROWS), scales.split(_PACKED_ROWS)
    for rows, steps, panels in zip(*parts, codes.split(_PACKED_ROWS // _PANEL), strict=True):
        mixed = rotate(F.pad(weight[rows].float() / balance, (0, padding)))
        steps.copy_(_steps(mixed, _MAX_WEIGHT_LENGTH))
        by_output = to_codes(mixed / steps[:, None]) + 128
        panels.copy_(by_output.view(-1, _PANEL, width // 4, 4).transpose(1, 2))
    gains = F.pad(gains * balance, (0, padding))
    return Packed(gains, _block_mixer(width), codes, scales * is_real, bias[order] * is_real)


def rotate(x: Tensor) -> Tensor:
    """Of (rows, width), all of R but the signs."""
    mixer = _block_mixer(x.shape[1])
    blocks = x.reshape(len(x), len(mixer), -1, _LINE) @ _hadamard(_LINE)
    blocks = _hadamard(blocks.shape[2]) @ blocks
    return (mixer @ blocks.flatten(2)).flatten(1)


def linear_torch(x: Tensor, packed: Packed, norm: Norm, eps: float, then: Activation) -> Tensor:
    """The twin of the kernel's product, down to its rounding and its padded outputs."""
    if norm != Norm.NONE:
        x = (F.rms_norm if norm == Norm.RMS else F.layer_norm)(x, x.shape[1:], eps=eps)
    x = rotate(F.pad(x, (0, -x.shape[1] % _LINE)) * packed.gains)
    if kernels().has_wide_sums:
        steps = _steps(x, math.inf)[:, None]
    else:
        pairs = (x[:, ::2] + x[:, 1::2]).abs().amax(dim=1)
        steps = torch.maximum(_steps(x, _MAX_INPUT_LENGTH), pairs / 127)[:, None]
    weight = packed.codes.transpose(1, 2).reshape(-1, x.shape[1]).float() - 128
    y = (x / steps).round() @ weight.T * steps * packed.scales + packed.bias
    gated: Tensor | int = 1
    if then.is_gated:
        y, gated = y.view(len(y), -1, 2, _PANEL // 2).transpose(1, 2).flatten(2).unbind(1)
    return y * torch.sigmoid(then.slope * y + then.cubic * y**3) * gated if then.slope else y


def _rounding_with_feedback(samples: Tensor) -> Callable[[Tensor], Tensor]:
    samples, (count, width) = F.normalize(samples), samples.shape
    damping = _DAMPING * count / width * torch.eye(count)
    stages = []
    for start, stop in pairwise(width // 16 * end for end in (0, *_STAGE_ENDS)):
        own, rest = samples[:, start:stop], samples[:, start:]
        # This stage's part of the least change to all the rest that would cancel an error.
        stages.append((slice(start, stop), own, torch.linalg.solve(rest @ rest.T + damping, own)))

    def to_codes(exact: Tensor) -> Tensor:
        codes, errors = torch.empty_like(exact), torch.zeros(len(exact), count)
        for columns, own, feedback in stages:
            wanted = exact[:, columns] + (errors @ feedback).clamp_(-0.5, 0.5)
            codes[:, columns] = wanted.round_().clamp_(-127, 127)
            errors += (exact[:, columns] - codes[:, columns]) @ own.T
        return codes

    return to_codes


def _steps(x: Tensor, max_length: float) -> Tensor:
    """For each row, the finest with which its codes fit a byte and its sums 16 bits."""
    squares = x.view(len(x), -1, _RUN // 4, 4).square().sum(dim=2)
    longest = (squares[..., ::2] + squares[..., 1::2]).amax(dim=(1, 2)).sqrt()
    return torch.maximum(x.abs().amax(dim=1) / 127, longest / max_length) + 1e-30


def _output_order(count: int, is_gated: bool) -> Tensor:
    """Padded to whole panels with `count`. A gate shares its panel with what it multiplies."""
    parts = torch.arange(count).view(2 if is_gated else 1, -1)
    share = _PANEL // len(parts)
    padded = F.pad(parts, (0, -parts.shape[1] % share), value=count)
    return padded.view(len(parts), -1, share).transpose(0, 1).flatten()


def _block_mixer(width: int) -> Tensor:
    """A cosine transform, scaled so that it and the Hadamard transform keep lengths."""
    index = torch.arange(num_blocks := width // (width & -width)) + 0.5
    return torch.cos(math.pi / num_blocks * index[:, None] * index) * math.sqrt(2 / width)


@cache
def _hadamard(size: int) -> Tensor:
    if size == 1:
        return torch.ones(1, 1)
    return torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), _hadamard(size // 2))
