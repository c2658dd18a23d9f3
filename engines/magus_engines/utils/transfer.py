"""Copies between the host and a device that make neither wait for the other."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor


def to_device(array: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Returns without waiting for the GPU, which a copy from pageable memory would do."""
    tensor = torch.as_tensor(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def staging_words(count: int, device: torch.device) -> Tensor:
    """Host memory to write int32 into, which then goes to the device with no other copy."""
    return torch.empty(count, dtype=torch.int32, pin_memory=device.type == "cuda")


def to_host(tensor: Tensor) -> Callable[[], list[Any]]:
    """Starts the copy. The result waits for it and the work before it, but for none after it."""
    if tensor.device.type == "cpu":
        return tensor.tolist
    copy, copied = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    copied.record()

    def wait() -> list[Any]:
        copied.synchronize()
        return copy.tolist()

    return wait
