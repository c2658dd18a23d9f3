"""The decoder on the native kernels, which take groups unpadded and write into the pool."""

import numpy as np
import torch
from torch import Tensor, nn

from magus_engines.layers.decoder import Rotary
from magus_engines.layers.native import NativeLinear, stack
from magus_engines.layers.weight_loader import Weights
from magus_engines.runners.grouping import Group
from magus_engines.runners.step import Step
from magus_kernels.native import SWIGLU, Norm


class NativeDecoderLayers(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        config = weights.checkpoint.config.decoder
        body = config.weight_prefix

        def rms(name: str) -> tuple[Norm, str, float]:
            return Norm.RMS, name, config.norm_eps

        qkv, gate_up = (
            [f"self_attn.{part}_proj" for part in "qkv"],
            ["mlp.gate_proj", "mlp.up_proj"],
        )
        blocks = [
            [
                NativeLinear(layer, qkv, rms("input_layernorm")),
                NativeLinear(layer, ["self_attn.o_proj"]),
                NativeLinear(layer, gate_up, rms("post_attention_layernorm"), SWIGLU),
                NativeLinear(layer, ["mlp.down_proj"]),
            ]
            for layer in (weights.under(f"{body}layers.{i}.") for i in range(config.num_layers))
        ]
        self._stack = stack(blocks, config.num_heads, config.num_kv_heads)
        is_tied = config.may_tie_head and "lm_head.weight" not in weights
        head = f"{body}embed_tokens" if is_tied else "lm_head"
        self._head = NativeLinear(weights, [head], rms(f"{body}norm"))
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
