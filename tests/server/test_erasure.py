"""What stays on disk after an upload, and who can read it."""

import errno
import json
import os
import shutil
import threading
import time

import numpy as np
import pytest

from bench.serving.launch import wait_for
from magus_runtime.auxiliary.embedding import Embedder
from magus_runtime.auxiliary.speech.whisper import Heard, Whisper
from magus_runtime.index import indexer as indexing
from magus_runtime.index.store import IndexStore, describe
from magus_runtime.media.clips import Cue
from tests.helpers import printed, videos
from tests.helpers.serving import encoded, served

SECRET = "the vault opens at nine"
OF_A_VIDEO = ["frames", "screen", "speech", "words"]


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    sound = np.random.default_rng(0).normal(0, 0.1, 16_000 * 62)
    frames = videos.scenes(("grey", 56), ("green", 6), rate_hz=2)
    return videos.write(tmp_path_factory.mktemp("videos") / "talk.mp4", frames, sound=sound)


@pytest.fixture
def keys(profile, index_keys, monkeypatch):
    monkeypatch.setattr(Whisper, "hear", lambda *_: Heard([Cue(0, 1, SECRET)], "en", []))
    return profile(**index_keys, long_video__max_actions=1)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


def upload(server, path):
    files = server.client.files
    return files.wait_for_processing(
        files.create(file=path, purpose="user_data").id, poll_interval=0.02
    )


def left(cache):
    """All files but those that hold no user's content."""
    ours = ("size_bytes", "digests.sqlite")
    return [
        p
        for p in cache.rglob("*")
        if p.is_file() and p.name not in ours and "engines" not in p.parts
    ]


def kinds():
    return sorted(describe(folder.path)["kind"] for folder in IndexStore(0).folders())


def test_all_goes_with_the_last_upload_of_a_content(keys, talk, cache, tmp_path):
    manual = printed.pdf(tmp_path / "a.pdf", printed.manual(20))
    with served(keys) as server:
        first, second, third = (upload(server, path) for path in (talk, talk, manual))
        assert kinds() == sorted([*OF_A_VIDEO, "text", "words"])
        assert [
            p for p in cache.rglob("*") if p.stat().st_mode & 0o077 and p.suffix != ".use"
        ] == []
        for file, wanted in (
            (third, OF_A_VIDEO),
            (first, OF_A_VIDEO),
            (second, []),
        ):
            server.client.files.delete(file.id)
            assert kinds() == wanted
        assert left(cache) == []


def test_inline_media_and_expired_uploads_leave_nothing(keys, talk, cache, monkeypatch):
    with served(keys) as server:
        body = {
            "question": "What is said of the vault?",
            "media": [f"data:;base64,{encoded(talk)}"],
        }
        assert "speech" in server.http.post("/v1/ask", json=body).json()["usage"]["backends"]
        assert left(cache) == []
        file = upload(server, talk)
        server.http.post("/v1/ask", json=body).raise_for_status()
        assert kinds() == OF_A_VIDEO
        monkeypatch.setattr(time, "time", lambda: file.expires_at)
        server.gateway.uploads.sweep()
        assert left(cache) == []


@pytest.mark.parametrize("is_cli_first", [True, False])
def test_what_the_user_indexed_stays(keys, talk, run_magus, is_cli_first):
    with served(keys) as server:
        file = None if is_cli_first else upload(server, talk)
        assert run_magus("index", talk, "--profile", keys)[0] == 0
        server.client.files.delete((file or upload(server, talk)).id)
    with served(keys) as server:
        server.gateway.uploads.sweep()
    assert kinds() == OF_A_VIDEO


def test_a_deletion_during_indexing_erases_the_parts(keys, talk, cache, monkeypatch):
    monkeypatch.setattr(indexing, "PART_S", 20)
    monkeypatch.setattr("magus_runtime.concurrency._STOP_S", 0)
    embed, may_go_on = Embedder.embed_frames, threading.Event()

    def embed_later(*given):
        assert not list(cache.glob("indexes/*/part*")) or may_go_on.wait(60)
        return embed(*given)

    monkeypatch.setattr(Embedder, "embed_frames", embed_later)
    with served(keys) as server:
        file = server.client.files.create(file=talk, purpose="user_data")
        wait_for(lambda: list(cache.glob("indexes/*/part0*")))
        shutil.copytree(cache, killed := cache.with_name("killed"))
        server.client.files.delete(file.id)
        may_go_on.set()
        wait_for(lambda: not left(cache))

    (killed / f"uploads/{file.id}.json").unlink()  # as if it had been killed in the deletion
    monkeypatch.setenv("MAGUS_CACHE", str(killed))
    assert kinds() == ["unfinished"]
    with served(keys):
        wait_for(lambda: not left(killed))


