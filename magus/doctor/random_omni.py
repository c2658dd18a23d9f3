"""Random Qwen2.5-Omni checkpoints, laid out as the hub's, for where there is no hub."""

import inspect
import json
import math
import re
import string
from collections.abc import Iterator
from itertools import chain, count, islice, product
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from torch import Tensor

from magus.agents.reasoning import actions, expert_search, prompts
from magus.pipeline import question

Shape = tuple[int, ...]

_TEXT_7B = {
    "model_type": "qwen2_5_omni_text",
    "vocab_size": 152_064,
    "hidden_size": 3584,
    "intermediate_size": 18_944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32_768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_scaling": {"mrope_section": [16, 24, 24], "rope_type": "default", "type": "default"},
    "use_sliding_window": False,
    "tie_word_embeddings": False,
}
_VISION_7B = {
    "model_type": "qwen2_5_omni_vision_encoder",
    "depth": 32,
    "hidden_size": 1280,
    "intermediate_size": 3420,
    "num_heads": 16,
    "fullatt_block_indexes": [7, 15, 23, 31],
    "out_hidden_size": 3584,
}
_AUDIO_7B = {
    "model_type": "qwen2_5_omni_audio_encoder",
    "encoder_layers": 32,
    "d_model": 1280,
    "encoder_ffn_dim": 5120,
    "encoder_attention_heads": 20,
    "output_dim": 3584,
}
_TEXT_TINY = _TEXT_7B | {
    "vocab_size": 8192,
    "hidden_size": 192,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "rope_theta": 100.0,  # so low that a wrong position on any axis moves the logits
    "rope_scaling": {"mrope_section": [4, 6, 6], "rope_type": "default", "type": "default"},
}
_VISION_TINY = _VISION_7B | {
    "depth": 2,
    "hidden_size": 48,
    "intermediate_size": 76,
    "num_heads": 3,
    "fullatt_block_indexes": [1],
    "out_hidden_size": 192,
}
_AUDIO_TINY = _AUDIO_7B | {
    "encoder_layers": 2,
    "d_model": 48,
    "encoder_ffn_dim": 80,
    "encoder_attention_heads": 3,
    "output_dim": 192,
}
_SIZES: dict[str, tuple[dict[str, Any], ...]] = {
    "7b": (_TEXT_7B, _VISION_7B, _AUDIO_7B),
    "tiny": (_TEXT_TINY, _VISION_TINY, _AUDIO_TINY),
}

_PREPROCESSOR = {
    "processor_class": "Qwen2_5OmniProcessor",
    "image_processor_type": "Qwen2VLImageProcessor",
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
    "min_pixels": 3136,
    "max_pixels": 12_845_056,
    "patch_size": 14,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "feature_extractor_type": "WhisperFeatureExtractor",
    "feature_size": 128,
    "sampling_rate": 16_000,
    "n_fft": 400,
    "hop_length": 160,
    "chunk_length": 300,
    "return_attention_mask": True,
}
# It renders what the real one does.
_CHAT_TEMPLATE = (
    "{% set marks = {'image': '<|vision_bos|><|IMAGE|><|vision_eos|>',"
    " 'video': '<|vision_bos|><|VIDEO|><|vision_eos|>',"
    " 'audio': '<|audio_bos|><|AUDIO|><|audio_eos|>'} %}"
    "{% if messages[0].role != 'system' %}"
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ marks.get(part.type) or part.text }}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# How far before the end of the 7B model's vocabulary each special token stands.
_SPECIALS = {
    "endoftext": 421,
    "im_start": 420,
    "im_end": 419,
    "AUDIO": 418,
    "audio_bos": 417,
    "audio_eos": 416,
    "vision_bos": 412,
    "vision_eos": 411,
    "IMAGE": 409,
    "VIDEO": 408,
}
# Transformers cuts text by this pattern whatever tokenizer.json says, so ours has to be the same.
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_NUM_SHARDS = 4


