"""The native backend: weights packed once into the engine cache, and mapped from there."""

import ctypes
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from magus_engines.backends.building import load_engine, probe
from magus_engines.layers.graph_spec import Graph, GraphSpec
from magus_engines.layers.linear import Int8Linear, Linear, QuantizedLinear
from magus_engines.layers.weight_loader import Weights
from magus_engines.storage.cache import EngineCache, file_digest
from magus_kernels import native

_PACKED_FILE = "packed.pt"  # unlike safetensors, it aligns each tensor to a cache line
_PRODUCT_ERROR = 0.015  # relative, against torch's product of 8-bit weights


def load_native(spec: GraphSpec, cache: EngineCache, resources: ExitStack) -> Graph:
    weights = spec.weights
    assert isinstance(weights, Weights)
    on_torch = replace(weights, placement=replace(weights.placement, backend="torch"))

    def pack_and_probe(spec: GraphSpec, folder: Path) -> list[Tensor]:
        # The check then flatters the weights' rounding. It is there to find a miswired graph.
        samples: dict[str, list[Tensor]] | None = {} if spec.calibrates_on_probe else None
        reference = probe(spec, spec.module(replace(on_torch, samples=samples)))
        fresh = replace(weights, packed={}, samples=samples)
        spec.module(fresh)
        with (folder / _PACKED_FILE).open("wb") as file:  # so that a full disk is an OSError
            torch.save(fresh.packed, file)
        return reference

    def noisy_probe() -> list[Tensor]:
        module, generator = spec.module(on_torch), torch.Generator().manual_seed(0)

        def add_noise(_layer: object, _inputs: object, y: Tensor) -> Tensor:
            return y * torch.empty_like(y).normal_(1, _PRODUCT_ERROR, generator=generator)

        for layer in module.modules():
            if isinstance(layer, Linear | Int8Linear | QuantizedLinear):
                layer.register_forward_hook(add_noise)
        return probe(spec, module)

    def load(folder: Path) -> Graph:
        packed = torch.load(folder / _PACKED_FILE, mmap=True, weights_only=True)
        return spec.module(replace(weights, packed=packed))

    layout = file_digest(Path(native.__file__))
    graph = load_engine(
        spec,
        cache,
        resources,
        load,
        conversion_key=(layout, spec.calibrates_on_probe),
        write=pack_and_probe,
        noisy_probe=noisy_probe,
    )
    ctypes.CDLL(None).malloc_trim(0)  # a build leaves hundreds of megabytes free within the heap
    return graph
