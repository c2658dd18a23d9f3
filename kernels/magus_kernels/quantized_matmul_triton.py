"""The Triton form of the products in `quantized_matmul`.

A few rows are bound by reading the codes, so those are dequantized in registers. A layer with few
outputs would leave most of a GPU idle, so its inputs are split between programs too, and a second
kernel adds the splits in a fixed order. Many rows are bound by arithmetic, and go to cuBLAS,
unless they are multiplied in FP8: then they take larger tiles.
"""

from typing import NamedTuple, Self

import torch
import triton
import triton.language as tl
from torch import Tensor

from magus_kernels.operands import FP8, FP8_MAX, LEAST_PEAK

_BLOCK_OUTPUTS = 64
_BLOCK_ROWS = 16
_BLOCK_SUMS = 512
_LARGE_TILE = 128  # outputs, and rows
_BLOCKS_AT_ONCE = 32
_BLOCKS_ROUNDED_AT_ONCE = 8
_MIN_BLOCKS_PER_SPLIT = 4  # enough to fill a program's pipeline of loads
# A tile of rows reads each code once; dequantizing for cuBLAS moves 5 bytes for each 8-bit one.
_MAX_FUSED_ROWS = 4 * _BLOCK_ROWS
_PROGRAMS_WANTED = 1024  # about as many as an H100 runs at once
_MAX_DEQUANTIZED_WEIGHTS = 2**26  # 128 MiB in bf16, where a whole output layer would take 1 GiB


