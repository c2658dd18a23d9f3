"""The kernel and its twin against a plain softmax. With no GPU, Triton's interpreter runs it."""

import numpy as np
import pytest
import torch

from magus_kernels import native
from magus_kernels.confidence import pick_tokens_native, pick_tokens_torch
from magus_kernels.picks import NO_MASK, NO_TOKEN, Picks

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
KERNELS = ["triton", *(native.instruction_sets() if DEVICE == "cpu" else [])]


@pytest.fixture(params=["twin", *KERNELS])
def pick_tokens(request, monkeypatch):
    if request.param == "twin":
        return pick_tokens_torch
    if request.param == "triton":
        return pytest.importorskip("magus_kernels.confidence_triton").pick_tokens_triton
    monkeypatch.setattr(native, "instruction_sets", lambda: [request.param])
    return pick_tokens_native


def make_picks(rows, given=NO_TOKEN, temperatures=0, seeds=0, mask_rows=NO_MASK, allowed=None):
    def column(values, dtype):
        return torch.tensor(values, dtype=dtype, device=DEVICE).expand(len(rows)).contiguous()

    allowed = torch.ones(1, 32, dtype=torch.bool) if allowed is None else allowed.cpu()
    padded = np.pad(allowed, [(0, 0), (0, -allowed.shape[1] % 32)])
    masks = np.packbits(padded, axis=1, bitorder="little").view(np.int32)
    return Picks(
        column(rows, torch.int32),
        column(given, torch.int32),
        column(temperatures, torch.float32),
        column(seeds, torch.int64),
        column(mask_rows, torch.int32),
        torch.from_numpy(masks).to(DEVICE),
    )


def random_logits(rows, vocab):
    return (4 * torch.randn(rows, vocab, generator=torch.Generator().manual_seed(0))).to(DEVICE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("vocab", [5, 4097, 152_064])
def test_a_ragged_batch_matches_softmax(pick_tokens, vocab, dtype):
    logits = random_logits(4, vocab + 3).to(dtype)[:, :vocab]  # rows with a gap between them
    allowed = random_logits(2, vocab).flip(1) > 0
    allowed[:, -1] = True
    picks = make_picks(
        rows=[3, 0, 0, 0, 2, 2],  # and none of row 1
        given=[NO_TOKEN, vocab - 1, 0, NO_TOKEN, NO_TOKEN, NO_TOKEN],
        temperatures=[0, 0, 0, 0, 0.7, 0],
        mask_rows=[NO_MASK, NO_MASK, 0, 1, 0, 0],
        allowed=allowed,
    )
    tokens, log_probabilities = pick_tokens(logits, picks)

    def best(row, mask):
        return int(logits[row].float().masked_fill(~allowed[mask], -torch.inf).argmax())

    sampled = int(tokens[4])
    assert allowed[0, sampled]
    want = [int(logits[3].argmax()), vocab - 1, 0, best(0, 1), sampled, best(2, 0)]
    assert tokens.tolist() == want
    raw = logits.double().softmax(1)[picks.rows, want]  # neither the mask nor the temperature
    torch.testing.assert_close(log_probabilities.double().exp(), raw, rtol=1e-4, atol=0)


def test_ties_go_to_the_lowest_id_and_whole_blocks_may_be_minus_infinity(pick_tokens):
    logits = torch.full((1, 13_000), -torch.inf, device=DEVICE)
    logits[0, [4100, 4200, 12_999]] = 2
    tokens, log_probabilities = pick_tokens(logits, make_picks([0]))
    assert tokens.item() == 4100
    assert log_probabilities.exp().item() == pytest.approx(1 / 3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_faults_come_out_as_nan(pick_tokens):
    logits = random_logits(4, 5000)
    logits[0, 4500], logits[1, 7] = torch.nan, torch.inf
    nothing = torch.zeros(1, 5000, dtype=torch.bool)
    picks = make_picks([0, 1, 2, 3], mask_rows=[NO_MASK, NO_MASK, 0, NO_MASK], allowed=nothing)
    assert pick_tokens(logits, picks)[1].isnan().tolist() == [True, True, True, False]


def test_given_tokens_and_masks_reach_across_chunks_of_the_vocabulary(pick_tokens):
    logits = random_logits(1, 13_000)
    allowed = torch.zeros(1, 13_000, dtype=torch.bool)
    allowed[0, 8192] = True
    logits[0, 8192] = -300  # too unlikely for a float32 probability
    picks = make_picks([0] * 3, [NO_TOKEN, NO_TOKEN, 4096], [0, 1, 1], 0, 0, allowed)
    tokens, log_probabilities = pick_tokens(logits, picks)
    assert tokens.tolist() == [8192, 8192, 4096]
    torch.testing.assert_close(log_probabilities, logits[0].log_softmax(0)[tokens])


@pytest.mark.parametrize("pick_tokens", KERNELS, indirect=True)
def test_a_kernel_draws_the_same_samples_as_its_twin(pick_tokens):
    seeds = [*range(12), 2**32, 2**63 - 1, 0x1234_5678_9ABC_DEF0]
    logits, picks = random_logits(1, 9000), make_picks([0] * 15, temperatures=3.0, seeds=seeds)
    tokens = pick_tokens(logits, picks)[0].tolist()
    assert tokens == pick_tokens_torch(logits, picks)[0].tolist()
    assert len(set(tokens)) > 10


@pytest.mark.parametrize("pick_tokens", KERNELS[1:], indirect=True)
@pytest.mark.parametrize("temperature", [0.05, 1.0, 20.0])
def test_a_native_kernel_skips_no_token_that_would_win(pick_tokens, temperature):
    logits = random_logits(40, 1003).round()  # so that the noise decides between near rivals
    allowed = (logits[:2] > 5) | torch.tensor([[False], [True]])
    rows = list(range(40)) * 25
    picks = make_picks(rows, NO_TOKEN, temperature, list(range(1000)), [0, 1] * 500, allowed)
    assert torch.equal(pick_tokens(logits, picks)[0], pick_tokens_torch(logits, picks)[0])


def test_samples_follow_the_tempered_softmax_even_from_consecutive_seeds():
    count, logits = 6000, torch.tensor([[2.0, 1.0, 0.0, 0.0, -1.0, 1.5]], device=DEVICE)
    picks = make_picks([0] * count, temperatures=0.8, seeds=list(range(count)))
    observed = pick_tokens_torch(logits, picks)[0].bincount(minlength=6)
    expected = count * (logits[0] / 0.8).softmax(0)
    assert ((observed - expected) ** 2 / expected).sum() < 20.5  # chi-square, 5 degrees, p = 0.001
