"""Drafts for speculative decoding, from no model: text that repeats earlier text may go on so."""

import numpy as np
from numpy.typing import NDArray

MAX_DRAFT_TOKENS = 15


def look_up(tokens: NDArray[np.int64], min_match_tokens: int, max_tokens: int) -> list[int]:
    """What followed the last place that ends most as `tokens` do. A longer match earns more."""
    ends, match_tokens = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    while len(ends) and match_tokens < MAX_DRAFT_TOKENS:
        longer = ends[ends >= match_tokens]
        longer = longer[tokens[longer - match_tokens] == tokens[-1 - match_tokens]]
        if not len(longer):
            break
        ends, match_tokens = longer, match_tokens + 1
    if not len(ends) or match_tokens < min_match_tokens:
        return []
    # A match near the end is a period, which goes on past the text.
    return np.resize(tokens[ends[-1] + 1 :], min(match_tokens, max_tokens)).tolist()
