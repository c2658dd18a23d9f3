"""The server under load, under faults, and at its start and end."""

import itertools
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import httpx2
import openai
import pytest
import torch

from bench.serving import soak
from bench.serving.launch import launched, metric, wait_for
from bench.serving.speed import under_load
from magus.benchmark.workloads import BenchPlan, Load
from magus.service import Service
from magus_runtime.core import priority
from tests.helpers.serving import BASE, served, text_of, user

HELLO = BASE | {"messages": [user("Hello")]}
LONG = HELLO | {"max_tokens": 1000, "ignore_eos": True}
CHAT = "/v1/chat/completions"


def slowed(server, gate):
    """Each step waits for the semaphore."""
    executor = server.service.model().loop.executor
    run = executor.forward
    return patch.object(
        executor, "forward", lambda *given: gate.acquire(timeout=60) and run(*given)
    )


def test_it_is_healthy_while_it_loads_and_ready_after(profile, monkeypatch):
    may_load, load_models = threading.Event(), Service._load
    monkeypatch.setattr(Service, "_load", lambda *given: may_load.wait(60) and load_models(*given))
    with served(profile(), awaits_ready=False) as server:
        http = server.http
        statuses = [http.head("/health"), http.get("/ready"), http.post(CHAT, json=HELLO)]
        may_load.set()
        assert [response.status_code for response in statuses] == [200, 503, 503]
        assert wait_for(lambda: http.get("/ready").status_code == 200)


def test_a_full_queue_answers_429_and_a_disconnect_frees_all(profile):
    gate = threading.Semaphore(3)
    with served(
        profile(serve__max_running=1, serve__max_queued=1, serve__keep_alive_s=0.05)
    ) as server:
        with (
            slowed(server, gate),
            server.http.stream("POST", CHAT, json=LONG | {"stream": True}),
            server.http.stream("POST", CHAT, json=LONG | {"stream": True}),
        ):
            with pytest.raises(openai.RateLimitError) as refusal:
                server.chat(**HELLO)
            assert refusal.value.response.headers["retry-after"] == "1"
            assert metric(server.url, "magus_queued_requests") == 1
            assert metric(server.url, "magus_pinned_tokens") > 0
        wait_for(lambda: metric(server.url, "magus_running_requests") == 0)
        gate.release()
        with pytest.raises(httpx2.ReadTimeout):
            server.http.post(CHAT, json=LONG, timeout=0.05)
        wait_for(lambda: metric(server.url, "magus_running_calls") == 0)
        assert metric(server.url, "magus_pinned_tokens") == 0
        assert metric(server.url, "magus_batch_size_count") < 900


def test_requests_that_outlast_the_drain_get_a_clean_error(profile):
    gate = threading.Semaphore(3)
    with served(profile(serve__drain_s=1)) as server, slowed(server, gate):
        with ThreadPoolExecutor() as pool:
            chunks = server.chat(**HELLO, stream=True)
            whole = pool.submit(server.chat, **HELLO)
            wait_for(lambda: metric(server.url, "magus_running_requests") == 2)
            server.stop()
            for finish in whole.result, lambda: list(chunks):
                with pytest.raises(openai.APIError, match="shutting down"):
                    finish()
        gate.release(99)
        wait_for(lambda: not server.service.model().loop.scheduler.running)


