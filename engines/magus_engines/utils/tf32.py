"""Convolutions in true fp32. By default cuDNN rounds their inputs to TF32's 10 bits.

torch's flag for that is the whole process's, so each call carries its own instead.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from magus_engines.placement import Placement

_OPTIONS = ("bias", "stride", "padding", "dilation", "groups")
_TRANSPOSED_OPTIONS = ("bias", "stride", "padding", "output_padding", "groups", "dilation")
_PLAIN = torch.conv1d, torch.conv2d, torch.conv3d
_TRANSPOSED = torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d


class WithoutTf32(TorchFunctionMode):
    """A context for one thread. It slows every operation's launch a little."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in _PLAIN or func in _TRANSPOSED:
            is_transposed = func in _TRANSPOSED
            names = "input", "weight", *(_TRANSPOSED_OPTIONS if is_transposed else _OPTIONS)
            given = dict(zip(names, args, strict=False)) | (kwargs or {})
            if not isinstance(given.get("padding"), str):  # for which torch has no such call
                return _convolve(is_transposed, **given)
        return func(*args, **kwargs or {})


def fp32_convolutions(placement: Placement) -> AbstractContextManager[object]:
    """Around a call of one of our own graphs. The engines are built without TF32."""
    where = placement.backend, placement.device.type, placement.precision
    return WithoutTf32() if where == ("torch", "cuda", "fp32") else nullcontext()


def without_tf32(model: nn.Module) -> None:
    """For a model whose convolutions are modules. Its other operations are not slowed."""
    for module in model.modules():
        if isinstance(module, nn.modules.conv._ConvNd):
            module.forward = partial(_run_without_tf32, module.forward)


def _run_without_tf32(forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with WithoutTf32():
        return forward(*args, **kwargs)


def _convolve(
    is_transposed: bool,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    output_padding: Any = 0,
    groups: int = 1,
) -> Tensor:
    stride, padding, dilation, output_padding = (
        [size] * (weight.dim() - 2) if isinstance(size, int) else size
        for size in (stride, padding, dilation, output_padding)
    )
    cudnn = torch.backends.cudnn
    return torch._convolution(
        *(input, weight, bias, stride, padding, dilation, is_transposed, output_padding, groups),
        benchmark=cudnn.benchmark,
        deterministic=cudnn.deterministic,
        cudnn_enabled=cudnn.enabled,
        allow_tf32=False,
    )
