"""Backends turn a `GraphSpec` into a `Graph`. Each is imported only when it is used."""

from contextlib import ExitStack
from importlib import import_module

from magus_engines.errors import ModelError, first_line
from magus_engines.layers.graph_spec import Graph, GraphSpec
from magus_engines.placement import INSTALL_TENSORRT, tensorrt_module_name
from magus_engines.storage.cache import EngineCache


def load_graph(spec: GraphSpec, cache: EngineCache, resources: ExitStack) -> Graph:
    """The graph on the backend of its placement. It is valid until `resources` closes."""
    backend = spec.weights.placement.backend
    if backend == "torch":
        return spec.module(spec.weights)
    if backend == "native":
        from magus_engines.backends.native import load_native

        return load_native(spec, cache, resources)
    if backend == "onnx":
        from magus_engines.backends.onnx import load_onnx

        return load_onnx(spec, cache, resources)

    from magus_engines.backends.tensorrt import load_tensorrt

    try:
        trt = import_module(tensorrt_module_name() or "tensorrt")
    except ImportError as error:  # the bindings without their libraries
        raise ModelError(
            f"cannot import TensorRT ({first_line(error)}); {INSTALL_TENSORRT}"
        ) from error
    return load_tensorrt(trt, spec, cache, resources)
