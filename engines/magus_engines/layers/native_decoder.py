"""The decoder on the native kernels, which take groups unpadded and write into the pools."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from magus_engines.layers.block import delta_net_weights
from magus_engines.layers.caches import kv_bank_shapes, kv_layers_of
from magus_engines.layers.config import AttentionSpec, DeltaNetSpec, MlpSpec
from magus_engines.layers.embedding import LayerInputs
from magus_engines.layers.rotary import Rotary
from magus_engines.layers.step import Group, Step
from magus_engines.layers.weight_loader import Weights
from magus_kernels import native
from magus_kernels.native import ACTIVATIONS, IDENTITY, Activation, Norm

Columns = Any  # of a result within a stack; a slice gives some of them


class _StackBuilder:
    """Appends to a C++ stack what `Block.forward` computes. The hidden state changes in place."""

    def __init__(self, weights: Weights) -> None:
        self._config = config = weights.checkpoint.config.decoder
        self.stack = native.kernels().Stack(config.input_size)
        self._x = self.stack.input[: config.hidden_size]
        self._kv_of_layer: dict[int, Columns] = {}
        for layer in range(config.num_layers):
            self._block(layer, weights.under(config.layer_prefix(layer)))
        self.stack.output(self._x)

    def _block(self, layer: int, weights: Weights) -> None:
        config, spec = self._config, self._config.blocks[layer]
        mixer, mlp, own = spec.mixer, spec.mlp, weights.under(spec.mixer.prefix)
        assert isinstance(mlp, MlpSpec)
        inputs = mixer.qkv if isinstance(mixer, AttentionSpec) else mixer.inputs
        projected = self._read(weights, [mixer.prefix + name for name in inputs], spec.mixer_norm)
        if isinstance(mixer, AttentionSpec):
            mixed, out = self._attend(layer, mixer, own, projected), "o_proj"
        else:
            mixed, out = self._recur(mixer, own, projected), "out_proj"
        if layer == config.num_layers - 1:
            self.stack.drop_unwanted()
        self._write(weights, mixer.prefix + out, mixed, spec.mixer_post_norm)

        gate_up = [f"{mlp.prefix}{name}_proj" for name in ("gate", "up")]
        glu = ACTIVATIONS[mlp.activation]._replace(is_gated=True)
        inner = self._read(weights, gate_up, spec.mlp_norm, glu)
        self._write(weights, f"{mlp.prefix}down_proj", inner, spec.mlp_post_norm)

        own_inputs = self.stack.input[config.hidden_size :]
        if embedding := config.per_layer_embedding:
            gate = weights.native_linear(
                ["per_layer_input_gate"], then=ACTIVATIONS[embedding.activation]
            )
            gated = self.stack.product(gate.kernel, self._x)[: embedding.size]
            self.stack.multiply(gated, own_inputs[layer * embedding.size :])
            self._write(weights, "per_layer_projection", gated, "post_per_layer_input_norm")
        elif layer < config.deepstack_layers:
            self.stack.add(self._x, own_inputs[layer * config.hidden_size :])
        if spec.output_scale:
            self.stack.scale(self._x, weights[spec.output_scale].item())

    def _attend(self, layer: int, spec: AttentionSpec, weights: Weights, qkv: Columns) -> Columns:
        config, size = self._config, spec.head_size
        query_stride, kv_width = size * (1 + spec.has_output_gate), spec.num_kv_heads * size
        queries, kv = qkv[: spec.num_heads * query_stride], qkv[spec.num_heads * query_stride :]
        if spec.normalises_qk:
            self._normalise(queries, weights, "q_norm", query_stride)
        if spec.kv_layer is None:
            self._kv_of_layer[layer] = kv
            if spec.normalises_qk:
                self._normalise(kv[:kv_width], weights, "k_norm", size)
            if spec.normalises_values:
                self.stack.normalise(kv[kv_width : 2 * kv_width], [1] * size, config.norm_eps, size)
        source = layer if spec.kv_layer is None else spec.kv_layer
        return self.stack.attend(
            queries,
            self._kv_of_layer[source],
            spec.num_heads,
            *spec.kv_shape,
            spec.scale,
            is_gated=spec.has_output_gate,
            has_own_kv=source == layer,
            mask=config.masks.index(spec.mask),
            rope=config.ropes.index(spec.rope),
            kv_layer=list(config.kv_layers).index(source),
        )

    def _recur(self, spec: DeltaNetSpec, weights: Weights, projected: Columns) -> Columns:
        *tensors, eps, num_key_heads = delta_net_weights(spec, weights, self._config.norm_eps)
        arrays = map(np.asarray, tensors)
        return self.stack.recur(projected, *arrays, eps, num_key_heads, spec.key_size)

    def _read(
        self, weights: Weights, names: Sequence[str], norm: str, then: Activation = IDENTITY
    ) -> Columns:
        """Projections of the normalised hidden state."""
        eps, offset = self._config.norm_eps, self._config.norm_offset
        linear = weights.native_linear(names, (Norm.RMS, norm, eps), then, offset)
        return self.stack.product(linear.kernel, self._x)

    def _write(self, weights: Weights, name: str, x: Columns, post_norm: str | None) -> None:
        """Adds a projection of `x` to the hidden state."""
        kernel, size = weights.native_linear([name]).kernel, self._config.hidden_size
        if post_norm is None:
            self.stack.add_product(kernel, x, self._x)
            return
        projected = self.stack.product(kernel, x)[:size]
        self._normalise(projected, weights, post_norm, size)
        self.stack.add(self._x, projected)

    def _normalise(self, x: Columns, weights: Weights, name: str, stride: int) -> None:
        gains = weights[f"{name}.weight"] + self._config.norm_offset
        self.stack.normalise(x, gains.tolist(), self._config.norm_eps, stride)


class NativeDecoderLayers(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self._config = config = weights.checkpoint.config.decoder
        # First, while little else is in memory: packing maps all of the largest matrix.
        norm = Norm.RMS, config.norm_name, config.norm_eps
        head = [config.head_name(weights)]
        self._head = weights.native_linear(head, norm, norm_offset=config.norm_offset)
        self._inputs, self._rotary = LayerInputs(config, weights), Rotary(config.ropes)
        self._stack = _StackBuilder(weights).stack

    def run(
        self, step: Step, groups: list[Group], banks: list[Tensor], states: Sequence[Tensor] | None
    ) -> Tensor:
        config, x = self._config, step.embeddings
        if config.per_layer_embedding:
            x, own_inputs = self._inputs.forward(x)
            x = torch.cat([x, *(own for own in own_inputs if own is not None)], dim=1)
        turns, kinds = self._rotary(torch.from_numpy(step.positions)), range(len(config.masks))
        (hidden,) = self._stack(
            x.numpy(),
            step.logit_rows,
            [[(g.rows, g.slots, g.masks[i], g.depths) for g in groups] for i in kinds],
            [(cos.numpy(), sin.numpy()) for cos, sin in turns],
            torch.get_num_threads(),
            kv=([bank.numpy() for bank in banks], step.new_slots),
            states=(step.chunks, *(pool.numpy() for pool in states)) if states else None,
        )
        logits, cap = self._head(torch.from_numpy(hidden)), config.logit_cap
        return cap * torch.tanh(logits / cap) if cap else logits

    def forward(self, embeddings: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        """`Decoder`'s contract, for unpadded groups: only to be checked against it."""
        positions, queries, _, slots, masks, logit_rows = (x.numpy() for x in inputs[:6])
        caches, size = inputs[6:], len(inputs[6])
        new_slots = np.arange(size, size + len(embeddings), dtype=np.int32)
        banks = list(map(torch.empty, kv_bank_shapes(self._config, size + len(embeddings))))
        for layer, cached in zip(layers := kv_layers_of(banks), caches, strict=False):
            layer[:size] = cached
        chunks, *states = caches[len(layers) :] or [torch.empty(0, 4)]
        lengths, uses = chunks[:, 1].tolist(), chunks[:, 2:].tolist()
        step = Step(embeddings, positions, (), lengths, new_slots, logit_rows, states=uses)
        groups = list(map(Group, queries, slots, masks.swapaxes(0, 1)))
        return self.run(step, groups, banks, states), *(bank[:, size:] for bank in banks)
