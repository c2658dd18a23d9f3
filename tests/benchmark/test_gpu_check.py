"""bench/gpu_check.sh at tiny sizes on the CPU: a rehearsal before time on a GPU is spent."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench.gpu import results
from bench.gpu.__main__ import STAGES, kernel_test_files
from bench.gpu.run import Run

ROOT = Path(__file__).parents[2]
# By import name: what the GPU host has of magus's dependencies. The rest must come with --pack.
HOST = """accelerate huggingface_hub hypothesis jinja2 matplotlib numpy onnx onnxruntime onnxscript
packaging PIL prometheus_client psutil pyarrow pybind11 pytest _pytest rich safetensors setuptools
tokenizers torch torchvision tqdm transformers triton typer typing_extensions xxhash"""
# As sitecustomize.py: our code imports nothing else, whatever is installed here.
AS_ON_THE_HOST = """
import builtins, sys
real_import = builtins.__import__

def is_ours(name):
    return name.partition(".")[0] in ("bench", "tests") or name.startswith("magus")

def checked_import(name, globals=None, locals=None, fromlist=(), level=0):
    top, importer = name.partition(".")[0], getattr((globals or {{}}).get("__spec__"), "name", "")
    if is_ours(importer) and not (is_ours(top) or top in {{*sys.stdlib_module_names, *{}}}):
        raise ModuleNotFoundError(f"the GPU host has no {{top}}", name=top)
    return real_import(name, globals, locals, fromlist, level)

builtins.__import__ = checked_import
"""


def like_the_host(site):
    packing = re.findall(r'download "\$WHEELS" (.*)', (ROOT / "bench/gpu_check.sh").read_text())
    packed = re.findall(r"\w+", " ".join(packing).replace("-", "_"))
    site.mkdir(parents=True)
    (site / "sitecustomize.py").write_text(AS_ON_THE_HOST.format([*HOST.split(), *packed]))


def gpu_check(folder, *arguments):
    tools = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"OUT": folder / "out", "WORK": folder / "work", "PATH": tools}
    command = [ROOT / "bench/gpu_check.sh", "--device", "cpu", "--tiny", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def read(folder, name):
    return json.loads((folder / "out" / name).read_text())


@pytest.mark.slow
def test_every_stage_runs_and_a_failed_one_spares_the_others(tmp_path):
    like_the_host(tmp_path / "work/site")
    for call in ([], ["switches"], ["extras", "qwen", "wan"]):
        done = gpu_check(tmp_path, *call)
        assert done.returncode == 0, done.stdout + done.stderr
    assert len(list((tmp_path / "out").rglob("*"))) <= 8
    assert read(tmp_path, "results.json").keys() == {"build", *STAGES} - {"tensorrt"}
    verdicts = read(tmp_path, "targets.json")
    unmeasured = [name for name, verdict in verdicts.items() if verdict["met"] is None]
    assert unmeasured == ["confidence, least lead over compiled"]  # compiled only on a GPU

    (tmp_path / "work/tiny-models/omni/config.json").unlink()
    done = gpu_check(tmp_path, "decode", "attention")
    after = read(tmp_path, "results.json")
    assert done.returncode == 1
    assert [name for name, stage in after.items() if stage["status"] != "ok"] == ["decode"]
    assert (list(after)[-1], "step_ms" in after["decode"]) == ("attention", False)


@pytest.mark.slow
def test_the_host_can_import_the_tests_that_only_a_gpu_runs(tmp_path):
    like_the_host(tmp_path / "site")
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    files = [*ROOT.glob("tests/gpu/test_*.py"), *kernel_test_files(ROOT)]
    files.remove(ROOT / "tests/gpu/test_tensorrt.py")
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", *files]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


def test_results_add_up_though_either_folder_is_lost(tmp_path):
    work, out = tmp_path / "work", tmp_path / "out"

    def add(stage, status="ok", gpu="H100", **figures):
        for folder in (work / "stages", out):
            folder.mkdir(parents=True, exist_ok=True)
        figures |= {"setup": {"gpu": gpu}, "tiny": False}
        (work / f"stages/{stage}.json").write_text(json.dumps(figures))
        results.add(work, out, stage, status, 1)
        return read(tmp_path, "targets.json")["decode, times Transformers"]["value"]

    assert add("decode", step_ms=8) is None
    shutil.rmtree(out)
    assert add("search", transformers_step_ms=24) == 3
    shutil.rmtree(work)
    assert add("decode", step_ms=6) == 4
    assert add("decode", "not run: out of time") == 4
    assert add("decode", gpu="H200", step_ms=4) is None  # two cards make no ratio
    assert list(read(tmp_path, "results.json")) == ["search", "decode"]


def test_the_tensorrt_stage_is_skipped_on_an_h100(monkeypatch, tmp_path):
    pytest.importorskip("tensorrt_rtx_bindings")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    (figures,) = STAGES["tensorrt"](Run(torch.device("cuda"), False, tmp_path))
    assert "has no SM 9.0" in figures["skipped"]


def test_a_skip_is_a_failure_unless_a_package_is_missing(tmp_path):
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('no_such')")
    (tmp_path / "test_cases.py").write_text(
        "import pytest\ndef test_passes(): pass\ndef test_skips(): pytest.skip('no GPU')"
    )
    script = "import json; from bench.gpu.checks import *; print(json.dumps(run_tests(['.'])))"
    env = os.environ | {"PYTHONPATH": ROOT}
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=env)
    assert json.loads(output.splitlines()[-1]) == {
        "passed": 1,
        "failed": ["test_cases.py::test_skips"],
        "not_run": {"test_module.py": "no_such"},
        "ok": False,
    }
