"""bench/gpu_check.sh at tiny sizes on the CPU: a rehearsal before time on a GPU is spent."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def gpu_check(folder, *arguments):
    tools = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = os.environ | {"OUT": folder / "out", "WORK": folder / "work", "PATH": tools}
    command = [ROOT / "bench/gpu_check.sh", "--device", "cpu", "--tiny", *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True)


@pytest.mark.slow
def test_every_stage_runs_and_a_failed_one_spares_the_others(tmp_path):
    done = gpu_check(tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    verdicts = json.loads((tmp_path / "out/targets.json").read_text())
    unmeasured = [name for name, verdict in verdicts.items() if verdict.get("met", True) is None]
    assert unmeasured == ["confidence, least lead over compiled"]  # compiled only on a GPU

    (tmp_path / "work/model/config.json").unlink()
    done = gpu_check(tmp_path, "decode")
    stages = (tmp_path / "out/stages.txt").read_text().splitlines()
    assert done.returncode == 1
    assert [line.partition(" (")[0] for line in stages] == [
        "build: ok",
        "decode: failed",
        "targets: ok",
    ]
    assert not (tmp_path / "out/decode.json").exists()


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
