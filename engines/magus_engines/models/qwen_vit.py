"""What Qwen's vision towers share: a ViT under 2D RoPE, for frames of any size.

A frame is a still, or the frames of a video that a patch spans. Those of a batch have one size and
never see each other. A tower's first inputs and its output are:

    patches    (frames, patches, 3 * patch_frames * patch_px**2)   normalised, token by token
    positions  (patches, 2)            each patch's row and column; int32, as are all indices
    ->
    tokens     (frames, tokens, width)

With `is_padded`, all inputs may end in zeros, as they do under a CUDA graph.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from magus_engines.layers.config import require
from magus_engines.layers.encoder import ACTIVATIONS
from magus_engines.layers.graph_spec import GraphSpec
from magus_engines.layers.native import EncoderStack, NativeLinear
from magus_engines.layers.weight_loader import LayerNorm, RMSNorm, Weights
from magus_engines.models.base import ModelConfig
from magus_kernels import native
from magus_kernels.glu import glu
from magus_kernels.native import Norm
from magus_kernels.rotary import rotate

NORM_EPS = 1e-6
_MAX_BATCH = 4  # a frame is already hundreds or thousands of rows
# A frame's tokens under CUDA graphs. A larger frame or batch takes far longer than its launches.
_BUCKET_TOKENS = (*range(64, 512, 64), *range(512, 1281, 128))
_MLP_MULTIPLE = 64  # a published width such as 3420 is too odd for tensor cores


@dataclass(frozen=True)
class VitConfig(ABC):
    num_layers: int
    num_heads: int
    head_size: int
    patch_px: int
    patch_frames: int  # a patch spans this many frames of a video
    merge: int  # merge x merge patches become one token
    rope_theta: float
    activation: str

    norm: ClassVar[Norm]
    mlp_inputs: ClassVar[tuple[str, ...]]  # of two, the first is a gate
    mlp_output: ClassVar[str]

    @staticmethod
    def shared_fields(config: dict[str, Any], *activations: str) -> dict[str, Any]:
        rope = config.get("rope_parameters") or {}
        require("the vision tower's rope type", rope.get("rope_type"), None, "axial")
        require("the vision tower's hidden_act", config["hidden_act"], *activations)
        require("the vision tower's in_channels", config.get("in_channels"), None, 3)
        num_heads = config.get("num_heads", 16)
        return {
            "num_layers": config["depth"],
            "num_heads": num_heads,
            "head_size": config["hidden_size"] // num_heads,
            "patch_px": config["patch_size"],
            "patch_frames": config.get("temporal_patch_size", 2),
            "merge": config.get("spatial_merge_size", 2),
            "rope_theta": rope.get("rope_theta", 10_000.0),
            "activation": config["hidden_act"],
        }

    @abstractmethod
    def tower(self, weights: Weights) -> nn.Module: ...

    def layout(self, rows: int, columns: int) -> dict[str, Tensor]:
        """The tower's inputs after the patches, on the host, for frames of that many tokens."""
        merge = self.merge
        grid = torch.cartesian_prod(torch.arange(rows * merge), torch.arange(columns * merge))
        by_token = grid.view(rows, merge, columns, merge, 2).transpose(1, 2)
        return {"positions": by_token.reshape(-1, 2).int()}

    @property
    def probe_side(self) -> int:
        """In tokens. The frames to trace and check with are larger, to span several windows."""
        return 4

    def spec(self, weights: Weights, image_tokens: int) -> GraphSpec:
        """For frames of at most `image_tokens` tokens."""
        side, token_patches = self.probe_side, self.merge**2

        def frames(count: int, rows: int, columns: int) -> dict[str, Tensor]:
            shape = count, rows * columns * token_patches, 3 * self.patch_frames
            colours = torch.randn(shape, generator=torch.Generator().manual_seed(0))
            patches = colours.repeat_interleave(self.patch_px**2, dim=2)
            return {"patches": patches.to(weights.placement.dtype)} | self.layout(rows, columns)

        most = max(image_tokens, (side + 1) * (side + 2))  # the probe has to fit too
        return GraphSpec(
            name="vision",
            weights=weights,
            module=self.tower,
            example=lambda: frames(2, 3, 2 * side + 1),
            probe=lambda graph: graph(*frames(3, side + 1, side + 2).values()),
            dynamic_axes={"patches": {0: "frames", 1: "patches"}}
            | {name: {0: "patches"} for name in self.layout(1, 1)},
            axis_sizes={
                "frames": (1, 1, _MAX_BATCH),
                "patches": (token_patches, min(most, 256) * token_patches, most * token_patches),
            },
            outputs=("tokens",),
            buckets=[
                {"frames": count, "patches": tokens * token_patches}
                for tokens in sorted({min(tokens, most) for tokens in _BUCKET_TOKENS})
                for count in (1, _MAX_BATCH)
                if count == 1 or count * tokens <= min(most, _BUCKET_TOKENS[-1])
            ],
            when_padded={"is_padded": True},
        )


@dataclass(frozen=True)
class QwenVisionModel(ModelConfig):
    """Its tower's weights are `visual.*`, and its decoder's `model.*`."""

    vision: VitConfig
    image_token: int
    video_token: int

    modalities: ClassVar[tuple[str, ...]] = ("image", "video")
    weight_prefixes: ClassVar[dict[str, str | None]] = {
        "model.visual.": "visual.",
        "model.language_model.": "model.",
        "mtp.": None,  # Qwen3.5's draft layer
    }

    def towers(self, weights: Weights, image_tokens: int) -> list[GraphSpec]:
        return [self.vision.spec(weights, image_tokens)]

    def tower_rows(self) -> dict[str, dict[str, int]]:
        mergers = {"visual.merger.": 1, "visual.deepstack_merger_list.": 1}
        return {"vision": {"visual.blocks.": self.vision.merge**2} | mergers}


