"""The model families, by the `model_type` of their config.json."""

from pathlib import Path
from typing import Any

from magus_engines.errors import ModelError
from magus_engines.layers.config import UnsupportedError, require
from magus_engines.models.base import ModelConfig
from magus_engines.models.llama import Llama
from magus_engines.models.qwen2 import Qwen2
from magus_engines.models.qwen2_5_omni import QwenOmni
from magus_engines.models.smolvlm import SmolVLM
from magus_engines.weights.checkpoint import CheckpointFiles

FAMILIES: dict[str, type[ModelConfig]] = {
    "smolvlm": SmolVLM,
    "qwen2_5_omni": QwenOmni,
    "llama": Llama,
    "qwen2": Qwen2,
}


def families_with(modality: str | None) -> str:
    """As in a message. With None, those that take only text."""
    found = (f for f in FAMILIES.values() if modality in (f.modalities or [None]))
    return " or ".join(family.title for family in found)


def parse_config(name: str, config: dict[str, Any]) -> ModelConfig:
    try:
        require("model_type", config.get("model_type"), *FAMILIES)
        return FAMILIES[config["model_type"]].parse(config)
    except UnsupportedError as error:
        raise ModelError(
            f"model {name} has an unsupported architecture: {error}; use a "
            f"{families_with('image')} model, or for text alone a {families_with(None)} one"
        ) from None


class Checkpoint(CheckpointFiles):
    setting = "model.name"

    def __init__(self, name: str, folder: Path) -> None:
        super().__init__(name, folder)
        self.config = parse_config(name, self.json("config.json"))
        self.weight_root = self.config.weight_root
