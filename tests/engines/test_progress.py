"""The libraries' bars stay out of our output, and in the user's own."""

import io
from concurrent.futures import ThreadPoolExecutor

import transformers
from huggingface_hub.file_download import http_get
from tqdm import tqdm

from magus_engines.utils.pretrained import loading
from magus_engines.utils.progress import own_progress
from tests.helpers.serving import stand_in


def test_only_our_own_loading_is_silent(tiny_qwen2, capsys):
    def printed():
        capsys.readouterr()
        transformers.AutoModel.from_pretrained(tiny_qwen2)
        return capsys.readouterr().err

    untouched = vars(tqdm)["__init__"]
    with loading(str(tiny_qwen2), "model.name"), own_progress("nested"):
        assert "Loading weights" not in printed()
        with ThreadPoolExecutor(1) as users_thread:
            assert "Loading weights" in users_thread.submit(printed).result()
    assert "Loading weights" in printed()
    assert vars(tqdm)["__init__"] is untouched


def test_a_download_gets_one_bar_of_ours(capsys, monkeypatch):
    monkeypatch.setenv("TQDM_POSITION", "-1")  # the hub draws as if this were a terminal

    def printed(size_bytes):
        reply = 200, {"Content-Length": str(size_bytes)}, bytes(size_bytes)
        with stand_in(lambda _: reply) as address, own_progress("our/model"):
            http_get(f"http://{address}/weights", io.BytesIO(), expected_size=size_bytes)
        return capsys.readouterr().err

    (line,) = printed(3 * 2**20).splitlines()
    assert (line.startswith("Downloading model (MiB)"), " 3/3 " in line) == (True, True)
    assert printed(1000) == ""
