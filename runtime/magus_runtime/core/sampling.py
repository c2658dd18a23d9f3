"""Sampling parameters, and a step's picks in one upload. Nothing here waits for the device."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from magus_engines.utils.transfer import staging_words, to_device
from magus_kernels.confidence import pick_tokens
from magus_kernels.picks import NO_MASK, NO_TOKEN, Picks
from magus_runtime.core.penalties import PenaltyParams, PenaltyTable, penalized

NUCLEUS_BATCH = 32  # sorting this many rows of 152,064 logits takes some 200 MiB
_LEAST_TOP_P = 1e-30  # so that the likeliest token is always kept
_MIN_TEMPERATURE = 1e-5  # dividing by less could overflow, and fail a whole step


class Pick(NamedTuple):
    """One entry of `magus_kernels.picks.Picks`."""

    given: int = NO_TOKEN
    temperature: float = 0.0
    seed: int = 0
    mask: NDArray[np.int32] | None = None
    top_p: float = 1.0
    rank: int | None = None  # in place of `given`: the token with that many likelier ones
    top_k: int = 0
    min_p: float = 0.0
    penalties: PenaltyTable | None = None


@dataclass(frozen=True)
class SamplingParams(PenaltyParams):
    """In vLLM's order: the bias, the penalties, the temperature, `min_p`, `top_k` and `top_p`."""

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    top_k: int = 0  # 0 keeps all
    min_p: float = 0.0
    min_tokens: int = 0

    def pick(
        self, token_seed: int, mask: NDArray[np.int32] | None, penalties: PenaltyTable | None
    ) -> Pick:
        if self.temperature < _MIN_TEMPERATURE:
            return Pick(mask=mask, penalties=penalties)
        limits = self.top_p, None, self.top_k, self.min_p
        return Pick(NO_TOKEN, self.temperature, token_seed, mask, *limits, penalties)

    def openai_fields(self) -> dict[str, Any]:
        """Those that change something. An endpoint that lacks one refuses the call."""
        names = ["min_tokens", "presence_penalty", "frequency_penalty", "repetition_penalty"]
        fields: dict[str, Any] = {"temperature": self.temperature or 0}
        if self.temperature:
            fields["seed"] = self.seed % 2**31
            names += ["top_p", "top_k", "min_p"]
        if self.logit_bias:
            fields["logit_bias"] = {str(token): bias for token, bias in self.logit_bias}
        return fields | {n: x for n in names if (x := getattr(self, n)) != getattr(GREEDY, n)}


GREEDY = SamplingParams()


