"""Triton's launches on the card: in the interpreter, or much faster as their torch twins."""

import pkgutil
import threading
from functools import partial
from importlib import import_module
from unittest.mock import patch

import magus_kernels
from magus_kernels.quantized_matmul import int4_matmul_torch, int8_matmul_torch
from tests.helpers.fake_cuda.card import on_the_host
from tests.helpers.fake_cuda.tensors import (
    OperatorMode,
    as_returned,
    is_on_card,
    launch,
    tensors_in,
    written_by,
)

_interpreting = threading.Lock()  # the interpreter keeps its state in globals


def interpreter():
    from triton.runtime.interpreter import InterpretedFunction

    interpret = InterpretedFunction.run

    def run(*args, **kwargs):
        with _interpreting:
            interpret(*args, **kwargs)

    def launch_kernel(kernel, *args, **kwargs):
        _launch(kernel.__name__, run, (kernel, *args), kwargs, rehearse=lambda: None)

    return patch.object(InterpretedFunction, "run", launch_kernel)


def twins():
    """A patch for each `x_triton`, which makes it one launch of `x_torch`."""
    for found in pkgutil.iter_modules(magus_kernels.__path__, "magus_kernels."):
        if found.name.endswith("_triton"):
            module, plain = map(import_module, (found.name, found.name.removesuffix("_triton")))
            for name in [name for name in vars(module) if name.endswith("_triton")]:
                twin = _OTHER_TWINS.get(name) or getattr(plain, name.replace("_triton", "_torch"))
                yield patch.object(module, name, partial(_launch_twin, name, twin))


def _quantized_matmul(x, codes, scales, zeros):
    if zeros is None:
        return int8_matmul_torch(x, codes, scales)
    return int4_matmul_torch(x, codes, scales, zeros)


_OTHER_TWINS = {"quantized_matmul_triton": _quantized_matmul}


class _WithoutWrites(OperatorMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if written := written_by(operator, args, kwargs or {}):
            return as_returned(operator, written)
        return operator(*args, **kwargs or {})


def _launch_twin(name, twin, *args, **kwargs):
    def rehearse():
        with _WithoutWrites():
            return twin(*args, **kwargs)

    return _launch(name, twin, args, kwargs, rehearse)


def _launch(name, function, args, kwargs, rehearse):
    with on_the_host():
        if not all(map(is_on_card, tensors_in((args, kwargs)))):
            raise ValueError(f"a pointer of {name} cannot be accessed from Triton (cpu tensor?)")
        return launch(name, function, args, kwargs, rehearse=rehearse)
