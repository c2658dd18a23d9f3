"""Preprocessing, one module for each family of models. Each gives what its stock processor does."""

from magus_engines.weights.checkpoint import Checkpoint
from magus_runtime.llm.messages import ChatTokenizer
from magus_runtime.multimodal.processors.base import Processor
from magus_runtime.multimodal.processors.qwen2_5_omni import OmniProcessor
from magus_runtime.multimodal.processors.smolvlm import SmolVLMProcessor


def load_processor(
    checkpoint: Checkpoint, tokenizer: ChatTokenizer, image_tokens: int
) -> Processor | None:
    """None for a model that takes only text."""
    if omni := checkpoint.config.omni:
        return OmniProcessor(checkpoint, omni, image_tokens)
    if vision := checkpoint.config.vision:
        return SmolVLMProcessor(checkpoint, vision, tokenizer, image_tokens)
    return None
