"""Where and how a model runs. What is asked for by name is used or refused, never replaced."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import metadata
from importlib.util import find_spec
from typing import Self

import torch

from magus_engines.cpu_threads import follow_cpu_quota
from magus_engines.errors import ModelError
from magus_kernels.native import instruction_sets

follow_cpu_quota()  # on import, so that a program's own `torch.set_num_threads` comes after it

_FLOAT_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# By device type, the default first. onnxruntime lacks bf16 kernels, and on a CPU fast fp16 ones.
# fp16 is never a default: models that were trained in bf16 can overflow in it.
_ONNX_PRECISIONS = {"cpu": ("int8", "fp32"), "cuda": ("int8", "fp32", "fp16")}
_TENSORRT_PRECISIONS = ("bf16", "fp16", "fp32")
_TENSORRT_MODULES = ("tensorrt", "tensorrt_rtx", "tensorrt_rtx_bindings")

INSTALL_ONNX_GPU = (
    "run `pip uninstall onnxruntime onnxruntime-gpu`, then `pip install onnxruntime-gpu`"
)
INSTALL_TENSORRT = (
    "run `pip install tensorrt-cu13`, or for an RTX card "
    "`pip install tensorrt-rtx-cu13-bindings tensorrt-rtx-cu13-libs`"
)

Obstacle = Callable[[str], str | None]  # why a backend other than torch cannot run a model


def no_obstacle(_: str) -> None: ...


@dataclass(frozen=True)
class Placement:
    backend: str
    device: torch.device
    precision: str
    stands_in_for_gpu: bool = False  # graphs are traced on this CPU, and run on a GPU

    @property
    def mixes_int8(self) -> bool:
        """Whether its graphs round activations too, with operators that only a CPU has."""
        is_onnx_on_cpu = (self.backend, self.device.type) == ("onnx", "cpu")
        return is_onnx_on_cpu and self.precision == "int8" and not self.stands_in_for_gpu

    def on_cpu(self) -> Self:
        if self.device.type == "cpu":
            return self
        return replace(self, device=torch.device("cpu"), stands_in_for_gpu=True)

    @property
    def dtype(self) -> torch.dtype:
        """Of the activations and the KV. int8, fp8 and int4 round only the weights."""
        if self.precision in _FLOAT_DTYPES:
            return _FLOAT_DTYPES[self.precision]
        is_torch_on_gpu = self.backend == "torch" and self.device.type == "cuda"
        return torch.bfloat16 if is_torch_on_gpu else torch.float32

    def __str__(self) -> str:
        return f"{self.backend} {self.device} {self.precision}"

    @classmethod
    def resolve(
        cls,
        backend: str = "auto",
        device: str = "auto",
        precision: str = "auto",
        model_obstacle: Obstacle = no_obstacle,
    ) -> Self:
        _require_able(backend, model_obstacle)
        if device == "auto":
            needs_cpu = backend == "native" or (backend == "onnx" and not has_onnx_gpu())
            device = "cuda" if torch.cuda.is_available() and not needs_cpu else "cpu"
        where = _existing_device(device)

        if backend == "auto":
            faster = ("native", "onnx") if where.type == "cpu" else ()
            able = (b for b in faster if not (model_obstacle(b) or _OBSTACLES[b](where, precision)))
            backend = next(able, "torch")
        elif backend != "torch" and (obstacle := _OBSTACLES[backend](where, precision)):
            raise ModelError(f"the {backend} backend {obstacle}, or use the torch backend")

        if precision == "auto" and backend == "native":
            precision = "int8"
        elif precision == "auto" and backend == "onnx":
            precision = _ONNX_PRECISIONS[where.type][0]
        elif precision == "auto":
            precision = "fp32" if where.type == "cpu" else "bf16"
        return cls(backend, where, precision)

    @classmethod
    def absent(cls, backend: str, precision: str, model_obstacle: Obstacle = no_obstacle) -> Self:
        """For exporting graphs on a CPU, to run on a GPU that is not here."""
        _require_able(backend, model_obstacle)
        precisions = _TENSORRT_PRECISIONS if backend == "tensorrt" else _ONNX_PRECISIONS["cuda"]
        if precision not in ("auto", *precisions):
            raise ModelError(
                f"the {backend} backend cannot run {precision} on a GPU; "
                f"set the precision to {' or '.join(precisions)}"
            )
        precision = precisions[0] if precision == "auto" else precision
        return cls(backend, torch.device("cuda"), precision).on_cpu()


def _require_able(backend: str, model_obstacle: Obstacle) -> None:
    if backend not in ("auto", "torch") and (obstacle := model_obstacle(backend)):
        raise ModelError(f"the {backend} backend {obstacle}; use the backend auto or torch")


def tensorrt_module_name() -> str | None:
    """Full TensorRT if it is installed, else TensorRT-RTX."""
    return next(filter(find_spec, _TENSORRT_MODULES), None)


def _existing_device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    known = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if name not in known:
        raise ModelError(f"torch finds no device {name!r} here; use one of: {', '.join(known)}")
    return torch.device(name)


def has_onnx_gpu() -> bool:
    return any(metadata.distributions(name="onnxruntime-gpu"))


def _native_obstacle(device: torch.device, precision: str) -> str | None:
    if device.type != "cpu":
        return "runs only on a CPU; use the device cpu"
    if precision not in ("auto", "int8"):
        return f"cannot run {precision}; set the precision to int8"
    if not instruction_sets():
        return "needs Linux, AVX2 and a build without MAGUS_NO_NATIVE; use the onnx backend"
    return None


def _onnx_obstacle(device: torch.device, precision: str) -> str | None:
    precisions = _ONNX_PRECISIONS[device.type]
    if precision not in ("auto", *precisions):
        return f"cannot run {precision} on {device}; set the precision to {' or '.join(precisions)}"
    if device.type == "cuda":
        return None if has_onnx_gpu() else f"needs onnxruntime-gpu on {device}; {INSTALL_ONNX_GPU}"
    if find_spec("onnxruntime") is None:
        return "needs onnxruntime; run `pip install onnxruntime`"
    return None


def _tensorrt_obstacle(device: torch.device, precision: str) -> str | None:
    if device.type != "cuda":
        return "runs only on an NVIDIA GPU; use the device cuda"
    if precision not in ("auto", *_TENSORRT_PRECISIONS):
        return (
            f"cannot run {precision}, whose quantized products TensorRT cannot parse; "
            f"set the precision to {' or '.join(_TENSORRT_PRECISIONS)}"
        )
    if tensorrt_module_name() is None:
        return f"needs TensorRT; {INSTALL_TENSORRT}"
    return None


_OBSTACLES = {"native": _native_obstacle, "onnx": _onnx_obstacle, "tensorrt": _tensorrt_obstacle}
