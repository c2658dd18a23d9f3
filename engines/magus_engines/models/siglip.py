"""SigLIP's vision encoder, to which SmolVLM2 and Gemma 3 each add a connector to make a tower.

pixels   (tiles, 3, tile_px, tile_px)        normalised
->
tokens   (tiles, tokens_per_tile, hidden)    embeddings for the decoder
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor, nn

from magus_engines.layers.config import require
from magus_engines.layers.encoder import encoder, patch_kernel, smooth_images
from magus_engines.layers.graph_spec import GraphSpec
from magus_engines.layers.weight_loader import LayerNorm, Weights


@dataclass(frozen=True)
class SiglipConfig:
    num_layers: int
    num_heads: int
    tile_px: int
    patch_px: int
    norm_eps: float
    merge: int  # merge x merge patches become one token
    image_token: int

    @property
    def tokens_per_tile(self) -> int:
        return (self.tile_px // self.patch_px // self.merge) ** 2

    @classmethod
    def parse(cls, config: dict[str, Any], merge: int, image_token: int) -> Self:
        require("the tower's hidden_act", config.get("hidden_act"), None, "gelu_pytorch_tanh")
        return cls(
            num_layers=config.get("num_hidden_layers", 12),
            num_heads=config["num_attention_heads"],
            tile_px=config["image_size"],
            patch_px=config["patch_size"],
            norm_eps=config.get("layer_norm_eps", 1e-6),
            merge=merge,
            image_token=image_token,
        )


class Siglip(nn.Module):
    def __init__(self, config: SiglipConfig, tower: Weights) -> None:
        super().__init__()
        self.patch_weight = nn.Buffer(patch_kernel(tower))
        self.patch_bias = nn.Buffer(tower["embeddings.patch_embedding.bias"])
        self.positions = nn.Buffer(tower["embeddings.position_embedding.weight"])
        self.blocks = encoder(tower, config.num_layers, config.num_heads, config.norm_eps)
        self.norm = LayerNorm(tower.under("post_layernorm."), config.norm_eps)

    def forward(self, pixels: Tensor) -> Tensor:
        """(tiles, patches, width), row by row."""
        patch_px = self.patch_weight.shape[2]
        patches = F.conv2d(pixels, self.patch_weight, self.patch_bias, stride=patch_px)
        return self.norm(self.blocks(patches.flatten(2).transpose(1, 2) + self.positions))


def tile_spec(
    tower: Callable[[SiglipConfig, Weights], nn.Module],
    config: SiglipConfig,
    weights: Weights,
    max_batch: int,
    graph_batches: Sequence[int],
) -> GraphSpec:
    def smooth_tiles(count: int) -> Tensor:
        return smooth_images(count, config.tile_px, weights.placement.dtype)

    return GraphSpec(
        name="vision",
        weights=weights,
        module=lambda weights: tower(config, weights),
        example=lambda: {"pixels": smooth_tiles(2)},
        probe=lambda graph: graph(smooth_tiles(1)),
        dynamic_axes={"pixels": {0: "tiles"}},
        axis_sizes={"tiles": (1, 1, max_batch)},
        outputs=("tokens",),
        buckets=[{"tiles": count} for count in graph_batches],
    )
