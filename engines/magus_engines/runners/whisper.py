"""Whisper's encoder and decoder: Transformers' module as it is, or packed for the native backend.

A runner keeps nothing between calls. `encode` turns a spectrogram into what the decoder attends
to, and `decoder` starts a text over some of that.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from magus_engines.layers.native import EncoderStack, NativeLinear
from magus_kernels import native
from magus_kernels.native import ACTIVATIONS, IDENTITY, Activation, Norm

Extend = Callable[[list[int]], Tensor]  # appends tokens, and gives the next logits, on the host

_OWN_TOKENS, _ENCODER_STATES = range(2)  # the decoder's kinds of mask


class TorchWhisper:
    def __init__(self, module: Any) -> None:
        self.config, self.generation_config = module.config, module.generation_config
        self._module = module

    def encode(self, features: Tensor) -> Tensor:
        """(bins, frames) to (1, states, hidden)."""
        return self._module.get_encoder()(features[None].to(self._module.device))[0]

    def decoder(self, encoded: Tensor, states: slice = slice(None)) -> Extend:
        decoder, cache = self._module.get_decoder(), None

        def extend(tokens: list[int]) -> Tensor:
            nonlocal cache
            ids = torch.tensor([tokens], device=encoded.device)
            hidden, cache = decoder(ids, None, encoded[:, states], cache, use_cache=True)[:2]
            return self._module.proj_out(hidden[0, -1]).cpu()

        return extend


class NativeWhisper:
    """W8A8. Of the module, it keeps only the convolutions and the embeddings."""

    def __init__(self, module: Any) -> None:
        self.config, self.generation_config = config, _ = module.config, module.generation_config
        if (activation := ACTIVATIONS.get(config.activation_function)) is None:
            raise ValueError(f"the native backend lacks {config.activation_function}; use torch")
        encoder, decoder = module.get_encoder(), module.get_decoder()
        self._convolutions = encoder.conv1, encoder.conv2
        self._state_positions = encoder.embed_positions.weight
        self._embeddings = decoder.embed_tokens.weight
        self._token_positions = decoder.embed_positions.weight
        blocks = [_block(layer, activation) for layer in encoder.layers]
        self._encoder = EncoderStack(blocks, config.encoder_attention_heads)
        self._cross_kv = [
            _packed([layer.encoder_attn.k_proj, layer.encoder_attn.v_proj], encoder.layer_norm)
            for layer in decoder.layers
        ]
        self._decoder = _decoder_stack(decoder.layers, config, activation)
        self._head = _packed([module.proj_out], decoder.layer_norm)

    def encode(self, features: Tensor) -> Tensor:
        """To the decoder's KV pool: a slot for each state, and then an empty one for each token."""
        config, x = self.config, features
        for convolution in self._convolutions:
            x = F.gelu(convolution(x))
        (states,) = self._encoder((x.T + self._state_positions).contiguous()[None])
        num_states, num_heads = config.max_source_positions, config.decoder_attention_heads
        num_slots = num_states + config.max_target_positions
        shape = config.decoder_layers, 2, num_heads, num_slots, config.d_model // num_heads
        # numpy asks for huge pages. With a head's slots adjacent, a step reads them as a stream.
        pool = torch.from_numpy(np.empty(shape, np.float32)).transpose(2, 3)
        for layer, project in zip(pool, self._cross_kv, strict=True):
            kv = project(states[0]).unflatten(1, (2, num_heads, -1))
            layer[:, :num_states] = kv.transpose(0, 1)
        return pool.flatten(0, 1)

    def decoder(self, encoded: Tensor, states: slice = slice(None)) -> Extend:
        """It takes over the tokens' slots from any earlier decoder of `encoded`."""
        pool, length = encoded.numpy(), 0
        slots = np.arange(pool.shape[1], dtype=np.int32)
        state_slots, token_slots = np.split(slots, [self.config.max_source_positions])
        state_slots = state_slots[states]

        def extend(tokens: list[int]) -> Tensor:
            nonlocal length
            start, length = length, length + len(tokens)
            x = self._embeddings[tokens] + self._token_positions[start:length]
            rows = slots[: len(tokens)]
            causal = np.tri(len(rows), length, start, dtype=np.bool_)
            only_states = np.ones((len(rows), len(state_slots) + len(rows)), np.bool_)
            only_states[:, len(state_slots) :] = False
            groups = (rows, token_slots[:start], causal), (rows, state_slots, only_states)
            (hidden,) = self._decoder(
                x.numpy(),
                rows[-1:],
                [[(*group, None)] for group in groups],
                [],
                torch.get_num_threads(),
                kv=([pool], token_slots[start:length]),
            )
            return self._head(torch.from_numpy(hidden))[0]

        return extend


def _decoder_stack(layers: Sequence[Any], config: Any, activation: Activation) -> Any:
    stack, size = native.kernels().Stack(config.d_model), layers[0].self_attn.head_dim
    heads = config.decoder_attention_heads, config.decoder_attention_heads, size, size**-0.5
    x = stack.input
    for index, layer in enumerate(layers):
        qkv, out, up, down = _block(layer, activation)
        projected = stack.product(qkv.kernel, x)
        kv = projected[config.d_model :]
        attended = stack.attend(projected, kv, *heads, mask=_OWN_TOKENS, kv_layer=index)
        stack.add_product(out.kernel, attended, x)

        cross = layer.encoder_attn
        queries = stack.product(_packed([cross.q_proj], layer.encoder_attn_layer_norm).kernel, x)
        # The mask hides `kv`, the step's own keys, and leaves the pool's.
        attended = stack.attend(
            queries, kv, *heads, has_own_kv=False, mask=_ENCODER_STATES, kv_layer=index
        )
        stack.add_product(_packed([cross.out_proj]).kernel, attended, x)
        stack.add_product(down.kernel, stack.product(up.kernel, x), x)
    stack.output(x)
    return stack


def _block(layer: Any, activation: Activation) -> list[NativeLinear]:
    """Self-attention's QKV and output, up and down."""
    attention = layer.self_attn
    return [
        _packed([attention.q_proj, attention.k_proj, attention.v_proj], layer.self_attn_layer_norm),
        _packed([attention.out_proj]),
        _packed([layer.fc1], layer.final_layer_norm, activation),
        _packed([layer.fc2]),
    ]


def _packed(
    linears: Sequence[nn.Linear], norm: nn.LayerNorm | None = None, then: Activation = IDENTITY
) -> NativeLinear:
    """Projections of one input as one product, with the norm's weights folded in."""
    weight = torch.cat([each.weight for each in linears]) if linears[1:] else linears[0].weight
    biases = (torch.zeros(len(each.weight)) if each.bias is None else each.bias for each in linears)
    bias, (num_outputs, num_inputs) = torch.cat([*biases]), weight.shape
    kind, gains, eps = Norm.NONE, torch.ones(num_inputs), 0.0
    if norm:
        kind, gains, eps, bias = Norm.LAYER, norm.weight, norm.eps, bias + weight @ norm.bias
    arrays = [tensor.numpy() for tensor in native.pack(weight, bias, gains)]
    kernel = native.kernels().Linear(*arrays, num_inputs, kind, eps, then)
    return NativeLinear(kernel, num_inputs, num_outputs)


WhisperRunner = TorchWhisper | NativeWhisper
