"""Nuclei and ranks, against Transformers."""

import numpy as np
import pytest
import torch
from transformers import TopPLogitsWarper

from magus_kernels.picks import NO_MASK
from magus_runtime.core.sampling import Pick, pack

VOCAB = 100
LOGITS = 3 * torch.randn(3, VOCAB, generator=torch.Generator().manual_seed(0))
ODD_TOKENS = np.full(4, 0xAAAAAAAA).astype(np.int32)
PICKS = [
    Pick(temperature=temperature, top_p=top_p, mask=mask, seed=2**62 + 1)
    for temperature in (0.0, 0.7, 2.0)
    for top_p in (0.0, 0.5, 0.95, 1.0)
    for mask in (None, ODD_TOKENS)
]
ROWS = [i % 3 for i in range(len(PICKS))]


@pytest.mark.parametrize("nucleus_batch", [1, 5, 32])
def test_each_pick_is_left_the_tokens_that_transformers_leaves_it(nucleus_batch):
    packed = pack(PICKS, ROWS, LOGITS, nucleus_batch)
    assert packed.seeds.tolist() == [pick.seed for pick in PICKS]
    for pick, row, mask_row in zip(PICKS, ROWS, packed.mask_rows, strict=True):
        want = LOGITS[row, None].clone()
        if pick.mask is not None:
            want[:, ::2] = -torch.inf
        if pick.temperature > 0 and pick.top_p < 1:
            want = TopPLogitsWarper(pick.top_p)(None, want / pick.temperature)
        words = np.full(4, -1, np.int32) if mask_row == NO_MASK else packed.masks[mask_row].numpy()
        allowed = np.unpackbits(words.view(np.uint8), bitorder="little")[:VOCAB]
        assert allowed.tolist() == want[0].isfinite().tolist(), pick


@pytest.mark.parametrize("spread", [0, 0.1, 3])
def test_the_host_finds_the_nuclei_of_a_whole_sort(fast_cuda, spread):
    logits = (spread * torch.randn(1, 5000, generator=torch.Generator().manual_seed(0))).half()
    picks = [Pick(temperature=1.0, top_p=top_p, top_k=4000) for top_p in (0, 0.3, 0.99, 1)]
    on_device = pack(picks, [0] * 4, logits.cuda(), 32).masks.cpu()
    assert torch.equal(pack(picks, [0] * 4, logits, 32).masks, on_device)


def test_a_shared_mask_is_sent_once():
    assert len(pack([Pick(mask=ODD_TOKENS)] * 9, [0] * 9, LOGITS, 32).masks) == 1


def test_nuclei_and_ranks_wait_for_nothing(fast_cuda):
    logits = LOGITS.cuda()
    fast_cuda.reset()
    packed = pack([*PICKS, Pick(rank=1)], [*ROWS, 2], logits, 32)
    assert fast_cuda.syncs == []
    assert packed.given[-1].item() == LOGITS[2].argsort()[-2]
