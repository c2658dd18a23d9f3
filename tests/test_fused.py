"""The fused decoder through the real Triton kernels, against Transformers and the graph decoder."""

from unittest.mock import Mock, create_autospec, patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench import random_omni
from magus_engines.fused import engine, layers
from magus_engines.fused.batch import split_attention
from magus_engines.fused.capture import capture
from magus_engines.graph_decoder import GraphDecoder
from magus_engines.step import NO_SLOT, Group, Step
from magus_runtime.grouping import Grouper
from magus_runtime.scheduler import Scheduler
from tests.fake_graphs import FakeGraph
from tests.forked_search import POOL_TOKENS, Branch, load, rounds, run_steps, search

STEP_TOKENS = 16


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return random_omni.save(tmp_path_factory.mktemp("omni"), "tiny")


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that get captured: real ones on a GPU. Limits are low, to reach each path."""
    captured = []

    def capture_anywhere(passes, device):
        on_gpu = device.type == "cuda"
        captured[:] = capture(passes, device) if on_gpu else map(FakeGraph, passes)
        return captured

    monkeypatch.setattr(engine, "capture", capture_anywhere)
    monkeypatch.setattr(engine, "GRAPH_TOKENS", (1, 4, 8))
    monkeypatch.setattr(engine, "FLASH_TOKENS", 4)
    return captured


def load_poisoned(checkpoint, device, precision="fp32"):
    decoder = load(checkpoint, device, precision, STEP_TOKENS)
    assert isinstance(decoder, engine.FusedDecoder)
    decoder._pool.fill_(torch.nan)
    return decoder


def load_unfused(checkpoint, precision="fp32"):
    decoder = load(checkpoint, "cpu", precision, STEP_TOKENS, fused_decoder=False)
    assert isinstance(decoder, GraphDecoder)
    return decoder


def test_a_forked_search_gives_transformers_tokens(checkpoint, triton_device, graphs):
    decoder, searched = load_poisoned(checkpoint, triton_device), rounds(prefix_tokens=27)
    with (
        patch.object(layers, "attend_causally", wraps=layers.attend_causally) as flash,
        patch.object(decoder, "_launch", wraps=decoder._launch) as launch,
    ):
        plans = list(run_steps(decoder, searched, STEP_TOKENS))

    # The search has reached every path.
    assert [len(plan.row_of_slot) for plan in plans] == [16, 11, 1, 12, 5, 3, 1]
    assert sum(not chunk.is_stored for plan in plans for chunk in plan.chunks) == 3
    assert launch.call_count == 3
    assert {(16, 16), (11, 27)} <= {tuple(map(len, call.args[:2])) for call in flash.mock_calls}

    reference = random_omni.load_reference(checkpoint, torch.float32, "cpu")
    for branch in (branch for branches in searched for branch in branches):
        tokens = torch.tensor([branch.prompt + branch.tokens[:-1]])
        logits = reference(input_ids=tokens).logits[0, -len(branch.tokens) :]
        scores, best = logits.log_softmax(1).max(1)
        assert branch.tokens == best.tolist()
        assert branch.scores == pytest.approx(scores.tolist(), abs=1e-4)


def causal_step(decoder, start, stop, is_stored=True):
    """Tokens [start, stop) of a sequence that lies in slots 10 onward, with axes that disagree."""
    indices = np.arange(start, stop, dtype=np.int32)
    rows, slots = indices - start, np.arange(10, 10 + stop, dtype=np.int32)
    mask = np.arange(stop) <= indices[:, None]
    group = Group(rows, slots[:start], mask, () if is_stored else slots[start:].tolist())
    new_slots = slots[start:] if is_stored else np.full_like(rows, NO_SLOT)
    positions = np.stack([indices, indices // 2, indices % 3 + 5])
    return Step(decoder.embed(indices + 100), positions, new_slots, [group], rows)


def test_without_cuda_graphs_none_is_captured(checkpoint, triton_device, graphs):
    launched = load(checkpoint, triton_device, "fp32", STEP_TOKENS, cuda_graphs=False)
    got, want = (d.run(causal_step(d, 0, 3)) for d in (launched, load_unfused(checkpoint)))
    assert isinstance(launched, engine.FusedDecoder)
    assert not graphs
    torch.testing.assert_close(got.cpu(), want, atol=1e-4, rtol=0)


@pytest.mark.parametrize("graph_keys", [engine.GRAPH_KEYS, 4])
def test_logits_outlive_their_step_and_equal_the_graph_decoders(
    checkpoint, triton_device, graphs, monkeypatch, graph_keys
):
    monkeypatch.setattr(engine, "GRAPH_KEYS", graph_keys)
    got, want = (
        [decoder.run(causal_step(decoder, *span)) for span in ((0, 3), (3, 5))]
        for decoder in (load_poisoned(checkpoint, triton_device), load_unfused(checkpoint))
    )
    torch.testing.assert_close(torch.cat(got).cpu(), torch.cat(want), atol=1e-4, rtol=0)
    if triton_device.type == "cpu":  # a step that lists too many keys does without its graph
        assert [graph.num_replays for graph in graphs] == [0, 1 if graph_keys == 4 else 2, 0]


def test_padding_and_recomputed_rows_leave_the_pool_alone(checkpoint, triton_device, graphs):
    decoder = load_poisoned(checkpoint, triton_device)
    decoder.run(causal_step(decoder, 0, 3))
    pool = decoder._pool[:, :POOL_TOKENS]
    before = pool.clone()
    assert before.isfinite().all(3).any(2).any(0).nonzero().flatten().tolist() == [10, 11, 12]

    again = causal_step(decoder, 2, 3, is_stored=False)
    again.embeddings.mul_(-1)  # so that a write would show
    assert decoder.run(again).isfinite().all()
    torch.testing.assert_close(pool, before, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_lower_precisions_stay_close(checkpoint, triton_device, graphs, precision):
    got, want = (
        search(decoder, rounds(prefix_tokens=9, forced=11)[:1], STEP_TOKENS)[0].scores
        for decoder in (
            load_poisoned(checkpoint, triton_device, precision),
            load_unfused(checkpoint),
        )
    )
    assert got == pytest.approx(want, abs=0.15)
    assert got != pytest.approx(want, abs=1e-5)


@given(
    prompts=st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=12), min_size=2, max_size=9),
    step_tokens=st.integers(1, 20),
    flash_tokens=st.integers(1, 5),
)
def test_each_row_reads_exactly_its_path_whichever_kernel_takes_it(
    prompts, step_tokens, flash_tokens
):
    scheduler, grouper = Scheduler(200, step_tokens, 1, lambda span: True), Grouper(200)
    while prompts or scheduler.running:
        for prompt in prompts[:3]:
            scheduler.add(Branch(prompt, 3))
        prompts, plan = prompts[3:], scheduler.plan()
        rows = [(chunk, i) for chunk in plan.chunks for i in range(chunk.start, chunk.stop)]
        new_slots = [chunk.call.slots[i] if chunk.is_stored else NO_SLOT for chunk, i in rows]
        step = Step(None, None, np.array(new_slots), grouper.groups(plan), None)

        siblings, prefills = split_attention(step, flash_tokens)
        reads = []
        for own, slots, mask in siblings:
            reads += [(row, sorted(slots[sees])) for row, sees in zip(own, mask, strict=True)]
        for own, slots in prefills:
            reads += [(row, sorted(slots[: len(slots) - i])) for i, row in enumerate(own[::-1])]
        assert sorted(reads) == list(enumerate(sorted(c.call.slots[: i + 1]) for c, i in rows))

        scheduler.commit()
        for call in plan.ready:
            if call.accept([0], [0.0]):
                scheduler.remove(call)


def test_each_pass_is_warmed_up_and_then_captured_into_shared_memory(monkeypatch):
    cuda = Mock()
    for name in ("device", "graph", "graph_pool_handle"):  # these check their arguments
        monkeypatch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name)))
    monkeypatch.setattr(torch.cuda, "Stream", Mock)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Mock)
    torch.cuda.graph.return_value.__enter__ = cuda.begin
    torch.cuda.graph.return_value.__exit__ = cuda.end
    cuda.large.side_effect = ["warming up", "captured"]

    replays = capture([cuda.large, cuda.small], torch.device("cuda"))
    order = " ".join(name for name, _, _ in cuda.mock_calls)
    assert order == "large begin large end small begin small end"
    large, small = (call.args for call in torch.cuda.graph.call_args_list)
    assert large[1:] == small[1:]
    assert replays[0]() == "captured"
    assert (large[0].replay.call_count, small[0].replay.call_count) == (1, 0)


def test_the_stand_in_bakes_in_what_a_graph_would():
    pytest.importorskip("triton")
    x, factors = torch.ones(2), [2]
    graph = FakeGraph(lambda: x * factors[0])
    x += 1
    factors[0] = 100
    assert graph().tolist() == [4, 4]
    with pytest.raises(AssertionError, match="waits for the device"):
        FakeGraph(lambda: x * int(x[0]))
