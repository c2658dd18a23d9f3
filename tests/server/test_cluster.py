"""Real replicas on a local Ray."""

import os
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from secrets import token_hex
from types import SimpleNamespace
from unittest.mock import patch

import httpx2
import numpy as np
import openai
import psutil
import pytest
from huggingface_hub.constants import HF_HUB_CACHE

from bench.serving.launch import launched, wait_for
from tests.helpers import every_route, videos
from tests.helpers.serving import BASE, image, served, stand_in, text_of, user
from tests.runtime.llm.test_remote import saying

pytest.importorskip("ray.serve")

_HEAD = """import ray, sys
head = ray.init("local", include_dashboard=True, dashboard_port=0)
print(*map(head.address_info.get, ("gcs_address", "webui_url", "session_dir")), flush=True)
sys.stdin.read()"""
_TITLES = ("ServeReplica", "_Lifeline")


@pytest.fixture(autouse=True)
def _ray_on_loopback(tiny_vlm, tmp_path, monkeypatch):
    monkeypatch.setenv("MAGUS_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # keeps it on loopback
    monkeypatch.setenv("RAY_worker_niceness", "0")
    # Without this file, a head asks the clouds' metadata services where it is, whatever the above.
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")


def under(pid, title):
    found = []
    for process in psutil.Process(pid).children(recursive=True):
        try:
            found += [process.pid] * (title in "".join(process.cmdline()))
        except psutil.Error:
            continue
    return found


replicas_under = partial(under, title=_TITLES[0])


@pytest.mark.slow
def test_media_keeps_to_its_replica_and_a_killed_one_is_replaced(profile, photos):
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
def test_every_route_gives_from_a_replica_what_it_gives_in_process(
    profile, generator_keys, tiny_siglip, photos, shared_data, tmp_path, monkeypatch
):
    path = profile(**generator_keys, long_video__retrieval=tiny_siglip, long_video__over_s=3)
    video = videos.write(tmp_path / "a.avi", videos.scenes(("red", 2), ("blue", 2)), "mpeg4")
    files = photos[0], video, shared_data / "data/audio/LJ001-0005.wav"
    with served(path, "key") as server:
        wanted = every_route.visit(server.url, "key", *files)
        server.http.headers["Authorization"] = "Bearer key"
        routes, counted = (server.http.get(page) for page in ("/openapi.json", "/metrics"))
    for route in routes.json()["paths"]:
        assert route[:3] != "/v1" or f'route="{route}",status="200"' in counted.text
    for name in "response", "completion", "transcription":
        assert wanted[f"streamed {name}"] == wanted[name] != ""
    assert (wanted["transcript"], wanted["found"]) == (wanted["transcription"], (1, []))
    assert (wanted["statuses"], wanted["keyless"]) == (["processed"] * 2, 401)

    monkeypatch.setenv("HF_HUB_CACHE", HF_HUB_CACHE)  # which has Whisper by now
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with launched("--profile", path, "--replicas", 1, "--api-key", "key") as server:
        found = every_route.visit(server.url, "key", *files)
    assert np.allclose(found.pop("embeddings"), wanted.pop("embeddings"), atol=1e-5)
    assert found == wanted


@pytest.fixture
def head(monkeypatch):
    """An existing cluster, which has none of the variables that a test sets later."""
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", token := token_hex())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", _HEAD], **pipes) as process:
        address, dashboard, folder = process.stdout.readline().split()
        monkeypatch.setenv("RAY_ADDRESS", address)

        def shown(path):
            url, headers = f"http://{dashboard}/api/{path}", {"Authorization": f"Bearer {token}"}
            return httpx2.get(url, headers=headers, timeout=60).raise_for_status()

        yield SimpleNamespace(process=process, shown=shown, folder=Path(folder))


def say_hi(server, **options):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
    return text_of(client.chat.completions.create(**BASE | options, messages=[user("Hi")]))


@pytest.mark.slow
def test_an_existing_cluster_is_used_and_left_without_our_replicas(profile, head):
    with launched("--profile", profile(), "--replicas", 1) as server:
        assert say_hi(server)
        assert len(replicas_under(head.process.pid)) == 1
    wait_for(lambda: not replicas_under(head.process.pid))
    assert (server.process.returncode, head.process.poll()) == (0, None)


