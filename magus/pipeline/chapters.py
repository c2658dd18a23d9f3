"""Where a recording's chapters begin: at a new heading, topic or picture, or after a silence."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from magus.pipeline import silences
from magus.pipeline.picture_changes import picture_changes
from magus.pipeline.recording import InputRecording
from magus.pipeline.slides import Slide, reads_alike
from magus.pipeline.topics import topic_starts
from magus.pipeline.trace import RequestTrace
from magus.pipeline.transcript import Transcript
from magus_runtime.concurrency import check_cancelled
from magus_runtime.index.indexer import Indexer
from magus_runtime.media.clips import clock_range

MAX_CHAPTERS = 50

_MIN_S, _MIN_SHARE = 2.5, 1 / 300  # of a chapter, whichever is more
_MIN_TOPIC_S = 15
_SPOKEN_S, _SPOKEN_SHARE = 45, 1 / 8  # either side of a cut that is talked over, whichever is less
_PAUSE_S, _BREATH_S = 1, 3  # speech this near to a cut, or to a silence, runs on through it
_JUMP_CUT = 0.1  # the cosine distance up to which a speaker has only moved
_CUTAWAY_S = 60  # from a slide to the speaker, and back to it
_TITLE_CARD_S = 6  # a briefer slide names what follows it
_COVER_S, _COVER_SHARE = 600, 0.8  # a heading that stays longer, as a podcast's, spans chapters
# A picture's is its cosine distance.
_HEADING_WEIGHT, _TOPIC_WEIGHT, _SILENCE_WEIGHT = 4.0, 2.0, 1.0


@dataclass(frozen=True)
class Chapter:
    start_s: float
    end_s: float
    title: str

    def __str__(self) -> str:
        return f"{'-'.join(clock_range(self.start_s, self.end_s))}  {self.title}"


class _Boundary(NamedTuple):
    time_s: float
    weight: float
    min_s: float = 0  # of the chapters on both sides


def outline(recording: InputRecording, indexer: Indexer, trace: RequestTrace) -> list[Chapter]:
    """They cover it, and only those with a heading have a title yet. It blocks.

    Frames are embedded and speech is heard only if the slides leave something open.
    """
    headed = _headed(recording.slides(indexer, trace))
    duration_s = round(recording.duration_s, 3)
    min_s = max(_MIN_S, _MIN_SHARE * duration_s)
    edges_s = [0, *(time_s for c in headed for time_s in (c.start_s, c.end_s)), duration_s]
    gaps = [(a, b) for a, b in zip(edges_s[::2], edges_s[1::2], strict=True) if b - a >= min_s]
    longest_s = min(_COVER_S, _COVER_SHARE * duration_s)
    covers = [(c.start_s, c.end_s) for c in headed if c.end_s - c.start_s > longest_s]

    boundaries = [_Boundary(chapter.start_s, _HEADING_WEIGHT) for chapter in headed]
    if gaps or covers or not headed:
        recording.index(indexer, trace)
        said = recording.transcript or Transcript([])
        for start_s, end_s in [*gaps, *covers]:
            starts_s = topic_starts(said.during(start_s, end_s))
            boundaries += [_Boundary(time_s, _TOPIC_WEIGHT, _MIN_TOPIC_S) for time_s in starts_s]
        boundaries += _cuts(recording, said, headed, [*gaps, *covers], min_s)
        boundaries += _tracks(recording, said)
    bounds_s = [0.0, *_thinned(boundaries, duration_s, min_s), duration_s]
    return [Chapter(*span_s, _heading(headed, *span_s)) for span_s in pairwise(bounds_s)]


def _headed(slides: Iterable[Slide]) -> list[Chapter]:
    """A run of slides under one heading is one."""
    found: list[Chapter] = []
    for slide in (slide for slide in slides if slide.heading):
        start_s, title = slide.start_s, slide.heading
        if found and start_s - found[-1].end_s < _CUTAWAY_S and reads_alike(found[-1].title, title):
            start_s, title = found[-1].start_s, found.pop().title
        found.append(Chapter(start_s, slide.end_s, title))
    return found


def _cuts(
    recording: InputRecording,
    said: Transcript,
    headed: Sequence[Chapter],
    gaps: Sequence[tuple[float, float]],
    min_s: float,
) -> Iterator[_Boundary]:
    """To and within what is no slide. They count for little while someone talks on."""
    spoken_s = min(_SPOKEN_S, _SPOKEN_SHARE * recording.duration_s)
    ends_s = {c.end_s for c in headed if c.end_s - c.start_s >= _TITLE_CARD_S}
    for start_s, end_s in gaps if recording.frames else ():
        assert recording.frames
        changes = picture_changes(recording.frames, start_s, end_s, min_s)
        for time_s, distance, recurs in [(start_s, 1.0, False)] * (start_s in ends_s) + changes:
            sides = (time_s - _PAUSE_S, time_s), (time_s, time_s + _PAUSE_S)
            if not all(said.during(*side) for side in sides):
                yield _Boundary(time_s, distance)
            elif not recurs and distance > _JUMP_CUT:
                yield _Boundary(time_s, distance / 2, spoken_s)


def _tracks(recording: InputRecording, said: Transcript) -> Iterator[_Boundary]:
    """Of a sound file. A speaker's pauses are left to the topics."""
    if recording.source.kind != "audio":
        return
    with closing(recording.source.sound_blocks(silences.RATE_HZ)) as blocks:
        for start_s, end_s in silences.silences(blocks):
            sides = (start_s - _BREATH_S, start_s), (end_s, end_s + _BREATH_S)
            if not all(said.during(*side) for side in sides):
                yield _Boundary(end_s, _SILENCE_WEIGHT, _MIN_TOPIC_S)


def _thinned(boundaries: Iterable[_Boundary], duration_s: float, min_s: float) -> list[float]:
    """The weakest beside the shortest chapter goes, until all are long enough and few enough."""
    inside = sorted(boundary for boundary in boundaries if 0 < boundary.time_s < duration_s)
    rows = np.array(inside, float).reshape(-1, 3)
    while len(rows):
        check_cancelled()
        times_s, weights, mins_s = rows.T
        lengths_s = np.diff(times_s, prepend=0, append=duration_s)
        shorter_s = np.minimum(lengths_s[:-1], lengths_s[1:])
        is_crowded = shorter_s < np.maximum(mins_s, min_s)
        if not is_crowded.any() and len(rows) < MAX_CHAPTERS:
            break
        worth = weights * (shorter_s + 1)
        rows = np.delete(rows, np.lexsort((worth, ~is_crowded))[0], axis=0)
    return rows[:, 0].round(3).tolist()


def _heading(headed: Sequence[Chapter], start_s: float, end_s: float) -> str:
    """Of those that begin in the range, the one that is shown for longest."""
    first, stop = (bisect_left(headed, t, key=lambda c: c.start_s) for t in (start_s, end_s))
    longest = max(headed[first:stop], key=lambda c: min(c.end_s, end_s) - c.start_s, default=None)
    return longest.title if longest else ""
