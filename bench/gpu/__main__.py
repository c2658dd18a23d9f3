"""Runs one stage of `bench/gpu_check.sh`. It yields figures, which are written as they come."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from bench import attention, kernels, random_omni, report, sample_picture, standard_search
from bench.gpu import checks, decode, targets
from bench.gpu.peer import OmniPeer
from magus.benchmark.hardware import bandwidth_gb_s
from magus.benchmark.meter import bytes_per_step
from magus.profile import load_profile
from magus.service import Service
from magus_engines.checkpoint import Checkpoint
from magus_kernels import dispatch

Figures = Iterator[dict[str, Any]]

# These need no hub, and run on the GPU when there is one.
_KERNEL_TESTS = ["test_confidence.py", "test_kernels*.py", "test_attention.py", "test_fused*.py"]
_PROFILE = load_profile("paper")


@dataclass(frozen=True)
class Run:
    device: torch.device
    tiny: bool
    work: Path
    out: Path

    @property
    def folder(self) -> Path:
        return self.work / "model"

    def service(self, precision: str | None = None) -> Service:
        changes = {"name": str(self.folder), "backend": "torch", "device": str(self.device)}
        changes["precision"] = precision or ("fp32" if self.tiny else "bf16")
        return Service(_PROFILE.model_copy(update={"model": _PROFILE.model.replaced(changes)}))

    def peer(self) -> OmniPeer:
        dtype = torch.float32 if self.tiny else torch.bfloat16
        return OmniPeer(self.folder, dtype, self.device, _PROFILE.model.image_tokens)

    def step_ms(self, generate: Callable[[int], object], num_steps: int) -> float:
        return decode.step_ms(generate, *((4, 1) if self.tiny else (num_steps, 3)))


def _tests(run: Run) -> Figures:
    if run.tiny:  # `make test` runs the rest
        yield checks.run_tests(["tests/test_confidence.py", "-k", "ties"])
        return
    files = [str(path) for pattern in _KERNEL_TESTS for path in Path("tests").glob(pattern)]
    yield checks.run_tests(["tests/gpu", *files])


def _tensorrt(run: Run) -> Figures:
    yield checks.run_tests(["tests/gpu/test_tensorrt.py"])


def _model(run: Run) -> Figures:
    size: Literal["tiny", "7b"] = "tiny" if run.tiny else "7b"
    random_omni.save(run.folder, size, run.device)
    yield {"size": size, "weights": "random"}


def _decode(run: Run, precision: str | None = None) -> Figures:
    bandwidth = bandwidth_gb_s(run.device, run.tiny)
    with closing(run.service(precision)) as service:
        model = service.model()
        step_ms = run.step_ms(decode.branches(model, 1, decode.SHORT_PROMPT_TOKENS), 128)
        gb = bytes_per_step(Checkpoint.open(str(run.folder)), service.placement) / 1e9
        yield {
            "runs_on": str(service.placement),
            "step_ms": step_ms,
            "tokens_per_s": 1000 / step_ms,
            "gb_per_step": gb,
            "bandwidth_gb_s": bandwidth,
            "share": gb / (step_ms / 1000) / bandwidth,
        }
        for count in (1, 16):
            generate = decode.branches(model, count, 300 if run.tiny else 8192)
            yield {f"long_{count}_step_ms": run.step_ms(generate, 128)}


def _search(run: Run) -> Figures:
    peer = run.peer()
    yield {"transformers_step_ms": run.step_ms(decode.peer_branch(peer), 32)}
    photos = sample_picture.save_many(1 + (1 if run.tiny else 5), run.work)
    with closing(run.service()) as service:
        same_calls = partial(standard_search.replay, peer, service)
        yield standard_search.measure(service, {"same_calls": same_calls}, photos)


def _compiled_peer(run: Run) -> Figures:
    # On a GPU, `generate` compiles its step when the cache is static.
    generate = decode.peer_branch(run.peer(), cache_implementation="static", max_cache_len=256)
    yield {"transformers_step_ms": run.step_ms(generate, 64)}


def _wan(run: Run) -> Figures:
    from bench.gpu import wan  # only this stage needs diffusers

    return wan.measure(run.work / "wan", run.device, run.tiny)


def _kernel_stage(
    measure: Callable[[torch.device, bool], dict[str, Any]],
) -> Callable[[Run], Figures]:
    def stage(run: Run) -> Figures:
        dispatch.TRITON_DEVICE_TYPES.add(run.device.type)  # on a CPU, the interpreter
        yield measure(run.device, run.tiny)

    return stage


STAGES: dict[str, Callable[[Run], Figures]] = {
    "tests": _tests,
    "tensorrt": _tensorrt,
    "model": _model,
    "decode": _decode,
    "search": _search,
    "kernels": _kernel_stage(kernels.measure),
    "attention": _kernel_stage(attention.measure),
    "decode_int8": lambda run: _decode(run, "int8"),
    "compiled_peer": _compiled_peer,
    "wan": _wan,
    "targets": lambda run: iter([dict(targets.verdicts(run.out))]),
}


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("--device", type=torch.device, required=True)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    arguments = vars(parser.parse_args())
    stage = arguments.pop("stage")
    figures: dict[str, Any] = {}
    run = Run(**arguments)
    for more in STAGES[stage](run):
        figures |= more
        report.write(run.out / f"{stage}.json", figures, run.device)
    return 0 if figures.get("ok", True) else 1


sys.exit(main())
