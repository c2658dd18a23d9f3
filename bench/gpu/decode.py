"""The time of a decode step as a user meets it, with scheduling, sampling and the host's wait."""

import asyncio
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import TYPE_CHECKING, Any

import torch

from bench.report import seconds
from magus_runtime.core.sampling import SamplingParams
from magus_runtime.llm.local import LocalModel
from magus_runtime.llm.messages import Message, Prompt

if TYPE_CHECKING:
    from bench.gpu.peer import OmniPeer

SHORT_PROMPT_TOKENS = 128


def step_ms(generate: Callable[[int], object], num_steps: int, runs: int) -> float:
    """A long reply less a short one, which cancels the prefill."""
    long, short = 2 + num_steps, 2
    for warm_up in (long, short):
        generate(warm_up)
    extra_s = median(seconds(generate, long) - seconds(generate, short) for _ in range(runs))
    return 1000 * extra_s / num_steps


def branches(
    model: LocalModel, count: int, prefix_tokens: int, top_p: float = 1.0
) -> Callable[[int], object]:
    """Generates that many tokens on each of `count` siblings that share a prefix."""
    prompts = [Prompt([Message("user", [" the" * prefix_tokens + f" {i}"])]) for i in range(count)]
    seeds = iter(range(10**9))

    async def generate(num_tokens: int) -> None:
        # Sampled afresh, or a run would find the tokens of the one before it in the cache.
        request, seed = model.session(), next(seeds)
        sample = partial(
            request.generate, sampling=SamplingParams(1.0, top_p, seed), ignore_eos=True
        )
        await asyncio.gather(*(sample(prompt, num_tokens) for prompt in prompts))

    return lambda num_tokens: asyncio.run(generate(num_tokens))


def peer_branch(peer: "OmniPeer", **options: Any) -> Callable[[int], object]:
    inputs = {"input_ids": torch.arange(SHORT_PROMPT_TOKENS)[None]}
    return lambda num_tokens: peer.generate(inputs, num_tokens, exact=True, **options)
