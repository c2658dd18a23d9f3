"""Transformers: the peer in benchmarks, and the reference in tests."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import AutoModelForImageTextToText, AutoProcessor

from magus_engines.models.registry import Checkpoint

_PHOTO_INPUTS = "pixel_values", "image_grid_thw"


class Reference:
    def __init__(
        self, name: str, dtype: torch.dtype = torch.float32, tiles_per_side: int = 1
    ) -> None:
        folder = Checkpoint.open(name).folder
        self.processor = AutoProcessor.from_pretrained(folder, do_image_splitting=False)
        self.model = AutoModelForImageTextToText.from_pretrained(
            folder, dtype=dtype, attn_implementation="sdpa"
        ).eval()
        self._tiling = {}
        if tiles_per_side > 1:
            tile_px = self.processor.image_processor.max_image_size["longest_edge"]
            size = {"longest_edge": tiles_per_side * tile_px}
            self._tiling = {"do_image_splitting": True, "size": size}

    def inputs(self, text: str, photos: Sequence[Path] = (), **options: Any) -> dict[str, Tensor]:
        """One user turn, through the stock chat template and processor."""
        content = [*({"type": "image"} for _ in photos), {"type": "text", "text": text}]
        prompt = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        images = [[Image.open(photo).convert("RGB") for photo in photos]] if photos else None
        batch = self.processor(text=prompt, images=images, return_tensors="pt", **options)
        return {name: batch[name] for name in ("input_ids", *_PHOTO_INPUTS) if name in batch}

    def photo_inputs(self, photo: Path) -> dict[str, Tensor]:
        inputs = self.inputs("", [photo], **self._tiling)
        return {name: x for name, x in inputs.items() if name in _PHOTO_INPUTS}

    def _complete(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """M-RoPE must be told which tokens are a picture's."""
        if "image_grid_thw" not in inputs:
            return inputs
        is_image = inputs["input_ids"] == self.model.config.image_token_id
        return inputs | {"mm_token_type_ids": is_image.long()}

    @torch.inference_mode()
    def logits(self, inputs: dict[str, Tensor], forced: Sequence[int] = (0,)) -> Tensor:
        """Row i is the distribution from which `forced[i]` would be drawn."""
        ids = torch.cat([inputs["input_ids"][0], torch.tensor(forced[:-1], dtype=torch.long)])
        inputs = self._complete(inputs | {"input_ids": ids[None]})
        output = self.model(**inputs, logits_to_keep=len(forced))
        return output.logits[0].float()

    @torch.inference_mode()
    def generate(
        self, inputs: dict[str, Tensor], max_tokens: int, exact: bool = False
    ) -> list[int]:
        output = self.model.generate(
            **self._complete(inputs),
            attention_mask=torch.ones_like(inputs["input_ids"]),
            do_sample=False,
            use_cache=True,  # SmolVLM2's own config turns it off
            max_new_tokens=max_tokens,
            min_new_tokens=max_tokens if exact else 0,
        )
        return output[0, inputs["input_ids"].shape[1] :].tolist()
