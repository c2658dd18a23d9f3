"""The sampling fields in one step and in the step loop, against Transformers' processors."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from magus_runtime.core.call import EncodedPrompt, RequestUsage
from magus_runtime.core.sampling import SamplingParams, pack
from magus_runtime.llm.calls import GenerateCall, MinTokens, ScoreCall
from magus_runtime.llm.constraints import Constraint, _Fixed
from tests.helpers.sampling_checks import check_one_step, random_sampling, run_forks, stock_reply
from tests.runtime.core import test_step_loop as toy

ENDLESS = _Fixed(np.array([~(1 << toy.END)], np.int32))


@pytest.mark.parametrize(("dtype", "batch"), [(torch.float32, 32), (torch.bfloat16, 1)])
def test_a_step_picks_what_transformers_would(dtype, batch):
    check_one_step("cpu", 1003, dtype, 300, batch)


def test_so_do_the_triton_kernels(fake_cuda):
    check_one_step("cuda", 100, torch.bfloat16, 12, 4)


def test_top_k_keeps_the_tokens_that_tie_with_the_last():
    pick = SamplingParams(1.0, top_k=2).pick(0, None, None)
    packed = pack([pick], [0], torch.tensor([[1.0, 3, 2, 0, 2]]), 32)
    assert packed.masks[packed.mask_rows[0]].tolist() == [0b10110]


def test_min_tokens_yields_to_a_grammar_that_can_only_end():
    only_the_end = _Fixed(np.array([1 << toy.END], np.int32))
    assert MinTokens(only_the_end, ENDLESS, 5).mask() == only_the_end.mask()


def call_and_result(rng):
    prompt, max_tokens = rng.choices([1, 2, 3], k=rng.randint(2, 6)), rng.randint(1, 8)

    def logits_after(written):
        return torch.from_numpy(toy.logits_after(prompt + written))

    if rng.random() < 0.2:
        rows = [torch.from_numpy(toy.logits_after(prompt[:i])) for i in range(1, len(prompt))]
        want = [[token, int(row.argmax())] for token, row in zip(prompt[1:], rows, strict=True)]
        return ScoreCall(RequestUsage(), prompt, 1), want
    sampling = replace(random_sampling(rng, range(toy.VOCAB)), min_tokens=rng.randrange(6))
    has_grammar = rng.random() < 0.4
    inner = toy.NeverTwice() if has_grammar else Constraint()
    answer = max_tokens, MinTokens(inner, ENDLESS, sampling.min_tokens), sampling
    call = GenerateCall(RequestUsage(), EncodedPrompt(prompt), toy.TOKENIZER, *answer)

    def banned(written):
        return [toy.END + 1, *written][-1:] * has_grammar

    return call, stock_reply(logits_after, prompt, max_tokens, sampling, [toy.END], banned)


@pytest.mark.parametrize("num_states", [0, 3])
@settings(max_examples=40)
@given(
    overlaps=st.sampled_from([True, True, False]),
    pool_tokens=st.integers(14, 30),  # so that calls are preempted
    seed=st.integers(0, 10**6),
)
def test_each_call_gets_what_it_would_get_alone(num_states, overlaps, pool_tokens, seed):
    rng = random.Random(seed)
    loop = toy.loop_in_this_thread(overlaps, pool_tokens, rng.randint(1, 20), num_states)
    wanted = dict(call_and_result(rng) for _ in range(10))
    for call in wanted:
        loop.scheduler.add(call)
        if rng.random() < 0.5:
            loop._take_turn()
    toy.drain(loop)
    for call, want in wanted.items():
        got = call.future.result(timeout=0)
        assert ([t for t, _ in got] if isinstance(call, ScoreCall) else got.tokens) == want


def test_on_a_gpu_forks_share_a_prefill_and_a_step_is_waited_for_once(fast_cuda, load):
    model, prompt = load(device="cuda", step_tokens=16), list(range(300, 340))
    fast_cuda.reset()
    usage, check = run_forks(model, prompt, num_forks=8, max_tokens=5)
    model.close()
    waits = [sync.what for sync in fast_cuda.syncs]
    assert waits == ["Event.synchronize"] * model.loop.steps_by_size.total()
    assert usage.prompt_tokens - usage.cached_tokens < len(prompt) + 8  # a row for a late one
    check()