def save(folder: Path, size: Literal["tiny", "7b"], device: str | torch.device = "cpu") -> Path:
    """The weights are drawn on `device`: in fp32 for tiny, in bf16 for 7b."""
    folder.mkdir(parents=True, exist_ok=True)
    text, vision, audio = _SIZES[size]
    ids = {name: text["vocab_size"] - from_end for name, from_end in _SPECIALS.items()}
    thinker = {
        "model_type": "qwen2_5_omni_thinker",
        "text_config": text,
        "vision_config": vision,
        "audio_config": audio,
        "pad_token_id": ids["endoftext"],
        "eos_token_id": ids["im_end"],
        **{f"{kind}_token_index": ids[kind.upper()] for kind in ("image", "video", "audio")},
        **{f"{kind}_start_token_id": ids[f"{kind}_bos"] for kind in ("vision", "audio")},
        **{f"{kind}_end_token_id": ids[f"{kind}_eos"] for kind in ("vision", "audio")},
    }
    named = {f"{name.lower()}_token": f"<|{name}|>" for name in list(_SPECIALS)[3:]}
    dtype = torch.float32 if size == "tiny" else torch.bfloat16
    weight_map = _save_weights(folder, _shapes(text, vision, audio), dtype, torch.device(device))
    files = {
        "config": {"model_type": "qwen2_5_omni", "thinker_config": thinker},
        "generation_config": {"_from_model_config": True},
        "preprocessor_config": _PREPROCESSOR,
        "chat_template": {"chat_template": _CHAT_TEMPLATE},
        "tokenizer_config": {
            "tokenizer_class": "Qwen2Tokenizer",
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "extra_special_tokens": named,
        },
        "model.safetensors.index": {"metadata": {}, "weight_map": weight_map},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=2))
    special_ids = {f"<|{name}|>": id_ for name, id_ in ids.items()}
    make_tokenizer(text["vocab_size"], special_ids).save(str(folder / "tokenizer.json"))
    return folder


def _shapes(
    text: dict[str, Any], vision: dict[str, Any], audio: dict[str, Any]
) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}

    def add(names: str, *shape: int, under: str = "", bias: bool = False) -> None:
        for name in names.split():
            shapes[f"thinker.{under}{name}.weight"] = shape
            if bias:
                shapes[f"thinker.{under}{name}.bias"] = shape[:1]

    hidden, inner = text["hidden_size"], text["intermediate_size"]
    kv_width = hidden // text["num_attention_heads"] * text["num_key_value_heads"]
    add("model.embed_tokens lm_head", text["vocab_size"], hidden)
    add("model.norm", hidden)
    for layer in (f"model.layers.{i}." for i in range(text["num_hidden_layers"])):
        add("input_layernorm post_attention_layernorm", hidden, under=layer)
        add("self_attn.q_proj", hidden, hidden, under=layer, bias=True)
        add("self_attn.k_proj self_attn.v_proj", kv_width, hidden, under=layer, bias=True)
        add("self_attn.o_proj", hidden, hidden, under=layer)
        add("mlp.gate_proj mlp.up_proj", inner, hidden, under=layer)
        add("mlp.down_proj", hidden, inner, under=layer)

    width, inner = vision["hidden_size"], vision["intermediate_size"]
    add("visual.patch_embed.proj", width, 3, 2, 14, 14)
    add("visual.merger.ln_q", width)
    add("visual.merger.mlp.0", 4 * width, 4 * width, bias=True)
    add("visual.merger.mlp.2", hidden, 4 * width, bias=True)
    for layer in (f"visual.blocks.{i}." for i in range(vision["depth"])):
        add("norm1 norm2", width, under=layer)
        add("attn.q attn.k attn.v attn.proj", width, width, under=layer, bias=True)
        add("mlp.gate_proj mlp.up_proj", inner, width, under=layer, bias=True)
        add("mlp.down_proj", width, inner, under=layer, bias=True)

    width, inner = audio["d_model"], audio["encoder_ffn_dim"]
    add("audio_tower.conv1", width, 128, 3, bias=True)
    add("audio_tower.conv2", width, width, 3, bias=True)
    add("audio_tower.audio_bos_eos_token", 2, hidden)
    add("audio_tower.ln_post", width, bias=True)
    add("audio_tower.proj", hidden, width, bias=True)
    for layer in (f"audio_tower.layers.{i}." for i in range(audio["encoder_layers"])):
        add("self_attn_layer_norm final_layer_norm", width, under=layer, bias=True)
        add("q_proj v_proj out_proj", width, width, under=f"{layer}self_attn.", bias=True)
        add("self_attn.k_proj", width, width, under=layer)
        add("fc1", inner, width, under=layer, bias=True)
        add("fc2", width, inner, under=layer, bias=True)
    return shapes


