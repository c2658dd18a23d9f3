"""The transformer encoder of SigLIP and CLIP, which is also SmolVLM's vision tower."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from magus_engines.layers.native import EncoderStack
from magus_engines.layers.weight_loader import LayerNorm, Weights
from magus_kernels import native
from magus_kernels.native import Norm

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "gelu": F.gelu,
    "silu": F.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


class Mlp(nn.Module):
    def __init__(self, weights: Weights, activation: str) -> None:
        super().__init__()
        self.up, self.down = weights.linear("mlp.fc1"), weights.linear("mlp.fc2")
        self.activation = ACTIVATIONS[activation]

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class _Block(nn.Module):
    def __init__(
        self, weights: Weights, num_heads: int, norm_eps: float, activation: str, is_causal: bool
    ) -> None:
        super().__init__()
        self.num_heads, self.is_causal = num_heads, is_causal
        self.attention_norm = LayerNorm(weights.under("layer_norm1."), norm_eps)
        self.qkv = weights.under("self_attn.").linear("q_proj", "k_proj", "v_proj")
        self.attention_out = weights.linear("self_attn.out_proj")
        self.mlp_norm = LayerNorm(weights.under("layer_norm2."), norm_eps)
        self.mlp = Mlp(weights, activation)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (3 * self.num_heads, -1))
        q, k, v = qkv.transpose(1, 2).chunk(3, dim=1)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(self.mlp_norm(x))


class _NativeEncoder(nn.Module):
    def __init__(
        self,
        layers: Sequence[Weights],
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
                layer.native_linear(qkv, first),
                layer.native_linear(["self_attn.out_proj"]),
                layer.native_linear(["mlp.fc1"], second, native.ACTIVATIONS[activation]),
                layer.native_linear(["mlp.fc2"]),
            ]
            for layer in layers
        ]
        self._stack, self._is_causal = EncoderStack(blocks, num_heads), is_causal

    def forward(self, x: Tensor) -> Tensor:
        return self._stack(x, is_causal=self._is_causal)[0]


def encoder(
    tower: Weights,
    num_layers: int,
    num_heads: int,
    norm_eps: float,
    activation: str = "gelu_pytorch_tanh",
    *,
    is_causal: bool = False,
) -> nn.Module:
    layers = [tower.under(f"encoder.layers.{index}.") for index in range(num_layers)]
    if tower.placement.backend == "native":
        return _NativeEncoder(layers, num_heads, norm_eps, activation, is_causal)
    return nn.Sequential(*(_Block(w, num_heads, norm_eps, activation, is_causal) for w in layers))


def patch_kernel(tower: Weights) -> Tensor:
    kernel = tower["embeddings.patch_embedding.weight"]
    if tower.placement.backend != "native":
        return kernel
    # The convolution then writes whole rows, as the blocks take them, in half the time.
    return kernel.contiguous(memory_format=torch.channels_last)


def smooth_images(count: int, side_px: int, dtype: torch.dtype) -> Tensor:
    """To trace and check with. Noise is far from all that a tower has learnt."""
    coarse = torch.rand(count, 3, 8, 8, generator=torch.Generator().manual_seed(0)) * 2 - 1
    return F.interpolate(coarse, side_px, mode="bilinear").to(dtype)