def pack(picks: list[Pick], rows: list[int], logits: Tensor, nucleus_batch: int) -> Picks:
    """Each pick reads its row of `logits`. Nuclei, ranks and penalties are the device's work."""
    if any(pick.penalties is not None for pick in picks):
        return _pack_penalized(picks, rows, logits, nucleus_batch)
    given, temperatures, seeds, own_masks, top_ps, ranks, top_ks, min_ps, _ = zip(
        *picks, strict=True
    )

    num_words = -(-logits.shape[1] // 32)
    narrowed = [
        i
        for i, top_p in enumerate(top_ps)
        if (top_p < 1 or top_ks[i] or min_ps[i]) and temperatures[i] > 0
    ]
    # Calls may share a mask, which then crosses once. The first allows all, for a nucleus.
    masks = [np.full(num_words, -1, np.int32)] if narrowed else []
    row_of_mask = {id(None): NO_MASK}
    for mask in own_masks:
        if mask is not None and row_of_mask.setdefault(id(mask), len(masks)) == len(masks):
            masks.append(mask)
    mask_rows = [row_of_mask[id(mask)] for mask in own_masks]

    # A pick with a nucleus gets a mask of its own, after the others.
    wider_rows = [max(0, mask_rows[i]) for i in narrowed]
    for mask_row, i in enumerate(narrowed, len(masks)):
        mask_rows[i] = mask_row
    ranked = [i for i, rank in enumerate(ranks) if rank is not None]

    sent = _upload(
        logits.device,
        seeds=np.array(seeds, np.int64),  # first, for its alignment
        rows=np.array(rows, np.int32),
        given=np.array(given, np.int32),
        temperatures=np.array(temperatures, np.float32),
        mask_rows=np.array(mask_rows, np.int32),
        masks=np.array(masks, np.int32).ravel(),
    )
    sent["masks"] = sent["masks"].view(len(masks), num_words)
    packed = Picks(**sent)
    if ranked:
        wanted = [(i, rows[i], ranks[i]) for i in ranked]
        places, their_rows, their_ranks = to_device(np.array(wanted, np.int64), logits.device).T
        best = logits.topk(1 + max(ranks[i] for i in ranked)).indices
        packed.given[places] = best[their_rows, their_ranks].int()
    if not narrowed:
        return packed

    own_picks, own_rows = [picks[i] for i in narrowed], [rows[i] for i in narrowed]
    narrow = _narrow_masks(own_picks, own_rows, logits, packed.masks, wider_rows, nucleus_batch)
    return packed._replace(masks=torch.cat([packed.masks, *narrow]))


def _pack_penalized(picks: list[Pick], rows: list[int], logits: Tensor, batch: int) -> Picks:
    """Such a token is picked from a copy of its row and then `given`, so that its score is raw."""
    tables = {i: pick.penalties for i, pick in enumerate(picks) if pick.penalties is not None}
    scored = [Pick(mask=pick.mask) if i in tables else pick for i, pick in enumerate(picks)]
    packed, places, tokens = pack(scored, rows, logits, batch), list(tables), []
    for start in range(0, len(places), batch):
        own = places[start : start + batch]
        changed = penalized(logits, [rows[i] for i in own], [tables[i] for i in own])
        plain = [picks[i]._replace(penalties=None) for i in own]
        tokens.append(pick_tokens(changed, pack(plain, [*range(len(own))], changed, batch))[0])
    packed.given[to_device(np.array(places), logits.device)] = torch.cat(tokens)
    return packed


def _narrow_masks(
    picks: list[Pick], rows: list[int], logits: Tensor, masks: Tensor, wider: list[int], batch: int
) -> Iterator[Tensor]:
    """What `min_p`, `top_k` and `top_p` leave of each pick's mask, which is its row in `wider`."""
    bits, size = 1 << torch.arange(32, dtype=torch.int32, device=logits.device), logits.shape[1]
    top_ks = [pick.top_k if pick.top_k < size else 0 for pick in picks]
    top_ps = [max(pick.top_p, _LEAST_TOP_P) if pick.top_p < 1 else math.inf for pick in picks]
    columns = _upload(
        logits.device,
        rows=np.array(rows, np.int32),
        mask_rows=np.array(wider, np.int32),
        temperatures=np.array([pick.temperature for pick in picks], np.float32),
        min_ps=np.array([pick.min_p for pick in picks], np.float32),
        top_ks=np.array(top_ks, np.int32),
        top_ps=np.array(top_ps, np.float32),
    )
    batches = zip(*(column.split(batch) for column in columns.values()), strict=True)
    for own, mask_rows, temperature, min_p, top_k, top_p in batches:
        is_kept = (masks[mask_rows][..., None] & bits).bool().flatten(1)[:, :size]
        scaled = (logits[own].float() / temperature[:, None]).masked_fill(~is_kept, -torch.inf)
        if any(top_ks) or any(pick.min_p for pick in picks):
            is_kept = is_kept & (scaled >= _floors(scaled, min_p, top_k, max(top_ks)))
            scaled = scaled.masked_fill(~is_kept, -torch.inf)
        if min(top_ps) < 1:  # only this needs a sort
            is_kept = is_kept & _nuclei(scaled, top_p)
        words = F.pad(is_kept, (0, -size % 32)).unflatten(1, (-1, 32))
        yield (words * bits).sum(dim=2, dtype=torch.int32)


def _floors(logits: Tensor, min_ps: Tensor, top_ks: Tensor, max_top_k: int) -> Tensor:
    """For each row, the least logit that both `min_p` and `top_k` keep."""
    likeliest = logits.topk(max(1, max_top_k)).values
    last = F.pad(likeliest, (1, 0), value=-math.inf).gather(1, top_ks[:, None].long())
    return last.maximum(likeliest[:, :1] + min_ps[:, None].log())


def _nuclei(logits: Tensor, top_ps: Tensor) -> Tensor:
    """True for the fewest likeliest tokens of each row that hold `top_p` of its mass."""
    probabilities = logits.softmax(dim=1)
    if not logits.is_cpu:
        return _likeliest(probabilities, top_ps[:, None])
    # The host knows its values without waiting, and so need sort only a few of them.
    is_kept = torch.ones_like(logits, dtype=torch.bool)
    for row, own, top_p in zip(probabilities, is_kept, top_ps, strict=True):
        if top_p < 1:  # all the tokens below this floor hold at most half of what is cut
            torch.ge(row, (1 - top_p) / (2 * len(row)), out=own)
            candidates = own.nonzero()[:, 0]
            own[candidates] = _likeliest(row[candidates], top_p)
    return is_kept


def _likeliest(probabilities: Tensor, top_ps: Tensor) -> Tensor:
    probabilities, tokens = probabilities.sort(descending=True, stable=True)
    is_kept = probabilities.cumsum(dim=-1) - probabilities < top_ps
    return torch.empty_like(is_kept).scatter_(-1, tokens, is_kept)


_DTYPES = {np.dtype(np.int64): torch.int64, np.dtype(np.float32): torch.float32}


def _upload(device: torch.device, **arrays: np.ndarray) -> dict[str, Tensor]:
    words = [array.view(np.int32) for array in arrays.values()]
    sizes = list(map(len, words))
    staged = staging_words(sum(sizes), device)
    np.concatenate(words, out=staged.numpy())
    parts = staged.to(device, non_blocking=True).split_with_sizes(sizes)
    return {
        name: part if array.dtype == np.int32 else part.view(_DTYPES[array.dtype])
        for (name, array), part in zip(arrays.items(), parts, strict=True)
    }
