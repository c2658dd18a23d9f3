"""Qwen2.5-Omni's audio tower: a Whisper encoder that hears each chunk of a sound on its own.

mel      (chunks, mel_bins, chunk_frames)       log-mel, padded with zeros
is_real  (chunks, chunk_frames)                 False for padding, which is never the first frame
->
tokens   (chunks, chunk_frames / 4, hidden)     of which the first `num_audio_tokens` count
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from magus_engines.layers.config import require
from magus_engines.layers.graph_spec import GraphSpec
from magus_engines.layers.weight_loader import LayerNorm, Weights

_NORM_EPS = 1e-5


@dataclass(frozen=True)
class OmniAudioConfig:
    num_layers: int
    num_heads: int
    mel_bins: int
    chunk_frames: int  # of the spectrogram; each chunk is encoded on its own

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        require("the audio tower's activation", config.get("activation_function"), None, "gelu")
        require("the audio tower's n_window", config.get("n_window"), None, 100)
        return cls(
            num_layers=config.get("encoder_layers", 32),
            num_heads=config.get("encoder_attention_heads", 20),
            mel_bins=config.get("num_mel_bins", 128),
            chunk_frames=200,
        )


def num_audio_tokens(num_frames: int) -> int:
    """The convolution halves the frames, rounding up, and the pooling again, rounding down."""
    return (num_frames + 1) // 4


def pad_chunks(config: OmniAudioConfig, mels: Sequence[Tensor]) -> dict[str, Tensor]:
    """The graph's inputs, on the host, for chunks of shape (mel_bins, at most chunk_frames)."""
    lengths = torch.tensor([mel.shape[1] for mel in mels])
    return {
        "mel": torch.stack([F.pad(mel, (0, config.chunk_frames - mel.shape[1])) for mel in mels]),
        "is_real": torch.arange(config.chunk_frames) < lengths[:, None],
    }


class _Block(nn.Module):
    def __init__(self, config: OmniAudioConfig, weights: Weights) -> None:
        super().__init__()
        self.num_heads = config.num_heads
        self.attention_norm = LayerNorm(weights.under("self_attn_layer_norm."), _NORM_EPS)
        self.qv = weights.under("self_attn.").linear("q_proj", "v_proj")
        self.k = weights.linear("self_attn.k_proj")  # apart, since it alone has no bias
        self.attention_out = weights.linear("self_attn.out_proj")
        self.mlp_norm = LayerNorm(weights.under("final_layer_norm."), _NORM_EPS)
        self.up = weights.linear("fc1")
        self.down = weights.linear("fc2")

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        normed = self.attention_norm(x)
        q, v, k = (
            part.unflatten(2, (self.num_heads, -1)).transpose(1, 2)
            for part in (*self.qv(normed).chunk(2, dim=2), self.k(normed))
        )
        attended = F.scaled_dot_product_attention(q, k, v, bias)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class OmniAudioTower(nn.Module):
    def __init__(self, config: OmniAudioConfig, weights: Weights) -> None:
        super().__init__()
        tower = weights.under("audio_tower.")
        self.conv1_weight = nn.Buffer(tower["conv1.weight"])
        self.conv1_bias = nn.Buffer(tower["conv1.bias"])
        self.conv2_weight = nn.Buffer(tower["conv2.weight"])
        self.conv2_bias = nn.Buffer(tower["conv2.bias"])
        positions = _sinusoids(config.chunk_frames // 2, len(self.conv2_bias))
        self.positions = nn.Buffer(positions.to(self.conv2_bias))
        self.blocks = nn.ModuleList(
            _Block(config, tower.under(f"layers.{i}.")) for i in range(config.num_layers)
        )
        self.norm = LayerNorm(tower.under("ln_post."), _NORM_EPS)
        self.connector = tower.linear("proj")

    def forward(self, mel: Tensor, is_real: Tensor) -> tuple[Tensor]:
        x = F.gelu(F.conv1d(mel, self.conv1_weight, self.conv1_bias, padding=1))
        x = x * is_real[:, None].to(x.dtype)
        x = F.gelu(F.conv1d(x, self.conv2_weight, self.conv2_bias, stride=2, padding=1))
        x = x.transpose(1, 2).contiguous() + self.positions

        bias = torch.where(is_real, 0.0, -torch.inf).to(x.dtype)
        bias = bias[:, None, None, ::2].repeat(1, 1, x.shape[1], 1)
        for block in self.blocks:
            x = block(x, bias)
        return (self.connector(self.norm((x[:, ::2] + x[:, 1::2]) / 2)),)


def _sinusoids(length: int, width: int) -> Tensor:
    frequencies = torch.exp(-math.log(10_000) / (width // 2 - 1) * torch.arange(width // 2))
    angles = torch.arange(length)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def omni_audio_spec(config: OmniAudioConfig, weights: Weights) -> GraphSpec:
    def chunks(*lengths: int) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(0)
        mels = [torch.rand(config.mel_bins, n, generator=generator) * 2 - 1 for n in lengths]
        return pad_chunks(config, [mel.to(weights.placement.dtype) for mel in mels])

    return GraphSpec(
        name="audio",
        weights=weights,
        module=lambda weights: OmniAudioTower(config, weights),
        example=lambda: chunks(config.chunk_frames, 50),
        probe=lambda graph: graph(*chunks(77, config.chunk_frames, 6).values()),
        dynamic_axes={"mel": {0: "chunks"}, "is_real": {0: "chunks"}},
        axis_sizes={"chunks": (1, 4, 16)},
        outputs=("tokens",),
        buckets=[{"chunks": count} for count in (1, 2, 4, 8, 16)],
    )
