"""What the index knows without a model: ranges that look like a text, and a video's scenes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from magus.agents.symphony.context import Moment, QuestionContext, Span
from magus.pipeline.recording import InputRecording
from magus_runtime.auxiliary.embedding import Embedder
from magus_runtime.index.frame_index import FrameIndex, Hit

_KINDS_OF_FRAME = "a presentation slide with text", "a photo", "a still from a film"
_MIN_SLIDE_SHARE = 0.2  # of a video's length
_kind_vectors = WeakKeyDictionary[Embedder, Tensor]()


class Query(NamedTuple):
    subject: str
    vector: Tensor


class Retrieval:
    """Its methods block."""

    def __init__(self, context: QuestionContext, embedder: Embedder) -> None:
        self._settings, self._embedder = context.settings, embedder

    def query(self, subject: str, texts: Sequence[str] = ()) -> Query:
        """For the mean of the `texts`, or else for the subject itself."""
        vectors = self._embedder.embed_texts(texts or [subject])
        return Query(subject, F.normalize(vectors.mean(dim=0), dim=0))

    def ranges(self, query: Query, spans: Iterable[Span], limit: int) -> list[Moment]:
        """The most similar first, each as long as it stays similar."""
        return self._ranked(query, spans, self._embedder.logit_scale, limit)[:limit]

    def segments(self, query: Query, spans: Sequence[Span]) -> list[Moment]:
        """They cover the spans, the most similar first. They last `segment_s`, if that is set."""
        if (length_s := self._settings.segment_s) is None:
            return self._ranked(query, spans, None, math.inf)
        found = []
        for recording, start_s, end_s in spans:
            if index := recording.frames:
                similarities = (index.vectors.float() @ query.vector).numpy()
                for bounds_s in pairwise([*np.arange(start_s, end_s, length_s).tolist(), end_s]):
                    samples = index.samples_in(*bounds_s)
                    hit = Hit(*bounds_s, float(similarities[samples].max()), samples)
                    found.append(self._moment(recording, hit, query))
        return sorted(found, key=lambda moment: -moment.similarity)

    def has_slides(self, recording: InputRecording) -> bool:
        """Whether enough of it looks like slides to be worth reading. It decodes nothing."""
        if not (index := recording.frames):
            return False
        if (kinds := _kind_vectors.get(self._embedder)) is None:
            kinds = _kind_vectors[self._embedder] = self._embedder.embed_texts(_KINDS_OF_FRAME)
        slide, *others = index.similarities(kinds, self._embedder.placement.device)
        lengths_s = np.array([segment.end_s - segment.start_s for segment in index.segments])
        slides_s = lengths_s[slide > np.max(others, axis=0)].sum()
        return bool(slides_s >= _MIN_SLIDE_SHARE * index.duration_s)

    def log_odds_below(self, best: Moment, moment: Moment) -> float:
        return self._embedder.logit_scale * (best.similarity - moment.similarity)

    def _ranked(
        self, query: Query, spans: Iterable[Span], scale: float | None, limit: float
    ) -> list[Moment]:
        found = []
        for recording, *span_s in spans:
            if index := recording.frames:
                (scores,) = index.similarities(query.vector[None], self._embedder.placement.device)
                hits = index.hits(
                    scores, scale, int(min(limit, len(scores))), (span_s[0], span_s[1])
                )
                found += [self._moment(recording, hit, query) for hit in hits]
        return sorted(found, key=lambda moment: -moment.similarity)

    def _moment(self, recording: InputRecording, hit: Hit, query: Query) -> Moment:
        index = _index(recording)
        count = max(self._settings.look_frames, self._settings.grade_frames)
        best, *_ = samples = index.spread(query.vector, hit.samples, count)
        # A still's only sample may lie before the segment.
        times_s = index.times_s[samples].clip(hit.start_s, hit.end_s).tolist()
        odds = self._embedder.log_odds(index.vectors[best], query.vector)
        why = f"looks like {query.subject}"
        moment = Moment(recording, hit.start_s, hit.end_s, times_s, why, query.subject, odds)
        return replace(moment, similarity=hit.similarity)


def scenes_of(span: Span) -> list[Span]:
    """Its shots and slides, cut to it. A sliver at either end is left out."""
    recording, start_s, end_s = span
    scenes = [
        Span(recording, max(first_s, start_s), min(last_s, end_s))
        for first_s, last_s in (recording.frames.scenes if recording.frames else ())
        if first_s < end_s and last_s > start_s
    ]
    is_sliver = [
        scene.end_s - scene.start_s < 1 and (scene.start_s == start_s or scene.end_s == end_s)
        for scene in scenes
    ]
    return [scene for scene, drop in zip(scenes, is_sliver, strict=True) if not drop] or scenes


def likeness(one: Moment, other: Moment) -> float:
    """The cosine between their first frames."""
    vectors = [
        index.vectors[index.samples_in(time_s, time_s + 1e-3).start].float()
        for index, time_s in ((_index(m.recording), m.times_s[0]) for m in (one, other))
    ]
    return float(vectors[0] @ vectors[1])


def joined(moments: Iterable[Moment]) -> list[Moment]:
    """Those that touch are one range, which keeps the place and the reason of its first."""
    ranges, rest = [], list(moments)
    while rest:
        whole = rest.pop(0)
        while near := next((moment for moment in rest if moment.shared_s(whole) >= 0), None):
            rest.remove(near)
            start_s, end_s = min(whole.start_s, near.start_s), max(whole.end_s, near.end_s)
            times_s = [*whole.times_s, *near.times_s]
            whole = replace(whole, start_s=start_s, end_s=end_s, times_s=times_s)
        ranges.append(whole)
    return ranges


def _index(recording: InputRecording) -> FrameIndex:
    assert recording.frames
    return recording.frames
