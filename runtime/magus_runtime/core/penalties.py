"""`logit_bias` and the three penalties, as a sparse table that is sent with each pick.

The host can keep it, because a step is sampled only once the tokens before it are known. So it
holds no device memory, and a preempted call has nothing to restore.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from magus_engines.utils.transfer import to_device

# A row for each token whose logit changes. float32 holds every token id exactly.
PenaltyTable = NDArray[np.float32]
_TOKEN, _BIAS, _REPETITION, _PENALTY = _COLUMNS = range(4)


@dataclass(frozen=True, kw_only=True)
class PenaltyParams:
    logit_bias: tuple[tuple[int, float], ...] = ()  # tokens, and what is added to their logits
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0

    @property
    def has_penalties(self) -> bool:
        is_additive = bool(self.logit_bias or self.presence_penalty or self.frequency_penalty)
        return is_additive or self.repetition_penalty != 1


class Penalties:
    """As in vLLM, repetition counts the prompt too, and presence and frequency only the reply."""

    def __init__(
        self, sampling: PenaltyParams, prompt: NDArray[np.int64], max_new_tokens: int
    ) -> None:
        self._sampling, self._written = sampling, set[int]()
        repeated = np.unique(prompt).tolist() if sampling.repetition_penalty != 1 else []
        self._row_of_token = {token: row for row, token in enumerate(repeated)}
        capacity = len(repeated) + len(sampling.logit_bias) + max_new_tokens
        self._table = np.zeros((capacity, len(_COLUMNS)), np.float32)
        self._table[:, _REPETITION] = 1
        self._table[: len(repeated), _TOKEN] = repeated
        self._table[: len(repeated), _REPETITION] = sampling.repetition_penalty
        for token, bias in sampling.logit_bias:
            self._row(token)[_BIAS] = bias

    @property
    def table(self) -> PenaltyTable | None:
        """Valid until the next `add`."""
        return self._table[: len(self._row_of_token)] if self._row_of_token else None

    def add(self, token: int) -> None:
        """Takes the reply's next token."""
        row, sampling = self._row(token), self._sampling
        row[_REPETITION] = sampling.repetition_penalty
        row[_PENALTY] += sampling.frequency_penalty
        if token not in self._written:
            row[_PENALTY] += sampling.presence_penalty
            self._written.add(token)

    def _row(self, token: int) -> NDArray[np.float32]:
        row = self._table[self._row_of_token.setdefault(token, len(self._row_of_token))]
        row[_TOKEN] = token
        return row


def penalized(logits: Tensor, rows: Sequence[int], tables: Sequence[PenaltyTable]) -> Tensor:
    """A float32 copy of these rows of the logits, each changed by its table."""
    device, vocab_size = logits.device, logits.shape[1]
    table, starts = np.concatenate(tables), np.arange(len(rows)) * vocab_size
    indices = np.repeat(starts, list(map(len, tables))) + table[:, _TOKEN].astype(np.int64)
    if not (has_logit := table[:, _TOKEN] < vocab_size).all():  # a head may lack a media token
        table, indices = table[has_logit], indices[has_logit]
    sent = to_device(np.concatenate([rows, indices]), device)
    own_rows, places = sent[: len(rows)], sent[len(rows) :]
    _, bias, repetition, penalty = to_device(table, device).T

    flat = logits.index_select(0, own_rows).float().view(-1)
    biased = flat.index_select(0, places) + bias
    changed = torch.where(biased < 0, biased * repetition, biased / repetition) - penalty
    return flat.index_copy_(0, places, changed).view(-1, vocab_size)
