"""Gemma 4's vision tower, for pictures and for the frames of a video, at any aspect ratio.

    patches    (pictures, tokens, pool**2, 3 * patch_px**2)   from -1 to 1; colours change fastest
    positions  (tokens, pool**2, 2)                           each patch's column and row; int32
    ->
    tokens     (pictures, tokens, hidden)

With `is_padded`, both inputs may end in zeros, as they do under a CUDA graph.
"""

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from magus_engines.layers.config import require
from magus_engines.layers.graph_spec import GraphSpec
from magus_engines.layers.weight_loader import RMSNorm, Weights, unweighted_norm
from magus_engines.models.gemma4.layers import ClippedLinear

TOKEN_BUDGETS = (70, 140, 280, 560, 1120)  # those that it was trained on; a picture fills one
PICTURE_TOKENS, FRAME_TOKENS = 280, 70  # the stock processor's choices
_MAX_BATCH = 4  # a picture is already hundreds or thousands of rows


@dataclass(frozen=True)
class VisionConfig:
    num_layers: int
    head_size: int
    patch_px: int
    pool: int  # pool x pool patches become one token
    rope_theta: float
    norm_eps: float
    is_clipped: bool
    standardises: bool  # each channel of the pooled patches

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        activation, rope = config.get("hidden_activation"), config.get("rope_parameters") or {}
        require("the vision tower's hidden_activation", activation, None, "gelu_pytorch_tanh")
        require("the vision tower's rope type", rope.get("rope_type"), None, "default", "axial")
        return cls(
            num_layers=config.get("num_hidden_layers", 16),
            head_size=config.get("head_dim", 64),
            patch_px=config.get("patch_size", 16),
            pool=config.get("pooling_kernel_size", 3),
            rope_theta=rope.get("rope_theta", 100.0),
            norm_eps=config.get("rms_norm_eps", 1e-6),
            is_clipped=config.get("use_clipped_linears", False),
            standardises=config.get("standardize", False),
        )


def token_budget(max_tokens: int) -> int:
    """The largest within that, or else the smallest."""
    return max(budget for budget in TOKEN_BUDGETS if budget <= max(max_tokens, TOKEN_BUDGETS[0]))


def patch_positions(config: VisionConfig, rows: int, columns: int) -> Tensor:
    """On the host, for pictures of that many tokens."""
    pool = config.pool
    grid = torch.cartesian_prod(torch.arange(rows * pool), torch.arange(columns * pool)).flip(1)
    return grid.view(rows, pool, columns, pool, 2).transpose(1, 2).reshape(-1, pool**2, 2).int()


class _Block(nn.Module):
    def __init__(self, config: VisionConfig, weights: Weights) -> None:
        super().__init__()
        self.config = config

        def norm(name: str) -> RMSNorm:
            return RMSNorm(weights.under(f"{name}."), config.norm_eps)

        def linear(name: str) -> ClippedLinear:  # not fused, since each has its own bounds
            return ClippedLinear(weights, f"{name}_proj", config.is_clipped)

        self.q, self.k, self.v, self.out = (linear(f"self_attn.{part}") for part in "qkvo")
        self.q_norm, self.k_norm = norm("self_attn.q_norm"), norm("self_attn.k_norm")
        self.gate, self.up, self.down = map(linear, ("mlp.gate", "mlp.up", "mlp.down"))
        self.attention_norm = norm("input_layernorm")
        self.attention_post_norm = norm("post_attention_layernorm")
        self.mlp_norm = norm("pre_feedforward_layernorm")
        self.mlp_post_norm = norm("post_feedforward_layernorm")

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, bias: Tensor | None) -> Tensor:
        def rotated(heads: Tensor) -> Tensor:  # the first half by column, the second by row
            low, high = heads.unflatten(3, (2, -1)).chunk(2, dim=4)
            return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=4).flatten(3)

        normed, head_size = self.attention_norm(x), self.config.head_size
        q, k, v = (part(normed).unflatten(2, (-1, head_size)) for part in (self.q, self.k, self.v))
        qkv = rotated(self.q_norm(q)), rotated(self.k_norm(k))
        q, k, v = (y.transpose(1, 2) for y in (*qkv, unweighted_norm(v, self.config.norm_eps)))
        is_grouped = k.shape[1] < q.shape[1]
        attended = F.scaled_dot_product_attention(q, k, v, bias, scale=1.0, enable_gqa=is_grouped)
        x = x + self.attention_post_norm(self.out(attended.transpose(1, 2).flatten(2)))

        normed = self.mlp_norm(x)
        gated = F.gelu(self.gate(normed), approximate="tanh") * self.up(normed)
        return x + self.mlp_post_norm(self.down(gated))