def attend(qkv: Tensor, bias: Tensor | None = None) -> Tensor:
    """(batch, n, 3 * heads, head_size) -> (batch, n, heads * head_size)"""
    q, k, v = qkv.transpose(1, 2).chunk(3, dim=1)
    return F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)


class Windows(Protocol):
    def attend(self, qkv: Tensor) -> Tensor: ...

    def members(self) -> list[Tensor]:
        """Of each window, its patches within a frame."""


def _qkv_names(layer: Weights) -> list[str]:
    return ["attn.qkv"] if "attn.qkv.bias" in layer else ["attn.q", "attn.k", "attn.v"]


class _Block(nn.Module):
    def __init__(self, config: VitConfig, weights: Weights) -> None:
        super().__init__()
        self.num_heads, self.is_gated = config.num_heads, len(config.mlp_inputs) == 2
        self.activation = ACTIVATIONS[config.activation]
        norm = RMSNorm if config.norm == Norm.RMS else LayerNorm
        self.attention_norm = norm(weights.under("norm1."), NORM_EPS)
        self.qkv = weights.linear(*_qkv_names(weights))
        self.attention_out = weights.linear("attn.proj")
        self.mlp_norm = norm(weights.under("norm2."), NORM_EPS)
        placement, (width,) = weights.placement, weights.shape(f"{config.mlp_inputs[0]}.bias")
        is_for_gpu = placement.device.type == "cuda" or placement.stands_in_for_gpu
        self.is_fused = placement.backend == "torch"  # Triton's kernels cannot be exported
        padding = -width % _MLP_MULTIPLE if is_for_gpu else 0
        self.up = weights.linear(*config.mlp_inputs, more_outputs=padding)
        self.down = weights.linear(config.mlp_output, more_inputs=padding)

    def project(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(2, (3 * self.num_heads, -1))
        qk, v = qkv.split([2 * self.num_heads, self.num_heads], dim=2)
        if self.is_fused:
            rotate(qk.flatten(0, 1), cos, sin)
            return qkv
        cos, sin = cos[:, None], sin[:, None]
        low, high = qk.float().chunk(2, dim=3)
        rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=3)
        return torch.cat([rotated.to(v.dtype), v], dim=2)

    def mix(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.attention_out(attended)
        inner = self.up(self.mlp_norm(x))
        if not self.is_gated:
            return x + self.down(self.activation(inner))
        if self.is_fused:
            return x + self.down(glu(inner.flatten(0, 1)).unflatten(0, x.shape[:2]))
        gate, up = inner.chunk(2, dim=2)
        return x + self.down(self.activation(gate) * up)


def _native_products(config: VitConfig, layer: Weights) -> list[NativeLinear]:
    then = native.SWIGLU if len(config.mlp_inputs) == 2 else native.ACTIVATIONS[config.activation]
    return [
        layer.native_linear(_qkv_names(layer), (config.norm, "norm1", NORM_EPS)),
        layer.native_linear(["attn.proj"]),
        layer.native_linear(config.mlp_inputs, (config.norm, "norm2", NORM_EPS), then),
        layer.native_linear([config.mlp_output]),
    ]


class Vit(nn.Module):
    """The base of a tower, which embeds patches, calls `encode`, and merges them into tokens."""

    def __init__(
        self,
        config: VitConfig,
        tower: Weights,
        taps: Sequence[int] = (),
        windowed: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.taps, self.windowed, self.token_patches = taps, windowed, config.merge**2
        self.patch_weight = nn.Buffer(tower["patch_embed.proj.weight"].flatten(1))
        exponents = torch.arange(0, config.head_size, 4) / config.head_size
        self.frequencies = nn.Buffer((1 / config.rope_theta**exponents).to(tower.placement.device))
        layers = [tower.under(f"blocks.{i}.") for i in range(config.num_layers)]
        self.blocks: EncoderStack | nn.ModuleList
        if tower.placement.backend == "native":
            products = [_native_products(config, layer) for layer in layers]
            self.blocks = EncoderStack(products, config.num_heads, taps, windowed)
        else:
            self.blocks = nn.ModuleList(_Block(config, layer) for layer in layers)

    def encode(
        self, x: Tensor, positions: Tensor, is_patch: Tensor | None, windows: Windows | None = None
    ) -> list[Tensor]:
        """The hidden state after each tap, and at the end. `is_patch` is False for padding."""
        angles = (positions.float()[..., None] * self.frequencies).flatten(1)
        cos, sin = angles.cos(), angles.sin()
        if isinstance(self.blocks, EncoderStack):
            return self.blocks(x, (cos, sin), windows.members() if windows else ())
        if self.blocks[0].is_fused:
            cos, sin = cos.repeat(len(x), 1), sin.repeat(len(x), 1)
        bias, tapped = None, []
        if is_patch is not None:
            bias = torch.where(is_patch, 0.0, -torch.inf).to(x.dtype)[None, None, None]
        for layer, block in enumerate(self.blocks):
            assert isinstance(block, _Block)
            qkv = block.project(x, cos, sin)
            if windows and layer in self.windowed:
                x = block.mix(x, windows.attend(qkv))
            else:
                x = block.mix(x, attend(qkv, bias))
            if layer in self.taps:
                tapped.append(x)
        return [*tapped, x]

    def by_token(self, x: Tensor) -> Tensor:
        """The patches of each token, side by side."""
        return x.reshape(x.shape[0], -1, self.token_patches * x.shape[2])
