"""A stand-in for TensorRT that computes with onnxruntime, on the CPU.

It has only what magus uses, and `mismatches` checks that against real bindings. Like TensorRT it
knows tensors by their addresses alone, and fails by returning False or None and logging why.
"""

import ctypes
import enum
import inspect
import math
import pickle
import re

import numpy as np
import onnx
import onnxruntime

__version__ = "0.0.0.0"

NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", "STRONGLY_TYPED")
BuilderFlag = enum.Enum("BuilderFlag", "TF32")
ExecutionContextAllocationStrategy = enum.Enum("ExecutionContextAllocationStrategy", "USER_MANAGED")
DataType = enum.IntEnum(
    "DataType",
    {
        "FLOAT": onnx.TensorProto.FLOAT,
        "HALF": onnx.TensorProto.FLOAT16,
        "BF16": onnx.TensorProto.BFLOAT16,
    },
)


class ILogger:
    ERROR, WARNING = 1, 2


class ITensor:
    def __init__(self, value):
        self._value = value

    @property
    def name(self):
        return self._value.name

    @property
    def shape(self):
        return [axis.dim_value or -1 for axis in self._value.type.tensor_type.shape.dim]


class INetworkDefinition:
    @property
    def num_inputs(self):
        return len(self._model.graph.input)

    def get_input(self, index):
        return ITensor(self._model.graph.input[index])


class OnnxParser:
    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, model):
        assert isinstance(model, str)
        self._network._model = onnx.load(model)
        for node in self._network._model.graph.node:
            if node.op_type == "Attention":  # onnxruntime rejects what TensorRT needs
                assert node.attribute.pop().name == "TRT_decomposable"
        return True


class IOptimizationProfile:
    def __init__(self):
        self._bounds = {}

    def set_shape(self, input, min, opt, max):
        assert all(0 <= a <= b <= c for a, b, c in zip(min, opt, max, strict=True))
        self._bounds[input] = min, max


class ITimingCache:
    """Holds a mark for each build that it has served."""

    def __init__(self, marks):
        self._marks = marks

    def serialize(self):
        return self._marks


class IBuilderConfig:
    def __init__(self):
        self._profiles = []

    def clear_flag(self, flag):
        assert flag in BuilderFlag

    def add_optimization_profile(self, profile):
        self._profiles.append(profile._bounds)
        return len(self._profiles) - 1

    def create_timing_cache(self, serialized_timing_cache):
        return ITimingCache(serialized_timing_cache)

    def set_timing_cache(self, cache, ignore_mismatch):
        self._timings = cache
        return True


class Builder:
    def __init__(self, logger):
        pass

    def create_network(self, flags):
        assert flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED
        return INetworkDefinition()

    def create_builder_config(self):
        return IBuilderConfig()

    def create_optimization_profile(self):
        return IOptimizationProfile()

    def build_serialized_network(self, network, config):
        config._timings._marks += b"+"
        return pickle.dumps((network._model, config._profiles))


class Runtime:
    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        try:
            return ICudaEngine(self._logger, *pickle.loads(serialized_engine))
        except pickle.UnpicklingError:
            self._logger.log(ILogger.ERROR, "the engine is damaged")
            return None


class ICudaEngine:
    def __init__(self, logger, model, profiles):
        self._logger, self._profiles = logger, profiles
        self._session = onnxruntime.InferenceSession(model.SerializeToString())
        self._inputs = {value.name: value.type.tensor_type for value in model.graph.input}
        self._outputs = {value.name: value.type.tensor_type for value in model.graph.output}

    @property
    def num_io_tensors(self):
        return len(self._inputs) + len(self._outputs)

    def get_tensor_name(self, index):
        return [*self._inputs, *self._outputs][index]

    def get_tensor_dtype(self, name):
        return DataType(self._outputs[name].elem_type)

    def create_execution_context(self, strategy):
        return IExecutionContext(self)

    def _dtype(self, name):
        return onnx.helper.tensor_dtype_to_np_dtype((self._inputs | self._outputs)[name].elem_type)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._bounds = engine, engine._profiles[0]
        self._shapes, self._addresses = {}, {}
        self._output_shapes, self._memory = None, (0, 0)

    def set_optimization_profile_async(self, profile_index, stream_handle):
        self._bounds = self._engine._profiles[profile_index]
        return True

    def set_input_shape(self, name, shape):
        least, greatest = self._bounds[name]
        if not all(a <= n <= b for a, n, b in zip(least, shape, greatest, strict=True)):
            return self._fail(f"{name} of {shape} is outside the profile")
        self._shapes[name], self._output_shapes = shape, None
        return True

    def get_tensor_shape(self, name):
        if name in self._shapes:
            return self._shapes[name]
        if self._output_shapes is None:  # no shape depends on a value
            zeros = {n: np.zeros(s, self._engine._dtype(n)) for n, s in self._shapes.items()}
            self._output_shapes = {n: x.shape for n, x in self._compute(zeros).items()}
        return self._output_shapes[name]

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return True

    def update_device_memory_size_for_shapes(self):
        return math.prod(next(iter(self._shapes.values())))

    def set_device_memory(self, memory, size):
        self._memory = memory, size

    def execute_async_v3(self, stream_handle):
        address, size = self._memory
        if size < self.update_device_memory_size_for_shapes():
            return self._fail("too little device memory")
        ctypes.memset(address, 0xFF, size)  # harmless unless the memory is something else's
        outputs = self._compute({name: self._array(name) for name in self._engine._inputs})
        for name, output in outputs.items():
            self._array(name)[...] = output
        self._addresses, self._memory = {}, (0, 0)  # the caller may free them now
        return True

    def _compute(self, inputs):
        outputs = self._engine._session.run(None, inputs)
        return dict(zip(self._engine._outputs, outputs, strict=True))

    def _array(self, name):
        shape, dtype = self.get_tensor_shape(name), self._engine._dtype(name)
        buffer = ctypes.c_char * (math.prod(shape) * dtype.itemsize)
        return np.frombuffer(buffer.from_address(self._addresses[name]), dtype).reshape(shape)

    def _fail(self, message):
        self._engine._logger.log(ILogger.ERROR, message)
        return False


def mismatches(real):
    """The public names here that the bindings `real` lack, or that take other parameters there."""
    found = []
    for class_name, ours in globals().items():
        if not inspect.isclass(ours):
            continue
        theirs = getattr(real, class_name, None)
        members = ours.__members__ if issubclass(ours, enum.Enum) else vars(ours)
        for name, member in members.items():
            if name.startswith("_"):
                continue
            if not hasattr(theirs, name) or (
                inspect.isfunction(member)
                and list(inspect.signature(member).parameters) not in _overloads(theirs, name)
            ):
                found.append(f"{class_name}.{name}")
    return found


def _overloads(owner, name):
    """Each one's parameters. pybind11 keeps them only in the docstring."""
    signatures = re.findall(rf"{name}\((.*)\) ->", getattr(owner, name).__doc__)
    return [re.findall(r"(?:^|, )(\w+): ", signature) for signature in signatures]
