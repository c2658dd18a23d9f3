"""A decoder as its family describes it. The plain, fused and native runners are built from this."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, Self


class UnsupportedError(Exception):
    """Its text names a key of config.json and its value."""


def require(key: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise UnsupportedError(f"{key} is {value!r}")


@dataclass(frozen=True)
class BlockSpec:
    """A pre-norm block: RMSNorm, full attention with RoPE, RMSNorm, SwiGLU.

    The fields name its weights, within the layer. Biases are used where the checkpoint has them.
    """

    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    attention_out: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down: str = "mlp.down_proj"


@dataclass(frozen=True)
class DecoderConfig:
    weight_prefix: str
    blocks: tuple[BlockSpec, ...]
    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    vocab_size: int
    context_tokens: int
    norm_eps: float
    rope_theta: float
    # How many rotary frequencies each axis of position turns: one axis, or three under M-RoPE.
    rope_sections: tuple[int, ...]
    may_tie_head: bool  # the embeddings serve as the head if the checkpoint has none

    @classmethod
    def parse(cls, config: dict[str, Any], weight_prefix: str, block: BlockSpec) -> Self:
        """From Transformers' usual keys, among which the family has filled in its defaults."""
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        require("the rope type", rope.get("rope_type", rope.get("type")), None, "default")
        require("hidden_act", config.get("hidden_act"), None, "silu")
        require("use_sliding_window", config.get("use_sliding_window"), None, False)
        num_heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or config["hidden_size"] // num_heads
        return cls(
            weight_prefix=weight_prefix,
            blocks=(block,) * config["num_hidden_layers"],
            hidden_size=config["hidden_size"],
            num_heads=num_heads,
            num_kv_heads=config.get("num_key_value_heads") or num_heads,
            head_size=head_size,
            vocab_size=config["vocab_size"],
            context_tokens=config["max_position_embeddings"],
            norm_eps=config["rms_norm_eps"],
            rope_theta=rope.get("rope_theta", config["rope_theta"]),
            rope_sections=tuple(rope.get("mrope_section", [head_size // 2])),
            may_tie_head=bool(config.get("tie_word_embeddings")),
        )

    @property
    def num_layers(self) -> int:
        return len(self.blocks)

    @property
    def embedding_name(self) -> str:
        return f"{self.weight_prefix}embed_tokens"

    @property
    def norm_name(self) -> str:
        return f"{self.weight_prefix}norm"

    def layer_prefix(self, layer: int) -> str:
        return f"{self.weight_prefix}layers.{layer}."

    def head_name(self, weights: Container[str]) -> str:
        is_tied = self.may_tie_head and "lm_head.weight" not in weights
        return self.embedding_name if is_tied else "lm_head"
