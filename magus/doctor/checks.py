"""`magus doctor --check`: each kernel against its twin, and a tiny search on each backend."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from magus.doctor.machine import machine, machine_lines
from magus.doctor.subprocess_runner import Sandbox
from magus.doctor.tiny_search import TOLERANCES, search_error
from magus.terminal import table
from magus_engines.backends.tensorrt import unsupported_gpu
from magus_engines.errors import ModelError
from magus_engines.placement import Placement
from magus_engines.utils.progress import progress_bar
from magus_kernels import native, selftest
from magus_kernels.dispatch import uses_triton

_LIMIT_S = 180  # of one check; building a backend's three engines takes the longest
_CPU = torch.device("cpu")


class Check(NamedTuple):
    name: str
    runs_on: str
    error: Callable[[], float] | None = None
    tolerance: float | None = None
    obstacle: str | None = None  # why there is nothing to run


def check_machine() -> dict[str, Any]:
    """Downloads nothing, and writes only to a temporary folder."""
    with TemporaryDirectory(prefix="magus-check-", ignore_cleanup_errors=True) as name:
        folder, gpus = Path(name), _one_gpu_of_each_kind()
        rows = run_checks([*kernel_checks(gpus), *search_checks(gpus, folder)], folder)
    return machine() | {"checks": rows, "ok": all(row["verdict"] != "failed" for row in rows)}


def run_checks(
    checks: list[Check], folder: Path, limit_s: float = _LIMIT_S
) -> list[dict[str, Any]]:
    rows = []
    with closing(Sandbox(folder)) as sandbox, progress_bar("Checking", len(checks)) as update:
        for check in checks:
            update(description=f"Checking {check.name} on {check.runs_on}")
            rows.append(_row(check, sandbox, limit_s))
            update(advance=1)
    return rows


def describe_checks(report: dict[str, Any]) -> str:
    def cells(row: dict[str, Any]) -> list[str]:
        figures = (row["error"], ".1e"), (row["tolerance"], ".1e"), (row["seconds"], ".1f")
        shown = ["" if value is None else format(value, form) for value, form in figures]
        verdict = ": ".join(filter(None, (row["verdict"], row["reason"])))
        return [row["name"], row["runs_on"], *shown, verdict]

    heads = "check", "on", "error", "limit", "seconds", "verdict"
    return "\n".join([*machine_lines(report), "", table(heads, list(map(cells, report["checks"])))])


def _row(check: Check, sandbox: Sandbox, limit_s: float) -> dict[str, Any]:
    verdict, reason, error, seconds = "not run", check.obstacle, None, None
    if check.error is not None and check.tolerance is not None:
        error, seconds, reason = sandbox.measure(check.error, limit_s)
        verdict = "ok" if error is not None and error <= check.tolerance else "failed"
        if error is not None and not math.isfinite(error):  # which JSON cannot hold
            error, reason = None, "its result is not finite, or is another token"
    return {
        "name": check.name,
        "runs_on": check.runs_on,
        "error": error,
        "tolerance": check.tolerance,
        "seconds": seconds,
        "verdict": verdict,
        "reason": reason,
    }


def _one_gpu_of_each_kind() -> list[torch.device]:
    indexes = reversed(range(torch.cuda.device_count()))
    first_by_name = {torch.cuda.get_device_name(index): index for index in indexes}
    return [torch.device("cuda", index) for index in sorted(first_by_name.values())]


def kernel_checks(gpus: list[torch.device]) -> Iterator[Check]:
    for name, error in selftest.NATIVE_KERNELS.items():
        if sets := native.instruction_sets():
            yield Check(name, f"native {sets[0]}", error, selftest.TOLERANCE)
        else:
            yield Check(name, "native", obstacle="none was built for this processor")
    for name, error_on in selftest.KERNELS.items():
        if not gpus:
            yield Check(name, "triton", obstacle="torch finds no GPU")
        for gpu in gpus:
            if uses_triton(gpu):
                yield Check(name, f"triton {gpu}", partial(error_on, gpu), selftest.TOLERANCE)
            else:
                yield Check(name, f"triton {gpu}", obstacle="Triton is not installed")


def search_checks(gpus: list[torch.device], folder: Path) -> list[Check]:
    def search(backend: str, device: torch.device, precision: str = "auto") -> Check:
        try:  # by name, so that nothing else stands in for it
            placement = Placement.resolve(backend, str(device), precision)
        except ModelError as error:
            return Check("search", f"{backend} {device}", obstacle=str(error).partition(";")[0])
        if backend == "tensorrt" and (obstacle := unsupported_gpu(device)):
            return Check("search", str(placement), obstacle=obstacle)
        error_of = partial(search_error, placement, folder)
        return Check("search", str(placement), error_of, TOLERANCES[placement.precision])

    checks = [search(backend, _CPU) for backend in ("torch", "native", "onnx")]
    for gpu in gpus:
        checks += [search("torch", gpu), search("torch", gpu, "int8")]
        checks += [search("onnx", gpu), search("tensorrt", gpu)]
    if not gpus:
        checks.append(Check("search", "tensorrt", obstacle="torch finds no GPU"))
    return checks
