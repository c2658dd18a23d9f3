"""What only a GPU shows of the fused decoder: real graphs, flash attention and host waits."""

import warnings

import numpy as np
import pytest
import torch
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from bench import random_omni
from tests.helpers.forked_search import Branch, load, rounds, search

STEP_TOKENS = 256


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return random_omni.save(tmp_path_factory.mktemp("omni"), "tiny")


def wide_search():
    """Long chunks, then siblings that end one by one, so that steps of all sizes occur."""
    first, second = rounds(prefix_tokens=STEP_TOKENS + 150, forced=11)
    tails = np.random.default_rng(1).integers(0, 5000, (40, 3)).tolist()
    siblings = [Branch(first[0].prompt + tail, 1 + i, forced=11) for i, tail in enumerate(tails)]
    return [first, second, siblings]


def scores(decoder):
    branches = search(decoder, wide_search(), STEP_TOKENS)
    return [score for branch in branches for score in branch.scores]


def test_a_replay_equals_the_same_launches_without_a_graph(checkpoint):
    replayed = scores(load(checkpoint, "cuda", "bf16", STEP_TOKENS))
    launched = scores(load(checkpoint, "cuda", "bf16", STEP_TOKENS, cuda_graphs=False))
    # Padding changes the shapes, and with them the order of the sums.
    assert replayed == pytest.approx(launched, abs=0.1)
    assert np.abs(np.subtract(replayed, launched)).mean() < 0.02


@pytest.mark.parametrize("precision", ["bf16", "fp16", "int8"])
def test_the_gpu_stays_close_to_fp32_on_the_cpu(checkpoint, precision):
    want = scores(load(checkpoint, "cpu", "fp32", STEP_TOKENS))
    got = scores(load(checkpoint, "cuda", precision, STEP_TOKENS))
    assert got == pytest.approx(want, abs=0.2)
    assert np.abs(np.subtract(got, want)).mean() < 0.04


def test_a_step_waits_for_nothing_but_its_own_event(checkpoint):
    decoder = load(checkpoint, "cuda", "bf16", STEP_TOKENS)
    scores(decoder)  # compiles
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")  # which does not count events
        try:
            torch.ones(1, device="cuda").item()
            assert [w for w in caught if "called a synchronizing" in str(w.message)]
            caught.clear()
            scores(decoder)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [w for w in caught if "called a synchronizing" in str(w.message)]
    assert [(w.filename, w.lineno) for w in waits] == []


def test_torch_has_flash_attention_for_a_prefill_of_the_7b_model():
    q, k, v = (
        torch.zeros(tokens, heads, 128, dtype=torch.bfloat16, device="cuda").transpose(0, 1)[None]
        for tokens, heads in ((200, 28), (900, 4), (900, 4))
    )
    assert can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, False, True), debug=True)
