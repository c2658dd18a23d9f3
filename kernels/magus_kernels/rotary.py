"""Normalising a step's heads, rotating them to their positions, and writing its KV to the pool."""

import torch
import torch.nn.functional as F
from torch import Tensor

from magus_kernels.dispatch import uses_triton
from magus_kernels.layer_weights import HeadNorms

NO_NORMS = HeadNorms()


def rotate_and_store(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    slots: Tensor,
    pool_keys: Tensor,
    pool_values: Tensor,
    norms: HeadNorms = NO_NORMS,
) -> None:
    """Changes the queries in place, and stores the keys and values.

    qkv        (tokens, heads + 2 * kv_heads, head_size); kv_heads may be 0
    cos, sin   (tokens, n), float32: channels i and i + n turn together, and those from 2n on do not
    slots      (tokens,), int32, all valid; a slot named twice ends up with unspecified contents
    pool_*     (slots, kv_heads, head_size)
    """
    if uses_triton(qkv.device):
        from magus_kernels.rotary_triton import rotate_and_store_triton

        rotate_and_store_triton(qkv, cos, sin, slots, pool_keys, pool_values, norms)
    else:
        rotate_and_store_torch(qkv, cos, sin, slots, pool_keys, pool_values, norms)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> None:
    """In place, for a tower, which keeps no KV."""
    no_slots, no_pool = heads.new_empty(0, dtype=torch.int32), heads[:, :0]
    rotate_and_store(heads, cos, sin, no_slots, no_pool, no_pool)


def rotate_and_store_torch(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    slots: Tensor,
    pool_keys: Tensor,
    pool_values: Tensor,
    norms: HeadNorms = NO_NORMS,
) -> None:
    (_, kv_heads, head_size), num_pairs = pool_keys.shape, cos.shape[1]
    queries, keys, values = qkv.split([qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    cos, sin = cos[:, None], sin[:, None]

    def normed(x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), (head_size,), eps=norms.eps)

    def rotated(x: Tensor, weight: Tensor | None) -> Tensor:
        x = x.float() if weight is None else normed(x) * weight
        first, second, rest = x.tensor_split([num_pairs, 2 * num_pairs], dim=2)
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2)

    queries.copy_(rotated(queries, norms.queries))
    if kv_heads:
        pool_keys[slots] = rotated(keys, norms.keys).to(qkv.dtype)
        pool_values[slots] = normed(values).to(qkv.dtype) if norms.values else values
