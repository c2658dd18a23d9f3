"""Runs one stage of `bench/gpu_check.sh`. It yields figures, which are written as they come."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from bench import attention, kernels, report, sample_picture, standard_search
from bench.gpu import checks, decode, searches, switches
from bench.gpu.run import Figures, Model, Run
from magus.benchmark.hardware import bandwidth_gb_s
from magus.benchmark.meter import bytes_per_step
from magus.doctor import tiny_search
from magus.profiles import load_profile
from magus.service import Service
from magus_engines.models.registry import Checkpoint
from magus_kernels import dispatch

if TYPE_CHECKING:
    from bench.gpu.peer import OmniPeer

_SKIPPED = 77  # the exit status
# These need no hub, and run on the GPU when there is one.
_KERNEL_TESTS = [
    *(f"kernels/test_{name}.py" for name in ("attention", "confidence", "delta_net", "kernels")),
    *(f"kernels/test_{name}.py" for name in ("experts", "quantized_matmul", "selftest")),
    *(f"engines/runners/test_{name}.py" for name in ("fused*", "bucketed_tower")),
]
# Whole models in tiny form, against the CPU. `make test` runs these on the stand-in card.
_MODEL_TESTS = [
    *(f"engines/models/test_{name}.py" for name in ("gpu_models", "qwen_vision")),
    *("engines/layers/test_moe.py", "engines/weights/test_formats.py"),
    *("runtime/auxiliary/test_gpu_media.py", "runtime/core/test_sampling.py"),
]
_NEED_THE_HUB = "transcribed or long_video"  # for Whisper
_TENSORRT_TESTS = "tests/gpu/test_tensorrt.py"
_RECURRENT_STATES = 64  # so that none of 16 branches waits for one
_TEST_PROCESSES = 8  # their time goes into Triton's compiler, which uses one core


def kernel_test_files(root: Path) -> list[Path]:
    return [path for pattern in _KERNEL_TESTS for path in sorted(root.glob(f"tests/{pattern}"))]


def _tests(run: Run) -> Figures:
    if run.tiny:  # `make test` runs the rest
        yield checks.run_tests(["tests/kernels/test_confidence.py", "-k", "ties"])
        return
    files = map(str, kernel_test_files(Path()))
    options = [f"--numprocesses={_TEST_PROCESSES}", "-m", "not slow and not pretrained"]
    yield checks.run_tests([*options, f"--ignore={_TENSORRT_TESTS}", "tests/gpu", *files])


def _model_tests(run: Run) -> Figures:
    if run.tiny:
        yield checks.run_tests(["--real-card", "tests/runtime/core/test_sampling.py"])
        return
    options = [f"--numprocesses={_TEST_PROCESSES}", "--real-card", "-k", f"not ({_NEED_THE_HUB})"]
    yield checks.run_tests([*options, *(f"tests/{name}" for name in _MODEL_TESTS)])


def _tensorrt(run: Run) -> Figures:
    from magus_engines.backends.tensorrt import unsupported_gpu

    obstacle = unsupported_gpu(run.device)
    yield {"skipped": obstacle} if obstacle else checks.run_tests([_TENSORRT_TESTS])


def _doctor(run: Run) -> Figures:
    from magus.doctor.checks import check_machine, describe_checks

    print(describe_checks(found := check_machine()))
    yield found


def _model(run: Run) -> Figures:
    run.save_models()
    yield {"weights": "random"}


def _one_branch(run: Run, service: Service) -> dict[str, Any]:
    bandwidth = bandwidth_gb_s(run.device, run.tiny)
    step_ms = run.step_ms(decode.branches(service.model(), 1, decode.SHORT_PROMPT_TOKENS), 128)
    gb = bytes_per_step(Checkpoint.open(service.profile.model.name), service.placement) / 1e9
    return {
        "runs_on": str(service.placement),
        "step_ms": step_ms,
        "tokens_per_s": 1000 / step_ms,
        "gb_per_step": gb,
        "bandwidth_gb_s": bandwidth,
        "share": gb / (step_ms / 1000) / bandwidth,
    }


def _decode(run: Run, model: Model = "omni", precision: str | None = None) -> Figures:
    with run.service(model, precision) as service:
        yield from _steps(run, service)


def _steps(run: Run, service: Service) -> Figures:
    yield {"load_s": run.load_s(service)}
    yield _one_branch(run, service)
    for count in (1, 16):
        generate = decode.branches(service.model(), count, 300 if run.tiny else 8192)
        yield {f"long_{count}_step_ms": run.step_ms(generate, 128)}


def _qwen(run: Run, model: Model, size: str) -> Figures:
    photos = sample_picture.save_many(2 if run.tiny else 6, run.work)
    with (
        run.saved_qwen(model, size),
        run.service(model, recurrent_states=_RECURRENT_STATES) as service,
    ):
        yield from _steps(run, service)
        yield {"search": standard_search.measure(service, {}, photos)}


def _decode_int4(run: Run) -> Figures:
    """Only the first load compiles kernels and checks them. The files are in the page cache."""
    with run.service("gptq") as service:
        yield {"first_load_s": run.load_s(service)}
    yield from _decode(run, "gptq")


def _small(run: Run) -> Figures:
    warm_up, *_ = photos = sample_picture.save_many(2 if run.tiny else 6, run.work)
    with run.service("small") as service:
        yield _one_branch(run, service)
        yield {"search": standard_search.measure(service, {}, photos)}
    placement, folder = service.placement, run.folder("small")
    error = tiny_search.difference(
        tiny_search.search(placement, folder, warm_up), tiny_search.plain_search(folder, warm_up)
    )
    yield {"error_nats": error, "ok": error <= tiny_search.TOLERANCES[placement.precision]}


def _peer(run: Run) -> "OmniPeer":
    from bench.gpu.peer import OmniPeer  # Transformers takes seconds to import

    dtype = torch.float32 if run.tiny else torch.bfloat16
    return OmniPeer(run.folder(), dtype, run.device, load_profile("paper").model.image_tokens)


def _search(run: Run) -> Figures:
    peer = _peer(run)
    yield {"transformers_step_ms": run.step_ms(decode.peer_branch(peer), 32)}
    photos = sample_picture.save_many(1 + (1 if run.tiny else 5), run.work)
    with run.service() as service:
        same_calls = partial(standard_search.replay, peer, service)
        yield standard_search.measure(service, {"same_calls": same_calls}, photos)


def _compiled_peer(run: Run) -> Figures:
    # On a GPU, `generate` compiles its step when the cache is static.
    generate = decode.peer_branch(_peer(run), cache_implementation="static", max_cache_len=256)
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
    "model_tests": _model_tests,
    "tensorrt": _tensorrt,
    "doctor": _doctor,
    "model": _model,
    "decode": _decode,
    "search": _search,
    "concurrent": searches.measure,
    "small": _small,
    "decode_int4": _decode_int4,
    "decode_int8": partial(_decode, precision="int8"),
    "qwen3_vl": partial(_qwen, model="qwen3-vl", size="8b"),
    "qwen3_5": partial(_qwen, model="qwen3.5", size="9b"),
    "kernels": _kernel_stage(kernels.measure),
    "attention": _kernel_stage(attention.measure),
    "compiled_peer": _compiled_peer,
    "wan": _wan,
    **{switch: partial(switches.measure, switch) for switch in switches.WORKLOADS},
}


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("--device", type=torch.device, required=True)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--work", type=Path, required=True)
    arguments = vars(parser.parse_args())
    stage = arguments.pop("stage")
    run = Run(**arguments)
    figures: dict[str, Any] = {"tiny": run.tiny}
    for more in STAGES[stage](run):
        figures |= more
        report.write(run.work / "stages" / f"{stage}.json", figures, run.device)
    if "skipped" in figures:
        return _SKIPPED
    return 0 if figures.get("ok", True) else 1


if __name__ == "__main__":
    sys.exit(main())