def test_all_share_a_batch_and_finish_in_a_small_pool(profile):
    with served(profile(kv_pool_tokens=50 * 40 // 4)) as server:
        plan = BenchPlan(
            workload="decode", loads=[Load(50, clients=50)], tokens=24, prompt_words=16
        )
        (run,) = under_load(server.url, plan)["warm"]
        assert (run["finished"], run["failures"]) == (50, {})
        assert max(server.service.model().loop.steps_by_size) > 4
        assert metric(server.url, "magus_generated_tokens_total") == 51 * 24
        assert metric(server.url, "magus_first_token_seconds_count") == 51


@pytest.mark.parametrize(
    ("fault", "status"),
    [(KeyError("/secret/path"), 500), (torch.OutOfMemoryError("full"), 503), ("nan", 500)],
)
def test_a_failed_step_fails_only_its_requests(profile, fault, status):
    with served(profile()) as server:
        wanted, decoder = (
            text_of(server.chat(**HELLO)),
            server.service.model().loop.executor.decoder,
        )
        run, steps = decoder.run, itertools.count()

        def every_third_fails(step):
            if next(steps) % 3 < 2:
                return run(step)
            if fault == "nan":
                return run(step) * torch.nan
            raise fault

        with patch.object(decoder, "run", every_third_fails):
            response = server.http.post(CHAT, json=HELLO)
            assert (response.status_code, "secret" in response.text) == (status, False)
            with pytest.raises(openai.APIError, match=response.json()["error"]["message"]):
                list(server.chat(**HELLO, stream=True))
        assert text_of(server.chat(**HELLO)) == wanted
        assert server.http.get("/health").status_code == 200


_FAULTY = """
import sys, time
from magus.cli.app import main
from magus_runtime.core.executor import Executor
run, fault = Executor.forward, sys.argv.pop(1)
def fail(*_):
    time.sleep(600 * (fault == "stall"))
    raise RuntimeError("CUDA error: an illegal memory access")
Executor.check_device = fail
def run_unless_long(self, plan, previous):
    is_long = any(len(call.keys) - call.length > 900 for call in plan.calls)
    return (fail if is_long else run)(self, plan, previous)
Executor.forward = run_unless_long
main()
"""


@pytest.mark.parametrize(
    ("fault", "cause"), [("device", "illegal memory"), ("stall", "has run for")]
)
def test_a_device_fault_or_a_stall_fails_health_and_ends_the_process(profile, fault, cause):
    flags = "--profile", profile(serve__stall_s=4)
    with launched(*flags, command=("-c", _FAULTY, fault)) as server, ThreadPoolExecutor() as pool:
        pool.submit(httpx2.post, server.url + CHAT, json=LONG, timeout=60)
        wait_for(lambda: httpx2.get(f"{server.url}/health").status_code == 503)
        assert (server.process.wait(60), cause in server.log.read_text()) == (1, True)


@pytest.mark.slow
def test_a_soak_and_then_sigterm_drains(profile, monkeypatch, tmp_path, run_magus):
    monkeypatch.setenv("MAGUS_CACHE", str(tmp_path / "cache"))
    path = profile(**{key.replace(".", "__"): value for key, value in soak.PROFILE_KEYS.items()})
    with launched("--profile", path) as server:
        outcomes = soak.soak(server.url, 200)["outcomes"]
        assert (outcomes.total() - outcomes["429"], outcomes["429"] > 0) == (200, True)
        assert list((tmp_path / "cache/uploads").glob("*-*")) == []
        status, _, err = run_magus(
            "serve", "--port", server.url.rpartition(":")[2], "--profile", path
        )
        assert (status, "cannot listen" in err) == (2, True)

        body, headers = LONG | {"stream": True}, {"X-Request-Id": "last-one"}
        with httpx2.stream("POST", server.url + CHAT, json=body, headers=headers) as response:
            server.process.send_signal(signal.SIGTERM)
            assert response.read().endswith(b"data: [DONE]\n\n")
        assert (server.process.wait(60), response.headers["x-request-id"]) == (0, "last-one")
        log = server.log.read_text()
    assert ("last-one POST '/v1/chat/completions' 200" in log, "Traceback" in log) == (True, False)


def test_long_work_waits_for_short_calls_but_not_for_ever(monkeypatch):
    now_s = [100.0]
    clock = {"monotonic": lambda: now_s[0], "sleep": lambda s: now_s.append(now_s.pop() + s)}
    monkeypatch.setattr(priority, "time", type(time)("clock"))
    vars(priority.time).update(clock)
    shared = priority.PriorityGate()
    give_way = shared.yielder()

    def pause_after(step_s):
        ended_at = now_s[0] = now_s[0] + step_s
        give_way()
        return pytest.approx(now_s[0] - ended_at, abs=0.01)

    assert pause_after(1) == 0
    shared.claim(True)
    assert (pause_after(0.5), pause_after(60)) == (1.5, 5)
    shared.claim(False)
    assert pause_after(1) == 0
