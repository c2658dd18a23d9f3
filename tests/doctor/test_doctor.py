"""`magus doctor` on a machine with a GPU, and `magus doctor --check`."""

import json
import math
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from magus import InputError
from magus.doctor import checks, tiny_search
from magus.doctor.checks import Check, run_checks
from magus_engines.backends.tensorrt import load_tensorrt, unsupported_gpu
from magus_engines.placement import Placement
from magus_engines.weights.checkpoint import CheckpointFiles
from magus_kernels import native, selftest
from magus_kernels.toolchain import triton_obstacles

needs_native = pytest.mark.skipif(not native.instruction_sets(), reason="needs AVX2")


@pytest.fixture
def toolchain(tmp_path, monkeypatch):
    """A whole one, with an empty file for the driver."""
    driver = pytest.importorskip("triton.backends.nvidia.driver")
    (tmp_path / "libcuda.so.1").touch()
    monkeypatch.setenv("TRITON_LIBCUDA_PATH", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(driver, "libcuda_dirs", driver.libcuda_dirs.__wrapped__)


@pytest.fixture
def h100(monkeypatch):
    card = SimpleNamespace(name="H100", total_memory=80 * 2**30, major=9, minor=0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: card.name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (card.major, card.minor))
    return card


@pytest.mark.usefixtures("toolchain")
@pytest.mark.parametrize(
    ("variable", "value", "remedy"),
    [
        ("PATH", "/no/such", "apt install gcc"),
        ("CC", "no-such-cc", "correct or unset CC"),
        ("CC", "false", "apt install libc6-dev"),
        ("TRITON_CACHE_DIR", f"{__file__}/cache", "set TRITON_CACHE_DIR"),
    ],
)
def test_each_part_that_triton_lacks_has_its_remedy(monkeypatch, variable, value, remedy):
    assert triton_obstacles() == []
    monkeypatch.setenv(variable, value)
    (obstacle,) = triton_obstacles()
    assert remedy in obstacle


@pytest.mark.usefixtures("toolchain")
def test_missing_headers_and_a_missing_driver_are_named(monkeypatch, tmp_path):
    monkeypatch.setattr("sysconfig.get_paths", lambda _: {"include": tmp_path})
    monkeypatch.setattr("subprocess.check_output", lambda _: b"")  # of ldconfig
    monkeypatch.delenv("TRITON_LIBCUDA_PATH")
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    headers, driver = triton_obstacles()
    assert f"python3.{sys.version_info.minor}-dev" in headers
    assert "TRITON_LIBCUDA_PATH" in driver


@pytest.mark.usefixtures("toolchain", "h100")
def test_a_missing_compiler_is_a_problem_only_for_a_gpu(run_magus, profile, monkeypatch):
    monkeypatch.setenv("PATH", "/no/such")
    status, out, _ = run_magus("doctor", "--profile", profile(name="no hub name", device="cuda"))
    assert (status, "needs a C compiler" in out, "compute capability 9.0" in out) == (1, True, True)
    assert run_magus("doctor", "--profile", profile())[0] == 0


@pytest.mark.usefixtures("toolchain")
def test_tensorrt_rtx_refuses_a_card_that_it_has_no_target_for(h100, run_magus, profile, tmp_path):
    trt, gpu = pytest.importorskip("tensorrt_rtx_bindings"), torch.device("cuda")
    spec = SimpleNamespace(weights=SimpleNamespace(placement=Placement("tensorrt", gpu, "bf16")))
    with pytest.raises(InputError, match=r"no SM 9\.0.*pip install tensorrt-cu13"):
        load_tensorrt(trt, spec, None, ExitStack())

    keys = {"name": "no hub name", "device": "cuda"}
    report = json.loads(run_magus("doctor", "--json", "--profile", profile(**keys))[1])
    assert "no SM 9.0" in report["missing"]["the tensorrt backend"]
    status, out, _ = run_magus("doctor", "--profile", profile(**keys, backend="tensorrt"))
    assert (status, "no SM 9.0" in out) == (1, True)
    assert "no SM 9.0" in checks.search_checks([gpu], tmp_path)[-1].obstacle

    h100.major, h100.minor = 8, 9
    assert unsupported_gpu(gpu) is None


def test_a_check_that_raises_crashes_or_hangs_costs_only_itself(tmp_path):
    def check(error):
        return Check("", "", error, tolerance=0.5)

    sound = check(partial(float, 0.25))
    faulty = [partial(float, "wet"), partial(os._exit, 7), partial(float, "nan"), partial(abs, 1)]
    rows = run_checks([part for error in faulty for part in (check(error), sound)], tmp_path)
    rows += run_checks([check(partial(time.sleep, 600)), sound], tmp_path, limit_s=5)
    assert [row["verdict"] for row in rows] == ["failed", "ok"] * 5
    causes = ["ValueError: could not convert", "ended (status 7)", "not finite", "", "within 5 s"]
    for row, cause in zip(rows[::2], causes, strict=True):
        assert cause in (row["reason"] or "")
    json.dumps(rows, allow_nan=False)


def test_a_failure_is_in_the_table_and_the_exit_status(run_magus, monkeypatch):
    monkeypatch.setattr(selftest, "NATIVE_KERNELS", {})
    monkeypatch.setattr(selftest, "KERNELS", {})
    wrong = Check("search", "torch cpu fp32", partial(float, 0.75), 0.5)
    monkeypatch.setattr(checks, "search_checks", lambda *_: [wrong])
    status, out, _ = run_magus("doctor", "--check")
    *_, error, limit, _, verdict = out.split()
    assert (status, error, limit, verdict) == (1, "7.5e-01", "5.0e-01", "failed")
    assert run_magus("doctor", "--check", "--device", "cpu")[0] == 2


@pytest.fixture(scope="module")
def search_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("search")
    placement = Placement.resolve("torch", "cpu", "bf16")
    assert 0 < tiny_search.search_error(placement, folder) < tiny_search.TOLERANCES["bf16"] / 2
    return folder


@pytest.mark.parametrize("matrix", ["visual.blocks.0.attn.v", "model.layers.1.self_attn.k_proj"])
def test_the_search_catches_one_scrambled_matrix(search_folder, monkeypatch, matrix):
    read = CheckpointFiles.tensor

    def scrambled(checkpoint, name):
        tensor = read(checkpoint, name)
        return tensor.flip(0) if name == f"{matrix}.weight" else tensor

    monkeypatch.setattr(CheckpointFiles, "tensor", scrambled)
    error = tiny_search.search_error(Placement.resolve("torch", "cpu", "fp32"), search_folder)
    assert max(tiny_search.TOLERANCES.values()) < error < math.inf


@needs_native
@pytest.mark.parametrize("name", selftest.NATIVE_KERNELS)
def test_a_broken_native_kernel_is_caught(monkeypatch, name):
    assert selftest.NATIVE_KERNELS[name]() < selftest.TOLERANCE / 10
    real = native.kernels()
    broken = SimpleNamespace(
        Linear=lambda gains, *rest: real.Linear(1.1 * gains, *rest),
        pick_tokens=lambda logits, *picks: real.pick_tokens(1.1 * logits, *picks),
        has_wide_sums=real.has_wide_sums,
    )
    monkeypatch.setattr(native, "kernels", lambda: broken)
    assert selftest.NATIVE_KERNELS[name]() > selftest.TOLERANCE


@needs_native
@pytest.mark.slow
def test_the_whole_check_passes_and_leaves_nothing_behind(tmp_path):
    folders = dict.fromkeys(("HOME", "TMPDIR", "MAGUS_CACHE", "XDG_CACHE_HOME"), str(tmp_path))
    command = [sys.executable, "-m", "magus", "doctor", "--check", "--json"]
    done = subprocess.run(command, env=os.environ | folders, capture_output=True, text=True)
    assert (done.returncode, "Warning" in done.stderr) == (0, False), done.stdout + done.stderr
    rows = json.loads(done.stdout)["checks"]
    passed = {row["runs_on"] for row in rows if row["verdict"] == "ok"}
    assert passed >= {"torch cpu fp32", "native cpu int8", "onnx cpu int8"}
    if not torch.cuda.is_available():
        assert {row["verdict"] for row in rows if row["runs_on"] == "triton"} == {"not run"}
    assert list(tmp_path.iterdir()) == []


def test_the_checks_for_a_gpu_pass_on_the_stand_in(fast_cuda, search_folder):
    gpus = [torch.device("cuda", 0)]
    on_torch = [c for c in checks.search_checks(gpus, search_folder) if "torch cuda" in c.runs_on]
    on_triton = [c for c in checks.kernel_checks(gpus) if c.runs_on == "triton cuda:0"]
    assert (len(on_torch), len(on_triton)) == (2, len(selftest.KERNELS))
    for check in on_triton + on_torch:
        assert check.error() < check.tolerance, check
