"""/v1/embeddings, through the official client and against Transformers."""

import numpy as np
import openai
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from magus_runtime.core.priority import PriorityGate
from tests.helpers import printed
from tests.helpers.serving import encoded, image, served
from tests.helpers.tiny_retrieval import CONTEXT_TOKENS


@pytest.fixture(scope="module")
def server(profile_in, tmp_path_factory, tiny_siglip):
    keys = {"long_video__retrieval": tiny_siglip, "long_video__precision": "fp32"}
    keys |= {"serve__max_text_chars": 10_000, "max_files": 4}
    folder = tmp_path_factory.mktemp("server")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MAGUS_CACHE", str(folder / "cache"))
        with served(profile_in(folder)(**keys)) as server:
            yield server


@pytest.fixture(scope="module")
def stock(tiny_siglip, photos):
    """The vectors of some texts, and that of the smallest photo."""
    model = transformers.AutoModel.from_pretrained(tiny_siglip)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(tiny_siglip)
    images = transformers.AutoImageProcessor.from_pretrained(tiny_siglip)
    pixels = images(Image.open(photos[2]), return_tensors="pt").pixel_values

    @torch.no_grad()
    def vectors(*texts):
        ids = tokenizer([*texts], padding="max_length", max_length=CONTEXT_TOKENS).input_ids
        output = model(input_ids=torch.tensor(ids), pixel_values=pixels)
        return output.text_embeds, output.image_embeds[0]

    return vectors


def embedded(server, given, **fields):
    reply = server.client.embeddings.create(input=given, **{"model": "magus"} | fields)
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return torch.tensor([each.embedding for each in reply.data]), reply


def test_texts_and_pictures_keep_their_order_in_every_form(server, stock, photos):
    (kite, hill), photo = stock("a red kite", "the hill")
    file = server.client.files.create(file=photos[2], purpose="vision")
    given = ["A red kite", f"data:image/png;base64,{encoded(photos[2])}", file.id]
    given += [{"type": "text", "text": "the hill"}, image(photos[2])]
    given += [{"type": "file", "file": {"file_id": file.id}}]
    packed, reply = embedded(server, given)  # the client asks for base64, and unpacks it
    wanted = torch.stack([kite, photo, photo, hill, photo, photo])
    torch.testing.assert_close(packed, wanted, atol=1e-4, rtol=0)
    assert torch.equal(embedded(server, given, encoding_format="float", dimensions=64)[0], packed)
    assert (reply.usage.prompt_tokens, reply.magus) == (4 + 3, {"warnings": []})
    torch.testing.assert_close(embedded(server, "the hill")[0][0], hill, atol=1e-4, rtol=0)
    assert [path.name for path in server.gateway.uploads.stored()] == [file.id]
    assert 'magus_request_seconds_count{model="retrieval"}' in server.http.get("/metrics").text


def test_all_of_a_long_text_counts_and_it_gives_way_between_batches(server, stock, monkeypatch):
    pauses = []
    monkeypatch.setattr(PriorityGate, "yielder", lambda _: lambda: pauses.append(True))
    monkeypatch.setattr(server.service.indexer.embedder, "batch_size", 20)
    full, last = "kite " * (CONTEXT_TOKENS - 1), "the green hill"
    (of_full, of_last), _ = stock(full, last)
    (found, short), reply = embedded(server, [full * 50 + last, full])
    wanted = F.normalize(50 * CONTEXT_TOKENS * of_full + 4 * of_last, dim=0)
    torch.testing.assert_close((found, short), (wanted, of_full), atol=1e-5, rtol=0)
    assert (found - short).abs().max() > 1e-4
    assert (reply.usage.prompt_tokens, len(pauses)) == (51 * CONTEXT_TOKENS + 4, 2)
    assert "1 of the texts" in reply.magus["warnings"][0]


@pytest.mark.parametrize(
    ("given", "fields", "cause"),
    [
        ([[9906, 1917]], {}, "check_embedding_ctx_length=False"),
        ([9906, 1917], {}, "token ids"),
        ([], {}, "at least 1"),
        (["a", ""], {}, "input.1: it is empty"),
        (["a"] * 2049, {}, "at most 2048"),
        (["kite " * 1001] * 2, {}, "max_text_chars"),
        (["data:;base64,AAAA"] * 5, {}, "max_files"),
        (["a", "data:image/png;base64,AAAA"], {}, "cannot read 'input.1'"),
        ([{"type": "image_url", "image_url": "file:///a.png"}], {}, "media_roots"),
        ("file-" + "0" * 32, {}, "no file"),
        ("a", {"dimensions": 8}, "dimensions: this model's vectors have 64"),
        ("a", {"model": "text-embedding-3-small"}, "use magus"),
        ("a", {"extra_body": {"truncate_prompt_tokens": 5}}, "truncate_prompt_tokens"),
    ],
)
def test_bad_input_is_refused_with_its_cause(server, given, fields, cause):
    with pytest.raises((openai.BadRequestError, openai.NotFoundError)) as refusal:
        embedded(server, given, **fields)
    assert cause in refusal.value.body["message"]


def test_a_document_is_no_picture_and_a_lookalike_of_a_url_is_text(server, tmp_path):
    printed.pdf(path := tmp_path / "a.pdf", printed.manual(1))
    with pytest.raises(openai.BadRequestError, match="its kind is document"):
        embedded(server, f"data:application/pdf;base64,{encoded(path)}")
    vectors, reply = embedded(server, ["data: a red kite", "file-based", " "])
    assert np.allclose(vectors.norm(dim=1), 1)
    assert reply.usage.prompt_tokens == 5 + 2 + 1
