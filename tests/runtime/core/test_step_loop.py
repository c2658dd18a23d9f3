"""The step loop, with and without overlap, against decoding each call by itself.

The decoder is a toy whose logits are a hash of all the KV that a token sees. So one wrong, stale or
missing slot changes the reply, and so does a wrong recurrent state.
"""

import asyncio
import itertools
import random
import threading
import zlib
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.forced import user_prompt
from magus_engines.layers.step import NO_SLOT
from magus_engines.placement import Placement
from magus_kernels.delta_net import NO_STATE
from magus_runtime.core.call import EncodedPrompt, RequestUsage
from magus_runtime.core.executor import Executor
from magus_runtime.core.priority import PriorityGate
from magus_runtime.core.prompt_lookup import MAX_DRAFT_TOKENS, look_up
from magus_runtime.core.recurrent_scheduler import RecurrentScheduler
from magus_runtime.core.sampling import SamplingParams
from magus_runtime.core.scheduler import Scheduler
from magus_runtime.core.step_loop import StepLoop
from magus_runtime.llm.calls import ChooseCall, GenerateCall
from magus_runtime.llm.constraints import Constraint

VOCAB, END = 6, 0
TOKENIZER = SimpleNamespace(end_tokens=[END], decode=str)


def logits_after(tokens):
    return np.random.default_rng(zlib.crc32(bytes(tokens))).standard_normal(VOCAB, np.float32)


class ToyDecoder:
    config = SimpleNamespace(num_axes=1)
    placement = Placement("torch", torch.device("cpu"), "fp32")

    def __init__(self):
        self.pool, self.states, self.fault, self.num_tokens = {}, {NO_STATE: []}, None, 0

    def embed(self, tokens):
        return torch.arange(VOCAB).index_select(0, tokens)

    def recur(self, step, is_spoilt):
        """A state is all the tokens so far. The chunks run at once, as in a kernel."""
        reads, writes = zip(*step.states, strict=True)
        for chunk, state in enumerate(writes):
            others = [*reads[:chunk], *reads[chunk + 1 :], *writes[chunk + 1 :]]
            assert state == NO_STATE or state not in others
        ends = {}
        for first, length, read, write in step.chunks.tolist():
            state = self.states[read] + step.embeddings[first : first + length].tolist()
            ends |= {first + i: state[: len(state) - length + i + 1] for i in range(length)}
            if write != NO_STATE:
                self.states[write] = [99] if is_spoilt else state
        return ends

    def run(self, step):
        if self.fault == "raise":
            raise MemoryError
        is_spoilt = self.fault == "nan" and len(step.logit_rows) > 0
        for slot, token in zip(step.new_slots.tolist(), step.embeddings.tolist(), strict=True):
            if slot != NO_SLOT:
                self.pool[slot] = 99 if is_spoilt else token
        seen = [
            path[: len(path) - length + 1 + i]
            for path, length in zip(step.paths, step.lengths, strict=True)
            for i in range(length)
        ]
        assert step.positions[0].tolist() == [len(path) - 1 for path in seen]
        self.num_tokens += len(seen)
        known = {row: [self.pool[slot] for slot in seen[row]] for row in step.logit_rows.tolist()}
        states = self.recur(step, is_spoilt) if step.states else known
        rows = [logits_after(own if own == states[row] else [98]) for row, own in known.items()]
        logits = torch.from_numpy(np.array(rows, np.float32).reshape(-1, VOCAB))
        return logits * torch.nan if is_spoilt else logits


class NeverTwice(Constraint):
    """A grammar whose mask is wrong unless it knows the last token."""

    last = END + 1

    def mask(self):
        return np.array([~(1 << self.last)], np.int32)

    def advance(self, token):
        self.last = token
        return False


def alone(prompt, max_tokens, has_grammar):
    tokens = []
    while len(tokens) < max_tokens:
        logits = logits_after(prompt + tokens)
        if has_grammar:
            logits[tokens[-1] if tokens else END + 1] = -np.inf
        if (token := int(logits.argmax())) == END:
            break
        tokens.append(token)
    return tokens


