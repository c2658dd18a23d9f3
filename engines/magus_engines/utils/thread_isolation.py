"""Keeping what loading and exporting do to torch within the thread that does it.

The libraries change process-wide state for the while, and other requests go on computing meanwhile.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

# Held to load or export, since two of the libraries' patches at once would undo each other.
patching_lock = threading.RLock()
_thread = threading.local()
_CONSTRUCTORS = {
    *(torch.empty, torch.zeros, torch.ones, torch.full, torch.eye, torch.tensor),
    *(torch.rand, torch.randn, torch.arange, torch.linspace),
}


def in_this_thread(own: Callable[..., Any], others: Callable[..., Any]) -> Callable[..., Any]:
    """A function that is `own` for the calling thread, and `others` for the rest."""
    owner = threading.get_ident()

    @wraps(own)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return (own if threading.get_ident() == owner else others)(*args, **kwargs)

    return dispatch


class _DefaultDtype(TorchFunctionMode):
    """Unlike the default dtype, a mode belongs to one thread."""

    dtype = torch.float32

    def set(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        is_open = func in _CONSTRUCTORS and kwargs.get("dtype") is None
        return result.to(self.dtype) if is_open and result.dtype == torch.float32 else result


@contextmanager
def own_default_dtype() -> Iterator[None]:
    """For making the libraries' models, which they do with the default dtype set to theirs."""
    mode = _DefaultDtype()
    with patching_lock, mode:
        setter = in_this_thread(mode.set, torch.set_default_dtype)
        with patch.object(torch, "set_default_dtype", setter):
            yield


@contextmanager
def own_empty_parameters() -> Iterator[None]:
    """Parameters that this thread registers go to the meta device."""

    def emptied(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    hook = in_this_thread(emptied, lambda *_: None)
    with nn.modules.module.register_module_parameter_registration_hook(hook):
        yield


def is_exporting() -> bool:
    """Whether this thread is. `torch.onnx.is_in_onnx_export` says whether any is."""
    return getattr(_thread, "is_exporting", False)


@contextmanager
def exporting() -> Iterator[None]:
    """The tracer would record other threads' modules, and turn cuDNN and oneDNN off for them."""
    from torch.export import _trace
    from torch.fx._symbolic_trace import _Patcher

    def patch_method(patcher: Any, cls: type, name: str, traced: Any, **options: Any) -> None:
        patch_for_all(patcher, cls, name, in_this_thread(traced, getattr(cls, name)), **options)

    with patching_lock:
        patch_for_all = _Patcher.patch_method
        with (
            patch.object(_Patcher, "patch_method", patch_method),
            # Of what a CPU runs, only recurrent layers would be traced as the library's operator.
            patch.object(_trace, "_ignore_backend_decomps", nullcontext),
            patch.object(_thread, "is_exporting", True, create=True),
        ):
            yield
