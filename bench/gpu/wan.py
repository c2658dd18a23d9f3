"""One video at the paper's size and steps, against diffusers' pipeline on the same weights."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch

from bench import random_wan
from bench.report import seconds
from magus.profiles import load_profile
from magus_engines.diffusion import load
from magus_engines.diffusion.recipe import Recipe, SampleBatch
from magus_engines.diffusion.repository import Repository
from magus_engines.storage.cache import EngineCache

_MAX_MEAN_ERROR = 0.05  # of a pixel from 0 to 1, after the warm-up's steps


@torch.inference_mode()
def measure(folder: Path, device: torch.device, tiny: bool) -> Iterator[dict[str, Any]]:
    random_wan.save(folder, "tiny" if tiny else "1.3b", device)
    recipe = replace(Recipe("video", **load_profile("paper").generators["video"]), name=str(folder))
    recipe = replace(recipe, width=32, height=16, frames=5, steps=3) if tiny else recipe
    placement = load.place(recipe, "torch", str(device))
    generator = load.load_generator(
        Repository(recipe.name), recipe.setting, placement, EngineCache(0), ExitStack()
    )
    pipeline = diffusers.WanVACEPipeline.from_pretrained(
        folder, dtype={"vae": torch.float32, "default": placement.dtype}
    ).to(device)

    def ours(prompt: str, steps: int) -> np.ndarray:
        return generator.sample(SampleBatch(replace(recipe, steps=steps), [prompt], [0])).arrays[0]

    def theirs(prompt: str, steps: int) -> np.ndarray:
        return pipeline(
            prompt,
            width=recipe.width,
            height=recipe.height,
            num_frames=recipe.frames,
            num_inference_steps=steps,
            guidance_scale=recipe.guidance,
            generator=torch.Generator().manual_seed(0),
        ).frames[0]

    error = float(np.abs(ours("a kite", 2) - theirs("a kite", 2)).mean())
    yield {"runs_on": str(placement), "mean_error": error, "ok": error <= _MAX_MEAN_ERROR}
    yield {"steps": recipe.steps, "magus_s": seconds(ours, "two owls", recipe.steps)}
    yield {"diffusers_s": seconds(theirs, "two owls", recipe.steps)}
    pipeline.transformer.compile_repeated_blocks(disable=tiny)
    theirs("a kite", 2)
    yield {"diffusers_compiled_s": seconds(theirs, "two owls", recipe.steps)}
