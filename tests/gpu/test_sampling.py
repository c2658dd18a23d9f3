"""The sampling fields and forks of one prompt, with real kernels, overlap and host waits."""

import asyncio
import warnings
from contextlib import closing

import pytest
import torch

from bench import random_omni
from magus.profiles import load_profile
from magus.service import Service
from tests.helpers.sampling_checks import check_one_step, run_forks

PROMPT = list(range(300, 450))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = random_omni.save(tmp_path_factory.mktemp("omni"), "tiny")
    profile = load_profile("small", "torch", "cuda").with_sections(
        model={"name": str(folder), "precision": "bf16"}, runtime={"kv_pool_tokens": 4096}
    )
    with closing(Service(profile)) as service:
        yield service.model()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_step_picks_what_transformers_would(dtype):
    check_one_step("cuda", 151_936, dtype, num_picks=80, batch=32)


def test_forks_share_one_prefill_and_each_follows_its_own_fields(model):
    usage, check = run_forks(model, PROMPT, num_forks=40, max_tokens=12)
    check()
    # A fork that misses the last step of the prefill needs a row of its own for the logits.
    assert usage.prompt_tokens - usage.cached_tokens < len(PROMPT) + 40


def test_a_token_has_one_score_as_an_alternative_and_in_a_prompt(model):
    session = model.session()
    outcomes = asyncio.run(session.score(PROMPT[:20], num_alternatives=1))
    assert [tokens[0] for tokens, _ in outcomes] == PROMPT[1:20]
    (_, best), (_, score) = outcomes[-1]
    tokens, scores = asyncio.run(session.score([*PROMPT[:19], best]))[-1]
    assert (tokens, scores) == ([best], pytest.approx([score], abs=0.1))


def test_sampling_waits_for_nothing_but_the_step(model):
    run_forks(model, PROMPT, 40, 6)  # compiles
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")  # which does not count events
        try:
            run_forks(model, PROMPT, 40, 6)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits = [w for w in caught if "called a synchronizing" in str(w.message)]
    assert [(w.filename, w.lineno) for w in waits] == []
