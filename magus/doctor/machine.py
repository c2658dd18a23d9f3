"""The hardware and the versions, as a bug report needs them."""

import platform
import subprocess
from contextlib import suppress
from importlib import metadata
from typing import Any

import torch

from magus_engines.placement import tensorrt_module_name
from magus_runtime.core.memory_budget import GIB

_PACKAGES = (
    *("magus-runtime", "torch", "onnxruntime", "onnxruntime-gpu", "triton", "llguidance"),
    *("av", "transformers", "diffusers"),
)


def machine() -> dict[str, Any]:
    cards = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    gpus = [
        {
            "name": card.name,
            "memory_gib": round(card.total_memory / GIB, 1),
            "compute_capability": f"{card.major}.{card.minor}",
        }
        for card in cards
    ]
    packages = {name: version_of(name) for name in _PACKAGES} | {"tensorrt": _tensorrt_version()}
    return {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpu": {"threads": torch.get_num_threads(), "isa": torch.backends.cpu.get_cpu_capability()},
        "gpus": gpus,
        "driver": _driver_version(),
        "cuda": torch.version.cuda,
        "packages": packages,
    }


def machine_lines(report: dict[str, Any]) -> list[str]:
    gpus = [
        f"{gpu['name']} ({gpu['memory_gib']} GiB, compute capability {gpu['compute_capability']})"
        for gpu in report["gpus"]
    ]
    rows = [
        ("python", f"{report['python']} on {report['platform']}"),
        ("cpu", f"{report['cpu']['threads']} threads, {report['cpu']['isa']}"),
        ("gpus", ", ".join(gpus) or "none"),
        ("driver", report["driver"] or "not found"),
        ("torch's CUDA", report["cuda"] or "none"),
        *((name, version or "not installed") for name, version in report["packages"].items()),
    ]
    return aligned(rows)


def aligned(rows: list[tuple[str, str]]) -> list[str]:
    return [f"{name:<17}{value}" for name, value in rows]


def _driver_version() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True)
        return done.stdout.partition("\n")[0]
    return None


def _tensorrt_version() -> str | None:
    """Of the flavour that the backend would use. Its packages have many names."""
    if (module := tensorrt_module_name()) is None:
        return None
    package = metadata.packages_distributions().get(module, [module])[0]
    return f"{version_of(package) or 'unknown version'} ({package})"


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
