"""One search through many files: each source is ranked by itself, and the rankings are merged."""

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from os.path import realpath
from pathlib import Path

from torch import Tensor

from magus.library.files import FILE_ERRORS, FileWalk
from magus.library.hits import KINDS, UNSEARCHED, Hit, Source, kinds_with
from magus.library.texts import TextReader
from magus.pipeline.trace import RequestTrace
from magus.profile import SearchSettings
from magus.service import Service
from magus_engines.errors import ModelError
from magus_runtime.index.frame_index import BestFrames
from magus_runtime.index.word_index import (
    FileWords,
    Line,
    Passage,
    PassageMatch,
    WordQuery,
    mentions,
)
from magus_runtime.media import MediaError, Picture
from magus_runtime.media.layout import Box

_MIN_CHANCE = 0.25  # that a frame shows the query, for a match
# SigLIP learnt the odds of being a frame's one caption among thousands. To be in it takes less.
_CAPTION_LOG_ODDS = 6
_ALIKE = 0.7  # the cosine at which a frame is as likely as not to show what an example does
_SCATTERED = 0.8  # what a query's words are worth apart, against its phrase
_DECAY = 0.85  # with each place in a source's ranking, so that no source crowds out the others
_MAX_QUOTED_CHARS, _MAX_QUOTED_LINES = 400, 3
_MAX_BREAK_S = 2  # within one showing of some print

_Ranking = Iterator[tuple[float, Hit]]  # each with its strength, from 0 to 1


class LibrarySearch:
    def __init__(
        self,
        service: Service,
        query: str | Picture,
        sources: Collection[Source],
        settings: SearchSettings,
        files: FileWalk,
        trace: RequestTrace,
    ) -> None:
        self._query, self._files, self._trace = query, files, trace
        self._indexer, self._embedder = service.indexer, service.indexer.embedder
        self._texts, self._kinds = TextReader(service, sources, settings), kinds_with(sources)
        self._sees = "seen" in sources
        self._vector = cache(self._embed)  # not before a file has proved good
        self._frames = BestFrames(self._vector, self._embedder.placement.device)
        self._stems = defaultdict[str, dict[str, str]](dict)  # by source, then by path
        self._contents = dict(self._indexer.contents(files.paths))  # digests, by real path
        self._warnings = list[str]()

    def run(self, top: int) -> list[Hit]:
        self._files.visit(self._kinds, self._add, self._trace, self._add_stored)
        rankings = [*map(self._read, self._texts.sources), self._seen(top)]
        ranked = heapq.merge(*map(_decayed, rankings), key=lambda pair: pair[0], reverse=True)
        hits = [hit for _, hit in islice(ranked, top)]
        if any(hit.text and hit.score == 1 for hit in hits):  # then the nearest frames are noise
            hits = [hit for hit in hits if hit.is_match]
        failures = (
            text for text in self._texts.failures.values() if text not in self._files.errors
        )
        self._trace.warn(*self._warnings, *failures)
        return hits

    def _add_stored(self, path: str, real_path: str) -> bool:
        """False unless the file has all its indexes. Then it is not opened."""
        if not (content := self._contents.get(real_path)):
            return False
        words, sidecars = None, list[Path]()
        if self._texts.sources:
            words = self._texts.stored(path, content, sidecars := self._texts.sidecars(path))
            if not words or words.kind not in self._kinds:
                return False
        if self._sees and (not words or words.kind in KINDS["seen"]):
            with self._seeing():
                if not (stored := self._indexer.stored_vectors(path, content)):
                    return False
                self._add_frames(path, *stored)
        if words:
            self._add_words(path, words, sidecars)
        return True

    def _add(self, path: str, kind: str) -> None:
        if self._sees and kind in KINDS["seen"]:
            with self._seeing():
                frames = self._indexer.frames(path)
                self._add_frames(path, frames.vectors.numpy().tobytes(), frames.warnings)
        if self._texts.sources:
            self._add_words(path, self._texts.read(path), self._texts.sidecars(path))

    def _add_frames(self, path: str, vectors: bytes | bytearray, warnings: list[str]) -> None:
        self._vector()
        self._frames.add(path, vectors)
        self._warnings += warnings

    def _add_words(self, path: str, words: FileWords, sidecars: list[Path]) -> None:
        is_searched, failure = self._sees and words.kind in KINDS["seen"], None
        for source in self._texts.sources:
            if own := words.by_source.get(source):
                if own.stems:
                    self._stems[source][path] = own.stems
                self._warnings += own.warnings
                is_searched = is_searched or own.is_whole or bool(own.stems)
                failure = failure or self._texts.failures.get(source)
        if failure and not is_searched:
            raise MediaError(failure)
        if len(sidecars) == 1 and words.kind in ("video", "audio"):
            self._files.done.add(realpath(sidecars[0]))

    @contextmanager
    def _seeing(self) -> Iterator[None]:
        """Without the retrieval model, words can still be found."""
        try:
            yield
        except ModelError as error:
            if not self._texts.sources:
                raise
            self._sees = False
            self._files.errors.append(f"what is seen {UNSEARCHED}: {error}")

    def _embed(self) -> Tensor:
        if isinstance(self._query, Picture):
            return self._embedder.embed_picture(self._query)
        return self._embedder.embed_texts([self._query])

    def _seen(self, top: int) -> _Ranking:
        """A range scores as its best frame, so only the files with the best frames have any."""
        embedder, ranges = self._embedder, []
        for path in self._frames.top(top):
            try:
                frames = self._indexer.frames(path)
            except FILE_ERRORS as error:  # it has changed meanwhile
                self._files.errors.append(str(error))
                continue
            (scores,) = frames.similarities(self._vector(), embedder.placement.device)
            span_s = -math.inf, math.inf  # a picture's one range ends at 0
            found = frames.hits(scores, embedder.logit_scale, top, span_s)
            ranges += [(hit, path, frames) for hit in found]
        ranges.sort(key=lambda found: -found[0].similarity)
        sought = "the example" if isinstance(self._query, Picture) else self._query
        for (start_s, end_s, score, samples), path, frames in ranges:
            log_odds = self._log_odds(frames.vectors[samples.start : samples.stop].float(), score)
            chance, page = (1 + math.tanh(log_odds / 2)) / 2, None if frames.duration_s else 1
            why, is_match = f"looks like {sought}", chance >= _MIN_CHANCE
            yield chance**2, Hit(path, start_s, end_s, score, why, page, is_match=is_match)

    def _log_odds(self, frames: Tensor, similarity: float) -> float:
        """That the best of them shows the query."""
        embedder, (query,) = self._embedder, self._vector()
        if isinstance(self._query, Picture):
            return embedder.logit_scale * (similarity - _ALIKE)
        relative = embedder.log_odds(frames[(frames @ query).argmax()], query)
        if embedder.logit_bias is None:
            return relative
        # A name or a number shows nothing, and yet may fit a frame better than "a photo" does.
        absolute = embedder.logit_scale * similarity + embedder.logit_bias + _CAPTION_LOG_ODDS
        return min(relative, absolute)

    def _read(self, source: Source) -> _Ranking:
        stems, listed = self._stems[source], list[Hit]()

        @cache
        def passages_of(path: str) -> list[Passage]:
            try:
                words = self._texts.read(path).by_source.get(source)
            except FILE_ERRORS as error:
                self._files.errors.append(str(error))
                return []
            return words.passages if words and words.stems == stems[path] else []

        for match in WordQuery(str(self._query)).ranked(stems):
            if not (passages := passages_of(match.name)):  # it has changed meanwhile
                continue
            runs = mentions(passages[match.number], match.terms)
            for places in runs if source == "said" else runs[:1]:  # a page is one place
                hit = _hit(source, match, passages, places)
                if not any(_overlap(hit, other) for other in listed):
                    listed.append(hit)
                    yield 1 if match.is_phrase else _SCATTERED * match.coverage**2, hit


