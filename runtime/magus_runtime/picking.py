"""A step's picks as the kernel takes them. Nuclei and ranks are worked out on the device."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from magus_engines.transfer import to_device
from magus_kernels.confidence import NO_MASK, Picks
from magus_runtime.calls import Pick


def pack(picks_by_call: list[list[Pick]], rows: list[int], logits: Tensor) -> Picks:
    picks = [pick for own in picks_by_call for pick in own]
    rows = [row for row, own in zip(rows, picks_by_call, strict=True) for _ in own]
    device = logits.device

    def column(values: object, dtype: type = np.int32) -> Tensor:
        return to_device(np.array(values, dtype), device)

    # The masks cross to the device together.
    masked = [i for i, pick in enumerate(picks) if pick.mask is not None or pick.has_nucleus]
    words = np.full((max(1, len(masked)), -(-logits.shape[1] // 32)), -1, np.int32)
    mask_rows = np.full(len(picks), NO_MASK)
    for mask_row, i in enumerate(masked):
        mask_rows[i] = mask_row
        if (mask := picks[i].mask) is not None:
            words[mask_row] = mask
    masks = to_device(words, device)
    for mask_row, i in enumerate(masked):
        if (pick := picks[i]).has_nucleus:
            tempered = logits[rows[i]].float() / pick.temperature
            masks[mask_row] = nucleus(tempered, pick.top_p, masks[mask_row])

    given = column([pick.given for pick in picks])
    if ranked := [(i, rows[i], p.rank) for i, p in enumerate(picks) if p.rank is not None]:
        places, ranked_rows, ranks = column(ranked, np.int64).T
        best = logits.topk(1 + max(rank for _, _, rank in ranked)).indices
        given[places] = best[ranked_rows, ranks].int()
    return Picks(
        rows=column(rows),
        given=given,
        temperatures=column([pick.temperature for pick in picks], np.float32),
        seeds=column([pick.seed for pick in picks], np.int64),
        mask_rows=column(mask_rows),
        masks=masks,
    )


def nucleus(logits: Tensor, top_p: float, mask: Tensor) -> Tensor:
    """The mask of the fewest likeliest tokens of `mask` that hold `top_p` of its probability."""
    bits, size = 1 << torch.arange(32, dtype=torch.int32, device=logits.device), len(logits)
    logits = torch.where((mask[:, None] & bits).bool().flatten()[:size], logits, -torch.inf)
    probabilities, tokens = logits.softmax(dim=0).sort(descending=True, stable=True)
    is_kept = probabilities.cumsum(dim=0) - probabilities < top_p
    is_kept[0] = True
    allowed = F.pad(torch.zeros_like(is_kept).scatter(0, tokens, is_kept), (0, -size % 32))
    words = (allowed.view(-1, 32) * bits).sum(dim=1).int()
    return words & mask
