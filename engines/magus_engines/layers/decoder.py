"""The decoder, built from a family's `BlockSpec`s. Its `forward` is the graph that is exported.

The tokens of all sequences lie end to end, so that the weights are read once. Only attention tells
them apart: it arranges them into groups of siblings, padded to a common size.

    embeddings   (tokens, hidden)
    positions    (axes, tokens)                  int32, as are all indices; 3 axes under M-RoPE
    queries      (groups, width)                 each group's tokens; padding is any token
    places       (tokens, 2)                     each token's row and column in `queries`
    slots        (groups, seen)                  the pool's slots that a group reads
    mask         (groups, width, seen + width)   True where a query sees a slot, then a query
    logit_rows   (rows,)                         the tokens whose logits are wanted
    pool         (slots, kv_heads, head_size)    keys, then values, for each layer; read-only
    ->
    logits       (rows, vocab)
    new_kv       (2 * layers, tokens, kv_heads, head_size)

Padding must keep the arithmetic finite: a padded slot holds finite values, and a padded query sees
something. No axis may be empty.

Attention's memory grows with groups * width * seen, so an engine that is built for a range of sizes
takes either one group of any width, or up to `MAX_GROUPS` of at most `MAX_SHARED_WIDTH` tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.onnx.ops import rotary_embedding

from magus_engines.layers.config import BlockSpec, DecoderConfig
from magus_engines.layers.graph_spec import ALIGNMENT_BYTES, AxisSizes, Graph, GraphSpec
from magus_engines.layers.weight_loader import RMSNorm, Weights

MAX_GROUPS = 16
MAX_SHARED_WIDTH = 32
_PROBE_TOKENS = 36  # the most that the probe runs or caches; wider than a shared pass


class BlockOps(Protocol):
    """What lies between a block's products: in plain torch here, and as fused kernels on a GPU."""

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: RMSNorm) -> tuple[Tensor, Tensor]:
        """The norm of their sum, and the sum."""

    def attend(self, layer: int, qkv: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """RoPE, the KV cache and attention. It may drop rows that nothing reads, from both."""

    def swiglu(self, gate_up: Tensor) -> Tensor: ...


class _GroupedAttention:
    """The indices that all layers share.

    They address rows of one head each, so that a single gather both selects and transposes. The
    query heads that share a KV head count as more queries of it, so that its keys are read once.
    """

    def __init__(
        self,
        config: DecoderConfig,
        queries: Tensor,
        places: Tensor,
        slots: Tensor,
        mask: Tensor,
        dtype: torch.dtype,
    ) -> None:
        def head_rows(rows: Tensor, num_heads: int) -> Tensor:  # (groups, n) -> (groups, heads, n)
            heads = torch.arange(num_heads, dtype=rows.dtype, device=rows.device)
            return rows[:, None] * num_heads + heads[:, None]

        heads, kv_heads, width = config.num_heads, config.num_kv_heads, queries.shape[1]
        self.query_rows = head_rows(queries, heads).unflatten(1, (kv_heads, -1)).flatten(2)
        self.new_rows = head_rows(queries, kv_heads)
        self.pool_rows = head_rows(slots, kv_heads)
        group, column = places[:, :1], places[:, 1:]
        self.output_rows = head_rows(group, heads).flatten(1) * width + column
        # Finite, because a fused kernel may turn a block of keys that is all -inf into NaN.
        bias = torch.where(mask, 0.0, max(torch.finfo(dtype).min / 2, -1e30)).to(dtype)
        self.bias = bias.repeat(1, heads // kv_heads, 1)[:, None]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, pool_k: Tensor, pool_v: Tensor) -> Tensor:
        head_size = pool_k.shape[-1]

        def gather(x: Tensor, rows: Tensor) -> Tensor:
            return F.embedding(rows, x.reshape(-1, head_size))

        keys, values = (
            torch.cat([gather(pool, self.pool_rows), gather(new, self.new_rows)], dim=2)
            for pool, new in ((pool_k, k), (pool_v, v))
        )
        out = F.scaled_dot_product_attention(gather(q, self.query_rows), keys, values, self.bias)
        return gather(out, self.output_rows).flatten(1)


class Rotary(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        exponents = torch.arange(0, config.head_size, 2) / config.head_size
        self.frequencies = nn.Buffer(1 / config.rope_theta**exponents)
        self.axis_of_frequency = nn.Buffer(
            torch.repeat_interleave(torch.tensor(config.rope_sections))
        )

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, (tokens, head_size / 2), in fp32 at any precision."""
        angles = positions.float().T.index_select(1, self.axis_of_frequency) * self.frequencies
        return angles.cos(), angles.sin()


@dataclass
class _PlainOps:
    config: DecoderConfig
    attention: _GroupedAttention
    cos: Tensor
    sin: Tensor
    logit_rows: Tensor
    pool: Sequence[Tensor]
    new_kv: list[Tensor]

    def add_norm(self, x: Tensor, residual: Tensor | None, norm: RMSNorm) -> tuple[Tensor, Tensor]:
        residual = x if residual is None else residual + x
        return norm(residual), residual

    def attend(self, layer: int, qkv: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        heads, kv_heads = self.config.num_heads, self.config.num_kv_heads
        q, k, v = qkv.split([n * self.config.head_size for n in (heads, kv_heads, kv_heads)], dim=1)
        q = rotary_embedding(q[None], self.cos, self.sin, num_heads=heads)
        k = rotary_embedding(k[None], self.cos, self.sin, num_heads=kv_heads)
        self.new_kv += [k, v[None]]
        attended = self.attention(q, k, v, *self.pool[2 * layer : 2 * layer + 2])
        if layer < self.config.num_layers - 1:
            return attended, residual
        return attended.index_select(0, self.logit_rows), residual.index_select(0, self.logit_rows)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return F.silu(gate) * up


class Block(nn.Module):
    def __init__(self, spec: BlockSpec, weights: Weights, norm_eps: float) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(weights.under(f"{spec.attention_norm}."), norm_eps)
        self.qkv, self.attention_out = weights.linear(*spec.qkv), weights.linear(spec.attention_out)
        self.mlp_norm = RMSNorm(weights.under(f"{spec.mlp_norm}."), norm_eps)
        self.gate_up, self.down = weights.linear(*spec.gate_up), weights.linear(spec.down)

    def forward(
        self, layer: int, x: Tensor, residual: Tensor | None, ops: BlockOps
    ) -> tuple[Tensor, Tensor]:
        x, residual = ops.add_norm(x, residual, self.attention_norm)
        x, residual = ops.attend(layer, self.qkv(x), residual)
        x, residual = ops.add_norm(self.attention_out(x), residual, self.mlp_norm)
        return self.down(ops.swiglu(self.gate_up(x))), residual


class Decoder(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.config = config = weights.checkpoint.config.decoder
        self.blocks = nn.ModuleList(
            Block(spec, weights.under(config.layer_prefix(layer)), config.norm_eps)
            for layer, spec in enumerate(config.blocks)
        )
        self.norm = RMSNorm(weights.under(f"{config.norm_name}."), config.norm_eps)
        self.head = weights.linear(config.head_name(weights))
        self.rotary = Rotary(config).to(weights.placement.device)

    def hidden_states(self, embeddings: Tensor, ops: BlockOps) -> Tensor:
        """What the head reads."""
        x, residual = embeddings, None
        for layer, block in enumerate(self.blocks):
            x, residual = block.forward(layer, x, residual, ops)
        return ops.add_norm(x, residual, self.norm)[0]

    def forward(
        self,
        embeddings: Tensor,
        positions: Tensor,
        queries: Tensor,
        places: Tensor,
        slots: Tensor,
        mask: Tensor,
        logit_rows: Tensor,
        *pool: Tensor,
    ) -> tuple[Tensor, Tensor]:
        config, dtype = self.config, embeddings.dtype
        cos, sin = (table[None].to(dtype) for table in self.rotary(positions))
        attention = _GroupedAttention(config, queries, places, slots, mask, dtype)
        ops = _PlainOps(config, attention, cos, sin, logit_rows, pool, new_kv=[])
        logits = self.head(self.hidden_states(embeddings, ops))
        return logits, torch.cat(ops.new_kv).unflatten(2, (-1, config.head_size))


def pool_capacity(pool_tokens: int) -> int:
    """With the padding and discard slots, and so that each layer of the pool starts aligned."""
    return pool_tokens + 2 + -(pool_tokens + 2) % ALIGNMENT_BYTES


def decoder_spec(weights: Weights, pool_tokens: int, step_tokens: int) -> GraphSpec:
    config, dtype = weights.checkpoint.config.decoder, weights.placement.dtype
    pool_names = [f"{kind}_{i}" for i in range(config.num_layers) for kind in ("keys", "values")]

    def continuation(groups: int, width: int, seen: int, pool: Tensor) -> dict[str, Tensor]:
        """Each group adds `width` tokens to `seen` cached ones, which lie in the pool in order."""
        table = weights.checkpoint.tensor(f"{config.embedding_name}.weight")
        rows = torch.arange(groups * width, dtype=torch.int32)
        positions = rows % width + seen
        tokens = torch.where(positions == 0, 1, 300 + 7 * positions + 101 * (rows // width))
        slots = torch.arange(groups * max(seen, 1), dtype=torch.int32).view(groups, -1)
        mask = torch.ones(groups, width, slots.shape[1] + width, dtype=torch.bool)
        mask[:, :, seen : slots.shape[1]] = False
        return {
            "embeddings": table[tokens % config.vocab_size].to(dtype),
            "positions": positions + torch.arange(len(config.rope_sections)).int()[:, None],
            "queries": rows.view(groups, width).clone(),
            "places": torch.stack([rows // width, rows % width], dim=1),
            "slots": slots,
            "mask": mask.tril(slots.shape[1]),
            "logit_rows": rows[1:].clone(),
        } | {name: layer.clone() for name, layer in zip(pool_names, pool, strict=True)}

    def zero_pool(capacity: int) -> Tensor:
        shape = (len(pool_names), capacity, config.num_kv_heads, config.head_size)
        return torch.zeros(shape, dtype=dtype)

    def probe(graph: Graph) -> Sequence[Tensor]:
        # The pool comes from a prefill. On random KV a trained model is chaotic, and would blow
        # harmless rounding up into what looks like a fault.
        _, pool = graph(*continuation(3, 12, 0, zero_pool(3)).values())
        shared = graph(*continuation(3, 4, 12, pool).values())
        alone = graph(*continuation(1, _PROBE_TOKENS, 12, pool).values())
        return torch.cat([shared[0], alone[0]]), torch.cat([shared[1], alone[1]], dim=1)

    max_tokens, max_seen = max(step_tokens, _PROBE_TOKENS), max(pool_tokens, _PROBE_TOKENS)
    usual_seen = min(1024, max_seen)

    def regime(max_groups: int, usual_width: int, max_width: int) -> AxisSizes:
        tokens = min(max_tokens, max_groups * max_width)
        return {
            "groups": (1, 1, max_groups),
            "width": (1, usual_width, max_width),
            "tokens": (1, usual_width, tokens),
            "rows": (1, min(4, usual_width), tokens),
            "seen_and_width": (2, usual_seen + usual_width, max_seen + max_width),
        }

    return GraphSpec(
        name="decoder",
        weights=weights,
        module=Decoder,
        example=lambda: continuation(2, 3, 7, zero_pool(17)),
        probe=probe,
        dynamic_axes={
            "embeddings": {0: "tokens"},
            "positions": {1: "tokens"},
            "queries": {0: "groups", 1: "width"},
            "places": {0: "tokens"},
            "slots": {0: "groups", 1: "seen"},
            "mask": {0: "groups", 1: "width", 2: "seen_and_width"},
            "logit_rows": {0: "rows"},
        }
        | {name: {0: "capacity"} for name in pool_names},
        axis_sizes={
            "seen": (1, usual_seen, max_seen),
            "capacity": (1, pool_capacity(pool_tokens), pool_capacity(pool_tokens)),
        },
        outputs=("logits", "new_kv"),
        regimes=(regime(MAX_GROUPS, 4, MAX_SHARED_WIDTH), regime(1, max_tokens, max_tokens)),
    )
