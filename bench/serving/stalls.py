"""Clients that could hold up the others. Each scenario gives its times, and raises on a fault."""

import base64
import io
import json
import random
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import httpx2
from PIL import Image

from bench.serving.launch import Launched, metric, wait_for

Figures = dict[str, Any]

_MAX_HEALTH_S = 0.25
_CHAT = "/v1/chat/completions"
_WORDS = "the ship came to port and its crew went home over a long wet road at night".split()  # noqa: SIM905
# In a process of its own, so that what this one does between two polls is not counted.
_POLLER = """
import http.client, select, sys, time
connection, slowest_s = http.client.HTTPConnection(sys.argv[1]), 0
print(flush=True)
while not select.select([sys.stdin], [], [], 0.02)[0]:
    began_at = time.perf_counter()
    connection.request("GET", "/health")
    assert (response := connection.getresponse()).read() and response.status == 200
    slowest_s = max(slowest_s, time.perf_counter() - began_at)
print(slowest_s)
"""


@contextmanager
def health_polled(url: str, figures: Figures) -> Iterator[None]:
    command = [sys.executable, "-c", _POLLER, url.removeprefix("http://")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as poller:
        assert poller.stdout
        poller.stdout.readline()
        yield
        figures["slowest_health_s"] = float(poller.communicate()[0])


def long_prompts(url: str, chance: random.Random, num_short: int = 5) -> Figures:
    """Two that do not fit the pool together, and short replies meanwhile."""

    def ask(num_words: int) -> tuple[float, int]:
        text = " ".join([str(chance.random()), *chance.choices(_WORDS, k=num_words), "Who came?"])
        elapsed_s, response = _timed(url, _CHAT, json=_chat(text, max_tokens=2))
        return elapsed_s, response.raise_for_status().json()["usage"]["prompt_tokens"]

    tokens_per_word = (ask(120)[1] - ask(20)[1]) / 100
    num_words = int(0.52 * metric(url, "magus_pool_tokens") / tokens_per_word)
    long_alone_s, num_tokens = ask(num_words)
    short_alone_s, beside_s = ask(0)[0], []
    with ThreadPoolExecutor(2) as threads:
        longs = [threads.submit(ask, num_words) for _ in range(2)]
        for _ in range(num_short):
            time.sleep(long_alone_s * (0.1 + 0.2 * chance.random()))
            beside_s.append(ask(0)[0])
    return {
        "long_tokens": num_tokens,
        "long_alone_s": long_alone_s,
        "long_beside_s": [long.result()[0] for long in longs],
        "short_alone_s": short_alone_s,
        "short_beside_s": beside_s,
        "median_share_of_a_long_one": statistics.median(beside_s) / long_alone_s,
        "largest_share_of_a_long_one": max(beside_s) / long_alone_s,
    }


def countless_values(url: str, chance: random.Random) -> Figures:
    body = json.dumps(_chat("Hi"))[:-1] + ', "metadata": [' + "[]," * (10 * 2**20) + "[]]}"
    headers = {"Content-Type": "application/json"}
    elapsed_s, response = _timed(url, _CHAT, content=body, headers=headers)
    if response.status_code != 413:
        raise AssertionError(f"{response.status_code} instead of 413")
    return {"refused_s": elapsed_s}


def large_subtitles(url: str, chance: random.Random) -> Figures:
    """26 MB, asked about at once and then again."""
    with _uploaded(url, _subtitles(330_000, chance)) as id_:
        body = {"question": "What is said about the crew?", "media": [id_], "deadline": 1}
        (first_s, first), (again_s, again) = (_timed(url, "/v1/ask", json=body) for _ in range(2))
    return {"first_s": first_s, "again_s": again_s, "calls": [_calls(first), _calls(again)]}


def summary(url: str, chance: random.Random) -> Figures:
    with _uploaded(url, _subtitles(10_000, chance)) as id_:
        body = {"question": "Summarise what is said.", "media": [id_], "task": "answer"}
        elapsed_s, response = _timed(url, "/v1/ask", json=body)
    if not any("transcript_pages" in text for text in response.json().get("warnings", ())):
        raise AssertionError(f"no warning says that the text was thinned: {response.text:.300}")
    return {"seconds": elapsed_s, "calls": _calls(response)}


def hang_ups(url: str, chance: random.Random, num_clients: int = 4) -> Figures:
    _send_photos_and_hang_up(url, num_clients)
    began_at = time.perf_counter()
    wait_for(lambda: not metric(url, "magus_running_requests"))
    stopped_s, cpu_s = time.perf_counter() - began_at, metric(url, "process_cpu_seconds_total")
    time.sleep(2)
    busy_s = metric(url, "process_cpu_seconds_total") - cpu_s
    return {"stopped_s": stopped_s, "cpu_s_in_the_next_2_s": busy_s}


def idle_uploads(url: str, chance: random.Random) -> Figures:
    """They declare 7.2 GiB each, and send nothing."""
    with ExitStack() as connections:
        for _ in range(135):
            head = _head("/v1/files", "multipart/form-data; boundary=b", int(7.2 * 2**30))
            connections.enter_context(_connect(url)).sendall(head + b"--b")
        began_at = time.perf_counter()
        with _uploaded(url, _subtitles(3, chance)):
            _timed(url, _CHAT, json=_chat("Hi", max_tokens=2))[1].raise_for_status()
        return {"upload_and_reply_s": time.perf_counter() - began_at}


def exit_after_hang_ups(server: Launched) -> float:
    _send_photos_and_hang_up(server.url, 4)
    began_at = time.perf_counter()
    server.process.terminate()
    if status := server.process.wait():
        raise AssertionError(f"it exited with {status}")
    return time.perf_counter() - began_at


SCENARIOS: list[Callable[[str, random.Random], Figures]] = [
    long_prompts, countless_values, large_subtitles, hang_ups, idle_uploads, summary
]  # fmt: skip


def run_each(url: str, seed: int) -> dict[str, Figures]:
    found: dict[str, Figures] = {}
    for scenario in SCENARIOS:
        with health_polled(url, figures := found.setdefault(scenario.__name__, {})):
            figures |= scenario(url, random.Random(seed))
    return found


def require_healthy(rounds: Iterable[dict[str, Figures]]) -> None:
    for name, figures in (item for found in rounds for item in found.items()):
        if (slowest_s := figures["slowest_health_s"]) > _MAX_HEALTH_S:
            raise AssertionError(f"/health took {slowest_s:.2f} s during {name}")


def _chat(*parts: object, **fields: object) -> dict[str, Any]:
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"model": "magus-base", "messages": [{"role": "user", "content": content}]} | fields


