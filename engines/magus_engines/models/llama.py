"""Llama, and the models that share its architecture, such as SmolLM2."""

from typing import Any, ClassVar, Self

from magus_engines.layers.config import BlockSpec, DecoderConfig
from magus_engines.models.base import ModelConfig


class Llama(ModelConfig):
    title = "Llama"
    defaults: ClassVar[dict[str, Any]] = {
        "vocab_size": 32_000,
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10_000.0,
    }

    @classmethod
    def parse(cls, config: dict[str, Any], weight_prefix: str = "model.") -> Self:
        return cls(DecoderConfig.parse(cls.defaults | config, weight_prefix, BlockSpec()))
