"""Qwen2.5-Omni's vision tower. A frame is a still, or the frames of a video that a patch spans.

    patches    (frames, patches, 3 * patch_frames * patch_px**2)   normalised, token by token
    positions  (patches, 2)            each patch's row and column; int32, as are all indices
    windows    (windows, window_size)  each window's patches; padding is any patch
    is_real    (windows, window_size)  False for padding
    places     (patches,)              where each patch stands in `windows`, flattened
    ->
    tokens     (frames, tokens, hidden)

The frames of a batch have one size and never see each other, so no mask is larger than a window.
With `is_padded`, all inputs may end in zeros, as they do under a CUDA graph.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from magus_engines.layers.config import require
from magus_engines.layers.graph_spec import GraphSpec
from magus_engines.layers.weight_loader import RMSNorm, Weights

_NORM_EPS = 1e-6
_ROPE_THETA = 10_000.0
_MAX_BATCH = 4  # a frame is already hundreds or thousands of rows
# A frame's tokens under CUDA graphs. A larger frame or batch takes far longer than its launches.
_BUCKET_TOKENS = (*range(64, 512, 64), *range(512, 1281, 128))
_MAX_BUCKET_ASPECT = 4  # a narrower frame has more windows, and may need a larger bucket
_MLP_MULTIPLE = 64  # the published width of 3420 is too odd for tensor cores


@dataclass(frozen=True)
class OmniVisionConfig:
    num_layers: int
    num_heads: int
    head_size: int
    patch_px: int
    patch_frames: int  # a patch spans this many frames of a video
    merge: int  # merge x merge patches become one token
    window_side: int  # in tokens
    full_layers: tuple[int, ...]  # these attend over a whole frame, the others within a window

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        require("the vision tower's hidden_act", config.get("hidden_act"), None, "silu")
        num_heads = config.get("num_heads", 16)
        patch_px, merge = config.get("patch_size", 14), config.get("spatial_merge_size", 2)
        return cls(
            num_layers=config.get("depth", 32),
            num_heads=num_heads,
            head_size=config.get("hidden_size", 3584) // num_heads,
            patch_px=patch_px,
            patch_frames=config.get("temporal_patch_size", 2),
            merge=merge,
            window_side=config.get("window_size", 112) // patch_px // merge,
            full_layers=tuple(config.get("fullatt_block_indexes", (7, 15, 23, 31))),
        )


def patch_layout(config: OmniVisionConfig, rows: int, columns: int) -> dict[str, Tensor]:
    """The graph's other inputs, on the host, for frames of that many tokens."""
    merge, side = config.merge, config.window_side
    grid = torch.cartesian_prod(torch.arange(rows * merge), torch.arange(columns * merge))
    positions = grid.view(rows, merge, columns, merge, 2).transpose(1, 2).reshape(-1, 2)

    patches = torch.arange(len(positions)).view(rows, columns, -1)
    padded = F.pad(patches, (0, 0, 0, -columns % side, 0, -rows % side), value=-1)
    squares = padded.unflatten(1, (-1, side)).unflatten(0, (-1, side)).transpose(1, 2)
    windows = squares.reshape(-1, (side * merge) ** 2)
    return {
        "positions": positions.int(),
        "windows": windows.clamp_min(0).int(),
        "is_real": windows >= 0,
        "places": windows.flatten().argsort()[-len(positions) :].int(),  # padding sorts first
    }


def _attend(qkv: Tensor, bias: Tensor | None = None) -> Tensor:
    """(batch, n, 3 * heads, head_size) -> (batch, n, heads * head_size)"""
    q, k, v = qkv.transpose(1, 2).chunk(3, dim=1)
    return F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)


class _WindowAttention:
    """The indices that all layers share. They address the patches of all frames, end to end."""

    def __init__(self, x: Tensor, windows: Tensor, is_real: Tensor, places: Tensor) -> None:
        num_frames, num_patches, _ = x.shape
        num_windows, size = windows.shape
        frames = torch.arange(num_frames, dtype=windows.dtype, device=windows.device)[:, None]
        self.input_rows = (frames[..., None] * num_patches + windows).flatten(0, 1)
        self.output_rows = frames * (num_windows * size) + places
        bias = torch.where(is_real, 0.0, -torch.inf).to(x.dtype)
        self.bias = bias[:, None, None].repeat(num_frames, 1, size, 1)

    def __call__(self, qkv: Tensor) -> Tensor:
        windows = F.embedding(self.input_rows, qkv.flatten(2).flatten(0, 1))
        attended = _attend(windows.unflatten(2, qkv.shape[2:]), self.bias)
        return F.embedding(self.output_rows, attended.flatten(0, 1))