def generation(prompt, max_tokens, has_grammar=False, usage=None):
    constraint = NeverTwice() if has_grammar else Constraint()
    given = usage or RequestUsage(), EncodedPrompt(prompt), TOKENIZER, max_tokens, constraint
    call = GenerateCall(*given, SamplingParams())
    call.takes_drafts = True
    return call


def loop_in_this_thread(overlaps, pool_tokens=200, step_tokens=50, num_states=0, draft_rows=0):
    kind = partial(RecurrentScheduler, num_states=num_states) if num_states else Scheduler
    scheduler = kind(pool_tokens, step_tokens, 1, lambda span: True, speculative_rows=draft_rows)
    with patch.object(threading.Thread, "start"):
        scheduler._placeholders = itertools.count(-(2**31) + 20, -1)  # as after days of serving
        return StepLoop(scheduler, Executor(ToyDecoder(), None), PriorityGate(), overlaps)


def drain(loop):
    for _ in range(2000):
        if not (loop._in_flight or loop._launched):
            return
        loop._take_turn()
    raise AssertionError("a call never ends")


@pytest.mark.parametrize("num_states", [0, 2, 5, 30])
@settings(max_examples=150)
@given(
    overlaps=st.sampled_from([True, True, False]),
    pool_tokens=st.integers(14, 60),
    step_tokens=st.integers(1, 20),
    draft_rows=st.sampled_from([0, 4, 16]),
    seed=st.integers(0, 10**6),
)
def test_each_call_gets_what_it_would_get_alone(
    num_states, overlaps, pool_tokens, step_tokens, draft_rows, seed
):
    rng = random.Random(seed)
    loop = loop_in_this_thread(overlaps, pool_tokens, step_tokens, num_states, draft_rows)
    usages, wanted, may_fail = [RequestUsage() for _ in range(3)], {}, set()
    decoder, forward = loop.executor.decoder, loop.executor.forward

    def draft(call, max_tokens):
        """Right for a while, and then at random."""
        if not call.takes_drafts or call.is_anticipated or rng.random() < 0.2:
            return []
        right = wanted[call][call.length - call.prompt_length :][: rng.randrange(6)]
        tokens = right + rng.choices(range(VOCAB), k=rng.randrange(3))
        return tokens[: min(max_tokens, len(call.keys) - call.length)]

    def has_just_ended(call):
        return call.is_anticipated and call.length - call.prompt_length > len(wanted[call])

    def forward_and_note(plan, previous):
        if decoder.fault == "nan" and all(map(has_just_ended, plan.ready)):
            decoder.fault = None  # nobody would read the logits that show it
        may_fail.update(plan.calls if decoder.fault else ())
        return forward(plan, previous)

    loop.executor.forward, loop.scheduler._look_up = forward_and_note, draft
    for _ in range(30):
        for _ in range(rng.randrange(3)):
            prompt, usage = rng.choices([1, 2], k=rng.randint(1, 6)), rng.choice(usages)
            if rng.random() < 0.25:
                call = ChooseCall(usage, EncodedPrompt(prompt), [[t] for t in range(VOCAB)])
                wanted[call] = (-logits_after(prompt)).argsort().tolist()
            else:
                asked = prompt, rng.randint(1, 8), rng.random() < 0.4
                wanted[call := generation(*asked, usage)] = alone(*asked)
            call.forks = rng.sample(range(1, 7), rng.randrange(3))
            loop.scheduler.add(call)
        if loop._in_flight and rng.random() < 0.1:
            rng.choice(loop._in_flight).future.cancel()
        decoder.fault = rng.choices([None, "raise", "nan"], [18, 1, 1])[0]
        loop._take_turn()
        assert loop.scheduler.tree.violations() == []
    decoder.fault = None
    drain(loop)

    for call, want in wanted.items():
        if call.future.cancelled():
            continue
        if error := call.future.exception(timeout=0):
            assert call in may_fail, error
            assert isinstance(error, MemoryError) or "non-finite" in str(error)
        else:
            result = call.future.result()
            assert (result.ranking if isinstance(call, ChooseCall) else result.tokens) == want
    assert loop.scheduler.tree.num_held == 0
    assert not num_states or loop.scheduler.states.num_pinned == 0


