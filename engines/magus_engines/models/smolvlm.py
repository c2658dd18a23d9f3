"""SmolVLM's vision tower: a SigLIP encoder, then a connector that merges patches into tokens.

pixels   (tiles, 3, tile_px, tile_px)        normalised
->
tokens   (tiles, tokens_per_tile, hidden)    embeddings for the decoder
"""

import torch.nn.functional as F
from torch import Tensor, nn

from magus_engines.layers.config import VisionConfig
from magus_engines.layers.encoder import encoder, smooth_images
from magus_engines.layers.graph_spec import GraphSpec
from magus_engines.layers.weight_loader import LayerNorm, Weights

GRAPH_TILES = (1, 2, 4, 8)  # the batches that get a CUDA graph


class VisionTower(nn.Module):
    def __init__(self, config: VisionConfig, weights: Weights) -> None:
        super().__init__()
        self.config = config
        tower = weights.under("model.vision_model.")
        self.patch_weight = nn.Buffer(tower["embeddings.patch_embedding.weight"])
        self.patch_bias = nn.Buffer(tower["embeddings.patch_embedding.bias"])
        self.positions = nn.Buffer(tower["embeddings.position_embedding.weight"])
        self.blocks = encoder(tower, config.num_layers, config.num_heads, config.norm_eps)
        self.norm = LayerNorm(tower.under("post_layernorm."), config.norm_eps)
        self.connector = weights.linear("model.connector.modality_projection.proj")

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        patch_px, merge = self.config.patch_px, self.config.merge
        patches = F.conv2d(pixels, self.patch_weight, self.patch_bias, stride=patch_px)
        x = self.norm(self.blocks(patches.flatten(2).transpose(1, 2) + self.positions))

        side = self.config.tile_px // patch_px // merge  # in tokens
        squares = x.reshape(-1, side, merge, side, merge * x.shape[2]).transpose(2, 3)
        return (self.connector(squares.flatten(3).flatten(1, 2)),)


def vision_spec(config: VisionConfig, weights: Weights) -> GraphSpec:
    def smooth_tiles(count: int) -> Tensor:
        return smooth_images(count, config.tile_px, weights.placement.dtype)

    return GraphSpec(
        name="vision",
        weights=weights,
        module=lambda weights: VisionTower(config, weights),
        example=lambda: {"pixels": smooth_tiles(2)},
        probe=lambda graph: graph(smooth_tiles(1)),
        dynamic_axes={"pixels": {0: "tiles"}},
        axis_sizes={"tiles": (1, 1, 16)},
        outputs=("tokens",),
        buckets=[{"tiles": count} for count in GRAPH_TILES],
    )