@pytest.mark.slow
def test_replicas_get_the_gateways_secrets_unseen_and_end_with_it(
    profile, tiny_vlm, head, tmp_path, monkeypatch
):
    hub_token, far_key, heard = f"hf_{token_hex()}", token_hex(), {}

    def answer(request):
        heard[request.path.split("/")[1]] = request.headers["Authorization"]
        return saying("Hello") if request.path.startswith("/v1") else (404, {}, b"")

    # The main model is only in the gateway's HF_HOME, which is relative.
    repository = tmp_path / "hub/hub/models--our--model"
    shutil.copytree(tiny_vlm, repository / "snapshots" / (commit := "0" * 40))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.chdir(tmp_path)
    for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE"):
        monkeypatch.delenv(name, raising=False)

    with stand_in(answer) as address:
        variables = {"HF_HOME": "hub", "HF_ENDPOINT": f"http://{address}"}
        for name, value in (variables | {"HF_TOKEN": hub_token, "FAR_KEY": far_key}).items():
            monkeypatch.setenv(name, value)
        far = {"base_url": f"http://{address}/v1", "model": "m", "api_key_env": "FAR_KEY"}
        keys = {f"remote__far__{k}": v for k, v in (far | {"roles": ["answer"]}).items()}
        path = profile(name="our/model", image__name="our/painter", threshold=0, **keys)
        with launched("--profile", path, "--replicas", 1) as server:
            assert say_hi(server, model="magus") == "Hello"
            with pytest.raises(openai.InternalServerError, match="our/painter"):
                say_hi(server, model="magus", extra_body={"task": "image"})
            assert heard == {"v1": f"Bearer {far_key}", "api": f"Bearer {hub_token}"}

            listings = ("actors", "tasks", "runtime_envs", "jobs", "workers")
            pages = [*(f"v0/{name}?detail=1" for name in listings), "serve/applications/"]
            shown = "".join(head.shown(page).text for page in pages) + server.log.read_text()
            assert "MAGUS_CACHE" in shown  # as every variable of a runtime_env is

            # Only the gateway's end is the application's.
            (replica,), (lifeline,) = map(partial(under, head.process.pid), _TITLES)
            os.kill(lifeline, signal.SIGKILL)
            wait_for(lambda: set(under(head.process.pid, _TITLES[1])) - {lifeline})
            time.sleep(3)
            assert (bool(say_hi(server)), replicas_under(head.process.pid)) == (True, [replica])
            server.process.kill()
            wait_for(lambda: not head.shown("serve/applications/").json()["applications"])
            wait_for(lambda: not any(under(head.process.pid, title) for title in _TITLES))

    logs = [path for path in (head.folder / "logs").rglob("*") if path.is_file()]
    shown += "".join(path.read_text(errors="replace") for path in logs)
    assert (hub_token in shown, far_key in shown, len(logs) > 10) == (False, False, True)


@pytest.mark.slow
def test_a_cluster_of_its_own_ends_with_a_killed_gateway(profile):
    with launched("--profile", profile(), "--replicas", 1) as server:
        (replica,) = map(psutil.Process, replicas_under(server.process.pid))
        server.process.kill()
    assert psutil.wait_procs([replica], timeout=60)[1] == []


def test_only_what_a_replica_loads_or_reaches_by_is_forwarded(monkeypatch, tmp_path):
    from magus.server.lifeline import forwarded_variables

    wanted = {"HF_HUB_OFFLINE": "1", "https_proxy": "http://a:b@proxy", "FAR_KEY": "k"}
    wanted |= {"HF_HUB_CACHE": "~/models", "HF_HOME": "hub"}
    others = dict.fromkeys(("MAGUS_API_KEY", "OPENAI_API_KEY", "CUDA_VISIBLE_DEVICES"), "0")
    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ, wanted | others, clear=True):
        forwarded = forwarded_variables(["FAR_KEY", "UNSET_KEY"])
    assert forwarded == wanted | {"HF_HOME": str(tmp_path / "hub")}


def test_a_replica_imports_the_hubs_client_only_once_it_has_the_variables():
    script = "import sys, magus.server.replica; sys.exit('huggingface_hub' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