def _timed(url: str, path: str, **request: Any) -> tuple[float, httpx2.Response]:
    with httpx2.Client(base_url=url, timeout=900) as http:
        began_at = time.perf_counter()
        response = http.post(path, **request)
        return time.perf_counter() - began_at, response


def _calls(response: httpx2.Response) -> int:
    if response.is_error:
        raise AssertionError(response.text)
    return response.json()["usage"]["calls"]


@contextmanager
def _uploaded(url: str, content: bytes) -> Iterator[str]:
    id_ = _timed(url, "/v1/files", files={"file": content})[1].raise_for_status().json()["id"]
    yield id_
    httpx2.delete(f"{url}/v1/files/{id_}").raise_for_status()


def _subtitles(num_cues: int, chance: random.Random) -> bytes:
    def stamp(tenths: int) -> str:
        return (
            f"{tenths // 36_000:02}:{tenths // 600 % 60:02}:{tenths // 10 % 60:02},{tenths % 10}00"
        )

    cues = (
        f"{n + 1}\n{stamp(n)} --> {stamp(n + 1)}\n{' '.join(chance.choices(_WORDS, k=10))}\n\n"
        for n in range(num_cues)
    )
    return "".join(cues).encode()


@cache
def _large_photos() -> bytes:
    """A body with 16 photos of 100 megapixels."""
    Image.linear_gradient("L").resize((11_500, 8700)).convert("RGB").save(
        file := io.BytesIO(), "JPEG", quality=20, optimize=True
    )
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return json.dumps(
        _chat(*[{"type": "image_url", "image_url": {"url": url}}] * 16, "Hi")
    ).encode()


def _send_photos_and_hang_up(url: str, num_clients: int) -> None:
    body = _large_photos()
    with ExitStack() as connections:
        for _ in range(num_clients):
            connections.enter_context(_connect(url)).sendall(
                _head(_CHAT, "application/json", len(body)) + body
            )
        wait_for(lambda: metric(url, "magus_running_requests") == num_clients)
        time.sleep(1)


def _connect(url: str) -> socket.socket:
    address = httpx2.URL(url)
    return socket.create_connection((address.host, address.port))


def _head(path: str, content_type: str, length: int) -> bytes:
    fields = f"Host: localhost\r\nContent-Type: {content_type}\r\nContent-Length: {length}"
    return f"POST {path} HTTP/1.1\r\n{fields}\r\n\r\n".encode()
