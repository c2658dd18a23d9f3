"""The Triton form of `confidence.pick_tokens`: one pass over a pick's row, shared by many programs.

Each program reduces a chunk of the vocabulary to four numbers, and a second kernel merges those, so
that even one row occupies many multiprocessors. Sampling is the argmax of the logits plus Gumbel
noise, so it needs no second pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from magus_kernels.picks import Picks

_CHUNK_TOKENS = 4096

# These may be slices of a packed transfer, whose alignment changes with the batch.
_PICK_POINTERS = [f"{field}_ptr" for field in Picks._fields]


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _gumbel_noise(seed: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    bits = _mix(_mix((token_ids.to(tl.uint32) * 0x9E3779B1) ^ low) ^ high)
    uniform = ((bits >> 9).to(tl.float32) + 0.5) / 8388608.0
    return -tl.log(-tl.log(uniform))


@triton.jit
def _best(
    merits: tl.tensor, token_ids: tl.tensor, VOCAB: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The greatest merit, and the lowest id that has it."""
    best_merit = tl.max(merits)
    return best_merit, tl.min(tl.where(merits == best_merit, token_ids, VOCAB - 1))


@triton.jit(do_not_specialize_on_alignment=_PICK_POINTERS)
def reduce_chunks_kernel(
    logits_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    given_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    mask_rows_ptr: tl.tensor,
    masks_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    row_stride: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    pick, chunk = tl.program_id(0), tl.program_id(1)
    # int64: 14,123 rows of 152,064 logits are past the range of int32.
    logits_ptr += tl.load(rows_ptr + pick).to(tl.int64) * row_stride
    is_given = tl.load(given_ptr + pick) >= 0
    temperature = tl.load(temperatures_ptr + pick)
    seed = tl.load(seeds_ptr + pick)
    mask_row = tl.load(mask_rows_ptr + pick)
    token_ids = chunk * CHUNK + tl.arange(0, CHUNK)
    in_vocab = token_ids < VOCAB
    logits = tl.load(logits_ptr + token_ids, in_vocab, float("-inf")).to(tl.float32)

    chunks_ptr += (pick * tl.num_programs(1) + chunk) * 4
    peak = tl.maximum(tl.max(logits), -3e38)  # finite, or a chunk of -inf would give exp(NaN)
    tl.store(chunks_ptr, peak)
    tl.store(chunks_ptr + 1, tl.sum(tl.exp(logits - peak)))
    if is_given:
        return

    merits = logits
    if temperature > 0:
        merits = merits / temperature + _gumbel_noise(seed, token_ids)
    if mask_row >= 0:
        words = tl.load(masks_ptr + mask_row * ((VOCAB + 31) // 32) + token_ids // 32, in_vocab)
        merits = tl.where((words >> (token_ids % 32)) & 1 != 0, merits, float("-inf"))
    best_merit, best = _best(merits, token_ids, VOCAB)
    tl.store(chunks_ptr + 2, best_merit)
    tl.store(chunks_ptr + 3, best.to(tl.float32))  # which holds every token id exactly


@triton.jit(do_not_specialize_on_alignment=_PICK_POINTERS)
def merge_chunks_kernel(
    logits_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    given_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    log_probabilities_ptr: tl.tensor,
    row_stride: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pick, chunks = tl.program_id(0), tl.arange(0, BLOCK)
    logits_ptr += tl.load(rows_ptr + pick).to(tl.int64) * row_stride
    given = tl.load(given_ptr + pick)
    chunk_ptrs = chunks_ptr + (pick * CHUNKS + chunks) * 4
    exists = chunks < CHUNKS
    peaks = tl.load(chunk_ptrs, exists, float("-inf"))
    masses = tl.load(chunk_ptrs + 1, exists, 0.0)  # each the sum of exp(logit - its peak)
    merits = tl.load(chunk_ptrs + 2, exists & (given < 0), float("-inf"))
    candidates = tl.load(chunk_ptrs + 3, exists & (given < 0), 0.0).to(tl.int32)

    peak = tl.max(peaks)
    mass = tl.sum(masses * tl.exp(peaks - peak))
    best_merit, best = _best(merits, candidates, VOCAB)
    token = tl.where(best_merit > float("-inf"), best, given)
    logit = tl.load(logits_ptr + token, token >= 0).to(tl.float32)
    log_probability = tl.where(token >= 0, logit - peak - tl.log(mass), float("nan"))
    tl.store(tokens_ptr + pick, token)
    tl.store(log_probabilities_ptr + pick, log_probability)


def pick_tokens_triton(logits: Tensor, picks: Picks) -> tuple[Tensor, Tensor]:
    """Launches the kernels and returns at once: nothing here reads from the device."""
    if logits.stride(1) != 1:
        raise ValueError("each row of logits must be contiguous")
    num_picks, vocab_size = len(picks.rows), logits.shape[1]
    num_chunks = -(-vocab_size // _CHUNK_TOKENS)  # Triton's own helpers take microseconds
    chunks = logits.new_empty(num_picks, num_chunks, 4, dtype=torch.float32)
    tokens = torch.empty_like(picks.given)
    log_probabilities = torch.empty_like(picks.temperatures)
    with torch.cuda.device_of(logits):
        reduce_chunks_kernel[num_picks, num_chunks](
            logits,
            *picks,
            chunks,
            logits.stride(0),
            VOCAB=vocab_size,
            CHUNK=_CHUNK_TOKENS,
            num_warps=8,
        )
        merge_chunks_kernel[(num_picks,)](
            logits,
            picks.rows,
            picks.given,
            chunks,
            tokens,
            log_probabilities,
            logits.stride(0),
            VOCAB=vocab_size,
            CHUNKS=num_chunks,
            BLOCK=1 << (num_chunks - 1).bit_length(),
            num_warps=1,
        )
    return tokens, log_probabilities
