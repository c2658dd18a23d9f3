"""Who may call the server, and what they may make it read."""

import asyncio
import io
import json
import re
import wave
from collections import Counter
from contextlib import ExitStack

import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error

from bench.serving.launch import metric, wait_for
from tests.helpers.serving import BASE, link, served, stand_in, user
from tests.server.test_fairness import begin


def _silence():
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16_000, 0, "NONE", ""))
        sound.writeframes(bytes(3200))
    return file.getvalue()


GOOD = {
    "/v1/chat/completions": [
        {"model": m, "messages": [user("Hi")]} for m in ("magus", "magus-base")
    ],
    "/v1/ask": [{"question": "Hi"}],
    "/v1/completions": [{"model": "magus-base", "prompt": "Once"}],
    "/v1/responses": [{"model": m, "input": "Hi"} for m in ("magus", "magus-base")],
    "/v1/embeddings": [{"input": "a fox"}],
    "/v1/audio/transcriptions": [{"file": _silence()}],
    "/v1/find": [{"query": "a fox"}],
    "/v1/images/generations": [{"prompt": "a fox"}],
}


def chat_about(server, url):
    return server.http.post("/v1/chat/completions", json=BASE | {"messages": [user(link(url))]})


def test_a_key_covers_all_but_health_and_the_page(profile):
    with served(profile(), api_key="sésame".encode().hex()) as server:
        assert len(server.client.models.list().data) == 2
        key = {"Authorization": f"bearer {server.client.api_key}"}
        routes = server.http.get("/openapi.json", headers=key).json()["paths"]
        calls = [(method, path) for path, methods in routes.items() for method in methods]
        calls += [("get", path) for path in ("/", "/static/page.js", "/openapi.json", "/other")]
        for headers in {}, {"Authorization": "Bearer wrong"}:
            open_ = [
                p for m, p in calls if server.http.request(m, p, headers=headers).status_code != 401
            ]
            assert sorted(open_) == ["/", "/health", "/ready", "/static/page.js"]


def test_an_empty_key_does_not_open_the_server(run_magus, monkeypatch):
    monkeypatch.setenv("MAGUS_API_KEY", "")
    status, _, err = run_magus("serve")
    assert (status, "key is empty" in err) == (2, True)


def test_without_a_key_other_sites_and_large_bodies_are_refused(profile):
    with served(profile(serve__max_body_mib=0.01)) as server:
        for headers, status in [
            ({"Origin": server.url}, 200),
            ({"Origin": "https://example.org"}, 403),
            ({"Host": "example.org:8000"}, 403),
        ]:
            assert server.http.get("/v1/files", headers=headers).status_code == status
        routes = server.http.get("/openapi.json").json()["paths"]
        assert {path for path in routes if "post" in routes[path]} == {*GOOD, "/v1/files"}
        for path in GOOD:
            for content in bytes(20_000), iter([bytes(20_000)]):
                response = server.http.post(path, content=content)
                assert (response.status_code, "max_body_mib" in response.text) == (413, True)


def test_every_route_refuses_alike_and_before_any_work(profile):
    def refusal(path, **request):
        error = (response := server.http.post(path, **request)).json()["error"]
        assert (len(error), error["type"]) == (4, "invalid_request_error")
        assert response.headers["x-request-id"]
        return response.status_code, error["param"], error["message"]

    with served(profile(serve__max_text_chars=1000)) as server:
        for path, (good, *_) in GOOD.items():
            for fields, wanted in [
                ({"colour": "red"}, (400, "colour")),
                ({"model": "other"}, (400 if path in ("/v1/ask", "/v1/find") else 404, "model")),
            ]:
                sent = (
                    {"files": good, "data": fields} if "file" in good else {"json": good | fields}
                )
                assert refusal(path, **sent)[:2] == wanted, path
            for kind in "application/json", "text/plain":
                found = refusal(path, content=b"{", headers={"Content-Type": kind})
                assert found[:2] == (400, "body"), path
            if "file" not in good:
                long = json.loads(re.sub('"(Hi|Once|a fox)"', f'"{"a" * 1001}"', json.dumps(good)))
                assert "max_text_chars" in refusal(path, json=long)[2], path
        assert "magus_request_seconds_count" not in server.http.get("/metrics").text
        server.gateway.is_ready = False
        statuses = {server.http.post(path).status_code for path in GOOD}
        server.gateway.is_ready = True
    assert statuses == {503}


