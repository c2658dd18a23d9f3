"""The host's side of the onnx and tensorrt backends on the stand-in card, and `magus bench`."""

import json
import subprocess
from pathlib import Path

import onnxruntime
import pytest
import torch

from magus.benchmark import hardware, local
from magus.benchmark.workloads import STANDARD_SEARCH
from tests.engines.models.test_gpu_models import SMALL, assert_same_scores, every_kind_of_call
from tests.helpers import fake_tensorrt


class Binding(onnxruntime.IOBinding):
    """Is told of the card, whose addresses the CPU can read."""

    def bind_input(self, name, device_type, device_id, *tensor):
        assert (device_type, device_id) == ("cuda", 0)
        super().bind_input(name, "cpu", 0, *tensor)

    def bind_output(self, name, device_type, device_id):
        assert (device_type, device_id) == ("cuda", 0)
        super().bind_output(name, "cpu", 0)


class CudaSession(onnxruntime.InferenceSession):
    def __init__(self, path, options, providers, provider_options):
        super().__init__(path, options, ["CPUExecutionProvider"])
        self._asked_for = providers

    def get_providers(self):
        return self._asked_for

    def io_binding(self):
        return Binding(self)


@pytest.fixture
def tensorrt(monkeypatch):
    for module in ("placement", "backends"):
        name = f"magus_engines.{module}.tensorrt_module_name"
        monkeypatch.setattr(name, lambda: fake_tensorrt.__name__)


@pytest.fixture
def onnx(monkeypatch):
    def from_dlpack(capsule, wrap=torch.from_dlpack):
        return wrap(capsule).pin_memory().cuda(non_blocking=True)

    monkeypatch.setattr("magus_engines.placement.has_onnx_gpu", lambda: True)
    monkeypatch.setattr(onnxruntime, "InferenceSession", CudaSession)
    monkeypatch.setattr(torch, "from_dlpack", from_dlpack)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["onnx", "tensorrt"])
def test_engines_score_as_torch_and_wait_once_a_step(request, fast_cuda, load, backend):
    request.getfixturevalue(backend)
    on_card = load(**SMALL, backend=backend, device="cuda")
    assert_same_scores(on_card, load(**SMALL), "smolvlm", tolerance=1e-3)
    assert set(on_card.backends.values()) == {f"{backend} cuda fp32"}
    fast_cuda.reset()
    every_kind_of_call(on_card, 6)
    assert len(fast_cuda.syncs) == 6, fast_cuda.syncs


def test_bench_measures_the_card(fast_cuda, run_magus, profile, monkeypatch):
    def run_here(command, run=subprocess.run, **options):
        """Another process would have no card."""
        if local.__package__ not in command:
            return run(command, **options)
        local.carry_out(Path(command[-1]))
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "run", run_here)
    quick = {"_READ_BYTES": 2**22, "_EVICTING_BYTES": 64, "_MATRIX_SIDES": (64,), "_RUNS": 1}
    for name, value in quick.items():
        monkeypatch.setattr(hardware, name, value)
    monkeypatch.setitem(STANDARD_SEARCH, "advice_tokens", 4)

    reports = []
    for device in ("cuda", "cpu"):
        flags = ["--requests", 1, "--json", "--profile", profile(**SMALL, device=device)]
        status, out, err = run_magus("bench", *flags)
        assert status == 0, err
        reports.append(json.loads(out))
    assert [report["setup"]["gpu"] for report in reports] == ["Fake GPU", None]
    got, want = (report["results"][0]["cold"] for report in reports)
    assert (got["finished"], got["usage"]["calls"]) == (1, want["usage"]["calls"])
    assert sorted(got["engines"]) == ["decode", "prefill", "towers"]
    assert got["engines"]["towers"]["gop"] == want["engines"]["towers"]["gop"]
    assert all(work["seconds"] > 0 for work in got["engines"].values())