class _Block(nn.Module):
    def __init__(self, config: OmniVisionConfig, weights: Weights) -> None:
        super().__init__()
        self.num_heads = config.num_heads
        self.attention_norm = RMSNorm(weights.under("norm1."), _NORM_EPS)
        self.qkv = weights.under("attn.").linear("q", "k", "v")
        self.attention_out = weights.linear("attn.proj")
        self.mlp_norm = RMSNorm(weights.under("norm2."), _NORM_EPS)
        mlp, width = weights.under("mlp."), weights.shape("mlp.up_proj.bias")[0]
        placement = weights.placement
        is_for_gpu = placement.device.type == "cuda" or placement.stands_in_for_gpu
        padding = -width % _MLP_MULTIPLE if is_for_gpu and "up_proj.weight" in mlp else 0
        self.gate_up = mlp.linear("gate_proj", "up_proj", more_outputs=padding)
        self.down = mlp.linear("down_proj", more_inputs=padding)

    def project(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (3 * self.num_heads, -1))
        qk, v = qkv.split([2 * self.num_heads, self.num_heads], dim=2)
        low, high = qk.float().chunk(2, dim=3)
        rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=3)
        return torch.cat([rotated.to(v.dtype), v], dim=2)

    def mix(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.attention_out(attended)
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=2)
        return x + self.down(F.silu(gate) * up)


class OmniVisionTower(nn.Module):
    def __init__(self, config: OmniVisionConfig, weights: Weights) -> None:
        super().__init__()
        self.config = config
        tower = weights.under("visual.")
        self.patch_weight = nn.Buffer(tower["patch_embed.proj.weight"].flatten(1))
        exponents = torch.arange(0, config.head_size, 4) / config.head_size
        self.frequencies = nn.Buffer((1 / _ROPE_THETA**exponents).to(weights.placement.device))
        self.blocks = nn.ModuleList(
            _Block(config, tower.under(f"blocks.{i}.")) for i in range(config.num_layers)
        )
        self.norm = RMSNorm(tower.under("merger.ln_q."), _NORM_EPS)
        self.merge_up = tower.linear("merger.mlp.0")
        self.merge_down = tower.linear("merger.mlp.2")

    def forward(
        self,
        patches: Tensor,
        positions: Tensor,
        windows: Tensor,
        is_real: Tensor,
        places: Tensor,
        is_padded: bool = False,
    ) -> tuple[Tensor]:
        x = F.linear(patches, self.patch_weight)
        angles = (positions.float()[..., None] * self.frequencies).flatten(1)[:, None]
        cos, sin = angles.cos(), angles.sin()
        attend_in_windows = _WindowAttention(x, windows, is_real, places)
        bias = None
        if is_padded:
            is_patch = torch.arange(x.shape[1], device=x.device) < is_real.sum()
            bias = torch.where(is_patch, 0.0, -torch.inf).to(x.dtype)[None, None, None]
        for layer, block in enumerate(self.blocks):
            assert isinstance(block, _Block)
            qkv = block.project(x, cos, sin)
            is_full = layer in self.config.full_layers
            x = block.mix(x, _attend(qkv, bias) if is_full else attend_in_windows(qkv))
        merged = self.norm(x).reshape(x.shape[0], -1, self.config.merge**2 * x.shape[2])
        return (self.merge_down(F.gelu(self.merge_up(merged))),)


def omni_vision_spec(config: OmniVisionConfig, weights: Weights, image_tokens: int) -> GraphSpec:
    """For frames of at most `image_tokens` tokens."""
    side, token_patches = config.window_side, config.merge**2

    def frames(count: int, rows: int, columns: int) -> dict[str, Tensor]:
        shape = count, rows * columns * token_patches, 3 * config.patch_frames
        colours = torch.randn(shape, generator=torch.Generator().manual_seed(0))
        patches = colours.repeat_interleave(config.patch_px**2, dim=2).to(weights.placement.dtype)
        return {"patches": patches} | patch_layout(config, rows, columns)

    def bucket(count: int, tokens: int) -> dict[str, int]:
        rows = math.sqrt(tokens / _MAX_BUCKET_ASPECT)
        windows = (rows + side - 1) * (_MAX_BUCKET_ASPECT * rows + side - 1) / side**2
        return {"frames": count, "patches": tokens * token_patches, "windows": math.ceil(windows)}

    most = max(image_tokens, (side + 1) * (side + 2))  # the probe has to fit too
    usual = min(most, 256)
    return GraphSpec(
        name="vision",
        weights=weights,
        module=lambda weights: OmniVisionTower(config, weights),
        example=lambda: frames(2, 3, 2 * side + 1),
        probe=lambda graph: graph(*frames(3, side + 1, side + 2).values()),
        dynamic_axes={
            "patches": {0: "frames", 1: "patches"},
            "positions": {0: "patches"},
            "windows": {0: "windows"},
            "is_real": {0: "windows"},
            "places": {0: "patches"},
        },
        axis_sizes={
            "frames": (1, 1, _MAX_BATCH),
            "patches": (token_patches, usual * token_patches, most * token_patches),
            "windows": (1, -(-usual // side**2), -(-most // side)),  # the most: one row of tokens
        },
        outputs=("tokens",),
        buckets=[
            bucket(count, tokens)
            for tokens in sorted({min(tokens, most) for tokens in _BUCKET_TOKENS})
            for count in (1, _MAX_BATCH)
            if count == 1 or count * tokens <= min(most, _BUCKET_TOKENS[-1])
        ],
        when_padded={"is_padded": True},
    )
