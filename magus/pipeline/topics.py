"""Where a transcript changes its topic, in any language and with no model.

Each topic draws its words from a distribution of its own, so within one they repeat. Dynamic
programming finds the likeliest partition, as in Eisenstein and Barzilay's Bayesian segmentation.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from magus_runtime.concurrency import check_cancelled
from magus_runtime.index.keywords import EMPTY_WORDS, words_in
from magus_runtime.media.clips import Cue

_STEM_CHARS = 5
# In nats, beside the logarithm of the number of words, which any change costs.
_PAUSE_S, _PAUSE_GAIN, _MID_SENTENCE_COST = 2.0, 2.0, 3.0
_MAX_PLACES = 2000  # at which a topic may start
_MAX_TOPIC_WORDS, _MAX_TOPIC_SHARE = 2000, 0.04  # whichever is more; it bounds the work
_SENTENCE_ENDS = tuple(".!?\"')]\u2026\u3002\uff01\uff1f\u061f\u0964")


def topic_starts(cues: Sequence[Cue]) -> list[float]:
    """In seconds, for each topic but the first. It blocks."""
    vocabulary: dict[str, int] = {}
    stems, starts, costs = list[int](), list[int](), list[float]()
    for before, cue in zip([*cues[:1], *cues], cues, strict=False):
        check_cancelled()
        starts.append(len(stems))
        pause = min(1, max(0, cue.start_s - before.end_s) / _PAUSE_S)
        is_mid_sentence = not before.text.rstrip().endswith(_SENTENCE_ENDS)
        costs.append(_MID_SENTENCE_COST * is_mid_sentence - _PAUSE_GAIN * pause)
        said = (word.removesuffix("s") for word in words_in(cue.text) if word not in EMPTY_WORDS)
        stems += [vocabulary.setdefault(word[:_STEM_CHARS], len(vocabulary)) for word in said]
    if not stems:
        return []
    runs = np.array_split(np.arange(len(cues)), min(len(cues), _MAX_PLACES))
    places = [0, *(min(run.tolist(), key=costs.__getitem__) for run in runs[1:])]
    edges = np.array([*(starts[place] for place in places), len(stems)])
    change_costs = math.log(len(stems)) + np.array(costs)[places]
    firsts = _partition(np.array(stems), edges, change_costs.clip(min=1))
    return [cues[places[first]].start_s for first in firsts]


def _partition(
    stems: NDArray[np.int_], edges: NDArray[np.int_], change_costs: NDArray[np.float64]
) -> list[int]:
    """The indexes into `edges` at which the topics after the first start."""
    counts = np.bincount(stems)
    ranks = np.empty_like(stems)  # how often each word was said before
    ranks[stems.argsort(kind="stable")] = np.concatenate(list(map(np.arange, counts)))
    max_words = max(_MAX_TOPIC_WORDS, _MAX_TOPIC_SHARE * len(stems))
    costs, firsts = np.full(len(edges), np.inf), np.zeros(len(edges), int)
    costs[0], earlier = 0, np.zeros_like(counts)
    for first, start in enumerate(edges[:-1]):
        check_cancelled()
        stop = max(first + 2, int(edges.searchsorted(start + max_words, "right")))
        words = stems[start : edges[stop - 1]]
        repeats = ranks[start : edges[stop - 1]] - earlier[words]
        surprise = np.log((len(counts) + np.arange(len(words))) / (1 + repeats))  # Laplace's rule
        whole = np.append(0, surprise.cumsum())[edges[first + 1 : stop] - start]
        whole += costs[first] + change_costs[first]
        firsts[first + 1 : stop][whole < costs[first + 1 : stop]] = first
        costs[first + 1 : stop] = np.minimum(costs[first + 1 : stop], whole)
        np.add.at(earlier, stems[start : edges[first + 1]], 1)
    found = [int(firsts[-1])]
    while found[-1]:
        found.append(int(firsts[found[-1]]))
    return found[-2::-1]
