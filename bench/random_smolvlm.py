"""A random checkpoint at the shapes of SmolVLM2-500M, the `small` profile's model."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from magus.doctor.random_omni import make_tokenizer, random_weight

_TEXT = {
    "model_type": "llama",
    "vocab_size": 49_280,
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_hidden_layers": 32,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e5,
}
_VISION = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "image_size": 512,
    "patch_size": 16,
}
_TINY_TEXT = {"vocab_size": 8192, "hidden_size": 120, "intermediate_size": 160}
_TINY_VISION = {"hidden_size": 48, "intermediate_size": 80, "image_size": 128}
_SPECIALS = ("<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>")
_CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role | capitalize }}: "
    "{% for part in m.content %}{{ part.text or '<image>' * (part.type == 'image') }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}Assistant:"
)


def save(folder: Path, tiny: bool, device: torch.device) -> Path:
    """Its tokenizer names no rows and columns of tiles, so give it one tile to an image."""
    import transformers

    two_layers = {"num_hidden_layers": 2}
    text: dict[str, Any] = _TEXT | _TINY_TEXT | two_layers if tiny else _TEXT
    ids = {token: text["vocab_size"] - 1 - i for i, token in enumerate(_SPECIALS)}
    config = transformers.SmolVLMConfig(
        text_config=dict(text),
        vision_config=_VISION | _TINY_VISION | two_layers if tiny else dict(_VISION),
        scale_factor=4,
        image_token_id=ids["<image>"],
        pad_token_id=0,
        tie_word_embeddings=False,
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        outline = transformers.SmolVLMForConditionalGeneration(config).state_dict()
    generator = torch.Generator(device).manual_seed(0)
    tensors = {
        name: random_weight(name, tensor.shape, torch.bfloat16, generator)
        for name, tensor in outline.items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})

    halves = [0.5] * 3
    files = {
        "preprocessor_config": {"image_mean": halves, "image_std": halves}
        | {"size": {"longest_edge": 2048}},
        "tokenizer_config": {"eos_token": _SPECIALS[-1], "chat_template": _CHAT_TEMPLATE},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2))
    make_tokenizer(text["vocab_size"], ids).save(str(folder / "tokenizer.json"))
    return folder