def random_weight(
    name: str, shape: Shape, dtype: torch.dtype, generator: torch.Generator
) -> Tensor:
    """Products keep their input's scale. No norm is 1 and no bias 0, which could hide a fault."""
    mean = float(len(shape) == 1 and name.endswith("weight"))
    deviation = 0.1 if len(shape) == 1 else math.prod(shape[1:]) ** -0.5
    tensor = torch.empty(shape, dtype=dtype, device=generator.device)
    return tensor.normal_(mean, deviation, generator=generator).cpu()


def _save_weights(
    folder: Path, shapes: dict[str, Shape], dtype: torch.dtype, device: torch.device
) -> dict[str, str]:
    """As on the hub, speech weights both share a shard with the thinker's and have their own."""
    generator = torch.Generator(device).manual_seed(0)

    shards = [dict(islice(shapes.items(), i, None, _NUM_SHARDS)) for i in range(_NUM_SHARDS)]
    shards[-1]["talker.codec_head.weight"] = (8, 8)
    shards.append({"token2wav.code2wav_dit_model.proj_out.weight": (8, 8)})
    weight_map: dict[str, str] = {}
    for i, shard in enumerate(shards, 1):
        file_name = f"model-{i:05}-of-{len(shards):05}.safetensors"
        tensors = {
            name: random_weight(name, shape, dtype, generator) for name, shape in shard.items()
        }
        save_file(tensors, folder / file_name, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file_name)
    return weight_map


def make_tokenizer(vocab_size: int, special_ids: dict[str, int]) -> Tokenizer:
    """A token for each word of magus's prompts, then made-up words until the vocabulary is full."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    merges: dict[str, tuple[str, str]] = {}
    words = _words()
    while len(merges) < (num_merges := vocab_size - len(alphabet) - len(special_ids)):
        word = next(words)
        merges |= {word[: i + 1]: (word[:i], word[i]) for i in range(1, len(word))}
    # A word grows from its space first, so that no merge from within it gets in the way.
    tokens = sorted(islice(merges, num_merges), key=lambda token: token[0] != "Ġ")

    vocab = dict(special_ids)
    free_ids = sorted(set(range(vocab_size)) - set(vocab.values()))
    vocab |= zip(alphabet + tokens, free_ids, strict=True)
    tokenizer = Tokenizer(models.BPE(vocab, [merges[token] for token in tokens]))
    tokenizer.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special_ids))
    return tokenizer


def _words() -> Iterator[str]:
    """In the byte-level spelling, where Ġ is a space and ï¿½ what a stray byte decodes to."""
    text = " ".join(map(inspect.getsource, (actions, prompts, question, expert_search)))
    text += (
        f" {_CHAT_TEMPLATE} Is there a dog in the image? Yes No {' '.join(string.ascii_letters)}"
    )
    known = sorted(set(re.findall("[A-Za-z]+", text)))
    line_starts = ["system", "user", "assistant", "yes", "no", "ï¿½", *filter(str.istitle, known)]
    made_up = (letters for n in count(2) for letters in product(string.ascii_lowercase, repeat=n))
    return chain(line_starts, ("Ġ" + "".join(word) for word in chain(known, made_up)))
