"""The native backend: weights packed once into the engine cache, and mapped from there."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from magus_engines.backends.building import load_engine, probe
from magus_engines.layers.graph_spec import Graph, GraphSpec
from magus_engines.layers.weight_loader import Weights
from magus_engines.storage.cache import EngineCache, file_digest
from magus_kernels import native

_PACKED_FILE = "packed.pt"  # unlike safetensors, it aligns each tensor to a cache line


def load_native(spec: GraphSpec, cache: EngineCache, resources: ExitStack) -> Graph:
    weights = spec.weights
    assert isinstance(weights, Weights)

    def pack_and_probe(spec: GraphSpec, folder: Path) -> list[Tensor]:
        fresh = replace(weights, packed={})
        spec.module(fresh)
        with (folder / _PACKED_FILE).open("wb") as file:  # so that a full disk is an OSError
            torch.save(fresh.packed, file)
        del fresh
        on_torch = replace(weights, placement=replace(weights.placement, backend="torch"))
        return probe(spec, spec.module(on_torch))

    def load(folder: Path) -> Graph:
        packed = torch.load(folder / _PACKED_FILE, mmap=True, weights_only=True)
        return spec.module(replace(weights, packed=packed))

    layout = file_digest(Path(native.__file__))
    return load_engine(spec, cache, resources, load, conversion_key=layout, write=pack_and_probe)
