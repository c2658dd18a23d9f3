"""The two towers of CLIP and SigLIP. Each gives vectors (batch, width), of any length.

frames   pixels (frames, 3, frame_px, frame_px)    normalised
text     tokens (texts, context), int32            padded
         ends   (texts,), int32                    the token that stands for the whole text
"""

from dataclasses import astuple, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from magus_engines.layers.encoder import Mlp, encoder, patch_kernel, smooth_images
from magus_engines.layers.graph_spec import GraphSpec
from magus_engines.layers.weight_loader import LayerNorm, Weights
from magus_engines.models.clip_config import ClipCheckpoint, TowerConfig

ClipWeights = Weights[ClipCheckpoint]
MAX_BATCH = 32


class _AttentionPool(nn.Module):
    """SigLIP's head. Its one query is a constant, so no token is projected to a key or a value."""

    def __init__(self, head: Weights, config: TowerConfig) -> None:
        super().__init__()
        q, k, v = head["attention.in_proj_weight"].unflatten(0, (3, config.num_heads, -1))
        q_bias, _, v_bias = head["attention.in_proj_bias"].view(3, config.num_heads, -1)
        query = (q @ head["probe"].flatten() + q_bias) * q.shape[1] ** -0.5
        # The keys' bias would move all of a head's scores alike.
        self.scorers = nn.Buffer((query[:, None] @ k)[:, 0])  # (heads, hidden)
        self.values, self.value_bias = nn.Buffer(v.mT.contiguous()), nn.Buffer(v_bias.flatten())
        self.out = head.linear("attention.out_proj")
        self.norm = LayerNorm(head.under("layernorm."), config.norm_eps)
        self.mlp = Mlp(head, config.activation)

    def forward(self, x: Tensor) -> Tensor:
        means = F.linear(x, self.scorers).mT.softmax(dim=2) @ x  # (frames, heads, hidden)
        values = (means.transpose(0, 1) @ self.values).transpose(0, 1).flatten(1)
        x = self.out(values + self.value_bias)
        return x + self.mlp(self.norm(x))


class FrameTower(nn.Module):
    def __init__(self, weights: ClipWeights) -> None:
        super().__init__()
        self.is_siglip, config = (
            weights.checkpoint.config.is_siglip,
            weights.checkpoint.config.frame,
        )
        self.is_native = weights.placement.backend == "native"
        tower = weights.under("vision_model.")
        self.patch_weight = nn.Buffer(patch_kernel(tower))
        positions = tower["embeddings.position_embedding.weight"]
        if self.is_siglip:
            self.positions = nn.Buffer(positions + tower["embeddings.patch_embedding.bias"])
            self.head: nn.Module = _AttentionPool(tower.under("head."), config)
        else:
            class_token = positions[:1] + tower["embeddings.class_embedding"]
            self.positions = nn.Buffer(torch.cat([class_token, positions[1:]]))
            self.first_norm = LayerNorm(tower.under("pre_layrnorm."), config.norm_eps)  # sic
            self.head = weights.linear("visual_projection")
        # Ranking frames takes less precision than answering does, and indexing is all this tower.
        self.blocks = encoder(replace(tower, allows_coarse_int8=True), *astuple(config))
        self.norm = LayerNorm(tower.under("post_layernorm."), config.norm_eps)

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        if not self.is_native:
            return (self._pool(self.blocks(self._embed(pixels))),)
        # Frame by frame, since torch may round by the size of the batch.
        x = self.blocks(torch.cat([self._embed(frame) for frame in pixels.split(1)]))
        return (torch.cat([self._pool(frame) for frame in x.split(1)]),)

    def _embed(self, pixels: Tensor) -> Tensor:
        patches = F.conv2d(pixels, self.patch_weight, stride=self.patch_weight.shape[2])
        x = patches.flatten(2).transpose(1, 2)
        if self.is_siglip:
            return x + self.positions
        return self.first_norm(F.pad(x, (0, 0, 1, 0)) + self.positions)

    def _pool(self, x: Tensor) -> Tensor:
        return self.head(self.norm(x if self.is_siglip else x[:, 0]))


class TextTower(nn.Module):
    def __init__(self, weights: ClipWeights) -> None:
        super().__init__()
        is_siglip, config = weights.checkpoint.config.is_siglip, weights.checkpoint.config.text
        tower = weights.under("text_model.")
        self.words = nn.Buffer(tower["embeddings.token_embedding.weight"])
        self.positions = nn.Buffer(tower["embeddings.position_embedding.weight"])
        self.blocks = encoder(tower, *astuple(config), is_causal=not is_siglip)
        self.norm = LayerNorm(tower.under("final_layer_norm."), config.norm_eps)
        self.head = tower.linear("head") if is_siglip else weights.linear("text_projection")

    def forward(self, tokens: Tensor, ends: Tensor) -> tuple[Tensor]:
        x = self.blocks(F.embedding(tokens, self.words) + self.positions)
        last = x.gather(1, ends.long()[:, None, None].expand(-1, 1, x.shape[2]))[:, 0]
        return (self.head(self.norm(last)),)


def frame_spec(weights: ClipWeights) -> GraphSpec:
    def frames(count: int) -> Tensor:
        return smooth_images(count, weights.checkpoint.config.frame_px, weights.placement.dtype)

    return GraphSpec(
        name="retrieval frames",
        weights=weights,
        module=FrameTower,
        example=lambda: {"pixels": frames(2)},
        probe=lambda graph: graph(frames(1)),
        dynamic_axes={"pixels": {0: "frames"}},
        axis_sizes={"frames": (1, MAX_BATCH, MAX_BATCH)},
        outputs=("vectors",),
        row_per_core=True,  # also so that in int8 no frame shares its scale with another
    )


def text_spec(weights: ClipWeights) -> GraphSpec:
    def texts(count: int) -> dict[str, Tensor]:
        length = context_tokens(weights.checkpoint)
        tokens = torch.arange(count * length, dtype=torch.int32).view(count, length) % 97
        return {"tokens": tokens, "ends": length - 1 - torch.arange(count, dtype=torch.int32)}

    return GraphSpec(
        name="retrieval text",
        weights=weights,
        module=TextTower,
        example=lambda: texts(2),
        probe=lambda graph: graph(*texts(3).values()),
        dynamic_axes={"tokens": {0: "texts"}, "ends": {0: "texts"}},
        axis_sizes={"texts": (1, 1, MAX_BATCH)},
        outputs=("vectors",),
    )


def context_tokens(checkpoint: ClipCheckpoint) -> int:
    return len(checkpoint.tensor("text_model.embeddings.position_embedding.weight"))
