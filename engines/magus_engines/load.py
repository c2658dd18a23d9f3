"""Choosing what runs the decoder."""

from contextlib import ExitStack

from magus_engines.backends import load_graph
from magus_engines.cache import EngineCache
from magus_engines.decoder import DecoderEngine
from magus_engines.graph_decoder import GraphDecoder
from magus_engines.graphs.decoder import decoder_spec
from magus_engines.graphs.layers import Weights
from magus_engines.graphs.spec import GraphSpec
from magus_engines.graphs.towers import tower_specs
from magus_engines.native_decoder import NativeDecoder, native_decoder_spec
from magus_engines.placement import Placement
from magus_kernels.dispatch import uses_triton


def model_specs(
    weights: Weights, image_tokens: int, pool_tokens: int, step_tokens: int
) -> list[GraphSpec]:
    """Of all the engines that a model is loaded with."""
    if weights.placement.backend == "native":
        decoder = native_decoder_spec(weights)
    else:
        decoder = decoder_spec(weights, pool_tokens, step_tokens)
    return [decoder, *tower_specs(weights, image_tokens)]


def can_fuse(placement: Placement) -> bool:
    return placement.backend == "torch" and uses_triton(placement.device)


def load_decoder(
    weights: Weights,
    pool_tokens: int,
    step_tokens: int,
    cache: EngineCache,
    resources: ExitStack,
    *,
    fused_decoder: bool = True,
    cuda_graphs: bool = True,
) -> DecoderEngine:
    """Valid until `resources` closes. No step may have more than `step_tokens` tokens."""
    if fused_decoder and can_fuse(weights.placement):
        from magus_engines.fused.engine import FusedDecoder  # its imports take seconds

        return FusedDecoder(weights, pool_tokens, step_tokens, cuda_graphs)
    if weights.placement.backend == "native":
        return NativeDecoder(weights, pool_tokens, cache, resources)
    spec = decoder_spec(weights, pool_tokens, step_tokens)
    return GraphDecoder(load_graph(spec, cache, resources), weights, pool_tokens)
