"""What the hardware is, and the most that it can do, as measured."""

import platform
import re
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from magus_engines.placement import Placement

_PACKAGES = re.compile(
    r"magus-runtime|torch|triton|transformers|diffusers|onnxruntime.*|tensorrt.*|flash.attn"
)
_RUNS = 21
_EVICTING_BYTES = 256 * 2**20  # more than twice any GPU's L2 cache
_HEAD_START_CYCLES = 3_000_000  # about 2 ms, in which the host queues all of a run's launches
_READ_BYTES = 2**30  # more than any processor's cache
_TRIES = 5
_MATRIX_SIDES, _ENOUGH_MS = (256, 512, 1024, 2048, 4096, 8192), 20


def setup(device: torch.device) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    cpu = re.search(r"model name\s*: (.*)", cpuinfo)
    installed = {package.name: package.version for package in metadata.distributions()}
    return {
        "gpu": torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        "cpu": cpu[1] if cpu else platform.processor(),
        "threads": torch.get_num_threads(),
        "cpu_features": sorted(set(re.findall(r"\b(?:avx2|\w+_vnni|\w*bf16)\b", cpuinfo))),
        "versions": {"python": platform.python_version()}
        | {name: version for name, version in installed.items() if _PACKAGES.fullmatch(str(name))},
    }


def device_ms(work: Callable[[], object], device: torch.device) -> float:
    """The median time that a GPU spends on `work`, from a cold cache and with its launches queued.

    Work that waits for the device is timed with those waits. On a CPU, this is one run's wall time.
    """
    if device.type != "cuda":
        began = time.perf_counter()
        work()
        return (time.perf_counter() - began) * 1e3

    with torch.cuda.device(device):
        work()  # compiles
        filler = torch.zeros(_EVICTING_BYTES // 4, device=device)
        times_ms = []
        for _ in range(_RUNS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(_HEAD_START_CYCLES)
            filler.sum()  # a read, since a write would leave `work` dirty lines to flush
            start.record()
            work()
            end.record()
            end.synchronize()
            times_ms.append(start.elapsed_time(end))
    return statistics.median(times_ms)


def bandwidth_gb_s(device: torch.device, tiny: bool = False) -> float:
    """The rate of reading memory, by whichever of torch's reductions is the fastest here."""
    rows = torch.ones((2**22 if tiny else _READ_BYTES) // 2**14, 2**12, device=device)
    reads = rows.sum, rows.amax, partial(torch.mv, rows, rows[0])
    return rows.nbytes / min(_best_ms(read, device) for read in reads) / 1e6


def matmul_gop_s(placement: Placement) -> float:
    """The rate of large products. For rounded weights on a CPU, of integer ones if it is higher."""
    device = placement.device
    rate = _product_gop_s(torch.mm, placement.dtype, device)
    if device.type == "cpu" and placement.precision.startswith("int"):
        return max(rate, _product_gop_s(torch._int_mm, torch.int8, device))
    return rate


def _product_gop_s(
    multiply: Callable[..., object], dtype: torch.dtype, device: torch.device
) -> float:
    """The matrices grow only while they are quick, since a type may be emulated very slowly."""
    rates = []
    for side in _MATRIX_SIDES:
        matrix = torch.randn(side, side, device=device).to(dtype)
        time_ms = _best_ms(partial(multiply, matrix, matrix.T), device)
        rates.append(2 * side**3 / time_ms / 1e6)
        if time_ms > _ENOUGH_MS:
            break
    return max(rates)


def _best_ms(work: Callable[[], object], device: torch.device) -> float:
    return min(device_ms(work, device) for _ in range(_TRIES))
