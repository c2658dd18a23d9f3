"""SmolVLM2: a Llama decoder, a SigLIP encoder, and a connector that merges patches into tokens.

pixels   (tiles, 3, tile_px, tile_px)        normalised
->
tokens   (tiles, tokens_per_tile, hidden)    embeddings for the decoder
"""

from dataclasses import dataclass
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor, nn

from magus_engines.layers.config import require
from magus_engines.layers.encoder import encoder, smooth_images
from magus_engines.layers.graph_spec import GraphSpec
from magus_engines.layers.weight_loader import LayerNorm, Weights
from magus_engines.models.base import ModelConfig, text_config
from magus_engines.models.llama import Llama
from magus_engines.models.qwen2 import Qwen2

GRAPH_TILES = (1, 2, 4, 8)  # the batches that get a CUDA graph


@dataclass(frozen=True)
class VisionConfig:
    num_layers: int
    num_heads: int
    tile_px: int
    patch_px: int
    merge: int  # merge x merge patches become one token
    norm_eps: float
    image_token: int

    @property
    def tokens_per_tile(self) -> int:
        return (self.tile_px // self.patch_px // self.merge) ** 2

    @classmethod
    def parse(cls, model: dict[str, Any]) -> Self:
        config = model.get("vision_config") or {}
        require("the tower's hidden_act", config.get("hidden_act"), None, "gelu_pytorch_tanh")
        return cls(
            num_layers=config.get("num_hidden_layers", 12),
            num_heads=config.get("num_attention_heads", 16),
            tile_px=config.get("image_size", 224),
            patch_px=config.get("patch_size", 32),
            merge=model.get("scale_factor", 2),
            norm_eps=config.get("layer_norm_eps", 1e-6),
            image_token=model.get("image_token_id", 128_257),
        )


@dataclass(frozen=True)
class SmolVLM(ModelConfig):
    vision: VisionConfig

    title, modalities = "SmolVLM2", ("image",)

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        text = text_config(config)
        require("model_type", kind := text.get("model_type"), None, "llama", "qwen2")
        body = (Qwen2 if kind == "qwen2" else Llama).parse(text, "model.text_model.")
        return cls(body.decoder, VisionConfig.parse(config))

    def towers(self, weights: Weights, image_tokens: int) -> list[GraphSpec]:
        return [vision_spec(self.vision, weights)]

    def tower_rows(self) -> dict[str, dict[str, int]]:
        return {
            "vision": {"model.vision_model.encoder.": self.vision.merge**2, "model.connector.": 1}
        }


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
