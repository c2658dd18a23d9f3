"""AudioLDM: a UNet denoises the latents of a mel spectrogram, which a vocoder makes audible."""

import math
from typing import Any

import diffusers
import torch.nn.functional as F
from torch import Tensor

from magus_engines.diffusion.components import ROWS, Components, Shape
from magus_engines.diffusion.recipe import SampleBatch, Samples
from magus_engines.diffusion.repository import Repository
from magus_engines.diffusion.sampling import Sampler
from magus_engines.diffusion.stable_diffusion import decode


def _predict(unet: Any, latents: Tensor, timesteps: Tensor, texts: Tensor) -> tuple[Tensor]:
    latents, texts = latents.to(unet.dtype), texts.to(unet.dtype)
    return unet(latents, timesteps, None, class_labels=texts, return_dict=False)


def _vocode(vocoder: Any, mel: Tensor) -> tuple[Tensor]:
    return (vocoder(mel[:, 0]),)


class AudioLDM:
    @staticmethod
    def suits(repository: Repository) -> bool:
        return repository.index["_class_name"] == "AudioLDMPipeline"

    def __init__(self, components: Components) -> None:
        self._components, self.backends = components, components.backends
        self._unet, vae, self._vocoder = (
            components[name].outline().config for name in ("unet", "vae", "vocoder")
        )
        self._latent_frames = 2 ** (len(vae.block_out_channels) - 1)  # of the mel, in one latent
        pipeline = components.pipeline(diffusers.AudioLDMPipeline, ["unet", "vae", "vocoder"])
        self._text_size = pipeline.text_encoder.config.projection_dim

        def encode_text(text: str) -> Tensor:
            # The stock pipeline pads to 512 tokens, which the mask then takes out again.
            tokens = pipeline.tokenizer(text, truncation=True, return_tensors="pt")
            return F.normalize(pipeline.text_encoder(**tokens.to(components.device)).text_embeds)

        self._sampler = Sampler(pipeline.scheduler, encode_text, components.device)

    def sample(self, batch: SampleBatch) -> Samples:
        recipe, generators, graph = batch.recipe, batch.generators(), self._components.graph
        recipe.require_modality("audio")
        rate_hz, mel_bins = self._vocoder.sampling_rate, self._vocoder.model_in_dim
        frame_s, scale = math.prod(self._vocoder.upsample_rates) / rate_hz, self._latent_frames
        length = max(1, math.ceil(int(recipe.duration_s / frame_s) / scale))
        shape = self._unet.in_channels, length, mel_bins // scale

        inputs: dict[str, Shape] = {
            "latents": ("rows", *shape),
            "timesteps": ("rows",),
            "texts": ("rows", self._text_size),
        }
        denoiser = graph("UNet", "unet", _predict, inputs, ["prediction"], ROWS)
        scheduler = self._sampler.schedule(recipe.steps)
        latents = self._sampler.noise(shape, generators) * scheduler.init_noise_sigma
        latents = self._sampler.denoise(batch, denoiser, scheduler, latents, generators)

        decoder = graph("VAE decoder", "vae", decode, {"latents": (1, *shape)}, ["mel"])
        mel_shape = 1, 1, length * scale, mel_bins
        vocoder = graph("vocoder", "vocoder", _vocode, {"mel": mel_shape}, ["waveform"])
        sounds = [vocoder(*decoder(sample))[0][0] for sample in latents.split(1)]
        num_samples = max(1, int(recipe.duration_s * rate_hz))
        return Samples([sound[:num_samples].cpu().numpy() for sound in sounds], rate_hz)
