"""Text encoders compute on the card, but their weights stay in host memory.

accelerate's offloading would copy a whole vocabulary to look up one prompt, and it empties torch's
allocator after each tensor, which stalls every other request on the card.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import send_to_device  # type: ignore[import-untyped]
from torch import Tensor, nn


def stream_weights(model: nn.Module, device: torch.device) -> None:
    """Of a model on the host. A matrix is on the card only for its product, and a table never."""
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.forward = partial(_look_up, module.forward, device)  # type: ignore[method-assign]
        elif type(module) is nn.Linear:
            module.forward = partial(_project, module)  # type: ignore[method-assign]
        else:
            module._apply(lambda tensor: tensor.to(device), recurse=False)

    def send_inputs(_: nn.Module, *inputs: Any) -> Any:
        return send_to_device(inputs, device)  # a pipeline sends them to the first weight's device

    model.register_forward_pre_hook(send_inputs, with_kwargs=True)


def _look_up(forward: Callable[[Tensor], Tensor], device: torch.device, ids: Tensor) -> Tensor:
    return forward(ids.cpu()).to(device)


def _project(linear: nn.Linear, x: Tensor) -> Tensor:
    bias = None if linear.bias is None else linear.bias.to(x.device)
    return F.linear(x, linear.weight.to(x.device), bias)
