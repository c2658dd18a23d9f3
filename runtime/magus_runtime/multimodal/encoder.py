"""The towers behind their cache: a piece of media is encoded once, whoever asks about it."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from magus_engines.layers.graph_spec import Graph
from magus_engines.placement import Placement
from magus_runtime.multimodal.pieces import Piece, Span
from magus_runtime.multimodal.processors.base import Processor


class Tower(NamedTuple):
    graph: Graph
    max_batch: int


class MediaEncoder:
    def __init__(
        self, towers: dict[str, Tower], processor: Processor, placement: Placement, cache_bytes: int
    ) -> None:
        self._towers, self._processor, self._placement = towers, processor, placement
        self._limit_bytes = cache_bytes
        # Piece digest -> embeddings, least recently used first. It lives and dies with one model in
        # one precision, so neither is in the key.
        self._cache: OrderedDict[bytes, Tensor] = OrderedDict()
        self.size_bytes = 0
        self.num_encoded = 0
        self.around_tower: Callable[[list[Piece]], AbstractContextManager[object]] = nullcontext

    def is_ready(self, span: Span) -> bool:
        return span.embeddings is not None or span.piece.digest in self._cache

    @torch.inference_mode()
    def fill(self, spans: list[Span]) -> None:
        """Gives each span its piece's embeddings, encoding those that are missing."""
        missing = {span.piece.digest: span.piece for span in spans if not self.is_ready(span)}
        for tower, pieces in self._batches(list(missing.values())):
            inputs = self._processor.tower_inputs(pieces, self._placement)
            with self.around_tower(pieces):
                (encoded,) = tower.graph(*inputs)
            self.num_encoded += len(pieces)
            for piece, padded in zip(pieces, encoded, strict=True):
                embeddings = padded[: piece.num_tokens].clone()  # a view would keep the batch alive
                self._cache[piece.digest] = embeddings
                self.size_bytes += embeddings.nbytes
        for span in spans:
            if span.embeddings is None:
                span.embeddings = self._cache[span.piece.digest]
                self._cache.move_to_end(span.piece.digest)
        while self.size_bytes > self._limit_bytes:
            self.size_bytes -= self._cache.popitem(last=False)[1].nbytes

    def _batches(self, pieces: list[Piece]) -> Iterator[tuple[Tower, list[Piece]]]:
        alike: dict[tuple[str, torch.Size], list[Piece]] = {}
        for piece in pieces:
            alike.setdefault((piece.tower, piece.data.shape), []).append(piece)
        for (name, _), group in alike.items():
            tower = self._towers[name]
            for start in range(0, len(group), tower.max_batch):
                yield tower, group[start : start + tower.max_batch]
