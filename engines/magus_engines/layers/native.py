"""The layers of the native backend, which runs a tower's or a decoder's blocks in one C++ call."""

from collections.abc import Container, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from magus_kernels import native


class NativeLinear(nn.Module):
    """A product, fused with a norm before it and an activation after it."""

    def __init__(self, kernel: Any, in_features: int, out_features: int) -> None:
        super().__init__()
        self.kernel, self.in_features, self.out_features = kernel, in_features, out_features

    def forward(self, x: Tensor) -> Tensor:
        padded = self.kernel(x.reshape(-1, self.in_features).numpy(), torch.get_num_threads())
        return torch.from_numpy(padded[:, : self.out_features]).unflatten(0, x.shape[:-1])


class EncoderStack:
    """A tower's blocks, each given as its QKV, attention's output, up and down."""

    def __init__(
        self,
        blocks: Sequence[Sequence[NativeLinear]],
        num_heads: int,
        taps: Container[int] = (),  # layers after which the hidden state is returned too
        windowed: Container[int] = (),
    ) -> None:
        self._stack = stack = native.kernels().Stack(blocks[0][0].in_features)
        x = stack.input
        for layer, (qkv, out, up, down) in enumerate(blocks):
            size = out.in_features // num_heads
            heads = num_heads, num_heads, size
            projected = stack.product(qkv.kernel, x)
            kv = projected[out.in_features :]
            attended = stack.attend(projected, kv, *heads, size**-0.5, mask=int(layer in windowed))
            stack.add_product(out.kernel, attended, x)
            stack.add_product(down.kernel, stack.product(up.kernel, x), x)
            if layer in taps:
                stack.output(x)
        stack.output(x)

    def __call__(
        self,
        x: Tensor,
        turns: tuple[Tensor, Tensor] | None = None,
        windows: Sequence[Tensor] = (),
        is_causal: bool = False,
    ) -> list[Tensor]:
        """The taps and then the last hidden state, each (frames, patches, hidden) as `x` is.

        All frames have the same `turns`, RoPE's cosines and sines for each patch, and the same
        `windows`, which are lists of patches.
        """
        frames = np.arange(x.shape[0] * x.shape[1], dtype=np.int32).reshape(x.shape[:2])
        mask = np.tri(x.shape[1], dtype=np.bool_) if is_causal else None
        whole = [(rows, rows[:0], mask, None) for rows in frames]
        parts = [(rows[w.numpy()], rows[:0], None, None) for rows in frames for w in windows]
        ropes = [[part.repeat(len(x), 1).numpy() for part in turns]] if turns else []
        tokens = x.flatten(0, 1).numpy()
        outputs = self._stack(
            tokens, frames.ravel(), [whole, parts], ropes, torch.get_num_threads()
        )
        return [torch.from_numpy(output).view(x.shape) for output in outputs]
