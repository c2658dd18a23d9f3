"""The layers of the native backend, which runs a tower's or a decoder's blocks in one C++ call."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from magus_kernels import native
from magus_kernels.native import Activation, Norm

if TYPE_CHECKING:
    from magus_engines.layers.weight_loader import Weights


class NativeLinear(nn.Module):
    """The named projections of one input, fused with a norm before and an activation after."""

    def __init__(
        self,
        weights: "Weights",
        names: Sequence[str],
        norm: tuple[Norm, str, float] = (Norm.NONE, "", 0.0),  # its kind, name and epsilon
        then: Activation = native.IDENTITY,
    ) -> None:
        super().__init__()
        kind, norm_name, eps = norm
        shapes = [weights.shape(f"{name}.weight") for name in names]
        self.in_features = shapes[0][1]
        self.out_features = sum(rows for rows, _ in shapes) // (1 + then.is_gated)

        if (key := weights.prefix + names[0]) not in weights.packed:
            matrix = torch.cat([weights[f"{name}.weight"] for name in names])
            bias, gains = torch.zeros(len(matrix)), torch.ones(self.in_features)
            if f"{names[0]}.bias" in weights:
                bias = torch.cat([weights[f"{name}.bias"] for name in names])
            if kind != Norm.NONE:
                gains = weights[f"{norm_name}.weight"]
            if kind == Norm.LAYER:
                bias = bias + matrix @ weights[f"{norm_name}.bias"]
            weights.packed[key] = tuple(native.pack(matrix, bias, gains, then.is_gated))
        arrays = [tensor.numpy() for tensor in weights.packed[key]]
        self.kernel = native.kernels().Linear(*arrays, self.in_features, kind, eps, then)

    def forward(self, x: Tensor) -> Tensor:
        padded = self.kernel(x.reshape(-1, self.in_features).numpy(), torch.get_num_threads())
        return torch.from_numpy(padded[:, : self.out_features]).unflatten(0, x.shape[:-1])


def stack(blocks: Sequence[Sequence[NativeLinear]], num_heads: int, num_kv_heads: int) -> Any:
    """Each block is its QKV, attention's output, up and down."""
    kernels = [[linear.kernel for linear in block] for block in blocks]
    head_size = blocks[0][1].in_features // num_heads
    return native.kernels().Stack(kernels, num_heads, num_kv_heads, head_size)


class NativeEncoder(nn.Module):
    """As `encoder.encoder`."""

    def __init__(
        self,
        layers: Sequence["Weights"],
        num_heads: int,
        norm_eps: float,
        activation: str,
        is_causal: bool,
    ) -> None:
        super().__init__()
        qkv = [f"self_attn.{part}_proj" for part in "qkv"]
        first, second = ((Norm.LAYER, f"layer_norm{i}", norm_eps) for i in (1, 2))
        blocks = [
            [
                NativeLinear(layer, qkv, first),
                NativeLinear(layer, ["self_attn.out_proj"]),
                NativeLinear(layer, ["mlp.fc1"], second, native.ACTIVATIONS[activation]),
                NativeLinear(layer, ["mlp.fc2"]),
            ]
            for layer in layers
        ]
        self._stack, self._is_causal = stack(blocks, num_heads, num_heads), is_causal

    def forward(self, x: Tensor) -> Tensor:
        rows = np.arange(x.shape[0] * x.shape[1], dtype=np.int32).reshape(x.shape[:2])
        mask = np.tri(x.shape[1], dtype=np.bool_) if self._is_causal else None
        groups = [(own, own[:0], mask) for own in rows]
        tokens = x.flatten(0, 1).numpy()
        encoded = self._stack(tokens, groups, rows.ravel(), None, torch.get_num_threads())
        return torch.from_numpy(encoded).view(x.shape)
