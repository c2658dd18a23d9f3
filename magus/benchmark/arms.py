"""The profiles that are compared: each backend and precision, and each optimisation turned off."""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from magus.benchmark.traffic import Figures
from magus.benchmark.workloads import WORKLOADS, Plan
from magus.profile import Profile
from magus.terminal import tell
from magus_engines.errors import InputError
from magus_engines.placement import Placement


class Arm(NamedTuple):
    profile: Profile
    placement: Placement
    without: str | None = None  # the optimisation that is off

    @classmethod
    def of(cls, profile: Profile, section: str, without: str | None, **changes: Any) -> "Arm":
        profile = profile.model_copy(update={section: getattr(profile, section).replaced(changes)})
        model = profile.model
        return cls(
            profile, Placement.resolve(model.backend, model.device, model.precision), without
        )


def combinations(profile: Profile, backends: Sequence[str], precisions: Sequence[str]) -> list[Arm]:
    """Refuses at once what cannot run."""
    pairs = dict.fromkeys(product(backends or [None], precisions or [None]))
    return [Arm.of(profile, "model", None, backend=b, precision=p) for b, p in pairs]


def ablations(arm: Arm, workload: str) -> Iterator[Arm]:
    """One for each optimisation that is on, and that bears on the workload."""
    profile, media = arm.profile, WORKLOADS[workload].media
    switches: list[tuple[str, str, dict[str, Any]]] = [
        ("prefix cache", "runtime", {"prefix_cache": False}),
        ("batching", "runtime", {"batching": False}),
        ("chunked prefill", "runtime", {"step_tokens": profile.runtime.kv_pool_tokens}),
    ]
    if workload != "decode":
        # Shared KV spares the encoder too, so its cache may show only once that is off.
        switches[1:1] = [
            ("encoder cache", "runtime", {"encoder_cache_mib": 0}),
            ("both caches", "runtime", {"prefix_cache": False, "encoder_cache_mib": 0}),
        ]
    if arm.placement.precision == "int8":
        precision = "fp32" if arm.placement.device.type == "cpu" else "fp16"
        switches.append(("8-bit weights", "model", {"precision": precision}))
    if media == "video":
        switches.append(("retrieval", "long_video", {"full_scan": True}))
    seen = [profile]
    for name, section, changes in switches:
        try:
            ablated = Arm.of(profile, section, name, **changes)
        except InputError as error:
            tell(f"not run without {name}: {error}")
            continue
        if ablated.profile not in seen:
            seen.append(ablated.profile)
            yield ablated


def measure(arms: Sequence[Arm], plans: Sequence[Plan], ablate: bool) -> list[Figures]:
    results: list[Figures] = []
    for plan, whole in product(plans, arms):
        first = len(results)
        for arm in (whole, *(ablations(whole, plan.workload) if ablate else ())):
            tell(f"on {arm.placement}" + (f" without {arm.without}" if arm.without else ""))
            figures = _in_a_new_process(arm.profile, plan)
            if figures.pop("is_bad_input", False) and not results:  # else the others are kept
                raise InputError(figures["error"])
            names = {"workload": plan.workload, "runs_on": str(arm.placement)}
            results.append(names | {"without": arm.without} | figures)
        for ablated in results[first + 1 :]:
            for off, on in zip(
                ablated.get("warm", ()), results[first].get("warm", ()), strict=False
            ):
                if off["finished"] and on["finished"]:
                    off["slowdown"] = off["total_s"]["p50"] / on["total_s"]["p50"]
    return results


def _in_a_new_process(profile: Profile, plan: Plan) -> Figures:
    """So that it starts cold, its peak of memory is its own, and its death costs no other."""
    with TemporaryDirectory() as folder:
        order = Path(folder, "order.json")
        order.write_text(json.dumps([profile.model_dump(), plan.model_dump()]))
        # -P: no file in the current folder is taken for a module. Only the report is on stdout.
        command = [sys.executable, "-P", "-m", "magus.benchmark.local", str(order)]
        if status := subprocess.run(command, stdout=2, check=False).returncode:
            return {"error": f"its process ended with status {status}"}
        return json.loads(order.read_text())