LONG_TALKER = next([1] * n for n in range(1, 99) if len(alone([1] * n, 5, False)) == 5)


@pytest.mark.parametrize(
    ("overlaps", "want"),
    [(True, "forward" + " forward wait" * 4 + " wait"), (False, " ".join(["forward wait"] * 5))],
)
def test_with_overlap_a_step_is_launched_before_the_last_is_waited_for(overlaps, want):
    loop, events = loop_in_this_thread(overlaps), []
    for event, name in (("forward", "forward"), ("wait", "outcomes")):
        method = getattr(loop.executor, name)
        setattr(loop.executor, name, lambda *a, e=event, m=method: events.append(e) or m(*a))
    loop.scheduler.add(generation(LONG_TALKER, 5))
    drain(loop)
    assert " ".join(events) == want


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("num_states", [0, 4])
def test_a_reply_that_quotes_its_prompt_takes_few_steps(overlaps, num_states):
    passage = random.Random(0).choices(range(1, VOCAB), k=80)

    def quoting(tokens):
        return np.eye(VOCAB, dtype=np.float32)[passage[len(tokens) - len(passage)]]

    loop = loop_in_this_thread(overlaps, num_states=num_states, draft_rows=16)
    loop.scheduler.add(call := generation(passage, len(passage)))
    with patch(f"{__name__}.logits_after", quoting):
        drain(loop)
    assert call.future.result().tokens == passage
    assert loop.steps_by_size.total() < len(passage) / 4


@given(st.lists(st.integers(0, 2), min_size=1, max_size=40), st.integers(1, 5), st.integers(1, 20))
def test_a_draft_follows_the_last_of_the_longest_matches(tokens, min_match_tokens, max_tokens):
    matches = [
        (size, end)
        for end in range(1, len(tokens))
        for size in range(min_match_tokens, min(end, MAX_DRAFT_TOKENS) + 1)
        if tokens[end - size : end] == tokens[-size:]
    ]
    size, end = max(matches, default=(0, 0))
    want = (tokens[end:] * size)[: min(size, max_tokens)]
    assert look_up(np.array(tokens), min_match_tokens, max_tokens) == want


def test_a_reply_that_was_decoded_under_placeholders_is_found_in_the_cache():
    loop = loop_in_this_thread(overlaps=True)
    loop.scheduler.add(call := generation(LONG_TALKER, 5))
    drain(loop)
    loop.executor.decoder.num_tokens = 0
    loop.scheduler.add(generation(LONG_TALKER + call.future.result().tokens, 1))
    drain(loop)
    assert loop.executor.decoder.num_tokens == 1


@pytest.mark.parametrize(("stream_priority", "priority"), [(True, -1), (False, 0)])
def test_on_a_gpu_answers_outrank_other_work_and_a_step_is_waited_for_once(
    fast_cuda, load, photos, stream_priority, priority
):
    model = load(device="cuda", step_tokens=16, stream_priority=stream_priority)
    sample = partial(model.session().generate, user_prompt(model, "Hi", photos[:1]), 4)

    async def sample_many():
        await asyncio.gather(*(sample(sampling=SamplingParams(1, 0.9, seed)) for seed in range(6)))

    fast_cuda.reset()
    asyncio.run(sample_many())
    model.close()
    assert fast_cuda.priorities["magus-steps"] == {priority}
    waits = [sync.what for sync in fast_cuda.syncs]
    assert waits == ["Event.synchronize"] * model.loop.steps_by_size.total()
