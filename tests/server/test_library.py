"""Looking into uploads: /v1/find, thumbnails, transcripts and the progress of an index."""

import base64
import io
import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from bench.serving.launch import wait_for
from magus_engines.errors import ModelError
from magus_runtime.auxiliary.embedding import Embedder
from tests.helpers import colour_sense, videos
from tests.helpers.serving import events_of, held_at, indexed, user
from tests.server.conftest import LINES

NAMES = ("story.webm", "old.avi", "memo.mka", "phone.heic", "manual.pdf")


@pytest.fixture
def server(library_server):
    return library_server


@pytest.fixture
def ids(server, shelf):
    return dict(zip(NAMES, indexed(server, *(shelf / name for name in NAMES)), strict=True))


def find(server, query, **fields):
    return server.http.post("/v1/find", json={"query": query} | fields).raise_for_status().json()


def refusal(response):
    return response.status_code, response.json()["error"]["message"]


def test_each_hit_says_how_it_was_found(server, ids):
    for query, name, wanted in [
        ("green", "story.webm", {"source": "seen", "start_s": 58, "end_s": 64}),
        ("yellow", "old.avi", {"source": "seen", "start_s": 2, "end_s": 4}),
        ("pink", "phone.heic", {"source": "seen", "page": 1}),
        ("freezing harbours", "story.webm", {"source": "said", "start_s": 66, "text": LINES[2][2]}),
        ("milk", "memo.mka", {"source": "said", "start_s": 1, "end_s": 2}),
        ("valve", "manual.pdf", {"source": "document", "page": 15}),
    ]:
        reply = find(server, query)
        (hit,) = (hit for hit in reply["data"] if hit["is_match"])
        assert (hit["file"], reply["warnings"]) == (ids[name], [])
        assert wanted.items() <= hit.items()
    assert hit["box"][:2] == pytest.approx([60 / 600, 90 / 800], abs=0.02)
    narrowed = find(server, "green", files=[ids["old.avi"]], top=1)["data"]
    assert {hit["file"] for hit in narrowed} <= {ids["old.avi"]}

    events = events_of(server.http.post("/v1/find", json={"query": "valve", "stream": True}))
    assert events == [*(("progress", {"done": n, "total": 5}) for n in range(5)), ("result", reply)]


def test_a_picture_is_an_example(server, ids, shelf):
    Image.fromarray(videos.picture("yellow")).save(png := io.BytesIO(), "PNG")
    inline = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    for like, wanted in (inline, "old.avi"), (ids["phone.heic"], "phone.heic"):
        reply = find(server, None, like=like)
        assert [hit["file"] for hit in reply["data"] if hit["is_match"]] == [ids[wanted]]
        assert reply["warnings"] == []
    for body, cause in [
        ({}, "either a query"),
        ({"query": "a", "like": inline}, "either a query"),
        ({"like": ids["old.avi"]}, f"'{ids['old.avi']}': its kind is video"),
        ({"query": "a", "sources": ["smelt"]}, "sources"),
    ]:
        status, message = refusal(server.http.post("/v1/find", json=body))
        assert (status, cause in message) == (400, True), message


def test_a_search_leaves_nothing_that_outlives_the_uploads(server, ids):
    find(server, "red")
    for id_ in ids.values():
        for route in "thumbnail", "transcript":
            response = server.http.get(f"/v1/files/{id_}/{route}")
            assert response.headers["cache-control"] == "no-store"
        server.client.files.delete(id_)
        assert server.http.get(f"/v1/files/{id_}/transcript").status_code == 404
    cache = Path(os.environ["MAGUS_CACHE"])
    left = {p.name for name in ("uploads", "indexes", "claims") for p in (cache / name).iterdir()}
    assert left <= {"lock", "size_bytes", "size_bytes.lock"}
    assert find(server, "red")["data"] == []


def test_a_model_that_fails_leaves_the_other_sources(server, ids, monkeypatch, caplog):
    def fail(*_):
        raise ModelError(f"cannot load {server.gateway.profile.long_video.retrieval}")

    monkeypatch.setattr(Embedder, "embed_texts", fail)
    reply = find(server, "valve")
    assert [hit["source"] for hit in reply["data"]] == ["document"]
    assert reply["warnings"] == [
        "what is seen could not be searched: cannot load <long_video.retrieval>"
    ]
    assert server.gateway.profile.long_video.retrieval in caplog.text


