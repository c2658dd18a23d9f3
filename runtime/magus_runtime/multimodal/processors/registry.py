"""The processor of each family that takes media."""

from collections.abc import Callable

from magus_engines.models.base import ModelConfig
from magus_engines.models.qwen2_5_omni import QwenOmni
from magus_engines.models.registry import Checkpoint
from magus_engines.models.smolvlm import SmolVLM
from magus_runtime.multimodal.processors.base import Processor
from magus_runtime.multimodal.processors.qwen2_5_omni import OmniProcessor
from magus_runtime.multimodal.processors.smolvlm import SmolVLMProcessor

PROCESSORS: dict[type[ModelConfig], Callable[..., Processor]] = {
    SmolVLM: SmolVLMProcessor,
    QwenOmni: OmniProcessor,
}


def load_processor(
    checkpoint: Checkpoint, encode_markup: Callable[[str], list[int]], image_tokens: int
) -> Processor | None:
    """None for a model that takes only text."""
    make = PROCESSORS.get(type(checkpoint.config))
    return make(checkpoint, checkpoint.config, encode_markup, image_tokens) if make else None
