"""What is installed, what would run where, and what is in the way."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from magus.doctor.machine import aligned, machine, machine_lines, version_of
from magus.doctor.main_model import examine_model, model_rows
from magus.fitting import outline
from magus.profile import Profile
from magus_engines.backends.tensorrt import unsupported_gpu
from magus_engines.diffusion.load import place
from magus_engines.diffusion.recipe import Recipe
from magus_engines.errors import InputError
from magus_engines.models.registry import Checkpoint
from magus_engines.placement import (
    INSTALL_ONNX_GPU,
    INSTALL_TENSORRT,
    Placement,
    has_onnx_gpu,
    tensorrt_module_name,
)
from magus_engines.storage.cache import EngineCache
from magus_kernels.toolchain import triton_obstacles, unwritable_part
from magus_runtime.auxiliary import ocr
from magus_runtime.llm.endpoint import Endpoint

# By the least GPU memory in GiB that torch finds on a card that is sold as their size.
_SUGGESTIONS = {75: "gpu-80gb", 22: "gpu-24gb", 7: "gpu-8gb", 0: "small"}
_WEIGHT_SUFFIXES = {".safetensors", ".gguf", ".bin"}


def examine(profile: Profile, may_fetch_config: bool = False) -> dict[str, Any]:
    """Builds nothing, and downloads no weights."""
    report = machine()
    packages, gpus, problems = report["packages"], report["gpus"], []
    if packages["onnxruntime"] and packages["onnxruntime-gpu"]:
        problems.append(
            "onnxruntime and onnxruntime-gpu overwrite each other; uninstall both, then install one"
        )
    if str(Placement.resolve()) == "torch cpu fp32":
        problems.append("this CPU's fast path needs onnxruntime; run `pip install onnxruntime`")

    @contextmanager
    def noting_refusal() -> Iterator[None]:
        try:
            yield
        except InputError as error:
            problems.append(str(error))

    models: dict[str, dict[str, Any]] = {}
    for role, (name, resolve) in _models(profile).items():
        models[role] = {"name": name, "runs_on": None}
        if role == "model" and profile.is_all_remote:
            models[role]["is_unused"] = True
        elif not name.startswith(("/", ".", "~")) or Path(os.path.expanduser(name)).exists():
            with noting_refusal():
                models[role]["runs_on"] = str(resolve())
        elif profile.bundle and Path(name).is_relative_to(profile.bundle):
            models[role]["name"] = None
        else:
            problems.append(f"there is no folder {name}; correct that model's name")
    main = models.pop("model") | {"downloaded": False}
    if main["runs_on"]:
        with noting_refusal():
            _examine_main(profile, may_fetch_config, main)
    for name, keys in profile.remote.items():
        with noting_refusal():
            Endpoint(name, **keys.model_dump(exclude={"roles"})).api_key()

    cache = EngineCache(limit_bytes=0)
    if folder := unwritable_part(cache.root):
        problems.append(f"cannot write to {folder}; set MAGUS_CACHE to a writable folder")

    missing = _missing(has_gpu=bool(gpus))
    if gpus and (device := profile.model.device) != "cpu" and profile.model.backend != "native":
        # On a GPU every backend picks its tokens with a Triton kernel.
        problems += triton_obstacles() if find_spec("triton") else []
        is_present = device in (f"cuda:{index}" for index in range(len(gpus)))
        if obstacle := unsupported_gpu(torch.device(device if is_present else "cuda")):
            if profile.model.backend == "tensorrt":
                problems.append(obstacle)
            else:
                missing["the tensorrt backend"] = obstacle

    return report | {
        "model": main,
        "other_models": models,
        "cache": {"path": str(cache.root), "size_mib": cache.size_bytes() >> 20},
        "missing": missing,
        "suggested_profile": suggested_profile(gpus[0]["memory_gib"] if gpus else 0),
        "problems": list(dict.fromkeys(problems)),
    }


def suggested_profile(gpu_memory_gib: float) -> str:
    return next(name for least_gib, name in _SUGGESTIONS.items() if gpu_memory_gib >= least_gib)


def describe(report: dict[str, Any]) -> str:
    def line(model: dict[str, Any]) -> str:
        if model.get("is_unused"):
            return "none, since every role is remote"
        if model["name"] is None:
            return "left out of the bundle"
        lack = " (a folder without weights)" if _is_path(model["name"]) else " (not downloaded yet)"
        is_lacking = model["runs_on"] and model.get("downloaded") is False
        return f"{model['name']}{lack if is_lacking else ''}, on {model['runs_on'] or 'nothing'}"

    cache = report["cache"]
    rows = [
        ("model", line(report["model"])),
        *model_rows(report["model"]),
        *((role, line(model)) for role, model in report["other_models"].items()),
        ("engine cache", f"{cache['path']} ({cache['size_mib']} MiB)"),
        *(("optional", f"for {use}, {remedy}") for use, remedy in report["missing"].items()),
        ("suited profile", report["suggested_profile"]),
        *(("problem", problem) for problem in report["problems"]),
    ]
    return "\n".join([*machine_lines(report), *aligned(rows)])


def _examine_main(profile: Profile, may_fetch_config: bool, report: dict[str, Any]) -> None:
    name = profile.model.name
    report["downloaded"] = has_weights = _has_weights(name)
    if may_fetch_config or has_weights or _is_path(name):
        report["runs_on"] = None
        # A folder with only its config stands for a model that is yet to be downloaded.
        examine_model(profile, outline(name), has_weights or not may_fetch_config, report)


def _has_weights(name: str) -> bool:
    """It asks no hub."""
    if _is_path(name):
        files = Path(os.path.expanduser(name)).glob("*")
        return any(file.suffix in _WEIGHT_SUFFIXES for file in files)
    if Checkpoint.local(name):
        return True
    from magus_runtime.llm.fallback import FallbackCheckpoint  # a slow import

    return FallbackCheckpoint.local(name) is not None


def _is_path(name: str) -> bool:
    return Path(os.path.expanduser(name)).exists()


def _models(profile: Profile) -> dict[str, tuple[str, Callable[[], Placement]]]:
    """Each one's name, and how it finds its place."""
    model, video, hearing = profile.model, profile.long_video, profile.hearing
    resolve = partial(Placement.resolve, model.backend, model.device)

    def listener() -> Placement:
        return Placement("torch", resolve(model.precision).device, "fp32")

    def transcriber() -> Placement:
        main = resolve(model.precision)
        return main if main.backend == "native" else listener()

    def generator(recipe: Recipe) -> Placement:
        return place(recipe, model.backend, str(resolve(model.precision).device))

    recipes = [Recipe(modality, **keys) for modality, keys in profile.generators.items()]
    return {
        "model": (model.name, partial(resolve, model.precision)),
        "retrieval": (video.retrieval, partial(resolve, video.precision)),
        "speech": (hearing.speech, transcriber),
        "sound": (hearing.sound, listener),
        **{recipe.modality: (recipe.name, partial(generator, recipe)) for recipe in recipes},
    }


def _missing(has_gpu: bool) -> dict[str, str]:
    """What is optional, absent and of use on this machine, and how to get it."""
    extras: list[tuple[str, object, str]] = [
        ("serve --replicas", find_spec("ray"), "run `pip install 'ray[serve]'`"),
        ("Parquet files in eval", find_spec("pyarrow"), "run `pip install pyarrow`"),
    ]
    if has_gpu:
        dali = "nvidia-dali-cuda130"
        extras += [
            ("small print and scans", ocr.is_installed(), INSTALL_ONNX_GPU),
            ("the fused decoder", find_spec("triton"), "run `pip install triton`"),
            ("the onnx backend", has_onnx_gpu(), INSTALL_ONNX_GPU),
            ("the tensorrt backend", tensorrt_module_name(), INSTALL_TENSORRT),
            ("decoding video on the GPU", version_of(dali), f"run `pip install '{dali}~=2.4.0'`"),
        ]
    else:
        extras += [("the onnx backend", find_spec("onnxruntime"), "run `pip install onnxruntime`")]
    return {use: remedy for use, is_there, remedy in extras if not is_there}