class VisionTower(nn.Module):
    def __init__(self, config: VisionConfig, weights: Weights) -> None:
        super().__init__()
        self.config, tower = config, weights.under("model.vision_tower.")
        self.patch_weight = nn.Buffer(tower["patch_embedder.input_proj.weight"])
        by_column, by_row = tower["patch_embedder.position_embedding_table"]
        self.by_column, self.by_row = nn.Buffer(by_column.clone()), nn.Buffer(by_row.clone())
        exponents = torch.arange(0, config.head_size, 4) / config.head_size
        frequencies = 1 / config.rope_theta**exponents
        self.frequencies = nn.Buffer(frequencies.to(weights.placement.device))
        self.blocks = nn.ModuleList(
            _Block(config, tower.under(f"encoder.layers.{i}.")) for i in range(config.num_layers)
        )
        if config.standardises:
            self.mean = nn.Buffer(tower["std_bias"].float())
            self.gain = nn.Buffer(tower["std_scale"].float())
        self.connector = weights.linear("model.embed_vision.embedding_projection")

    def forward(self, patches: Tensor, positions: Tensor, is_padded: bool = False) -> tuple[Tensor]:
        positions = positions.flatten(0, 1)
        column, row = positions.unbind(1)
        x = F.linear(patches.flatten(1, 2), self.patch_weight)
        x = x + (F.embedding(column, self.by_column) + F.embedding(row, self.by_row))
        angles = positions.float()[:, None, :, None] * self.frequencies
        cos, sin, bias = angles.cos().to(x.dtype), angles.sin().to(x.dtype), None
        if is_padded:  # only the first patch really lies in the corner
            is_patch = (column + row > 0) | (torch.arange(len(row), device=x.device) == 0)
            bias = torch.where(is_patch, 0.0, -torch.inf).to(x.dtype)[None, None, None]
        for block in self.blocks:
            x = block(x, cos, sin, bias)

        # In fp32, because these outgrow fp16.
        pooled = x.float().unflatten(1, patches.shape[1:3]).mean(2) * math.sqrt(x.shape[2])
        if self.config.standardises:
            pooled = (pooled - self.mean) * self.gain
        return (self.connector(unweighted_norm(pooled, self.config.norm_eps).to(x.dtype)),)


def vision_spec(config: VisionConfig, weights: Weights, image_tokens: int) -> GraphSpec:
    """For any budget, since a closer look exceeds `image_tokens`. Those within it get graphs."""

    def pictures(count: int, rows: int, columns: int) -> dict[str, Tensor]:
        shape = count, rows * columns, config.pool**2, 3
        colours = torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
        patches = colours.repeat(1, 1, 1, config.patch_px**2).to(weights.placement.dtype)
        return {"patches": patches, "positions": patch_positions(config, rows, columns)}

    usual = token_budget(image_tokens)
    stills = [{"pictures": 1, "tokens": budget} for budget in TOKEN_BUDGETS if budget <= usual]
    return GraphSpec(
        name="vision",
        weights=weights,
        module=lambda weights: VisionTower(config, weights),
        example=lambda: pictures(2, 2, 5),
        probe=lambda graph: graph(*pictures(3, 4, 3).values()),
        dynamic_axes={"patches": {0: "pictures", 1: "tokens"}, "positions": {0: "tokens"}},
        axis_sizes={"pictures": (1, 1, _MAX_BATCH), "tokens": (1, usual, TOKEN_BUDGETS[-1])},
        outputs=("tokens",),
        buckets=[*stills, {"pictures": _MAX_BATCH, "tokens": FRAME_TOKENS}],
        when_padded={"is_padded": True},
    )
