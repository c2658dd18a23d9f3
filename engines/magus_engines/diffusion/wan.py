"""Wan2.1-VACE: a video, or a single frame as an image, from text and a reference picture."""

from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from magus_engines.diffusion.components import ROWS, Components, Shape
from magus_engines.diffusion.recipe import SampleBatch, Samples
from magus_engines.diffusion.repository import Repository
from magus_engines.diffusion.sampling import Sampler
from magus_engines.diffusion.wan_vae import WanVae
from magus_engines.errors import ModelError
from magus_engines.layers.graph_spec import Graph

_TEXT_TOKENS = 512
# In latents: the paper's 41 frames, and the 81 that Wan was trained on after a reference.
_USUAL_LENGTH, _GREATEST_LENGTH = 11, 22


def _predict(
    model: Any, latents: Tensor, timesteps: Tensor, texts: Tensor, control: Tensor
) -> tuple[Tensor]:
    dtype = model.proj_out.weight.dtype  # some of its layers stay in fp32
    control = control.to(dtype).expand(latents.shape[0], -1, -1, -1, -1)
    return model(latents.to(dtype), timesteps, texts.to(dtype), None, control, return_dict=False)


def _tune(model: Any) -> None:
    """Around its products, a block makes many fp32 passes over its activations. Fuse them."""
    if model.device.type != "cuda":
        return
    model.compile_repeated_blocks()
    is_half = model.proj_out.weight.dtype != torch.float32
    # From Hopper on, torch has cuDNN's flash attention, which flash-attn 2 was not written for.
    if is_half and torch.cuda.get_device_capability(model.device) < (9, 0) and _has_flash_attn():
        for processor in model.attn_processors.values():
            processor._attention_backend = "flash"  # the public setter changes every model's


def _has_flash_attn() -> bool:
    return bool(find_spec("flash_attn") and find_spec("flash_attn_2_cuda"))


class Wan:
    @staticmethod
    def suits(repository: Repository) -> bool:
        index = repository.index
        return index["_class_name"] == "WanVACEPipeline" and index.get("boundary_ratio") is None

    def __init__(self, components: Components) -> None:
        self._components, self.backends = components, components.backends
        self._config, self._vae = components["transformer"].outline().config, WanVae(components)
        pipeline = components.pipeline(diffusers.WanVACEPipeline, without=["transformer", "vae"])

        def encode_text(text: str) -> Tensor:
            return pipeline.encode_prompt(
                text, None, False, max_sequence_length=_TEXT_TOKENS, device=components.device
            )[0]

        self._sampler = Sampler(pipeline.scheduler, encode_text, components.device)
        self._blank_control = lru_cache(2)(self._encode_blank)  # the image's size and the video's

    def sample(self, batch: SampleBatch) -> Samples:
        recipe, generators, vae = batch.recipe, batch.generators(), self._vae
        recipe.require_modality("image", "video")
        recipe.require_sides(vae.latent_px * self._config.patch_size[1])
        if (recipe.frames - 1) % vae.latent_frames:
            raise ModelError(
                f"{recipe.name} cannot make {recipe.frames} frames; "
                f"set video.frames to one more than a multiple of {vae.latent_frames}"
            )

        control = self._blank_control(recipe.frames, recipe.height, recipe.width)
        length = control.shape[2]
        if batch.reference is not None:  # it goes before the video, as a frame that is given
            given = vae.encode(self._on_canvas(batch.reference, recipe.height, recipe.width))
            given = F.pad(given, (0, 0, 0, 0, 0, 0, 0, control.shape[1] - vae.channels))
            control = torch.cat([given, control], dim=2)

        denoiser = self._denoiser(*control.shape[1:])
        latents = self._sampler.denoise(
            batch,
            lambda latents, timesteps, texts: denoiser(latents, timesteps, texts, control),
            self._sampler.schedule(recipe.steps),
            self._sampler.noise((vae.channels, *control.shape[2:]), generators),
            generators,
        )
        videos = (vae.decode(sample[:, :, -length:])[0] for sample in latents.split(1))
        return Samples(
            [(v / 2 + 0.5).clamp(0, 1).permute(1, 2, 3, 0).cpu().numpy() for v in videos]
        )

    def _encode_blank(self, frames: int, height: int, width: int) -> Tensor:
        """What is kept of a source video, what is to change, and the mask: all is to be made.

        The first two are the same grey video, which the stock pipeline encodes twice a sample.
        """
        grey = torch.zeros((), device=self._components.device).expand(1, 3, frames, height, width)
        latents = self._vae.encode(grey)
        mask = latents.new_ones(1, self._vae.latent_px**2, *latents.shape[2:])
        return torch.cat([latents, latents, mask], dim=1)

    def _on_canvas(self, picture: Image.Image, height: int, width: int) -> Tensor:
        """Scaled to fit, in the middle of a white frame."""
        processor = diffusers.image_processor.VaeImageProcessor(
            vae_scale_factor=self._vae.latent_px
        )
        pixels = processor.preprocess(
            picture, *(max(self._vae.latent_px, n) for n in picture.size[::-1])
        )
        scale = min(height / pixels.shape[2], width / pixels.shape[3])
        size = [max(1, int(side * scale)) for side in pixels.shape[2:]]
        rows, columns = height - size[0], width - size[1]
        margins = columns // 2, columns - columns // 2, rows // 2, rows - rows // 2
        pixels = F.pad(F.interpolate(pixels, size, mode="bilinear"), margins, value=1)
        return pixels[:, :, None].to(self._components.device)

    def _denoiser(self, control_channels: int, length: int, *sides: int) -> Graph:
        inputs: dict[str, Shape] = {
            "latents": ("rows", self._vae.channels, "length", *sides),
            "timesteps": ("rows",),
            "texts": ("rows", _TEXT_TOKENS, self._config.text_dim),
            "control": (1, control_channels, "length", *sides),
        }
        sizes = ROWS | {"length": (1, _USUAL_LENGTH, max(_GREATEST_LENGTH, length))}
        return self._components.graph(
            "Wan transformer", "transformer", _predict, inputs, ["prediction"], sizes, _tune
        )
