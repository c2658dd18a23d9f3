"""CLIP and SigLIP, read from config.json with Transformers' defaults."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from magus_engines.errors import ModelError
from magus_engines.weights.checkpoint import CheckpointFiles

_CLIP = {"hidden_act": "quick_gelu", "layer_norm_eps": 1e-5}
_SIGLIP = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
_DEFAULTS: dict[object, tuple[dict[str, Any], dict[str, Any]]] = {  # of the frame and text towers
    "clip": (_CLIP, _CLIP | {"num_attention_heads": 8}),
    "siglip": (_SIGLIP, _SIGLIP),
}


@dataclass(frozen=True)
class TowerConfig:
    num_layers: int
    num_heads: int
    norm_eps: float
    activation: str

    @classmethod
    def parse(cls, config: dict[str, Any]) -> Self:
        layers, heads = (config.get(f"num_{k}", 12) for k in ("hidden_layers", "attention_heads"))
        return cls(layers, heads, config["layer_norm_eps"], config["hidden_act"])


@dataclass(frozen=True)
class ClipConfig:
    is_siglip: bool
    frame: TowerConfig
    text: TowerConfig
    frame_px: int

    @classmethod
    def parse(cls, name: str, config: dict[str, Any]) -> Self:
        if (family := config.get("model_type")) not in _DEFAULTS:
            raise ModelError(
                f"model {name} is {family!r}; set long_video.retrieval to a CLIP or SigLIP model"
            )
        frame = _DEFAULTS[family][0] | (config.get("vision_config") or {})
        text = _DEFAULTS[family][1] | (config.get("text_config") or {})
        towers = TowerConfig.parse(frame), TowerConfig.parse(text)
        return cls(family == "siglip", *towers, frame.get("image_size", 224))


class ClipCheckpoint(CheckpointFiles):
    setting = "long_video.retrieval"

    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(name, folder)
        self.config = ClipConfig.parse(name, self.json("config.json"))
