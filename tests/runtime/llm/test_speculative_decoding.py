"""Drafts change the number of steps, and nothing of a reply."""

import asyncio
from collections import Counter
from unittest.mock import patch

import pytest

from magus_runtime.core.sampling import SamplingParams
from tests.helpers import native, tiny
from tests.helpers.gemma_checks import open_model, prompt_of
from tests.helpers.tiny_gemma import save_gemma
from tests.helpers.tiny_qwen import save_qwen

FAMILIES = {
    "smolvlm": lambda folder, _: tiny.save_smolvlm(folder),
    "qwen3_5": save_qwen,  # recurrent
    "gemma4_e": save_gemma,  # sliding windows and shared KV
}
REPLY_TOKENS = 60


async def replies(model):
    """Of two letters, one of them rare, so that drafts are often found and often wrong."""
    (usual,), (rare,) = map(model.tokenizer.encode_text, "ab")
    session, prompt = model.session(), prompt_of(model, ["Say " + "a" * 12])

    def reply(seed):
        sampling = SamplingParams(20.0, seed=seed, top_k=2, logit_bias=((usual, 100), (rare, 60)))
        return session.generate(prompt, REPLY_TOKENS, sampling=sampling)

    return [await reply(0), *await asyncio.gather(reply(1), reply(2), reply(2))]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("backend", "precision"),
    [("torch", "fp32"), pytest.param("native", "int8", marks=native.pytestmark)],
)
def test_replies_with_drafts_equal_those_without(tmp_path, family, backend, precision):
    folder, guesses = FAMILIES[family](tmp_path, family), Counter()
    with open_model(folder, backend, precision, speculative_decoding=False) as model:
        plain, plain_steps = asyncio.run(replies(model)), model.loop.steps_by_size.total()

    def counting(plan):
        following = verify(plan)
        for call in (call for call, draft in plan.drafts.items() if draft and not call.is_over):
            guesses["right" if following and call in following.calls else "wrong"] += 1
        return following

    with open_model(folder, backend, precision) as model:
        verify = model.loop.scheduler.verify
        with patch.object(model.loop.scheduler, "verify", counting):
            drafted, steps = asyncio.run(replies(model)), model.loop.steps_by_size.total()

    assert guesses["right"] > 10
    assert guesses["wrong"] > 2
    assert steps < plain_steps
    for ours, wanted in zip(drafted, plain, strict=True):
        assert ours.tokens == wanted.tokens
        tolerance = 0 if backend == "native" else 1e-3
        assert ours.probabilities == pytest.approx(wanted.probabilities, rel=tolerance, abs=0)
