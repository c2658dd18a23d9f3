"""The native backend's decoder engine.

It is batch-invariant: no bit of a token's logits depends on the rest of its step, on its chunk or
on the threads. A product rounds each row by itself, and `csrc/cpu/attention.h` sums in one order.
"""

from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor, nn

from magus_engines.backends import load_graph
from magus_engines.layers.decoder import Decoder
from magus_engines.layers.decoder_spec import decoder_spec
from magus_engines.layers.graph_spec import GraphSpec
from magus_engines.layers.native_decoder import NativeDecoderLayers
from magus_engines.layers.step import Step
from magus_engines.layers.weight_loader import Weights
from magus_engines.runners.base import DecoderEngine
from magus_engines.runners.grouping import Grouper
from magus_engines.storage.cache import EngineCache


def _module(weights: Weights) -> nn.Module:
    """On torch, it is what a build is checked against."""
    return (NativeDecoderLayers if weights.placement.backend == "native" else Decoder)(weights)


def native_decoder_spec(weights: Weights) -> GraphSpec:
    """Its kernels take any size of pool and of step."""
    spec = decoder_spec(weights, pool_tokens=1, step_tokens=1)
    return replace(spec, module=_module, calibrates_on_probe=True)


class NativeDecoder(DecoderEngine):
    def __init__(
        self,
        weights: Weights,
        pool_tokens: int,
        num_states: int,
        cache: EngineCache,
        resources: ExitStack,
    ) -> None:
        layers = load_graph(native_decoder_spec(weights), cache, resources)
        assert isinstance(layers, NativeDecoderLayers)
        super().__init__(weights, pool_tokens, num_states)
        # The same shape, with a head's slots adjacent: a lone branch then reads them as a stream.
        self.kv_banks = [
            bank.view(bank.transpose(1, 2).shape).transpose(1, 2) for bank in self.kv_banks
        ]
        self._layers, self._grouper = layers, Grouper(pool_tokens, self.config.masks)

    @torch.inference_mode()
    def run(self, step: Step) -> Tensor:
        return self._layers.run(step, self._grouper.groups(step), self.kv_banks, self.states)
