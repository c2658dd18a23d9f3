"""Random Qwen2.5-Omni checkpoints, and Transformers' model of them."""

from pathlib import Path
from typing import Any

import torch

from magus.doctor.random_omni import _SIZES, _shapes, save

__all__ = ["_SIZES", "_shapes", "load_reference", "save"]


def load_reference(folder: Path, dtype: torch.dtype, device: str | torch.device) -> Any:
    """Transformers' thinker."""
    from transformers import Qwen2_5OmniThinkerForConditionalGeneration

    thinker, report = Qwen2_5OmniThinkerForConditionalGeneration.from_pretrained(
        folder, dtype=dtype, attn_implementation="sdpa", output_loading_info=True
    )
    assert not report["missing_keys"], report
    return thinker.to(device).eval()
