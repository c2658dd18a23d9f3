"""Inputs that users of similar tools have had trouble with, through the documented interfaces."""

import subprocess
import sys

import pytest

from tests.helpers.serving import served


@pytest.mark.pretrained
def test_the_shared_cases(shared_data):
    with served("small") as server:
        check = [shared_data / "tools/check_inputs.py", shared_data / "input-cases", server.url]
        outcome = subprocess.run([sys.executable, *check], capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
