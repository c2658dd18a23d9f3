"""Gemma 4's audio tower: a causal Conformer, over a spectrogram that two convolutions have thinned.

mel      (clips, tokens, 4, mel_bins)    log-mel, padded with zeros
is_real  (clips, tokens, 2)              for each pair of frames; False if both are padding
->
tokens   (clips, tokens, hidden)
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
from magus_engines.layers.weight_loader import RMSNorm, Weights, unweighted_norm
from magus_engines.models.gemma4.layers import ClippedLinear

MAX_CLIP_TOKENS = 750  # 30 s, the longest that it was trained on
FRAMES_PER_TOKEN = 4
_BLOCK_NORM_EPS = 1e-6  # Transformers gives `rms_norm_eps` only to the other norms
_ONLY_VALUES = {
    "hidden_act": "silu",
    "attention_context_right": 0,
    "attention_invalid_logits_value": -1e9,
    "gradient_clipping": 1e10,  # a bound on activations, which they never reach
}


@dataclass(frozen=True)
class AudioConfig:
    num_layers: int
    num_heads: int
    mel_bins: int
    window: int  # a token sees itself, and earlier ones less than this far back
    own_position: int  # a token's position relative to itself; 0 as released
    score_cap: float
    mlp_share: float
    norm_eps: float
    is_clipped: bool

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        for key, value in _ONLY_VALUES.items():
            require(f"the audio tower's {key}", config.get(key), None, value)
        window = config.get("attention_context_left", 13) - 1
        return cls(
            num_layers=config.get("num_hidden_layers", 12),
            num_heads=config.get("num_attention_heads", 8),
            mel_bins=config.get("subsampling_conv_channels", [128])[0],  # as Transformers ties them
            window=window,
            own_position=(config.get("attention_chunk_size", 12) + window) // 2 - window,
            score_cap=config.get("attention_logit_cap", 50.0),
            mlp_share=config.get("residual_weight", 0.5),
            norm_eps=config.get("rms_norm_eps", 1e-6),
            is_clipped=config.get("use_clipped_linears", True),
        )


def pad_clips(mels: Sequence[Tensor]) -> dict[str, Tensor]:
    """The graph's inputs, on the host, for clips of one shape (frames, mel_bins)."""
    num_frames = len(mels[0])
    mel = F.pad(torch.stack(list(mels)), (0, 0, 0, -num_frames % FRAMES_PER_TOKEN))
    is_real = (torch.arange(0, mel.shape[1], 2) < num_frames).view(-1, 2).repeat(len(mel), 1, 1)
    return {"mel": mel.unflatten(1, (-1, FRAMES_PER_TOKEN)), "is_real": is_real}


class _Subsampling(nn.Module):
    """Halves both axes of (clips, frames, bins, channels)."""

    def __init__(self, config: AudioConfig, weights: Weights) -> None:
        super().__init__()
        self.kernel, self.gain = (
            nn.Buffer(weights["conv.weight"]),
            nn.Buffer(weights["norm.weight"]),
        )
        self.norm_eps = config.norm_eps

    def forward(self, x: Tensor) -> Tensor:
        x = F.conv2d(x.permute(0, 3, 1, 2), self.kernel, stride=2, padding=1).permute(0, 2, 3, 1)
        return F.layer_norm(x, self.gain.shape, self.gain, eps=self.norm_eps).relu()


class _Mlp(nn.Module):
    def __init__(self, config: AudioConfig, weights: Weights) -> None:
        super().__init__()
        self.norm = RMSNorm(weights.under("pre_layer_norm."), _BLOCK_NORM_EPS)
        self.up = ClippedLinear(weights, "ffw_layer_1", config.is_clipped)
        self.down = ClippedLinear(weights, "ffw_layer_2", config.is_clipped)
        self.post_norm = RMSNorm(weights.under("post_layer_norm."), _BLOCK_NORM_EPS)
        self.share = config.mlp_share

    def forward(self, x: Tensor) -> Tensor:
        return x + self.share * self.post_norm(self.down(F.silu(self.up(self.norm(x)))))


class _Attention(nn.Module):
    """In fp32. Each token gathers the dozen keys that it sees, and adds their distances' keys."""

    def __init__(self, config: AudioConfig, weights: Weights) -> None:
        super().__init__()
        self.config = config
        self.q, self.k, self.v, self.out = (
            ClippedLinear(weights, name, config.is_clipped)
            for name in ("q_proj", "k_proj", "v_proj", "post")
        )
        gains = F.softplus(weights["per_dim_scale"].float())
        self.query_gains = nn.Buffer(gains / math.sqrt(len(gains)) / math.log(2))
        projection = weights["relative_k_proj.weight"].float()
        distances = _distance_embeddings(config, projection.shape[1]).to(projection.device)
        self.distance_keys = nn.Buffer(
            F.linear(distances, projection).unflatten(1, (-1, len(gains)))
        )

    def forward(self, x: Tensor, seen: Tensor, bias: Tensor) -> Tensor:
        heads, cap = (self.config.num_heads, -1), self.config.score_cap
        q, k, v = (part(x).float() for part in (self.q, self.k, self.v))
        # (clips, tokens, window, heads, head_size)
        k, v = (y[:, seen].unflatten(3, heads) for y in (k * math.log2(1 + math.e), v))
        q = q.unflatten(2, heads)[:, :, None] * self.query_gains
        scores = (q * (k + self.distance_keys)).sum(4, keepdim=True)
        shares = (cap * torch.tanh(scores / cap) + bias).softmax(2)
        return self.out((shares * v).sum(2).flatten(2).to(x.dtype))


