"""Wan2.1-VACE with random weights, tiny or at the 1.3B model's shapes. It needs no hub."""

import string
from pathlib import Path
from typing import Any, Literal

import diffusers
import torch
import transformers

# The text encoder has its true width and 1 of its 24 layers: it runs once a prompt on every side.
SHAPES: dict[str, dict[str, Any]] = {
    "1.3b": {
        "text": {"d_model": 4096, "d_kv": 64, "d_ff": 10_240, "num_heads": 64},
        "vae": {},
        "transformer": {
            "num_attention_heads": 12,
            "ffn_dim": 8960,
            "num_layers": 30,
            "vace_layers": list(range(0, 30, 2)),
        },
    },
    "tiny": {
        "text": {"d_model": 24, "d_kv": 8, "d_ff": 32, "num_heads": 2},
        "vae": {"base_dim": 4, "dim_mult": [1, 1, 2, 2], "num_res_blocks": 1},
        "transformer": {
            "num_attention_heads": 2,
            "attention_head_dim": 16,
            "ffn_dim": 40,
            "num_layers": 2,
            "vace_layers": [0],
        },
    },
}


def save(folder: Path, size: Literal["tiny", "1.3b"], device: torch.device | str = "cpu") -> Path:
    torch.manual_seed(0)
    shapes = SHAPES[size]
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    text = transformers.UMT5Config(vocab_size=len(pieces), num_layers=1, **shapes["text"])
    with torch.device(device):
        text_encoder = transformers.UMT5EncoderModel(text)
        transformer = diffusers.WanVACETransformer3DModel(
            text_dim=text.d_model, **shapes["transformer"]
        )
        vae = diffusers.AutoencoderKLWan(**shapes["vae"])
    diffusers.WanVACEPipeline(
        tokenizer=transformers.T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=0),
        text_encoder=text_encoder,
        vae=vae,
        scheduler=diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
        ),
        transformer=transformer if size == "tiny" else transformer.bfloat16(),
    ).save_pretrained(folder)
    return folder
