"""The profiles that are compared: each backend and precision, and each optimisation turned off."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from magus.benchmark import hardware
from magus.benchmark.traffic import Figures, failed
from magus.benchmark.workloads import BenchPlan
from magus.fitting import own_outline
from magus.profile import Profile
from magus.terminal import tell
from magus_engines.errors import InputError, MagusError
from magus_engines.placement import Obstacle, Placement, no_obstacle
from magus_engines.runners.loader import can_fuse


class Variant(NamedTuple):
    profile: Profile
    placement: Placement
    without: str | None = None  # the optimisation that is off

    @classmethod
    def of(
        cls, profile: Profile, without: str | None = None, obstacle: Obstacle = no_obstacle
    ) -> "Variant":
        model = profile.model
        placement = Placement.resolve(model.backend, model.device, model.precision, obstacle)
        return cls(profile, placement, without)


def combinations(
    profile: Profile, backends: Sequence[str], precisions: Sequence[str]
) -> list[Variant]:
    """The pairs that can run. A backend or a precision that is in none of them is refused."""
    arms, errors = {}, {}
    model = profile.model
    for pair in product(backends or [model.backend], precisions or [model.precision]):
        try:
            keys = {"backend": pair[0], "precision": pair[1]}
            arms[pair] = Variant.of(profile.with_sections(model=keys))
        except InputError as error:
            errors[pair] = error
    for pair, cause in errors.items():
        if not all(name in names for name, *names in zip(pair, *arms, strict=True)):
            raise cause
    for pair, cause in errors.items():
        tell(f"not run on {pair[0]} {pair[1]}: {cause}")
    return list({arm.placement: arm for arm in arms.values()}.values())


def ablations(arm: Variant, workload: str) -> Iterator[Variant]:
    """One for each optimisation that is on, and that bears on the workload."""
    seen = [arm.profile]
    obstacle = own_outline(arm.profile.model.name, "bench").config.decoder.obstacle
    for name, section, changes in _switches(arm, workload):
        try:
            ablated = Variant.of(arm.profile.with_sections(**{section: changes}), name, obstacle)
        except InputError as error:
            tell(f"not run without {name}: {error}")
            continue
        if ablated.profile not in seen:
            seen.append(ablated.profile)
            yield ablated


def _switches(arm: Variant, workload: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each is a name, a section of the profile, and the keys there that turn it off."""
    yield "prefix cache", "runtime", {"prefix_cache": False}
    if workload != "decode":
        yield "encoder cache", "runtime", {"encoder_cache_mib": 0}
        # Shared KV spares the encoder too, so its cache may show only once that is off.
        yield "both caches", "runtime", {"prefix_cache": False, "encoder_cache_mib": 0}
    if workload == "search":
        yield "media first", "search", {"prompt_order": "role_first"}
    if workload == "long-video":
        yield "retrieval", "long_video", {"full_scan": True}
    if workload in ("long-video", "generation"):  # the others force their lengths, without drafts
        yield "speculative decoding", "runtime", {"speculative_decoding": False}
    yield "batching", "runtime", {"batching": False}
    yield "chunked prefill", "runtime", {"step_tokens": arm.profile.runtime.kv_pool_tokens}
    for name, key in _gpu_switches(arm, workload):
        yield name, "runtime", {key: False}
    backend, device = arm.placement.backend, arm.placement.device
    if backend == "native":  # it has no other precision
        yield "native kernels", "model", {"backend": "onnx", "precision": "int8"}
        yield "native kernels and 8-bit weights", "model", {"backend": "auto", "precision": "fp32"}
    elif arm.placement.precision == "int8":
        wide = "fp32" if device.type == "cpu" else "auto"
        yield "8-bit weights", "model", {"backend": backend, "precision": wide}


def _gpu_switches(arm: Variant, workload: str) -> Iterator[tuple[str, str]]:
    runtime, search, placement = arm.profile.runtime, arm.profile.search, arm.placement
    if placement.device.type != "cuda":
        return
    is_fused = can_fuse(placement) and runtime.fused_decoder
    if placement.backend == "torch" and runtime.cuda_graphs:
        yield "CUDA graphs", "cuda_graphs"
        if is_fused:
            yield "piecewise graphs", "piecewise_graphs"
        if workload != "decode":
            yield "tower graphs", "tower_graphs"
    if is_fused:
        yield "fused decoder", "fused_decoder"
        yield "cascade attention", "cascade_attention"
    yield "overlap scheduling", "overlap_scheduling"
    if workload != "decode" and search.top_p < 1 and search.temperature > 0:
        yield "batched sampling", "batched_sampling"
    if workload in ("long-video", "generation"):
        yield "stream priority", "stream_priority"
    if placement.precision == "int4":
        yield "repacking on the device", "repack_on_device"


def measure(arms: Sequence[Variant], plans: Sequence[BenchPlan], ablate: bool) -> list[Figures]:
    measured: list[tuple[Variant, Figures]] = []

    def run(arm: Variant, plan: BenchPlan) -> tuple[Variant, Figures]:
        tell(f"on {arm.placement}" + (f" without {arm.without}" if arm.without else ""))
        names = {"workload": plan.workload, "runs_on": str(arm.placement), "without": arm.without}
        result = names | _in_a_new_process(arm.profile, plan)
        backend, device, precision = str(result["runs_on"]).split()  # `auto` goes by the model
        placement = Placement(backend, torch.device(device), precision)
        measured.append((arm._replace(placement=placement), result))
        return measured[-1]

    for plan, asked in product(plans, arms):
        arm, whole = run(asked, plan)
        for ablated in ablations(arm, plan.workload) if ablate and "warm" in whole else ():
            for off, on in zip(run(ablated, plan)[1].get("warm", ()), whole["warm"], strict=False):
                if off["finished"] and on["finished"]:
                    off["slowdown"] = off["total_s"]["p50"] / on["total_s"]["p50"]

    # Only now, so that this process holds none of a GPU's memory while the others run.
    read_gb_s, matmul_gop_s = cache(hardware.bandwidth_gb_s), cache(hardware.matmul_gop_s)
    for (_, placement, _), result in measured:
        if "warm" in result:
            _add_ceilings(result, read_gb_s(placement.device), matmul_gop_s(placement))
    return [result for _, result in measured]


def _add_ceilings(result: Figures, read_gb_s: float, matmul_gop_s: float) -> None:
    result |= {"read_gb_s": read_gb_s, "matmul_gop_s": matmul_gop_s}
    for run in (result["cold"], *result["warm"]):
        for work in run["engines"].values():
            least_s = max(work["gb"] / read_gb_s, work["gop"] / matmul_gop_s)
            work["share_of_ceiling"] = least_s / work["seconds"]


def _in_a_new_process(profile: Profile, plan: BenchPlan) -> Figures:
    """So that it starts cold, its peak of memory is its own, and its death costs no other."""
    with TemporaryDirectory() as folder:
        plan_file = Path(folder, "plan.json")
        plan_file.write_text(json.dumps([profile.model_dump(), plan.model_dump()]))
        # -P: no file in the current folder is taken for a module. Only the report is on stdout.
        command = [sys.executable, "-P", "-m", "magus.benchmark", str(plan_file)]
        env = os.environ | {"TMPDIR": folder}  # so that its media goes even if it is killed
        if status := subprocess.run(command, stdout=2, env=env, check=False).returncode:
            return failed(MagusError(f"its process ended with status {status}"))
        return json.loads(plan_file.read_text())