@triton.jit
def _biased(nibbles: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The nibbles plus a constant, exactly. Setting mantissa bits is faster than converting."""
    if dtype == tl.float32:
        biased = nibbles.to(dtype)
    else:
        MANTISSA: tl.constexpr = dtype.fp_mantissa_width
        BIAS: tl.constexpr = (dtype.exponent_bias + MANTISSA) << MANTISSA  # its last bit counts 1
        biased = (nibbles.to(tl.uint16) | BIAS).to(dtype, bitcast=True)
    return biased


@triton.jit
def _from_fp8(octets: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """For a card with no FP8 type. Moved into an fp16, the bits are worth 1/256 of their value."""
    bits = octets.to(tl.uint16)
    return ((((bits & 128) << 8) | ((bits & 127) << 7)).to(tl.float16, bitcast=True) * 256).to(
        dtype
    )


@triton.jit
def load_levels(
    codes_ptr: tl.tensor,
    zeros_ptr: tl.tensor | None,
    blocks: tl.tensor,
    BLOCK_INPUTS: tl.constexpr,
    UNPACKS_FP8: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """`code - zero`, exact even in bf16, for blocks that are numbered as their scales are."""
    starts = blocks.to(tl.int64)[:, None]
    if zeros_ptr is None:
        codes = tl.load(codes_ptr + starts * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)[None, :])
        if UNPACKS_FP8:
            levels = _from_fp8(codes, dtype)
        elif dtype == tl.float8e4nv:
            levels = codes
        else:
            levels = (codes ^ 128).to(tl.int8, bitcast=True).to(dtype)  # less 128, as a signed byte
    else:
        BYTES: tl.constexpr = BLOCK_INPUTS // 2
        pairs = tl.load(codes_ptr + starts * BYTES + tl.arange(0, BYTES)[None, :]).to(tl.uint16)
        codes = tl.interleave(_biased(pairs & 15, dtype), _biased(pairs >> 4, dtype))
        levels = codes - _biased(tl.load(zeros_ptr + blocks), dtype)[:, None]
    return levels


@triton.jit(do_not_specialize=["num_rows"])
def multiply_kernel(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor | None,
    splits_ptr: tl.tensor,
    x_scales_ptr: tl.tensor | None,
    num_rows: tl.tensor,
    UNPACKS_FP8: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCKS_PER_SPLIT: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[None, :]
    split = tl.program_id(1)
    outputs = tl.program_id(2) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    first_blocks = tl.minimum(outputs, OUTPUTS - 1) * BLOCKS  # clamped, so loads need no mask

    # Transposed, because tensor cores want the long side first.
    product = tl.zeros((BLOCK_OUTPUTS, BLOCK_ROWS), tl.float32)
    for step in tl.range(BLOCKS_PER_SPLIT, num_stages=3):  # set here, it prefetches the scales too
        block = split * BLOCKS_PER_SPLIT + step
        inputs = block * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)[:, None]
        x = tl.load(x_ptr + rows * INPUTS + inputs, (rows < num_rows) & (inputs < INPUTS), 0.0)
        blocks = first_blocks + tl.minimum(block, BLOCKS - 1)
        scales = tl.load(scales_ptr + blocks).to(tl.float32)[:, None]
        if x_scales_ptr is not None:
            is_real = (rows < num_rows) & (block < BLOCKS)
            scales = scales * tl.load(x_scales_ptr + rows * BLOCKS + block, is_real, 0.0)
        levels = load_levels(codes_ptr, zeros_ptr, blocks, BLOCK_INPUTS, UNPACKS_FP8, x.dtype)
        product += scales * tl.dot(levels, x, input_precision="ieee")

    product_ptrs = splits_ptr + (split * num_rows + rows).to(tl.int64) * OUTPUTS + outputs[:, None]
    tl.store(product_ptrs, product, (rows < num_rows) & (outputs[:, None] < OUTPUTS))


@triton.jit
def add_splits_kernel(
    splits_ptr: tl.tensor,
    product_ptr: tl.tensor,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, num_rows = tl.program_id(0), tl.num_programs(0)
    outputs = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(
            splits_ptr + (split * num_rows + row) * OUTPUTS + outputs, outputs < OUTPUTS
        )
    tl.store(product_ptr + row * OUTPUTS + outputs, total, outputs < OUTPUTS)


@triton.jit(do_not_specialize=["num_blocks"])
def dequantize_kernel(
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    zeros_ptr: tl.tensor | None,
    weights_ptr: tl.tensor,
    num_blocks: tl.tensor,
    UNPACKS_FP8: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCKS_AT_ONCE: tl.constexpr,
) -> None:
    blocks = tl.program_id(0) * BLOCKS_AT_ONCE + tl.arange(0, BLOCKS_AT_ONCE)
    clamped = tl.minimum(blocks, num_blocks - 1)
    levels = load_levels(codes_ptr, zeros_ptr, clamped, BLOCK_INPUTS, UNPACKS_FP8, tl.float32)
    weights = levels * tl.load(scales_ptr + clamped).to(tl.float32)[:, None]
    offsets = blocks[:, None] * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)[None, :]
    tl.store(weights_ptr + offsets, weights, blocks[:, None] < num_blocks)


@triton.jit(do_not_specialize=["num_blocks"])
def round_to_fp8_kernel(
    x_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    num_blocks: tl.tensor,
    INPUTS: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK_INPUTS: tl.constexpr,
    BLOCKS_AT_ONCE: tl.constexpr,
    LEAST_PEAK: tl.constexpr,
    FP8_MAX: tl.constexpr,
) -> None:
    blocks = tl.program_id(0) * BLOCKS_AT_ONCE + tl.arange(0, BLOCKS_AT_ONCE)[:, None]
    within, is_real = tl.arange(0, BLOCK_INPUTS)[None, :], blocks < num_blocks
    inputs = blocks % BLOCKS * BLOCK_INPUTS + within
    x = tl.load(x_ptr + blocks // BLOCKS * INPUTS + inputs, is_real & (inputs < INPUTS), 0.0)
    x = x.to(tl.float32)
    scales = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), LEAST_PEAK) * (1 / FP8_MAX)
    x = tl.div_rn(x, scales)
    # The interpreter's cast rounds wrongly. A sum whose last bit is FP8's step rounds for it.
    binades = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    carriers = tl.maximum(binades, 2.0**-6) * (1.5 * 2**20)
    codes = (x + carriers - carriers).to(tl.float8e4nv)
    tl.store(codes_ptr + blocks * BLOCK_INPUTS + within, codes, is_real)
    tl.store(scales_ptr + blocks, scales, is_real)


def round_to_fp8(x: Tensor, block_inputs: int) -> tuple[Tensor, Tensor]:
    """Of contiguous rows: their codes, padded to whole blocks, and scales (rows, blocks)."""
    blocks = triton.cdiv(x.shape[1], block_inputs)
    codes = x.new_empty(len(x), blocks * block_inputs, dtype=FP8)
    scales = x.new_empty(len(x), blocks, dtype=torch.float32)
    round_to_fp8_kernel[(triton.cdiv(scales.numel(), _BLOCKS_ROUNDED_AT_ONCE),)](
        x,
        codes,
        scales,
        scales.numel(),
        INPUTS=x.shape[1],
        BLOCKS=blocks,
        BLOCK_INPUTS=block_inputs,
        BLOCKS_AT_ONCE=_BLOCKS_ROUNDED_AT_ONCE,
        LEAST_PEAK=LEAST_PEAK,
        FP8_MAX=FP8_MAX,
        num_warps=4,
    )
    return codes, scales


class Operands(NamedTuple):
    """Quantized weights, with any leading axes, as `load_levels` reads them."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor | None
    block_inputs: int
    unpacks_fp8: bool

    @classmethod
    def of(
        cls, inputs: int, codes: Tensor, scales: Tensor, zeros: Tensor | None, in_fp8: bool
    ) -> Self:
        blocks, block_bytes = codes.shape[-2:]
        block_inputs = block_bytes if zeros is None else 2 * block_bytes
        if triton.cdiv(inputs, block_inputs) != blocks:
            raise ValueError(f"{inputs} inputs do not make {blocks} blocks of {block_inputs}")
        if not all(part is None or part.is_contiguous() for part in (codes, scales, zeros)):
            raise ValueError("codes, scales and zeros must be contiguous")
        # Below compute capability 8.9, Triton refuses even a pointer to FP8.
        unpacks_fp8 = codes.dtype == FP8 and not in_fp8
        codes = codes.view(torch.uint8) if unpacks_fp8 else codes
        return cls(codes, scales, zeros, block_inputs, unpacks_fp8)


def quantized_matmul_triton(
    x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor | None
) -> Tensor:
    """The codes have 8 bits if there are no zeros, else 4."""
    return _multiply(x, Operands.of(x.shape[-1], codes, scales, zeros, in_fp8=False))


def fp8_matmul_triton(x: Tensor, codes: Tensor, scales: Tensor, in_fp8: bool) -> Tensor:
    return _multiply(x, Operands.of(x.shape[-1], codes, scales, None, in_fp8))


def _multiply(x: Tensor, weight: Operands) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    product = x.new_empty(len(rows), len(weight.codes))
    with torch.cuda.device_of(x):
        if weight.codes.dtype == FP8:
            _multiply_in_tiles(*round_to_fp8(rows, weight.block_inputs), weight, product)
        elif len(rows) <= _MAX_FUSED_ROWS:
            _multiply_in_tiles(rows, None, weight, product)
        else:
            _multiply_by_cublas(rows, weight, product)
    return product.view(*x.shape[:-1], len(weight.codes))


def _multiply_in_tiles(
    x: Tensor, x_scales: Tensor | None, weight: Operands, product: Tensor
) -> None:
    outputs, blocks = weight.scales.shape
    if len(x) > _MAX_FUSED_ROWS:
        tile_outputs, tile_rows, num_warps, blocks_per_split = _LARGE_TILE, _LARGE_TILE, 8, blocks
    else:
        tile_outputs, tile_rows = _BLOCK_OUTPUTS, _BLOCK_ROWS
        # With 4 warps Hopper takes wgmma, which reads codes to unpack two bytes at a time.
        num_warps = 2 if x_scales is None else 4
        # The splits depend on the layer alone, so in this branch a row ignores its neighbours.
        wanted_splits = max(1, _PROGRAMS_WANTED // triton.cdiv(outputs, tile_outputs))
        blocks_per_split = triton.cdiv(blocks, wanted_splits)
        blocks_per_split = max(blocks_per_split, min(blocks, _MIN_BLOCKS_PER_SPLIT))
    num_splits, splits = triton.cdiv(blocks, blocks_per_split), product
    if num_splits > 1:
        splits = product.new_empty(num_splits, *product.shape, dtype=torch.float32)
    multiply_kernel[triton.cdiv(len(x), tile_rows), num_splits, triton.cdiv(outputs, tile_outputs)](
        x,
        weight.codes,
        weight.scales,
        weight.zeros,
        splits,
        x_scales,
        len(x),
        UNPACKS_FP8=weight.unpacks_fp8,
        INPUTS=x.shape[1],
        OUTPUTS=outputs,
        BLOCKS=blocks,
        BLOCKS_PER_SPLIT=blocks_per_split,
        BLOCK_INPUTS=weight.block_inputs,
        BLOCK_OUTPUTS=tile_outputs,
        BLOCK_ROWS=tile_rows,
        num_warps=num_warps,
    )
    if num_splits > 1:
        add_splits_kernel[len(x), triton.cdiv(outputs, _BLOCK_SUMS)](
            splits, product, OUTPUTS=outputs, SPLITS=num_splits, BLOCK=_BLOCK_SUMS, num_warps=4
        )


def _multiply_by_cublas(x: Tensor, weight: Operands, product: Tensor) -> None:
    codes, scales, zeros, block_inputs, unpacks_fp8 = weight
    outputs, blocks = scales.shape
    padded_inputs = blocks * block_inputs
    # Whole tiles, which keeps each stripe aligned for cuBLAS.
    stripe_outputs = _MAX_DEQUANTIZED_WEIGHTS // padded_inputs // _BLOCK_OUTPUTS * _BLOCK_OUTPUTS
    scratch = x.new_empty(min(outputs, stripe_outputs), padded_inputs)
    for start in range(0, outputs, stripe_outputs):
        stripe = slice(start, start + stripe_outputs)
        weights = scratch[: outputs - start]
        dequantize_kernel[(triton.cdiv(len(weights) * blocks, _BLOCKS_AT_ONCE),)](
            codes[stripe],
            scales[stripe],
            None if zeros is None else zeros[stripe],
            weights,
            len(weights) * blocks,
            UNPACKS_FP8=unpacks_fp8,
            BLOCK_INPUTS=block_inputs,
            BLOCKS_AT_ONCE=_BLOCKS_AT_ONCE,
            num_warps=4,
        )
        torch.mm(x, weights[:, : x.shape[1]].T, out=product[:, stripe])
