"""From an exported graph to a TensorRT engine.

`trt` is the module of TensorRT 10 (from 10.15), 11 or TensorRT-RTX. Networks are strongly typed, so
that the precision is the export's on all three.
"""

import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import onnx

from magus_engines.errors import MagusError, first_line
from magus_engines.layers.graph_spec import GraphSpec
from magus_engines.storage.files import write_whole


class Log:
    """TensorRT's calls fail by returning False or None, and say why only here."""

    def __init__(self, trt: ModuleType) -> None:
        self.errors: deque[str] = deque(maxlen=256)
        self.dropped_inputs: list[str] = []

        def log(_: object, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.ERROR):
                self.errors.append(message)
            elif message.lower().startswith("unused input"):
                self.dropped_inputs.append(message)

        self.logger = type("Logger", (trt.ILogger,), {"log": log})()

    def clear(self) -> None:
        self.errors.clear()
        self.dropped_inputs.clear()

    def cause(self) -> str:
        """The first error since the last failure; those after it are its consequences."""
        cause = first_line(self.errors[0]) if self.errors else "it gave no reason"
        self.clear()
        return cause


@cache
def log_of(trt: ModuleType) -> Log:
    """TensorRT keeps the first logger that it is given for the life of the process."""
    return Log(trt)


def build_engine(
    trt: ModuleType, spec: GraphSpec, graph_path: Path, engine_path: Path, timings_path: Path
) -> None:
    """`timings_path` keeps the builder's measurements of kernels for later builds."""
    log = log_of(trt)

    def failure(cause: str, remedy: str) -> MagusError:
        return MagusError(
            f"TensorRT {trt.__version__} cannot build the {spec.name} engine ({cause}); "
            f"{remedy}use the torch backend"
        )

    builder = trt.Builder(log.logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log.logger)
    log.clear()
    if not parser.parse_from_file(str(_with_decomposable_attention(graph_path))):
        cause = parser.get_error(0).desc() if parser.num_errors else log.cause()
        raise failure(first_line(cause), "use TensorRT 10.15 or later, or ")

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # fp32 means fp32
    if spec.weights.placement.device.type == "cuda" and hasattr(trt, "ComputeCapability"):
        # TensorRT-RTX would build for a list of GPUs, which this one may not be on.
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)
    for sizes in spec.profiles:
        profile = builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            names = spec.dynamic_axes[tensor.name]
            axes = [sizes[names[i]] if i in names else (n,) * 3 for i, n in enumerate(tensor.shape)]
            profile.set_shape(tensor.name, *zip(*axes, strict=True))
        config.add_optimization_profile(profile)

    log.clear()
    with _timing_cache(config, timings_path):
        engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise failure(log.cause(), "lower runtime.step_tokens or runtime.kv_pool_tokens, or ")
    if log.dropped_inputs:  # the only sign that a part of the graph was ignored
        raise failure(first_line(log.dropped_inputs[0]), "")
    engine_path.write_bytes(engine)


@contextmanager
def _timing_cache(config: Any, path: Path) -> Iterator[None]:
    # TensorRT-RTX times no kernels, and warns of each call.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        timings = config.create_timing_cache(path.read_bytes() if path.exists() else b"")
        if timings is None:  # the file is damaged
            timings = config.create_timing_cache(b"")
        config.set_timing_cache(timings, False)
        yield
        write_whole(path, bytes(timings.serialize()))


def _with_decomposable_attention(graph_path: Path) -> Path:
    """A copy that shares the weights' file, and may use plain kernels where no fused one fits."""
    model = onnx.load(graph_path, load_external_data=False)
    for node in model.graph.node:
        if node.op_type == "Attention":
            node.attribute.append(onnx.helper.make_attribute("TRT_decomposable", 1))
    copy_path = graph_path.with_suffix(".tensorrt.onnx")
    copy_path.write_bytes(model.SerializeToString())
    return copy_path
