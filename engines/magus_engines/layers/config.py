"""The architectures that magus runs, read from a checkpoint's config.json.

Checkpoints leave out values that equal Transformers' defaults, so those are repeated here.
"""

from dataclasses import dataclass
from typing import Any, Self

from magus_engines.errors import ModelError

_SHARED_DEFAULTS = {
    "hidden_size": 4096,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10_000.0,
}
_DECODER_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": _SHARED_DEFAULTS | {"vocab_size": 32_000, "max_position_embeddings": 2048},
    "qwen2": _SHARED_DEFAULTS | {"vocab_size": 151_936, "max_position_embeddings": 32_768},
    "qwen2_5_omni_text": {
        "vocab_size": 152_064,
        "hidden_size": 3584,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
    },
}


class _UnsupportedError(Exception):
    pass


def _require(key: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise _UnsupportedError(f"{key} is {value!r}")


@dataclass(frozen=True)
class DecoderConfig:
    weight_prefix: str
    num_layers: int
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
    def parse(cls, given: dict[str, Any], weight_prefix: str) -> Self:
        family = given.get("model_type")
        _require("model_type", family, *_DECODER_DEFAULTS)
        config = _DECODER_DEFAULTS[given["model_type"]] | given
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        _require("the rope type", rope.get("rope_type", rope.get("type")), None, "default")
        _require("hidden_act", config.get("hidden_act"), None, "silu")
        _require("use_sliding_window", config.get("use_sliding_window"), None, False)
        num_heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or config["hidden_size"] // num_heads
        return cls(
            weight_prefix=weight_prefix,
            num_layers=config["num_hidden_layers"],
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


@dataclass(frozen=True)
class VisionConfig:
    num_layers: int
    num_heads: int
    tile_px: int
    patch_px: int
    merge: int  # merge x merge patches become one token
    norm_eps: float
    image_token: int

    @property
    def tokens_per_tile(self) -> int:
        return (self.tile_px // self.patch_px // self.merge) ** 2

    @classmethod
    def parse(cls, model: dict[str, Any]) -> Self:
        config = model.get("vision_config") or {}
        _require("the tower's hidden_act", config.get("hidden_act"), None, "gelu_pytorch_tanh")
        return cls(
            num_layers=config.get("num_hidden_layers", 12),
            num_heads=config.get("num_attention_heads", 16),
            tile_px=config.get("image_size", 224),
            patch_px=config.get("patch_size", 32),
            merge=model.get("scale_factor", 2),
            norm_eps=config.get("layer_norm_eps", 1e-6),
            image_token=model.get("image_token_id", 128_257),
        )


@dataclass(frozen=True)
class OmniVisionConfig:
    num_layers: int
    num_heads: int
    head_size: int
    patch_px: int
    patch_frames: int  # a patch spans this many frames of a video
    merge: int  # merge x merge patches become one token
    window_side: int  # in tokens
    full_layers: tuple[int, ...]  # these attend over a whole frame, the others within a window

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        _require("the vision tower's hidden_act", config.get("hidden_act"), None, "silu")
        num_heads = config.get("num_heads", 16)
        patch_px, merge = config.get("patch_size", 14), config.get("spatial_merge_size", 2)
        return cls(
            num_layers=config.get("depth", 32),
            num_heads=num_heads,
            head_size=config.get("hidden_size", 3584) // num_heads,
            patch_px=patch_px,
            patch_frames=config.get("temporal_patch_size", 2),
            merge=merge,
            window_side=config.get("window_size", 112) // patch_px // merge,
            full_layers=tuple(config.get("fullatt_block_indexes", (7, 15, 23, 31))),
        )


@dataclass(frozen=True)
class OmniAudioConfig:
    num_layers: int
    num_heads: int
    mel_bins: int
    chunk_frames: int  # of the spectrogram; each chunk is encoded on its own

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        _require("the audio tower's activation", config.get("activation_function"), None, "gelu")
        _require("the audio tower's n_window", config.get("n_window"), None, 100)
        return cls(
            num_layers=config.get("encoder_layers", 32),
            num_heads=config.get("encoder_attention_heads", 20),
            mel_bins=config.get("num_mel_bins", 128),
            chunk_frames=200,
        )


@dataclass(frozen=True)
class OmniConfig:
    """What Qwen2.5-Omni's thinker has besides its decoder."""

    vision: OmniVisionConfig
    audio: OmniAudioConfig
    positions_per_s: int
    turn_s: float  # a video and its sound take turns of this length in a prompt
    image_token: int
    video_token: int
    audio_token: int
    audio_start_token: int
    audio_end_token: int

    @classmethod
    def parse(cls, thinker: dict[str, Any]) -> Self:
        return cls(
            vision=OmniVisionConfig.parse(thinker.get("vision_config") or {}),
            audio=OmniAudioConfig.parse(thinker.get("audio_config") or {}),
            positions_per_s=thinker.get("position_id_per_seconds", 25),
            turn_s=thinker.get("seconds_per_chunk", 2),
            image_token=thinker.get("image_token_index", 151_655),
            video_token=thinker.get("video_token_index", 151_656),
            audio_token=thinker.get("audio_token_index", 151_646),
            audio_start_token=thinker.get("audio_start_token_id", 151_647),
            audio_end_token=thinker.get("audio_end_token_id", 151_648),
        )


def _text_config(parent: dict[str, Any], model_type: str) -> dict[str, Any]:
    """Checkpoints state tying on either level."""
    text = {"model_type": model_type} | (parent.get("text_config") or {})
    return text | {"tie_word_embeddings": True} if parent.get("tie_word_embeddings") else text


@dataclass(frozen=True)
class ModelConfig:
    decoder: DecoderConfig
    vision: VisionConfig | None = None  # SmolVLM's
    omni: OmniConfig | None = None
    # Only the weights under this prefix are used, and they are named without it.
    weight_root: str = ""

    @classmethod
    def parse(cls, name: str, config: dict[str, Any]) -> Self:
        try:
            match config.get("model_type"):
                case "smolvlm":
                    text = _text_config(config, "llama")
                    decoder = DecoderConfig.parse(text, "model.text_model.")
                    return cls(decoder, vision=VisionConfig.parse(config))
                case "qwen2_5_omni":
                    thinker = config.get("thinker_config") or {}
                    text = _text_config(thinker, "qwen2_5_omni_text")
                    decoder = DecoderConfig.parse(text, "model.")
                    _require("the number of M-RoPE sections", len(decoder.rope_sections), 3)
                    return cls(decoder, omni=OmniConfig.parse(thinker), weight_root="thinker.")
                case _:
                    return cls(DecoderConfig.parse(config, "model."))
        except _UnsupportedError as error:
            raise ModelError(
                f"model {name} has an unsupported architecture: {error}; use a SmolVLM2 or "
                "Qwen2.5-Omni model, or for text alone a Llama or Qwen2 one"
            ) from None
