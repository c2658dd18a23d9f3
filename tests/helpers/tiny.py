"""Tiny random checkpoints of the real architectures, saved by Transformers itself."""

import torch
import transformers
from huggingface_hub import snapshot_download

PRETRAINED = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
CONTEXT_TOKENS = 1024
TOKENS_PER_TILE = 16

_DECODER = {
    "vocab_size": 49_280,
    "hidden_size": 96,  # not a multiple of the 8-bit block, like the real model's 960
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": CONTEXT_TOKENS,
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "pad_token_id": 2,
    "bos_token_id": 1,
    "eos_token_id": 49_279,
}
_CHAT_ML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def _stock_processor():
    folder = snapshot_download(PRETRAINED, allow_patterns=["*.json"], ignore_patterns=["*/*"])
    return transformers.AutoProcessor.from_pretrained(folder)


def _randomised(model):
    """Wide enough that context matters, and with no norm left at 1 or bias at 0 to hide a fault."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        weight.data = 1 + 0.2 * noise if "norm.weight" in name else 0.12 * noise
    return model


def save_smolvlm(folder):
    vision = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 3, "image_size": 64, "patch_size": 8}
    config = transformers.SmolVLMConfig(
        text_config={"model_type": "llama"} | _DECODER,
        vision_config=vision,
        scale_factor=2,
        image_token_id=49_190,
        pad_token_id=2,
    )
    model = _randomised(transformers.SmolVLMForConditionalGeneration(config))
    model.generation_config.eos_token_id = _DECODER["eos_token_id"]
    model.save_pretrained(folder)
    processor = _stock_processor()
    processor.image_seq_len = TOKENS_PER_TILE
    processor.image_processor.size = {"longest_edge": 256}
    processor.image_processor.max_image_size = {"longest_edge": 64}
    processor.save_pretrained(folder)
    return folder


def save_qwen2(folder, **shape):
    """Text only, with biases, tied embeddings and shards."""
    config = transformers.Qwen2Config(**_DECODER | shape, tie_word_embeddings=True)
    _randomised(transformers.Qwen2ForCausalLM(config)).save_pretrained(folder, max_shard_size="1MB")
    tokenizer = _stock_processor().tokenizer
    tokenizer.chat_template = _CHAT_ML
    tokenizer.save_pretrained(folder)
    return folder
