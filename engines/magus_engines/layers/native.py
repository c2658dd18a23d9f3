"""The layers of the native backend, which runs a tower's or a decoder's blocks in one C++ call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from magus_kernels import native


class NativeLinear(nn.Module):
    """A product, fused with a norm before it and an activation after it."""

    def __init__(self, kernel: Any, in_features: int, out_features: int) -> None:
        super().__init__()
        self.kernel, self.in_features, self.out_features = kernel, in_features, out_features

    def forward(self, x: Tensor) -> Tensor:
        padded = self.kernel(x.reshape(-1, self.in_features).numpy(), torch.get_num_threads())
        return torch.from_numpy(padded[:, : self.out_features]).unflatten(0, x.shape[:-1])


def stack(blocks: Sequence[Sequence[NativeLinear]], num_heads: int, num_kv_heads: int) -> Any:
    """Each block is its QKV, attention's output, up and down."""
    kernels = [[linear.kernel for linear in block] for block in blocks]
    head_size = blocks[0][1].in_features // num_heads
    return native.kernels().Stack(kernels, num_heads, num_kv_heads, head_size)
