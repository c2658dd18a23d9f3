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
from magus_kernels import native

_PACKAGES = re.compile(
    r"magus-runtime|torch|triton|transformers|diffusers|onnxruntime.*|tensorrt.*|flash.attn"
)
_RUNS = 21
_EVICTING_BYTES = 256 * 2**20  # more than twice any GPU's L2 cache
_HEAD_START_CYCLES = 3_000_000  # about 2 ms, in which the host queues all of a run's launches
_READ_BYTES = 2**30  # more than any processor's cache
_TRIES = 5
_MATRIX_SIDES, _ENOUGH_MS = (256, 512, 1024, 2048, 4096, 8192), 50
_ITEMS_PER_THREAD = 500  # some tens of milliseconds
_BYTES_PER_FLOAT = 4  # so a vector multiplication does as many times the products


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
    """The rate of reading memory, by whichever reader is the fastest here."""
    rows = torch.ones((2**22 if tiny else _READ_BYTES) // 2**14, 2**12, device=device)
    reads: list[Callable[[], object]] = [rows.sum, rows.amax, partial(torch.mv, rows, rows[0])]
    if device.type == "cpu" and native.instruction_sets():
        reads.append(_native_read(rows))
    return rows.nbytes / min(_best_ms(read, device) for read in reads) / 1e6


def _native_read(data: torch.Tensor) -> Callable[[], object]:
    """A product of one row, with the data for weights, so that the native decoder is no faster."""
    width = data.shape[1]
    packed = native.pack(torch.ones(1, width), torch.zeros(1), torch.ones(width))
    codes = data.view(torch.uint8).view(-1, *packed.codes.shape[1:])
    by_output = (part.repeat(len(codes)) for part in packed[3:])
    arrays = (part.numpy() for part in (*packed[:2], codes, *by_output))
    product = native.kernels().Linear(*arrays, width, native.Norm.NONE, 0.0, native.IDENTITY)
    return partial(product, data[:1].numpy(), torch.get_num_threads())


def matmul_gop_s(placement: Placement) -> float:
    """The rate of large products, in the arithmetic that this placement multiplies in."""
    device = placement.device
    rate = _product_gop_s(torch.mm, placement.dtype, device)
    if device.type == "cuda":  # where rounded weights are widened first
        return rate
    # A type that the processor lacks is emulated, and each BLAS favours some makers' processors.
    fp32_rate = max(
        _product_gop_s(multiply, torch.float32, device)
        for multiply in (torch.mm, lambda a, b: a.numpy() @ b.numpy())
    )
    if placement.backend == "torch" or placement.precision != "int8":
        return max(rate, fp32_rate)
    # torch's product of bytes is at its best only with matrix units, and without VNNI far from it.
    has = torch.cpu.get_capabilities().get
    gain = _BYTES_PER_FLOAT * (2 if has("i8mm") else 1)
    amx_rate = _product_gop_s(torch._int_mm, torch.int8, device) if has("amx_int8") else 0
    # A BLAS may leave half of the vector units idle, as on a Zen 5.
    return max(gain * fp32_rate, amx_rate, _native_gop_s() if native.instruction_sets() else 0)


def _native_gop_s() -> float:
    threads = torch.get_num_threads()
    work = partial(native.kernels().multiply_in_registers, _ITEMS_PER_THREAD * threads, threads)
    return float(work()) / _best_ms(work, torch.device("cpu")) / 1e6


def _product_gop_s(
    multiply: Callable[..., object], dtype: torch.dtype, device: torch.device
) -> float:
    """The matrices grow only while they are quick, since a type may be emulated very slowly."""
    rates = []
    for side in _MATRIX_SIDES:
        # Two, since NumPy halves the work of a matrix times its own transpose.
        left, right = torch.randn(2, side, side, device=device).to(dtype)
        time_ms = _best_ms(partial(multiply, left, right.T), device)
        rates.append(2 * side**3 / time_ms / 1e6)
        if time_ms > _ENOUGH_MS:
            break
    return max(rates)


def _best_ms(work: Callable[[], object], device: torch.device) -> float:
    return min(device_ms(work, device) for _ in range(_TRIES))
