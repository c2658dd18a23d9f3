"""The decoder on the native kernels, which take groups unpadded and write into the pool."""

import numpy as np
import torch
from torch import Tensor, nn

from magus_engines.layers.config import BlockSpec
from magus_engines.layers.decoder import Rotary
from magus_engines.layers.native import NativeLinear, stack
from magus_engines.layers.step import Group, Step
from magus_engines.layers.weight_loader import Weights
from magus_kernels.native import SWIGLU, Norm


class NativeDecoderLayers(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        config = weights.checkpoint.config.decoder

        def rms(name: str) -> tuple[Norm, str, float]:
            return Norm.RMS, name, config.norm_eps

        def products(layer: Weights, spec: BlockSpec) -> list[NativeLinear]:
            return [
                layer.native_linear(spec.qkv, rms(spec.attention_norm)),
                layer.native_linear([spec.attention_out]),
                layer.native_linear(spec.gate_up, rms(spec.mlp_norm), SWIGLU),
                layer.native_linear([spec.down]),
            ]

        layers = (weights.under(config.layer_prefix(i)) for i in range(config.num_layers))
        blocks = list(map(products, layers, config.blocks))
        self._stack = stack(blocks, config.num_heads, config.num_kv_heads)
        self._head = weights.native_linear([config.head_name(weights)], rms(config.norm_name))
        self._rotary = Rotary(config)

    def run(self, step: Step, groups: list[Group], pool: Tensor) -> Tensor:
        cos, sin = self._rotary(torch.from_numpy(step.positions))
        hidden = self._stack(
            step.embeddings.numpy(),
            groups,
            step.logit_rows,
            (cos.numpy(), sin.numpy(), pool.numpy(), step.new_slots),
            torch.get_num_threads(),
        )
        return self._head(torch.from_numpy(hidden))

    def forward(self, embeddings: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        """`Decoder`'s contract, for unpadded groups: only to be checked against it."""
        positions, queries, _, slots, mask, logit_rows, *layers = (x.numpy() for x in inputs)
        size, num_tokens = len(layers[0]), len(embeddings)
        pool = torch.from_numpy(np.pad(layers, [(0, 0), (0, num_tokens), (0, 0), (0, 0)]))
        new_slots = np.arange(size, size + num_tokens, dtype=np.int32)
        step = Step(embeddings, positions, (), (), new_slots, logit_rows)
        logits = self.run(step, list(map(Group, queries, slots, mask)), pool)
        return logits, pool[:, size:]
