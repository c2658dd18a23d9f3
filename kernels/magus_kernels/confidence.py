"""Picking tokens and scoring them, for a whole step in one call.

A *pick* names a row of logits and asks for one token from it: the best, a sampled or a given one.
Batches are ragged: a row has as many picks as it needs, each with its own settings.

The score is the log of the token's raw probability, at temperature 1 and before any mask. It is
kept as a log so that options far below the best token can still be compared.
"""

import torch
from torch import Tensor

from magus_kernels import native
from magus_kernels.dispatch import uses_triton
from magus_kernels.picks import NO_MASK, NO_TOKEN, Picks


def pick_tokens(logits: Tensor, picks: Picks) -> tuple[Tensor, Tensor]:
    """Each pick's token (int32) and raw log-probability (float32), on the logits' device.

    The log-probability is NaN if the row holds NaN or +inf, or if the mask allows nothing.
    """
    if uses_triton(logits.device):
        from magus_kernels.confidence_triton import pick_tokens_triton

        return pick_tokens_triton(logits, picks)
    if logits.is_cpu and native.instruction_sets():
        return pick_tokens_native(logits, picks)
    return pick_tokens_torch(logits, picks)


def pick_tokens_native(logits: Tensor, picks: Picks) -> tuple[Tensor, Tensor]:
    arrays = (tensor.numpy() for tensor in (logits.float(), *picks))
    tokens, log_probabilities = native.kernels().pick_tokens(*arrays)
    return torch.from_numpy(tokens), torch.from_numpy(log_probabilities)


def pick_tokens_torch(logits: Tensor, picks: Picks) -> tuple[Tensor, Tensor]:
    """The twin of both kernels, down to their random numbers."""
    logits = logits.float()
    vocab_size, device = logits.shape[1], logits.device
    bits = 1 << torch.arange(32, dtype=torch.int32, device=device)
    tokens = picks.given.clone()
    for pick in (picks.given == NO_TOKEN).nonzero().flatten().tolist():
        merit = logits[int(picks.rows[pick])]
        if (temperature := picks.temperatures[pick]) > 0:
            token_ids = torch.arange(vocab_size, device=device)
            merit = merit / temperature + _gumbel_noise(int(picks.seeds[pick]), token_ids)
        if (mask_row := int(picks.mask_rows[pick])) != NO_MASK:
            is_allowed = (picks.masks[mask_row, :, None] & bits).bool().flatten()[:vocab_size]
            merit = torch.where(is_allowed, merit, -torch.inf)
        best_merit, best = merit.max(dim=0)
        tokens[pick] = torch.where(best_merit > -torch.inf, best, NO_TOKEN)
    log_probabilities = logits.log_softmax(dim=1)[picks.rows, tokens]
    return tokens, log_probabilities.masked_fill(tokens == NO_TOKEN, torch.nan)


_LOW_32_BITS = 0xFFFFFFFF


def _mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, in int64 because torch has no arithmetic on uint32."""
    x = ((x ^ (x >> 16)) * 0x85EBCA6B) & _LOW_32_BITS
    x = ((x ^ (x >> 13)) * 0xC2B2AE35) & _LOW_32_BITS
    return x ^ (x >> 16)


def _gumbel_noise(seed: int, token_ids: Tensor) -> Tensor:
    """Adding this to logits makes their argmax a sample of their softmax."""
    low, high = seed & _LOW_32_BITS, (seed >> 32) & _LOW_32_BITS
    # Spread the ids out first, or neighbouring seeds would only swap the same noise between them.
    bits = _mix(_mix(((token_ids * 0x9E3779B1) & _LOW_32_BITS) ^ low) ^ high)
    uniform = ((bits >> 9).float() + 0.5) / 2**23  # exact in float32, and never 0 or 1
    return -torch.log(-torch.log(uniform))
