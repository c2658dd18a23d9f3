"""The tensorrt backend: an engine built once into the engine cache, and run on torch's tensors."""

import mmap
import platform
from contextlib import ExitStack, suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from magus_engines.backends import tensorrt_build
from magus_engines.backends.building import GRAPH_FILE, load_engine
from magus_engines.backends.stream import EngineStream
from magus_engines.errors import MagusError, ModelError
from magus_engines.layers.graph_spec import ALIGNMENT_BYTES, Graph, GraphSpec
from magus_engines.placement import tensorrt_module_name
from magus_engines.storage.cache import EngineCache, digest_of, file_digest

_ENGINE_FILE = "graph.engine"


class TensorRtGraph:
    def __init__(self, trt: ModuleType, spec: GraphSpec, path: Path, stream: EngineStream) -> None:
        self._spec, self._stream, self._profiles = spec, stream, spec.profiles
        self._log = log = tensorrt_build.log_of(trt)
        with stream.in_order(), path.open("rb") as file:
            log.clear()
            runtime = trt.Runtime(log.logger)
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as serialized:
                engine = runtime.deserialize_cuda_engine(serialized)
            self._require(engine is not None, "load")
            # One for each profile, because switching is slow. Their memory is ours to give.
            self._contexts = []
            for index in range(len(self._profiles)):
                strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
                context = engine.create_execution_context(strategy)
                self._require(context is not None, "load")
                context.set_optimization_profile_async(index, stream.handle)
                self._contexts.append(context)

        names = map(engine.get_tensor_name, range(engine.num_io_tensors))
        self._input_names = [name for name in names if name not in spec.outputs]
        dtypes = {
            trt.DataType.FLOAT: torch.float32,
            trt.DataType.HALF: torch.float16,
            trt.DataType.BF16: torch.bfloat16,
        }
        self._output_dtypes = {name: dtypes[engine.get_tensor_dtype(name)] for name in spec.outputs}

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        tensors = dict(zip(self._input_names, map(_addressable, inputs), strict=True))
        context, device = self._context_for(tensors), self._stream.device
        with self._stream.in_order():
            for name, x in tensors.items():
                self._require(context.set_input_shape(name, tuple(x.shape)), "run")
            for name, dtype in self._output_dtypes.items():
                shape = tuple(context.get_tensor_shape(name))
                tensors[name] = torch.empty(shape, dtype=dtype, device=device)
            for name, x in tensors.items():
                self._require(context.set_tensor_address(name, x.data_ptr()), "run")
            # For these shapes and this call, not the profile's greatest: torch reuses it after.
            size_bytes = context.update_device_memory_size_for_shapes()
            activations = torch.empty(size_bytes, dtype=torch.uint8, device=device)
            context.set_device_memory(activations.data_ptr(), size_bytes)
            self._require(context.execute_async_v3(self._stream.handle), "run")
        return [tensors[name] for name in self._spec.outputs]

    def _context_for(self, inputs: dict[str, Tensor]) -> Any:
        sizes = {
            axis_name: x.shape[axis]
            for name, x in inputs.items()
            for axis, axis_name in self._spec.dynamic_axes[name].items()
        }
        for profile, context in zip(self._profiles, self._contexts, strict=True):
            if all(profile[name][0] <= size <= profile[name][2] for name, size in sizes.items()):
                return context
        given = ", ".join(f"{name} = {size:,}" for name, size in sizes.items())
        raise MagusError(
            f"the {self._spec.name} engine was not built for {given}; use the torch backend"
        )

    def _require(self, succeeded: bool, action: str) -> None:
        if not succeeded:
            raise MagusError(
                f"TensorRT cannot {action} the {self._spec.name} engine: {self._log.cause()}"
            )


def _addressable(x: Tensor) -> Tensor:
    """Itself, unless it is a view that TensorRT cannot read."""
    if x.is_contiguous() and x.storage_offset() * x.itemsize % ALIGNMENT_BYTES == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def load_tensorrt(
    trt: ModuleType, spec: GraphSpec, cache: EngineCache, resources: ExitStack
) -> Graph:
    if obstacle := _unsupported_by(trt, spec.weights.placement.device):
        raise ModelError(f"{obstacle}, or use the torch backend")
    stream = EngineStream(spec.weights.placement.device)
    target = _target(trt, stream.device)

    def convert(folder: Path) -> None:
        timings_path = cache.root / f"{digest_of(target)}.timings"
        with stream.in_order():
            tensorrt_build.build_engine(
                trt, spec, folder / GRAPH_FILE, folder / _ENGINE_FILE, timings_path
            )
        for path in folder.glob("*.onnx*"):  # the engine has its own copy of the weights
            path.unlink()

    return load_engine(
        spec,
        cache,
        resources,
        lambda folder: TensorRtGraph(trt, spec, folder / _ENGINE_FILE, stream),
        convert,
        [target, spec.profiles, file_digest(Path(tensorrt_build.__file__))],
    )


def unsupported_gpu(device: torch.device) -> str | None:
    """Why the installed TensorRT cannot run on this GPU, if that is known without a build."""
    if name := tensorrt_module_name():
        with suppress(ImportError):  # which `load_graph` explains
            return _unsupported_by(import_module(name), device)
    return None


def _unsupported_by(trt: ModuleType, device: torch.device) -> str | None:
    """TensorRT-RTX names the GPUs that it can build for. The H100 and Jetsons are not there."""
    if device.type != "cuda" or not hasattr(trt, "ComputeCapability"):
        return None
    major, minor = torch.cuda.get_device_capability(device)
    if hasattr(trt.ComputeCapability, f"SM{major}{minor}"):
        return None
    return (
        f"TensorRT-RTX {trt.__version__} has no SM {major}.{minor}, which {device} is; "
        "run `pip install tensorrt-cu13`"
    )


def _target(trt: ModuleType, device: torch.device) -> list[object]:
    """What an engine and its timings are tied to."""
    software = [trt.__name__, trt.__version__, platform.system(), platform.machine()]
    if device.type != "cuda":
        return [software]
    gpu = torch.cuda.get_device_properties(device)
    return [software, torch.version.cuda, gpu.name, gpu.major, gpu.minor]
