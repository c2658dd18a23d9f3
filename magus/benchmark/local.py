"""The runtime itself as the target. As a program, it measures the order in the file it is given."""

import asyncio
import json
import resource
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import torch

from magus.benchmark import hardware, traffic
from magus.benchmark.meter import Meter
from magus.benchmark.traffic import Figures, Trial, covered_s
from magus.benchmark.workloads import Plan
from magus.blocking import run_blocking
from magus.outputs import Outputs
from magus.profile import Profile
from magus.service import Service
from magus.terminal import tell
from magus_engines.checkpoint import Checkpoint
from magus_engines.errors import InputError, MagusError
from magus_runtime.budget import GIB
from magus_runtime.calls import Tap
from magus_runtime.prompt import Message, Prompt

MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024


def measure(profile: Profile, plan: Plan, folder: Path) -> Figures:
    """What is generated goes into `folder`."""
    began_at = time.perf_counter()
    with closing(Service(profile)) as service:
        target = _Runtime(service, folder)
        load_s = time.perf_counter() - began_at

        async def run() -> Figures:
            # As many as a server has, so that requests wait for the model and not for a thread.
            threads = ThreadPoolExecutor(4 * profile.serve.max_running)
            asyncio.get_running_loop().set_default_executor(threads)
            return await traffic.measure(target, plan, tell)

        figures = run_blocking(run())
    # Only now, so that its buffers count in no peak and need no room beside the model.
    read_gb_s = hardware.bandwidth_gb_s(service.placement.device)
    matmul_gop_s = hardware.matmul_gop_s(service.placement)
    for run_figures in (figures["cold"], *figures["warm"]):
        for stage, engine in run_figures["engines"].items():
            ceiling = read_gb_s if stage == "decode" else matmul_gop_s
            engine["share_of_ceiling"] = engine["giga_per_s"] / ceiling
    return figures | {"load_s": load_s, "read_gb_s": read_gb_s, "matmul_gop_s": matmul_gop_s}


class _Runtime:
    def __init__(self, service: Service, folder: Path) -> None:
        self._service, self._outputs = service, Outputs(folder)
        self._free_at_first_gib = self._free_gpu_gib()
        self._model = service.model()
        self._meter = Meter(self._model.loop.executor, Checkpoint.open(service.profile.model.name))

    async def ask(self, trial: Trial) -> None:
        service, workload = self._service, trial.workload
        if workload.options is None:
            return await self._decode(trial)
        given = trial.text, trial.media, workload.choices, service.settings(workload.options)
        job = await asyncio.to_thread(service.prepare, *given, self._outputs)
        job.request.ignores_end = workload.needs_only_the_main_model
        job.journal.listener = lambda name, _: trial.note_output() if name == "node" else None
        trial.count(asdict((await job.run()).usage))
        if job.symphony:
            trial.stages_s["indexing"] = job.journal.paused_s
        for stage in dict.fromkeys(span.stage for span in job.journal.spans):
            spans = (span for span in job.journal.spans if span.stage == stage)
            trial.stages_s[stage] = covered_s((span.start_s, span.end_s) for span in spans)

    async def _decode(self, trial: Trial) -> None:
        def take(*_: object) -> bool:
            trial.note_output()
            return False

        request, prompt = self._model.request(), Prompt([Message("user", [trial.text])])
        reply = await request.generate(prompt, trial.tokens, ignore_end=True, tap=Tap(take))
        traffic.require_length(len(reply.tokens), trial.tokens)
        trial.count(asdict(request.account))

    @contextmanager
    def watching(self, trials: Sequence[Trial]) -> Iterator[Figures]:
        meter, figures = self._meter, Figures()
        meter.seconds.clear()
        meter.giga_work.clear()
        with suppress(OSError):  # only Linux can forget the peak so far
            Path("/proc/self/clear_refs").write_text("5")
        yield figures
        busy_s = covered_s((trial.arrived_at, trial.ended_at) for trial in trials)
        figures["engines"] = {
            stage: {
                "seconds": seconds,
                "share_of_time": seconds / busy_s,
                "giga_per_s": meter.giga_work[stage] / seconds,
            }
            for stage, seconds in meter.seconds.items()
        }
        if trials[0].workload.needs_only_the_main_model:
            figures["share_outside_engines"] = 1 - sum(meter.seconds.values()) / busy_s
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * MAXRSS_BYTES
        figures["peak_gib"] = peak_bytes / GIB
        if self._free_at_first_gib:  # allocators keep what they took, so this is their peak
            figures["gpu_gib"] = self._free_at_first_gib - self._free_gpu_gib()

    def _free_gpu_gib(self) -> float:
        device = self._service.placement.device
        return torch.cuda.mem_get_info(device)[0] / GIB if device.type == "cuda" else 0


def _carry_out(order: Path) -> None:
    """Replaces the order by its figures."""
    profile, plan = json.loads(order.read_text())
    try:
        figures = measure(Profile(**profile), Plan(**plan), order.parent)
    except (MagusError, OSError) as error:
        figures = {"error": str(error), "is_bad_input": isinstance(error, InputError)}
    order.write_text(json.dumps(figures))


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        _carry_out(Path(sys.argv[1]))