def _distance_embeddings(config: AudioConfig, width: int) -> Tensor:
    positions = config.own_position + torch.arange(config.window)[:, None]
    angles = positions * torch.logspace(0, -4, width // 2)
    return torch.cat([angles.sin(), angles.cos()], dim=1) * (positions >= 0)


class _Convolution(nn.Module):
    def __init__(self, config: AudioConfig, weights: Weights) -> None:
        super().__init__()
        self.norm = RMSNorm(weights.under("pre_layer_norm."), config.norm_eps)
        self.up = ClippedLinear(weights, "linear_start", config.is_clipped)
        self.kernel = nn.Buffer(weights["depthwise_conv1d.weight"])
        self.conv_norm = RMSNorm(weights.under("conv_norm."), config.norm_eps)
        self.out = ClippedLinear(weights, "linear_end", config.is_clipped)

    def forward(self, x: Tensor) -> Tensor:
        channels, _, width = self.kernel.shape
        gated = F.pad(F.glu(self.up(self.norm(x))).mT, (width - 1, 0))
        mixed = F.conv1d(gated, self.kernel, groups=channels).mT.contiguous()
        return x + self.out(F.silu(self.conv_norm(mixed)))


class _Block(nn.Module):
    def __init__(self, config: AudioConfig, weights: Weights) -> None:
        super().__init__()
        self.first_mlp = _Mlp(config, weights.under("feed_forward1."))
        self.attention = _Attention(config, weights.under("self_attn."))
        self.convolution = _Convolution(config, weights.under("lconv1d."))
        self.last_mlp = _Mlp(config, weights.under("feed_forward2."))
        self.attention_norm, self.attention_post_norm, self.norm = (
            RMSNorm(weights.under(f"norm_{place}."), _BLOCK_NORM_EPS)
            for place in ("pre_attn", "post_attn", "out")
        )

    def forward(self, x: Tensor, seen: Tensor, bias: Tensor) -> Tensor:
        x = self.first_mlp(x)
        x = x + self.attention_post_norm(self.attention(self.attention_norm(x), seen, bias))
        return self.norm(self.last_mlp(self.convolution(x)))


class AudioTower(nn.Module):
    def __init__(self, config: AudioConfig, weights: Weights) -> None:
        super().__init__()
        self.config, tower = config, weights.under("model.audio_tower.")
        front = tower.under("subsample_conv_projection.")
        self.first, self.second = (_Subsampling(config, front.under(f"layer{i}.")) for i in (0, 1))
        self.input = front.linear("input_proj_linear")
        self.blocks = nn.ModuleList(
            _Block(config, tower.under(f"layers.{i}.")) for i in range(config.num_layers)
        )
        self.output = tower.linear("output_proj")
        self.connector = weights.linear("model.embed_audio.embedding_projection")

    def forward(self, mel: Tensor, is_real: Tensor) -> tuple[Tensor]:
        x = self.first(mel.flatten(1, 2)[..., None])
        x = self.second(x * is_real.flatten(1)[..., None, None].to(x.dtype))
        x = self.input(x.flatten(2))  # nothing looks ahead from here on, so padding is harmless

        tokens, back = (torch.arange(n, device=x.device) for n in (x.shape[1], self.config.window))
        seen = tokens[:, None] - back
        bias = torch.where(seen >= 0, 0.0, -torch.inf)[..., None, None]
        seen = seen.clamp_min(0)
        for block in self.blocks:
            x = block(x, seen, bias)
        return (self.connector(unweighted_norm(self.output(x), self.config.norm_eps)),)


def audio_spec(config: AudioConfig, weights: Weights) -> GraphSpec:
    def clips(count: int, num_frames: int) -> dict[str, Tensor]:
        shape = count, num_frames, config.mel_bins
        mels = torch.randn(shape, generator=torch.Generator().manual_seed(0)) - 2
        return pad_clips(mels.to(weights.placement.dtype).unbind())

    return GraphSpec(
        name="audio",
        weights=weights,
        module=lambda weights: AudioTower(config, weights),
        example=lambda: clips(3, 74),
        probe=lambda graph: graph(*clips(2, 121).values()),
        dynamic_axes={name: {0: "clips", 1: "tokens"} for name in ("mel", "is_real")},
        axis_sizes={"clips": (1, 1, 4), "tokens": (1, MAX_CLIP_TOKENS, MAX_CLIP_TOKENS)},
        outputs=("tokens",),
        buckets=[{"clips": 1, "tokens": tokens} for tokens in (125, 250, 500, MAX_CLIP_TOKENS)],
    )