def test_every_route_waits_in_the_one_queue_while_its_client_does(profile):
    def request(path):
        kind = "files" if "file" in GOOD[path][0] else "json"
        return server.http.build_request("POST", path, **{kind: GOOD[path][0]})

    with served(profile(serve__max_running=1, serve__max_queued=len(GOOD) - 1)) as server:
        server.gateway._turns = asyncio.Semaphore(0)  # so that all wait
        with ExitStack() as stack:
            for path in GOOD:
                body, kind = (sent := request(path)).read(), sent.headers["content-type"]
                begin(stack, server, path, kind, body, len(body))
            wait_for(lambda: metric(server.url, "magus_queued_requests") == len(GOOD), 30)
            assert {server.http.send(request(path)).status_code for path in GOOD} == {429}
        wait_for(lambda: metric(server.url, "magus_queued_requests") == 0)


def test_only_paths_under_a_listed_root_are_read(profile, photos, tmp_path):
    (root := tmp_path / "media").mkdir()
    (inside := root / "a b.png").write_bytes(photos[0].read_bytes())
    (beside := tmp_path / "media2.png").write_bytes(photos[0].read_bytes())
    (root / "link.png").symlink_to(beside)
    with served(profile()) as server:
        assert "media_roots" in chat_about(server, inside.as_uri()).text
    with served(profile(serve__media_roots=[str(root)])) as server:
        assert chat_about(server, inside.as_uri()).status_code == 200
        for path in beside, root / "link.png", root / "../media2.png", tmp_path / "missing.png":
            assert "media_roots" in chat_about(server, f"file://{path}").text
        assert chat_about(server, str(inside)).status_code == 400


def test_only_listed_hosts_are_fetched_from(profile, photos):
    calls = []

    def answer(handler):
        calls.append(handler.headers["host"])
        target = {"/moved": "/a.png", "/away": f"http://{other}/a.png", "/loop": "/loop"}
        if handler.path in target:
            return 302, {"Location": target[handler.path]}, b""
        content = {"/a.png": photos[0].read_bytes(), "/large": bytes(2**21)}.get(handler.path)
        return 200 if content else 404, {}, content or b""

    with (
        stand_in(answer) as listed,
        stand_in(answer) as other,
        served(profile(serve__media_hosts=[listed], serve__max_body_mib=1)) as server,
    ):
        assert chat_about(server, f"http://{listed}/moved").status_code == 200
        for url, cause in [
            (f"http://{other}/a.png", "media_hosts"),
            (f"http://{listed}@{other}/a.png", "media_hosts"),
            (f"http://{listed}/away", "media_hosts"),
            (f"http://{listed}/loop", "too often"),
            (f"http://{listed}/large", "max_body_mib"),
            (f"http://{listed}/gone", "404"),
        ]:
            response = chat_about(server, url)
            assert (response.status_code, cause in response.text) == (400, True), response.text
    assert set(calls) == {listed}


def test_no_generated_request_gets_a_500(profile, generator_keys, index_keys):
    statuses = Counter()

    @settings(max_examples=25, suppress_health_check=list(HealthCheck))
    @given(data=st.data())
    def fuzz(operation, mode, data):
        case = data.draw(operation.as_strategy(generation_mode=mode))
        if isinstance(case.body, dict) and operation.path in GOOD and data.draw(st.booleans()):
            # A few odd fields in a good request get past the first check.
            few = data.draw(st.permutations(list(case.body.items())))[
                : data.draw(st.integers(0, 2))
            ]
            case.body = data.draw(st.sampled_from(GOOD[operation.path])) | dict(few)
        response = case.call_and_validate(checks=[not_a_server_error], timeout=120)
        statuses[operation.label, response.status_code] += 1

    with served(profile(**generator_keys | index_keys, serve__max_tokens=8, depth=0)) as server:
        for found in schemathesis.openapi.from_url(
            f"{server.url}/openapi.json"
        ).get_all_operations():
            fuzz(operation := found.ok(), GenerationMode.POSITIVE)
            if operation.body:
                fuzz(operation, GenerationMode.NEGATIVE)
    for path in GOOD:
        assert statuses[f"POST {path}", 200] > 0 < statuses[f"POST {path}", 400], statuses
