"""The standard search on a real photo and SmolVLM2's real weights, through all of the GPU code.

Without a GPU, that is the stand-in card with the kernels in Triton's interpreter.
"""

import asyncio
from contextlib import closing

import pytest
import torch

from magus.benchmark.workloads import QUESTION, STANDARD_SEARCH
from magus.pipeline.request import AskRequest
from magus.profiles import load_profile
from magus.service import Service
from magus_engines.models import smolvlm
from magus_engines.runners.fused import runner

pytestmark = [pytest.mark.pretrained, pytest.mark.slow]

ADVICE_TOKENS = 4


def standard_search(photo, device, precision):
    profile = load_profile("small", "torch", device)
    sections = {
        "model": profile.model.replaced({"precision": precision}),
        "runtime": profile.runtime.replaced({"step_tokens": 48}),
    }
    with closing(Service(profile.model_copy(update=sections))) as service:
        settings = service.settings(STANDARD_SEARCH | {"advice_tokens": ADVICE_TOKENS})
        job = service.prepare(AskRequest(QUESTION, settings, [photo]))
        replies, generate = [], job.session.generate

        async def generate_and_keep(*arguments, **keywords):
            replies.append((reply := await generate(*arguments, **keywords)).text)
            return reply

        job.session.generate = generate_and_keep
        return asyncio.run(job.run()), sorted(replies), service.model().loop.executor.decoder


@pytest.fixture
def photo(shared_data, monkeypatch):
    # Fewer and smaller graphs, since the interpreter takes about a second for a token.
    monkeypatch.setattr(runner, "WHOLE_GRAPH_TOKENS", (1, 4, 16))
    monkeypatch.setattr(runner, "PIECEWISE_TOKENS", (32, 48))
    monkeypatch.setattr(smolvlm, "GRAPH_TILES", (1,))
    return min((shared_data / "data/images").glob("*.jpg"))


def scores(result):
    return [node.score for node in result.trace.nodes]


def test_the_fused_decoder_gives_the_plain_decoders_answer(photo, request):
    want, want_advice, _ = standard_search(photo, "cpu", "fp32")
    card = None if torch.cuda.is_available() else request.getfixturevalue("fake_cuda")
    got, advice, decoder = standard_search(photo, "cuda", "fp32")
    assert isinstance(decoder, runner.FusedDecoder)
    assert not card or card.num_replays
    assert (got.text, got.usage.calls, advice) == (want.text, 10, want_advice)
    assert len(advice) == 3
    assert scores(got) == pytest.approx(scores(want), abs=1e-3)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_rounding_passes_the_first_check_and_keeps_the_answer(photo, request, precision):
    """With the kernels' twins, since the interpreter cannot multiply bf16."""
    want, _, _ = standard_search(photo, "cpu", "fp32")
    if not torch.cuda.is_available():
        request.getfixturevalue("fast_cuda")
    got, _, decoder = standard_search(photo, "cuda", precision)
    assert isinstance(decoder, runner.FusedDecoder)
    assert got.text == want.text
    assert scores(got)[0] == pytest.approx(scores(want)[0], abs=0.05)
