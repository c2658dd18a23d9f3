"""A hub cache that is partly filled does not pass as whole."""

import hashlib
import json
import shutil
from http.server import BaseHTTPRequestHandler

import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download

from magus_engines.diffusion.repository import Repository
from magus_engines.errors import ModelError
from magus_engines.models.registry import Checkpoint
from magus_engines.utils.pretrained import explained
from tests.helpers.serving import stand_in

NAME, COMMIT = "our/model", "1" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Serves the folder `hub` as NAME, and yields the paths that were asked for."""
    folder, asked = tmp_path / "hub", []

    def answer(request):
        asked.append(request.path)
        files = {str(p.relative_to(folder)): p for p in folder.rglob("*") if p.is_file()}
        if "/resolve/" in request.path:
            content = files[request.path.split("/", 5)[5]].read_bytes()
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(content).hexdigest()}
            headers["Content-Length"] = str(len(content))
            return 200, headers, content if request.command == "GET" else b""
        tree = [
            {"type": "file", "path": name, "size": path.stat().st_size, "oid": COMMIT}
            for name, path in files.items()
        ]
        body = tree if "/tree/" in request.path else {"id": NAME, "sha": COMMIT}
        return 200, {}, json.dumps(body).encode()

    monkeypatch.setattr(BaseHTTPRequestHandler, "do_HEAD", lambda self: self.do_GET(), False)
    with stand_in(answer) as address:
        template = f"http://{address}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(constants, "ENDPOINT", f"http://{address}")
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield asked


def test_what_another_program_left_out_is_fetched_once(hub, tiny_vlm, tmp_path, monkeypatch):
    whole = Checkpoint.open(str(shutil.copytree(tiny_vlm, tmp_path / "hub")))
    for file in ("config.json", "tokenizer.json", "model.safetensors"):
        hf_hub_download(NAME, file)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert len(Checkpoint.open(NAME).file_names) == 3
    hub.clear()
    assert Checkpoint.open(NAME).prompting_digest() == whole.prompting_digest()
    assert all(COMMIT in path for path in hub if NAME in path)  # and not a newer revision
    hub.clear()
    assert (Checkpoint.open(NAME).file_names, hub) == (whole.file_names, [])


def test_a_download_that_was_cut_short_goes_on_under_our_bar(
    hub, tiny_vlm, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("TQDM_POSITION", "-1")  # the hub draws as if this were a terminal
    whole = Checkpoint.open(str(shutil.copytree(tiny_vlm, tmp_path / "hub")))
    snapshot_download(NAME, ignore_patterns=["generation_config.json", "tokenizer.json"])
    assert "Fetching" in capsys.readouterr().err
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(ModelError, match="HF_HUB_OFFLINE is set"):
            Checkpoint.open(NAME)
    assert Checkpoint.open(NAME).file_names == whole.file_names
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("Downloading model (MiB)")


def test_a_pipeline_that_was_cut_short_is_refused_without_the_hub(hub, tmp_path, monkeypatch):
    index = json.dumps({"tokenizer": ["transformers", "CLIPTokenizer"], "spare": [None, None]})
    for file in ("model_index.json", "tokenizer/vocab.json", "tokenizer/merges.txt", "spare/a.txt"):
        (path := tmp_path / "hub" / file).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(index)

    def open_offline(*left_out):
        snapshot_download(NAME, ignore_patterns=[*left_out])
        with monkeypatch.context() as offline, explained(NAME, "image.name"):
            offline.setattr(constants, "HF_HUB_OFFLINE", True)
            return Repository(NAME)

    with pytest.raises(ModelError, match="has not been downloaded"):
        open_offline("*/merges.txt", "spare/*")
    assert "tokenizer/merges.txt" in open_offline("spare/*").file_names
