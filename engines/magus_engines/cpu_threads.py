"""How many threads compute on the CPU. The native kernels and onnxruntime take torch's number."""

import os

import loky
import torch

_SETTINGS = "OMP_NUM_THREADS", "MKL_NUM_THREADS"  # which torch reads by itself


def follow_cpu_quota() -> None:
    """torch counts the host's cores. In a container, that many threads spend its quota waiting."""
    if not any(map(os.environ.get, _SETTINGS)):
        allowed = loky.cpu_count()  # by the affinity mask, and by cgroup v2 or v1
        if allowed < torch.get_num_threads():
            torch.set_num_threads(allowed)
