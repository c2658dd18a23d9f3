"""Real replicas on a local Ray."""

import os
import signal
import subprocess
import sys
from functools import partial

import httpx2
import openai
import psutil
import pytest

from bench.serving.launch import launched, wait_for
from tests.serving import BASE, image, text_of, user

pytest.importorskip("ray.serve")

_HEAD = """import ray
print(ray.init("local", include_dashboard=False).address_info["gcs_address"], flush=True)
input()"""


def replicas_under(pid):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        try:
            found += [process.pid] * ("ServeReplica" in "".join(process.cmdline()))
        except psutil.Error:
            continue
    return found


@pytest.mark.slow
def test_media_keeps_to_its_replica_and_a_killed_one_is_replaced(
    profile, photos, tmp_path, monkeypatch
):
    monkeypatch.setenv("MAGUS_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    with launched("--profile", profile(), "--replicas", 2) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        replicas = partial(replicas_under, server.process.pid)

        def encoded_by_replica():
            lines = httpx2.get(f"{server.url}/metrics").text.splitlines()
            return [float(line.split()[1]) for line in lines if line.startswith("magus_encoded")]

        def ask(part):
            return text_of(client.chat.completions.create(**BASE, messages=[user(part, "Hi")]))

        file = client.files.create(file=photos[2], purpose="vision")
        parts = [*map(image, photos[:2]), {"type": "file", "file": {"file_id": file.id}}]
        wanted = list(map(ask, parts))
        for _ in range(5):
            assert list(map(ask, parts)) == wanted
        # Each encoded a picture to warm up, and each of ours was encoded by one alone.
        assert sum(count - 1 for count in encoded_by_replica()) == len(parts)
        with pytest.raises(openai.BadRequestError, match="unknown action"):
            client.chat.completions.create(
                model="magus", messages=[user("Hi")], extra_body={"actions": ["fly"]}
            )

        victim, survivor = replicas()
        os.kill(victim, signal.SIGKILL)
        for _ in range(3):
            assert list(map(ask, parts)) == wanted
        wait_for(lambda: set(replicas()) - {victim, survivor})
        started = psutil.Process(server.process.pid).children(recursive=True)
    assert (server.process.returncode, psutil.wait_procs(started, timeout=60)[1]) == (0, [])


@pytest.mark.slow
def test_an_existing_cluster_is_used_and_left_without_our_replicas(profile, tmp_path, monkeypatch):
    monkeypatch.setenv("MAGUS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps it on loopback
    monkeypatch.setenv("RAY_worker_niceness", "0")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", _HEAD], **pipes) as head:
        monkeypatch.setenv("RAY_ADDRESS", head.stdout.readline().strip())
        with launched("--profile", profile(), "--replicas", 1) as server:
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
            assert text_of(client.chat.completions.create(**BASE, messages=[user("Hi")]))
            assert len(replicas_under(head.pid)) == 1
        wait_for(lambda: not replicas_under(head.pid))
        assert (server.process.returncode, head.poll()) == (0, None)
