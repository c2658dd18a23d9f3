"""`magus bench --url`, on magus and on a stand-in for a plain server."""

import json
import threading
from contextlib import contextmanager

import pytest

from tests.helpers.serving import served, stand_in


@contextmanager
def plain_server(reply_length=lambda body: body["max_tokens"]):
    bodies = []

    def answer(handler):
        if handler.path == "/v1/models":
            return 200, {}, b'{"data": [{"id": "plain"}]}'
        bodies.append(body := json.loads(handler.body))
        if not (length := reply_length(body)):
            return 500, {}, b'{"error": {"message": "out of memory"}}'
        chunks = [{"choices": [{"delta": {"content": "word "}}]}] * length
        chunks.append({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": length}})
        stream = "".join(f"data: {data}\n\n" for data in [*map(json.dumps, chunks), "[DONE]"])
        return 200, {"content-type": "text/event-stream"}, stream.encode()

    with stand_in(answer) as address:
        yield f"http://{address}", bodies


def test_a_plain_server_gets_the_calls_of_the_search(run_magus):
    advisers = threading.Barrier(3, timeout=30)

    def reply_length(body):
        if body["max_tokens"] > 1:
            advisers.wait()  # so they were sent together
        return body["max_tokens"]

    with plain_server(reply_length) as (url, bodies):
        status, out, err = run_magus("bench", "--url", f"{url}/v1/", "--requests", 1)
    assert (status, "search on plain" in out) == (0, True), err
    assert [body["max_tokens"] for body in bodies] == [1, 48, 48, 48, *[1] * 6] * 2
    assert all(body["ignore_eos"] for body in bodies)
    pictures = [body["messages"][0]["content"][0]["image_url"]["url"] for body in bodies]
    assert [pictures.index(picture) for picture in pictures] == [0] * 10 + [10] * 10
    notes = [json.dumps(body).count("word") for body in bodies[4:10]]
    assert notes == [48] * 3 + [96] * 3


def test_a_server_that_stops_short_or_fails_is_reported(run_magus):
    with plain_server(lambda body: 2) as (url, _):
        status, _, err = run_magus("bench", "decode", "--url", url)
        assert (status, "must obey ignore_eos" in err) == (1, True)
        for flags, cause in (["long-video"], "needs a magus server"), (["--model", "x"], "plain"):
            status, _, err = run_magus("bench", "--url", url, *flags)
            assert (status, cause in err) == (2, True)
    lengths = iter([2, 2, 0, 2])
    with plain_server(lambda body: next(lengths)) as (url, _):
        status, out, err = run_magus("bench", "decode", "--url", url, "--tokens=2", "--requests=3")
    assert (status, "2/3" in out, "1 failed: status 500: out of memory" in err) == (1, True, True)


@pytest.mark.parametrize(
    ("status", "body", "cause"), [(401, b"{}", "--api-key"), (200, b"<html>", "check --url")]
)
def test_what_is_no_such_server_is_refused(run_magus, status, body, cause):
    with stand_in(lambda handler: (status, {}, body)) as address:
        exit_status, _, err = run_magus("bench", "--url", f"http://{address}")
    assert (exit_status, cause in err) == (2, True)


def test_magus_runs_the_same_calls_that_are_replayed(run_magus, profile):
    def usage(*flags):
        status, out, err = run_magus("bench", "answer", "search", *flags, "--requests=1", "--json")
        assert status == 0, err
        return [result["warm"][0]["usage"] for result in json.loads(out)["results"]]

    with served(profile()) as server:
        own, replayed = usage("--url", server.url), usage("--url", server.url, "--model=magus-base")
    assert [each["calls"] for each in own] == [each["calls"] for each in replayed] == [1, 10]
    assert own[0]["prompt_tokens"] == replayed[0]["prompt_tokens"]
    assert own[1]["prompt_tokens"] == pytest.approx(replayed[1]["prompt_tokens"], rel=0.1)
    assert own[1]["generated_tokens"] == replayed[1]["generated_tokens"] == 3 * 48


def test_a_url_with_a_path_is_taken_as_it_is(run_magus):
    paths = []
    with stand_in(lambda handler: paths.append(handler.path) or (404, {}, b"{}")) as address:
        status, _, err = run_magus("bench", "--url", f"http://{address}/api/v3/")
    assert (status, paths, "/api/v3/models" in err) == (2, ["/api/v3/models"], True)
