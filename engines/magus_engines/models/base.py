"""The graphs that turn media into embeddings: a batch along axis 0, to (batch, tokens, hidden)."""

from magus_engines.layers.graph_spec import GraphSpec
from magus_engines.layers.weight_loader import Weights
from magus_engines.models.qwen2_5_omni.audio import omni_audio_spec
from magus_engines.models.qwen2_5_omni.vision import omni_vision_spec
from magus_engines.models.smolvlm import vision_spec


def tower_specs(weights: Weights, image_tokens: int) -> list[GraphSpec]:
    """All that the checkpoint has, for images and frames of at most `image_tokens` tokens."""
    config = weights.checkpoint.config
    if omni := config.omni:
        return [
            omni_vision_spec(omni.vision, weights, image_tokens),
            omni_audio_spec(omni.audio, weights),
        ]
    return [vision_spec(config.vision, weights)] if config.vision else []


def max_batch(spec: GraphSpec) -> int:
    first_input_axes = next(iter(spec.dynamic_axes.values()))
    return spec.axis_sizes[first_input_axes[0]][2]
