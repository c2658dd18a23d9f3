"""Sampling by Transformers' logits processors, and the checks that every device runs against it."""

import asyncio
import random
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from magus_kernels.confidence import _gumbel_noise, pick_tokens
from magus_runtime.core.call import EncodedPrompt
from magus_runtime.core.penalties import Penalties
from magus_runtime.core.sampling import SamplingParams, pack
from magus_runtime.llm.constraints import Constraint
from magus_runtime.llm.local import ReplyStart


def random_sampling(rng, tokens):
    """Each field is set in some, and `tokens` are those that may get a bias."""
    fields = {
        "top_p": rng.uniform(0.3, 1),
        "top_k": rng.choice([1, 2, 4, 10**12]),
        "min_p": rng.uniform(0, 0.6),
        "logit_bias": tuple((token, rng.uniform(-3, 3)) for token in rng.sample(tokens, 3)),
        "presence_penalty": rng.uniform(-2, 2),
        "frequency_penalty": rng.uniform(-2, 2),
        "repetition_penalty": rng.uniform(0.5, 3),
    }
    chosen = {name: value for name, value in fields.items() if rng.random() < 0.4}
    return SamplingParams(rng.choice([0, 0.6, 1.7]), seed=rng.getrandbits(64), **chosen)


def stock_pick(logits, prompt, written, sampling, seed, banned=()):
    """In vLLM's order. Transformers has no presence or frequency penalty."""
    ids, scores = torch.tensor([[*prompt, *written]]), logits.float().cpu()[None].clone()
    for token, bias in sampling.logit_bias:
        scores[0, token] += bias
    scores = transformers.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(
        ids, scores
    )
    for token, count in Counter(written).items():
        scores[0, token] -= count * sampling.frequency_penalty + sampling.presence_penalty
    scores[0, list(banned)] = -torch.inf
    if sampling.temperature:
        scores = transformers.MinPLogitsWarper(sampling.min_p)(ids, scores / sampling.temperature)
        scores = transformers.TopKLogitsWarper(sampling.top_k or len(logits))(ids, scores)
        scores = transformers.TopPLogitsWarper(sampling.top_p)(ids, scores)
        scores = scores + _gumbel_noise(seed, torch.arange(len(logits)))
    return int(scores.argmax())


def stock_reply(logits_after, prompt, max_tokens, sampling, ends, banned=lambda written: ()):
    written, seeds = [], random.Random(sampling.seed)
    while len(written) < max_tokens:
        own = [*banned(written), *(ends if len(written) < sampling.min_tokens else ())]
        given = logits_after(written), prompt, written, sampling, seeds.getrandbits(63), own
        if (token := stock_pick(*given)) in ends:
            break
        written.append(token)
    return written


def check_one_step(device, vocab_size, dtype, num_picks, batch):
    """Unlike picks share rows, and the likeliest tokens have been seen, so that all matters."""
    rng, cases, picks = random.Random(0), [], []
    logits = torch.randn(3, vocab_size, generator=torch.Generator().manual_seed(0))
    likeliest = rng.sample(range(vocab_size), 12)
    for row in logits:  # with no ties among those, which top_p may cut anywhere
        row[rng.sample(likeliest, 12)] = 27 + torch.arange(12) / 4
    logits = (logits - torch.tensor([[0], [28.5], [32]])).to(dtype)  # of either sign
    for i in range(num_picks):
        sampling = random_sampling(rng, likeliest)
        prompt, written = rng.choices(likeliest, k=4), rng.choices(likeliest, k=i % 9)
        # A head may lack a token that a prompt has.
        penalties = Penalties(sampling, np.array([*prompt, vocab_size + 5]), len(written))
        for token in written:
            penalties.add(token)
        banned, allowed = likeliest[: i % 4], np.ones(-(-vocab_size // 32) * 32, np.bool_)
        allowed[banned] = False
        mask = np.packbits(allowed, bitorder="little").view(np.int32) if banned else None
        picks.append(sampling.pick(i, mask, penalties.table if sampling.has_penalties else None))
        cases.append((logits[i % 3], prompt, written, sampling, i, banned))

    rows, sent = [i % 3 for i in range(num_picks)], logits.to(device, copy=True)
    tokens, scores = pick_tokens(sent, pack(picks, rows, sent, batch))
    want = [stock_pick(*case) for case in cases]
    assert tokens.tolist() == want
    raw = logits.float().log_softmax(1)[rows, want]
    assert scores.tolist() == pytest.approx(raw.tolist(), abs=1e-3)
    assert torch.equal(sent.cpu(), logits)


def run_forks(model, prompt, num_forks, max_tokens):
    """Gives their usage, and a check of each token against the logits of its own step."""
    rng, session, executor = random.Random(1), model.session(), model.loop.executor
    sample, seen = executor.sample, defaultdict(list)
    samplings = [
        # Rounded logits tie, and top_p may cut ties anywhere.
        replace(random_sampling(rng, prompt), top_p=1, min_tokens=rng.choice([0, 3]))
        for _ in range(num_forks)
    ]
    ends = model.tokenizer.end_tokens
    samplings[0] = SamplingParams(min_tokens=3, logit_bias=((ends[0], 100),))

    def sample_and_keep(plan, logits, picks):
        for call in picks:
            seen[call._sampling].append(logits[plan.logit_rows().index(plan.ready[call])].clone())
        return sample(plan, logits, picks)

    async def fork():
        start = ReplyStart(EncodedPrompt(prompt), max_tokens)
        return await asyncio.gather(*(session.write(start, Constraint(), s) for s in samplings))

    executor.sample = sample_and_keep
    replies = asyncio.run(fork())
    executor.sample = sample

    def check():
        assert len(replies[0].tokens) == 3
        for sampling, reply in zip(samplings, replies, strict=True):
            rows = [row.float().cpu() for row in seen[sampling]]
            want = stock_reply(lambda w, r=rows: r[len(w)], prompt, max_tokens, sampling, ends)
            assert reply.tokens == want, sampling
            raw = [row.softmax(0)[token].item() for row, token in zip(rows, want, strict=False)]
            assert reply.probabilities == pytest.approx(raw, rel=1e-2)

    return session.usage, check
