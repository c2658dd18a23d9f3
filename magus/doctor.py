"""`magus doctor`: what is installed, what would run where, and what is in the way."""

import os
import platform
from importlib import metadata
from typing import Any

import torch

from magus.profile import Profile
from magus_engines.cache import EngineCache
from magus_engines.checkpoint import Checkpoint
from magus_engines.errors import InputError
from magus_engines.placement import Placement, tensorrt_module_name

_PACKAGES = (
    *("magus-runtime", "torch", "onnxruntime", "onnxruntime-gpu", "triton", "llguidance"),
    *("av", "transformers", "diffusers"),
)


def examine(profile: Profile) -> dict[str, Any]:
    """Downloads and builds nothing."""
    packages = {name: _version(name) for name in _PACKAGES} | {"tensorrt": _tensorrt_version()}
    problems = []
    if packages["onnxruntime"] and packages["onnxruntime-gpu"]:
        problems.append(
            "onnxruntime and onnxruntime-gpu overwrite each other; uninstall both, then install one"
        )
    if str(Placement.resolve()) == "torch cpu fp32":
        problems.append("this CPU's fast path needs onnxruntime; run `pip install onnxruntime`")

    model, runs_on, is_local = profile.model, None, False
    try:
        runs_on = str(Placement.resolve(model.backend, model.device, model.precision))
        is_local = Checkpoint.local(model.name) is not None
    except InputError as error:
        problems.append(str(error))

    cache = EngineCache(limit_bytes=0)
    nearest = next(folder for folder in (cache.root, *cache.root.parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        problems.append(f"cannot write to {nearest}; set MAGUS_CACHE to a writable folder")

    return {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "cpu": {"threads": torch.get_num_threads(), "isa": torch.backends.cpu.get_cpu_capability()},
        "gpus": [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())],
        "packages": packages,
        "model": {"name": model.name, "downloaded": is_local, "runs_on": runs_on},
        "cache": {"path": str(cache.root), "size_mib": cache.size_bytes() >> 20},
        "problems": problems,
    }


def describe(report: dict[str, Any]) -> str:
    model, cache = report["model"], report["cache"]
    rows = [
        ("python", f"{report['python']} on {report['platform']}"),
        ("cpu", f"{report['cpu']['threads']} threads, {report['cpu']['isa']}"),
        ("gpus", ", ".join(report["gpus"]) or "none"),
        *((name, version or "not installed") for name, version in report["packages"].items()),
        ("model", model["name"] + ("" if model["downloaded"] else " (not downloaded yet)")),
        ("runs on", model["runs_on"] or "nothing"),
        ("engine cache", f"{cache['path']} ({cache['size_mib']} MiB)"),
        *(("problem", problem) for problem in report["problems"]),
    ]
    return "\n".join(f"{name:<17}{value}" for name, value in rows)


def _tensorrt_version() -> str | None:
    """Of the flavour that the backend would use. Its packages have many names."""
    if (module := tensorrt_module_name()) is None:
        return None
    package = metadata.packages_distributions().get(module, [module])[0]
    return f"{_version(package) or 'unknown version'} ({package})"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