def test_thumbnails_show_what_was_asked_for(server, ids):
    def picture(name, **where):
        response = server.http.get(f"/v1/files/{ids[name]}/thumbnail", params=where)
        assert response.headers["content-type"] == "image/jpeg"
        return np.array(Image.open(io.BytesIO(response.content)))

    for name, where, colour in [
        ("phone.heic", {}, "pink"),
        ("old.avi", {}, "red"),
        ("old.avi", {"time_s": 4}, "yellow"),
        ("story.webm", {"time_s": 60}, "green"),
    ]:
        assert videos.colour_of(picture(name, **where)) == colour
    assert picture("story.webm", size_px=48).shape == (32, 48, 3)
    first, cited = picture("manual.pdf"), picture("manual.pdf", page=15)
    assert first.shape == (320, 240, 3)
    assert first[42:52].min() < 200 < cited[44:52].min()  # only the first has a second line


def test_transcripts_come_in_pages(server, ids):
    path = f"/v1/files/{ids['story.webm']}/transcript"
    pages = [server.http.get(path, params={"limit": 2, "offset": n}).json() for n in (0, 2)]
    assert [page["has_more"] for page in pages] == [True, False]
    assert [tuple(cue.values()) for page in pages for cue in page["data"]] == LINES
    silent = server.http.get(f"/v1/files/{ids['old.avi']}/transcript").json()
    assert silent["data"] == []
    assert silent["warnings"] == [f"'{ids['old.avi']}' has no sound and no subtitles"]


def test_bad_requests_name_their_cause_and_no_path(server, ids):
    for name, route, cause in [
        ("memo.mka", "thumbnail", "has no picture"),
        ("old.avi", "thumbnail?time_s=60", "ends at 4.0 s"),
        ("old.avi", "thumbnail?time_s=nan", "time_s"),
        ("old.avi", "thumbnail?page=1", "only a document"),
        ("manual.pdf", "thumbnail?page=21", "from 1 to 20"),
        ("manual.pdf", "thumbnail?time_s=1", "only a video"),
        ("manual.pdf", "thumbnail?size_px=4096", "size_px"),
        ("manual.pdf", "transcript", "its kind is document"),
        ("memo.mka", "transcript?encoding=morse", "morse"),
    ]:
        status, message = refusal(server.http.get(f"/v1/files/{ids[name]}/{route}"))
        assert (status, cause in message, "uploads" in message) == (400, True, False), message
    for body, wanted, cause in [
        ({"query": " "}, 400, "the query is empty"),
        ({"query": "a" * 200_001}, 400, "max_text_chars"),
        ({"query": "a", "files": ["data:;base64,AA"]}, 404, "there is no file"),
        ({"query": "a", "files": [ids["old.avi"]] * 33}, 400, "max_files"),
    ]:
        status, message = refusal(server.http.post("/v1/find", json=body))
        assert (status, cause in message) == (wanted, True), message


def test_the_queue_and_the_key_cover_them(server, shelf, monkeypatch):
    (id_,) = indexed(server, shelf / "old.avi")

    def statuses():
        gets = [server.http.get(f"/v1/files/{id_}/{r}") for r in ("thumbnail", "transcript")]
        post = server.http.post("/v1/find", json={"query": "red", "files": [id_]})
        return {response.status_code for response in (*gets, post)}

    assert statuses() == {200}
    with monkeypatch.context() as patch:
        patch.setattr(server.gateway, "_max_admitted", 0)
        assert statuses() == {429}
    server.gateway.uploads.update(id_, {"needs_key": True})
    assert (statuses(), find(server, "red")["data"]) == ({404}, [])


def test_an_index_reports_its_progress_and_holds_up_no_search(server, shelf, monkeypatch):
    with held_at(monkeypatch, Embedder, "embed_frames", num_free=1):
        id_ = server.client.files.create(file=shelf / "story.webm", purpose="user_data").id

        def extras():
            return server.client.files.retrieve(id_).magus

        wait_for(lambda: (extras()["progress"] or {}).get("done"))
        progress = extras()["progress"]
        assert (progress["stage"], progress["done"] < progress["total"] == 74) == ("frames", True)
        assert find(server, "green")["warnings"] == [
            f"{id_} is still being indexed, and was not searched"
        ]
    wait_for(
        lambda: extras() == {"kind": "video", "duration_s": 74, "pages": None, "progress": None}
    )


def test_ask_takes_earlier_turns_with_their_files(server, shelf, monkeypatch):
    colour_sense.Oracle(monkeypatch)
    (id_,) = indexed(server, shelf / "story.webm")
    history = [user({"type": "file", "file": {"file_id": id_}}, "When is the blue scene?")]
    body = {"question": "What colour is it?", "history": history}
    history.append({"role": "assistant", "content": "Late."})
    reply = server.http.post("/v1/ask", json=body).json()
    assert (reply["text"], reply["evidence"][0]["file"]) == ("blue.", id_)
    assert [reply["trace"]["nodes"][i]["text"] for i in reply["trace"]["winners"]] == ["blue."]
    history[1]["content"] = "a" * 200_001
    assert "max_text_chars" in refusal(server.http.post("/v1/ask", json=body))[1]