def test_an_older_cache_is_closed_to_others_and_tidied(keys, talk, cache, tmp_path):
    other = videos.write(tmp_path / "b.mp4", videos.scenes(("red", 61), rate_hz=2))
    with served(keys) as server:
        kept, gone = upload(server, talk), upload(server, other)
    shutil.rmtree(cache / "claims")
    for path in cache.glob(f"uploads/{gone.id}*"):
        path.unlink()
    about = json.loads((record := cache / f"uploads/{kept.id}.json").read_text())
    record.write_text(
        json.dumps({k: v for k, v in about.items() if k not in ("needs_key", "is_retried")})
    )
    for path in cache.rglob("*"):
        path.chmod(0o755)
    with served(keys) as server:
        wait_for(lambda: kinds() == OF_A_VIDEO)
        assert not any(path.stat().st_mode & 0o077 for path in cache.glob("[iu]*/**/*.json"))
        server.client.files.delete(kept.id)
    assert left(cache) == []


def test_what_was_uploaded_under_a_key_needs_a_key(keys, talk, photos):
    with served(keys) as server:
        open_ = upload(server, photos[0])
    with served(keys, "first") as server:
        closed = upload(server, talk)
    with served(keys) as server:
        http, path = server.http, f"/v1/files/{closed.id}"
        asked = http.post("/v1/ask", json={"question": "What is said?", "media": [closed.id]})
        responses = asked, http.get(path), http.get(f"{path}/content"), http.delete(path)
        assert {response.status_code for response in responses} == {404}
        assert list(server.client.files.list()) == [open_]
        server.gateway.uploads.sweep()
    with served(keys, "second") as server:
        assert (list(server.client.files.list()), kinds()) == (
            [closed, open_],
            OF_A_VIDEO,
        )


@pytest.mark.parametrize("is_all_full", [False, True])
def test_indexing_that_met_a_full_disk_is_tried_again(keys, talk, monkeypatch, caplog, is_all_full):
    def fail(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("magus.server.gateway._SWEEP_S", 0.2)
    with served(keys) as server:
        with monkeypatch.context() as disk:
            disk.setattr(indexing, "write_whole", fail)
            if is_all_full:
                disk.setattr(server.gateway.uploads, "update", fail)
            file = server.client.files.create(file=talk, purpose="user_data")
            if is_all_full:
                wait_for(lambda: "will be indexed again" in caplog.text)
            else:
                assert "disk is full" in wait_for(
                    lambda: server.client.files.retrieve(file.id).status_details
                )
        wait_for(lambda: server.client.files.retrieve(file.id).status == "processed")
    assert "never retrieved" not in caplog.text


def test_the_cache_command_lists_and_clears_everything(keys, talk, cache, run_magus):
    with served(keys, "key") as server:
        upload(server, ("a\x1b[2J.mp4", talk.read_bytes()))
    for name in "engines", "indexes", "notes":  # as the first release left them
        (cache / name).mkdir(exist_ok=True)
        for suffix in "use", "build":
            (cache / name / f"{'a' * 64}.{suffix}").touch()
    (cache / f"engines/{'b' * 64}.timings").write_text("kernels")
    (mine := cache / "engines/meson.build").touch()
    report = json.loads(run_magus("cache", "list", "--json")[1])
    listed_bytes = sum(part["size_bytes"] for part in report.values())
    on_disk_bytes = sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())
    assert 0 <= on_disk_bytes - listed_bytes < 1000  # the upload's record, and the indexes' total
    assert "\x1b" not in run_magus("cache", "list")[1]
    assert run_magus("cache", "clear")[0] == 0
    assert [path for path in cache.rglob("*") if path.is_file()] == [mine]
