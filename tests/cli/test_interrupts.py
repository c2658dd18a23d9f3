"""Ctrl-C at the moments when Python would print a traceback."""

import signal
import subprocess
import sys
from contextlib import closing
from functools import partial

import pytest

from magus.doctor.subprocess_runner import Sandbox

_SCRIPT = """
import atexit, signal, sys, types
signal.signal(signal.SIGINT, signal.default_int_handler)

def ctrl_c():
    signal.raise_signal(signal.SIGINT)

def in_an_import():
    import slow

def in_a_finalizer():
    type("Litter", (), {"__del__": lambda _: ctrl_c()})()
    print("went on")

def as_another_error():
    try:
        ctrl_c()
    except KeyboardInterrupt:
        pass
    raise ValueError

def once():
    try:
        ctrl_c()
    finally:
        print("cleaned up")

def twice():
    try:
        ctrl_c()
    finally:
        ctrl_c()
        print("cleaned up")

def at_exit():
    atexit.register(ctrl_c)

sys.modules["magus.cli.app"] = types.SimpleNamespace(main=globals()[sys.argv[1]])
from magus.__main__ import main
main()
"""


@pytest.mark.parametrize(
    "moment", ["in_an_import", "in_a_finalizer", "as_another_error", "once", "twice", "at_exit"]
)
def test_ctrl_c_ends_a_command_in_silence(moment, tmp_path):
    aborting = "try:\n  __import__('__main__').ctrl_c()\nfinally:\n  __import__('os').abort()"
    (tmp_path / "slow.py").write_text(aborting)
    command = [sys.executable, "-c", _SCRIPT, moment]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (130, "")
    assert done.stdout == "cleaned up\n" * (moment == "once")


def test_nothing_slow_is_imported_before_the_handler_is_there():
    script = "import sys, magus.__main__; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"typer", "rich", "pydantic", "torch"} & set(modules)


def test_the_process_of_doctors_checks_leaves_ctrl_c_to_its_parent(tmp_path):
    handler = signal.getsignal(signal.SIGINT)
    with closing(Sandbox(tmp_path)) as sandbox:
        assert sandbox.measure(partial(signal.raise_signal, signal.SIGINT), 60).failure is None
    assert signal.getsignal(signal.SIGINT) is handler
