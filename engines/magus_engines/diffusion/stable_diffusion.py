"""Stable Diffusion 1 and 2 and their distillations, from text or from a picture."""

import math
from typing import Any

import diffusers
import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from PIL import Image
from torch import Tensor

from magus_engines.diffusion.components import ROWS, Components, Shape
from magus_engines.diffusion.recipe import SampleBatch, Samples
from magus_engines.diffusion.repository import Repository
from magus_engines.diffusion.sampling import Sampler
from magus_engines.layers.graph_spec import Graph


def _predict(unet: Any, latents: Tensor, timesteps: Tensor, texts: Tensor) -> tuple[Tensor]:
    return unet(latents.to(unet.dtype), timesteps, texts.to(unet.dtype), return_dict=False)


def _encode(vae: Any, pixels: Tensor) -> tuple[Tensor]:
    return (vae.encode(pixels).latent_dist.parameters,)


def decode(vae: Any, latents: Tensor) -> tuple[Tensor]:
    return vae.decode(latents / vae.config.scaling_factor, return_dict=False)


def steps_from_picture(steps: int, strength: float) -> int:
    """Only that share of the steps is run, so a few-step model needs more for one to be left."""
    return max(steps, math.floor(1 / strength) + 1) if steps * strength < 1 else steps


class StableDiffusion:
    @staticmethod
    def suits(repository: Repository) -> bool:
        names = ("StableDiffusionPipeline", "StableDiffusionImg2ImgPipeline")
        return (
            repository.index["_class_name"] in names
            and repository.index["vae"][1] == "AutoencoderKL"
            and not repository.config("unet").get("time_cond_proj_dim")
        )

    def __init__(self, components: Components) -> None:
        self._components, self.backends = components, components.backends
        self._unet, self._vae = (components[name].outline().config for name in ("unet", "vae"))
        self._latent_px = 2 ** (len(self._vae.block_out_channels) - 1)
        self._pipeline = pipeline = components.pipeline(
            diffusers.StableDiffusionPipeline, without=["unet", "vae"]
        )
        device = components.device
        self._sampler = Sampler(
            pipeline.scheduler,
            lambda text: pipeline.encode_prompt(text, device, 1, False)[0],
            device,
        )

    def sample(self, batch: SampleBatch) -> Samples:
        recipe, sampler, generators = batch.recipe, self._sampler, batch.generators()
        recipe.require_modality("image")
        recipe.require_sides(self._latent_px)
        sides = recipe.height // self._latent_px, recipe.width // self._latent_px
        shape = (self._unet.in_channels, *sides)

        if batch.reference is None:
            scheduler, first_step = sampler.schedule(recipe.steps), 0
            latents = sampler.noise(shape, generators) * scheduler.init_noise_sigma
        else:
            steps = steps_from_picture(recipe.steps, recipe.strength)
            scheduler = sampler.schedule(steps)
            first_step = (steps - int(steps * recipe.strength)) * scheduler.order
            if hasattr(scheduler, "set_begin_index"):
                scheduler.set_begin_index(first_step)
            posterior = self._posterior(batch.reference, recipe.height, recipe.width)
            clean = posterior.mean + posterior.std * sampler.noise(shape, generators)
            latents = scheduler.add_noise(
                clean * self._vae.scaling_factor,
                sampler.noise(shape, generators),
                scheduler.timesteps[first_step].repeat(len(clean)),
            )
        latents = sampler.denoise(
            batch, self._denoiser(shape), scheduler, latents, generators, first_step
        )

        decoder = self._components.graph(
            "VAE decoder", "vae", decode, {"latents": (1, *shape)}, ["pixels"]
        )
        pixels = torch.cat([decoder(sample)[0] for sample in latents.split(1)])
        placement = self._components.on_torch
        pixels, flagged = self._pipeline.run_safety_checker(
            pixels, placement.device, placement.dtype
        )
        pictures = (pixels / 2 + 0.5).clamp(0, 1).permute(0, 2, 3, 1)[:, None].cpu().numpy()
        if not any(flagged or []):
            return Samples(list(pictures))
        pictures[flagged] = 0
        return Samples(list(pictures), warnings=["the model's safety checker blacked out an image"])

    def _denoiser(self, shape: tuple[int, ...]) -> Graph:
        text_shape = self._pipeline.tokenizer.model_max_length, self._unet.cross_attention_dim
        inputs: dict[str, Shape] = {
            "latents": ("rows", *shape),
            "timesteps": ("rows",),
            "texts": ("rows", *text_shape),
        }
        return self._components.graph("UNet", "unet", _predict, inputs, ["prediction"], ROWS)

    def _posterior(self, picture: Image.Image, height: int, width: int) -> Any:
        inputs: dict[str, Shape] = {"pixels": (1, 3, height, width)}
        encoder = self._components.graph("VAE encoder", "vae", _encode, inputs, ["moments"])
        processor = diffusers.image_processor.VaeImageProcessor(vae_scale_factor=self._latent_px)
        pixels = processor.preprocess(picture, height, width).contiguous()
        return DiagonalGaussianDistribution(encoder(pixels.to(self._components.device))[0])
