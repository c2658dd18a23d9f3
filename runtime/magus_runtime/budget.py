"""One budget for all that magus keeps on a device, checked before any of it is loaded."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Self

import torch

from magus_engines.checkpoint import Checkpoint
from magus_engines.config import DecoderConfig
from magus_engines.errors import ModelError
from magus_engines.graphs.linear import INT8_BLOCK
from magus_engines.placement import Placement

GIB = 2**30
# An allowance, not a measurement: activations, logits, CUDA graphs and the libraries' scratch.
WORKSPACE_BYTES = GIB
# More for an exported graph on a GPU, whose attention is padded. TensorRT's builder puts the
# activations of the `paper` profile's decoder at up to 2.5 GiB.
_PADDED_ATTENTION_BYTES = 2 * GIB


class MemoryBudget:
    def __init__(self, limit_bytes: float, source: str) -> None:
        self._limit_bytes, self._source = limit_bytes, source
        self._claims: dict[str, int] = {"workspace": WORKSPACE_BYTES}

    @classmethod
    def of(cls, device: torch.device, limit_gib: float | None) -> Self:
        """What is free on a GPU, or the profile's limit if lower. A CPU has only the latter."""
        limits = [(math.inf if limit_gib is None else limit_gib * GIB, "runtime.memory_gib allows")]
        if device.type == "cuda":
            torch.cuda.empty_cache()  # or a closed model's memory would count as taken
            limits.append((torch.cuda.mem_get_info(device)[0], f"{device} has free"))
        return cls(*min(limits))

    @contextmanager
    def claim(self, sizes_bytes: Mapping[str, int]) -> Iterator[None]:
        """Holds room for these parts beside all earlier claims, or refuses with the sizes."""
        claims = {**sizes_bytes, **self._claims}
        if (total_bytes := sum(claims.values())) > self._limit_bytes:
            parts = ", ".join(f"{name} {size / GIB:.2f}" for name, size in claims.items())
            raise ModelError(
                f"the profile needs {total_bytes / GIB:.2f} GiB ({parts}), but {self._source} "
                f"{self._limit_bytes / GIB:.2f} GiB; lower model.precision or "
                "runtime.kv_pool_tokens, or use a smaller model"
            )
        self._claims = claims
        try:
            yield
        finally:
            for name in sizes_bytes:
                del self._claims[name]


def model_bytes(checkpoint: Checkpoint, placement: Placement, pool_tokens: int) -> dict[str, int]:
    sizes = {
        "weights": weight_bytes(checkpoint.tensor_shapes(), placement),
        "KV pool": kv_pool_bytes(checkpoint.config.decoder, placement, pool_tokens),
    }
    if placement.device.type == "cuda" and placement.backend != "torch":
        sizes["padded attention"] = _PADDED_ATTENTION_BYTES
    return sizes


def weight_bytes(shapes: Mapping[str, tuple[int, ...]], placement: Placement) -> int:
    """Of a checkpoint's tensors once they are loaded."""
    is_quantized = placement.precision in ("int8", "int4")

    def matrix_bytes(rows: int, columns: int) -> int:
        if placement.backend == "native":  # a row has a scale and a bias
            return rows * (columns + 8)
        if is_quantized:
            return rows * math.ceil(columns / INT8_BLOCK) * (INT8_BLOCK + 4)
        return rows * columns * placement.dtype.itemsize

    is_tied = not any(name.endswith("lm_head.weight") for name in shapes)
    total = 0
    for name, shape in shapes.items():
        if name.endswith((".qweight", ".qzeros", ".scales", ".g_idx")):
            total += 4 * math.prod(shape)
        elif len(shape) == 2 and "embed" not in name:
            total += matrix_bytes(*shape)
        else:
            total += math.prod(shape) * placement.dtype.itemsize
        if is_tied and name.endswith("embed_tokens.weight"):
            total += matrix_bytes(*shape)  # the head is a copy
    return total


def kv_pool_bytes(config: DecoderConfig, placement: Placement, pool_tokens: int) -> int:
    values_per_token = 2 * config.num_layers * config.num_kv_heads * config.head_size
    return pool_tokens * values_per_token * placement.dtype.itemsize