def _hit(source: Source, match: PassageMatch, passages: list[Passage], places: list[int]) -> Hit:
    passage = passages[match.number]
    lines, text = [passage[place] for place in places], _quoted(passage, places)
    start_s, end_s = lines[0].start_s, max(line.end_s for line in lines)
    if source == "written":
        start_s, end_s = _showing(passages, match.number, lines)
    boxes = [Box(*line.box) for line in lines if line.box]
    box = [*Box.around(boxes)] if boxes else None
    why = f'{"says" if source == "said" else "reads"} "{text}"'
    return Hit(match.name, start_s, end_s, match.coverage, why, lines[0].page, box, source, text)


def _decayed(ranking: _Ranking) -> Iterator[tuple[tuple[bool, float], Hit]]:
    for place, (strength, hit) in enumerate(ranking):
        yield (hit.is_match, strength * _DECAY**place), hit


def _quoted(passage: Passage, places: list[int]) -> str:
    if len(whole := passage[places[0] : places[-1] + 1]) <= _MAX_QUOTED_LINES:
        text = " ".join(line.text for line in whole)
    else:
        text = " … ".join(passage[place].text for place in places)
    return " ".join(text.split())[:_MAX_QUOTED_CHARS]


def _showing(screens: list[Passage], number: int, lines: list[Line]) -> tuple[float, float]:
    """For as long as those lines stay, though bullets may come and go below them."""
    texts, first, last = {line.text for line in lines}, number, number

    def goes_on(earlier: int) -> bool:
        pair = screens[earlier : earlier + 2]
        return (
            len(pair) == 2
            and pair[1][0].start_s - pair[0][0].end_s <= _MAX_BREAK_S
            and all(texts <= {line.text for line in screen} for screen in pair)
        )

    while first and goes_on(first - 1):
        first -= 1
    while goes_on(last):
        last += 1
    return screens[first][0].start_s, screens[last][0].end_s


def _overlap(one: Hit, other: Hit) -> bool:
    is_meanwhile = one.start_s < other.end_s and other.start_s < one.end_s
    return (one.file, one.page) == (other.file, other.page) and (is_meanwhile or one == other)
