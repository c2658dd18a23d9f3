import builtins
import io
import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch

from magus_engines.cpu_threads import follow_cpu_quota

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="quotas are Linux's")

V1 = {"cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("cgroup", "num_allowed_cores", "variables", "want"),
    [
        ({"cpu.max": "400000 100000"}, 64, {}, 4),
        ({"cpu.max": "50000 100000"}, 64, {}, 1),
        ({"cpu.max": "max 100000"}, 64, {}, None),
        (V1 | {"cpu/cpu.cfs_quota_us": "250000"}, 64, {}, 3),
        (V1 | {"cpu/cpu.cfs_quota_us": "-1"}, 64, {}, None),
        ({}, 6, {}, 6),
        ({"cpu.max": "400000 100000"}, 64, {"OMP_NUM_THREADS": "32"}, None),
    ],
)
def test_threads_follow_the_quota_unless_they_were_set(cgroup, num_allowed_cores, variables, want):
    """On a host of 32 cores with two threads each."""
    files = {f"/sys/fs/cgroup/{name}": text for name, text in cgroup.items()}
    with (
        patch.dict(os.environ, variables, clear=True),
        patch("os.cpu_count", return_value=64),
        patch("os.sched_getaffinity", return_value=set(range(num_allowed_cores))),
        patch("os.path.exists", files.__contains__),
        patch.object(builtins, "open", lambda path: io.StringIO(files[path])),
        patch.object(torch, "get_num_threads", return_value=32),
        patch.object(torch, "set_num_threads") as set_num_threads,
    ):
        follow_cpu_quota()
    assert [call.args[0] for call in set_num_threads.call_args_list] == [want] * bool(want)


def test_the_quota_holds_in_every_thread_from_the_import_on():
    program = """
import concurrent.futures, loky, torch
loky.cpu_count = lambda: 1
import magus_engines.placement
in_new_thread = concurrent.futures.ThreadPoolExecutor().submit(torch.get_num_threads)
print(torch.get_num_threads(), in_new_thread.result())
"""
    variables = {name: text for name, text in os.environ.items() if "NUM_THREADS" not in name}
    printed = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)
    assert printed.split() == ["1", "1"]
