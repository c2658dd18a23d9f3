"""Wan's causal VAE, a chunk at a time: the first frame alone, then four frames for each latent.

Its convolutions look two steps back in time. That history is a graph's input and output, so the
graphs are the same for a video of any length.
"""

from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from magus_engines.diffusion.components import Components, Shape

_HISTORY_STEPS = 2
_MAX_CONVOLUTIONS = 256


class _InPlace(list[Tensor]):
    """A new history overwrites the old. Each is gigabytes."""

    def __setitem__(self, index: Any, history: Any) -> None:
        self[index][:, :, -history.shape[2] :] = history


def _run(vae: Any, x: Tensor, slots: list[Any] | None, side: str) -> Tensor:
    if side == "encoder":
        return vae.quant_conv(vae.encoder(x, slots, [0]))[:, : vae.config.z_dim]
    is_first = slots is None or slots[0] is None
    return vae.decoder(vae.post_quant_conv(x), slots, [0], first_chunk=is_first)


def _still(vae: Any, x: Tensor, side: str) -> list[Tensor]:
    return [_run(vae, x, None, side)]


def _chunk(vae: Any, x: Tensor, *history: Tensor, side: str, in_place: bool) -> list[Tensor]:
    """The output, and the history of each convolution that the chunk did not skip."""
    slots: list[Any] = (_InPlace if in_place else list)(history) or [None] * _MAX_CONVOLUTIONS
    x = _run(vae, x, slots, side)
    return [x, *(_padded(slot) for slot in slots if isinstance(slot, Tensor))]


def _padded(history: Tensor) -> Tensor:
    missing = _HISTORY_STEPS - history.shape[2]
    return F.pad(history, (0, 0, 0, 0, missing, 0)) if missing else history


class WanVae:
    def __init__(self, components: Components) -> None:
        self._components, self._outline = components, components["vae"].outline()
        config = self._outline.config
        self.channels = config.z_dim
        self.latent_px = 2 ** len(config.temperal_downsample)
        self.latent_frames = 2 ** sum(config.temperal_downsample)
        moments = torch.tensor([config.latents_mean, config.latents_std], device=components.device)
        self._mean, self._std = moments[..., None, None, None]
        self._history_shapes = cache(self._trace_history)

    def encode(self, pixels: Tensor) -> Tensor:
        """(1, 3, frames, height, width) from -1 to 1, to normalised latents."""
        return (self._stream("encoder", pixels, self.latent_frames) - self._mean) / self._std

    def decode(self, latents: Tensor) -> Tensor:
        return self._stream("decoder", latents * self._std + self._mean, 1)

    def _stream(self, side: str, x: Tensor, chunk_steps: int) -> Tensor:
        first_shape, next_shape = ((*x.shape[:2], n, *x.shape[3:]) for n in (1, chunk_steps))
        graph, is_torch = self._components.graph, self._components.placement.backend == "torch"
        if is_torch and x.shape[2] == 1:  # elsewhere it would be one more engine to build
            still = partial(_still, side=side)
            return graph(f"VAE {side} (still)", "vae", still, {"x": first_shape}, ["output"])(x)[0]
        shapes, is_kept = self._history_shapes(side, first_shape, next_shape)
        forward = partial(_chunk, side=side, in_place=is_torch)

        names = ["output", *(f"history_{i}" for i in range(len(shapes)))]
        kept_names = names[: 1 + sum(is_kept)]
        first = graph(f"VAE {side} (first frame)", "vae", forward, {"x": first_shape}, kept_names)
        output, *kept = first(x[:, :, :1].contiguous())
        if x.shape[2] == 1:
            return output

        inputs: dict[str, Shape] = {"x": next_shape}
        inputs |= {f"past_{i}": shape for i, shape in enumerate(shapes)}
        following = graph(f"VAE {side}", "vae", forward, inputs, names)
        history = [
            kept.pop(0) if k else x.new_zeros(s) for s, k in zip(shapes, is_kept, strict=True)
        ]
        outputs = [output]
        for chunk in x[:, :, 1:].split(chunk_steps, dim=2):
            output, *history = following(chunk.contiguous(), *history)
            outputs.append(output)
        return torch.cat(outputs, dim=2)

    def _trace_history(
        self, side: str, first_shape: tuple[int, ...], next_shape: tuple[int, ...]
    ) -> tuple[list[tuple[int, ...]], list[bool]]:
        """The shape of each history, and whether the first frame leaves one."""
        slots: list[Any] = [None] * _MAX_CONVOLUTIONS
        network = getattr(self._outline, side)
        network(torch.empty(first_shape, device="meta"), slots, num_used := [0])
        is_kept = [isinstance(slot, Tensor) for slot in slots[: num_used[0]]]
        network(torch.empty(next_shape, device="meta"), slots, [0])
        shapes = [slot.shape for slot in slots[: num_used[0]]]
        return [(*shape[:2], _HISTORY_STEPS, *shape[3:]) for shape in shapes], is_kept
