"""Only `make sanitize` runs this, to show that it tests the instrumented modules."""

from importlib.util import find_spec
from pathlib import Path

from magus_kernels.native import instruction_sets


def test_the_modules_are_instrumented():
    kernels = [f"magus_kernels._{name}" for name in ["planner", *instruction_sets()]]
    for name in ["magus_runtime._core", *kernels]:
        binary = Path(find_spec(name).origin).read_bytes()
        assert b"__asan_report" in binary
        assert b"__ubsan_handle" in binary
