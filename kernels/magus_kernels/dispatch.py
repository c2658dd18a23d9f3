"""Which form of a kernel runs: the Triton one, or its PyTorch twin."""

from importlib.util import find_spec

import torch

# Tests add "cpu", where Triton's interpreter runs the kernels.
TRITON_DEVICE_TYPES = {"cuda"} if find_spec("triton") else set()
# By device type, why Triton has been given up there for the life of this process.
FAULTS: dict[str, str] = {}


def uses_triton(device: torch.device) -> bool:
    return device.type in TRITON_DEVICE_TYPES and device.type not in FAULTS
