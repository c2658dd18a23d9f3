"""The onnx backend: a graph exported once into the engine cache and run by onnxruntime."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import torch
from onnx import TensorProto
from torch import Tensor

from magus_engines.backends.building import GRAPH_FILE, load_engine
from magus_engines.backends.stream import EngineStream
from magus_engines.errors import ModelError
from magus_engines.layers.graph_spec import Graph, GraphSpec
from magus_engines.placement import INSTALL_ONNX_GPU
from magus_engines.storage.cache import EngineCache

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, at import
import onnxruntime

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_ELEMENT_TYPES = {
    torch.bool: TensorProto.BOOL,
    torch.int32: TensorProto.INT32,
    torch.int64: TensorProto.INT64,
    torch.float16: TensorProto.FLOAT16,
    torch.float32: TensorProto.FLOAT,
}


def _session_options(num_threads: int | None = None) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = num_threads or torch.get_num_threads()  # one for both backends
    options.enable_mem_pattern = False  # it plans per input shape, and ours never repeat
    options.log_severity_level = 4  # errors arrive as exceptions
    # Each session has its own threads, which must not spin while another engine works.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


class OnnxGraph:
    """On the CPU, where feeding arrays takes fewer calls than binding them."""

    def __init__(self, path: Path, num_threads: int | None = None) -> None:
        self._session = onnxruntime.InferenceSession(path, _session_options(num_threads), [_CPU])
        self._input_names = [value.name for value in self._session.get_inputs()]

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        # Views, not copies: the size of the KV pool costs nothing here.
        feed = {name: x.numpy() for name, x in zip(self._input_names, inputs, strict=True)}
        return [torch.from_numpy(output) for output in self._session.run(None, feed)]


class RowPerCoreGraph:
    """Cores that share a small product mostly wait for each other. Here each has its own row."""

    def __init__(self, path: Path) -> None:
        self._graph = OnnxGraph(path, num_threads=1)
        self._cores = ThreadPoolExecutor(torch.get_num_threads())

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        rows = self._cores.map(self._graph, *(x.split(1) for x in inputs))
        return [torch.cat(output) for output in zip(*rows, strict=True)]


class BoundOnnxGraph:
    """Reads torch's tensors where they lie, and leaves its outputs on their device."""

    def __init__(self, path: Path, device: torch.device) -> None:
        self._stream = stream = EngineStream(device)
        self._device = stream.device.type, stream.device.index or 0
        cuda_options = {
            "device_id": str(stream.device.index),
            "user_compute_stream": str(stream.handle),
            "use_tf32": "0",  # fp32 means fp32
            "arena_extend_strategy": "kSameAsRequested",  # or it doubles, at torch's expense
            "cudnn_conv_algo_search": "HEURISTIC",  # or each new shape is benchmarked
        }
        provider, options = (_CUDA, cuda_options) if device.type == "cuda" else (_CPU, {})
        with stream.in_order():
            self._session = onnxruntime.InferenceSession(
                path, _session_options(), [provider], [options]
            )
        if provider not in self._session.get_providers():  # it takes the CPU without an error
            raise ModelError(
                f"onnxruntime could not start its CUDA provider on {device}; {INSTALL_ONNX_GPU}, "
                "or use the torch backend"
            )
        self._input_names = [value.name for value in self._session.get_inputs()]
        self._output_names = [value.name for value in self._session.get_outputs()]
        self._run_options = onnxruntime.RunOptions()
        self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        inputs = tuple(x.contiguous() for x in inputs)
        binding = self._session.io_binding()
        with self._stream.in_order():
            for name, x in zip(self._input_names, inputs, strict=True):
                element_type = _ELEMENT_TYPES[x.dtype]
                binding.bind_input(name, *self._device, element_type, list(x.shape), x.data_ptr())
            for name in self._output_names:
                binding.bind_output(name, *self._device)
            self._session.run_with_iobinding(binding, self._run_options)
        return [torch.from_dlpack(value.__dlpack__()) for value in binding.get_outputs()]


def load_onnx(spec: GraphSpec, cache: EngineCache, resources: ExitStack) -> Graph:
    device = spec.weights.placement.device

    def load(folder: Path) -> Graph:
        path = folder / GRAPH_FILE
        if device.type != "cpu":
            return BoundOnnxGraph(path, device)
        return RowPerCoreGraph(path) if spec.row_per_core else OnnxGraph(path)

    return load_engine(spec, cache, resources, load)
