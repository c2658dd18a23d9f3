"""Runs a step as CUDA graphs, padded to the next size that was captured.

Cascade attention reads its work from memory, so it is captured with the rest, and a small step is
one graph. A long chunk goes to flash attention, whose shapes change with each prompt. So a large
step is *piecewise*: a graph from each layer's attention to the next, and flash attention between.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from magus_engines.layers.decoder import Decoder
from magus_engines.layers.step import Step
from magus_engines.layers.weight_loader import Weights
from magus_engines.runners.base import DecoderEngine
from magus_engines.runners.cuda_graphs import CapturedGraphs, GraphPool
from magus_engines.runners.fused.ops import FusedOps
from magus_engines.runners.fused.step_tensors import Layout, StepTensors
from magus_kernels.attention_plan import Tiling, plan_work
from magus_kernels.attention_prefill import attend_causally

# Up to here a step's time is that of reading the weights, so padding costs little. Flash attention
# needs a copy of a chunk's whole prefix, and only longer chunks repay that.
WHOLE_GRAPH_TOKENS = (1, 2, 4, 8, 16, 32, 64, 128)
# These are bound by arithmetic, so they lie closer. Past them, launches are a small share.
PIECEWISE_TOKENS = (*range(192, 512, 64), *range(512, 2048, 128), *range(2048, 4097, 256))
# The room for a graph's list of keys. A step that lists more takes far longer than its launches.
GRAPH_KEYS = 2**20


def graph_sizes(step_tokens: int, piecewise: bool) -> list[int]:
    sizes = WHOLE_GRAPH_TOKENS + (PIECEWISE_TOKENS if piecewise else ())
    return sorted({min(size, step_tokens) for size in sizes})


class _Bucket(NamedTuple):
    layout: Layout
    batch: StepTensors
    recording: CapturedGraphs[Tensor]


class _Prefill(NamedTuple):
    """A chunk that is left to flash attention."""

    rows: slice
    path: Tensor


class FusedDecoder(DecoderEngine):
    def __init__(self, weights: Weights, pool_tokens: int, cascade: bool = True) -> None:
        super().__init__(weights, pool_tokens)
        self.module, self._cascade = Decoder(weights), cascade
        self._layer_pools = self._pool.unbind()
        self.graph_sizes: list[int] = []
        self._buckets: list[_Bucket] = []

    @torch.inference_mode()
    def capture(self, graphs: GraphPool, sizes: list[int]) -> None:
        """Before the first step. The sizes ascend."""
        layouts = []
        for size in sizes:
            tiling = self._tiling(size)
            layouts.append(Layout(self._num_axes, size, tiling.most_items(size), tiling))
        # The inputs of all graphs. Zeros are a batch with no work in any layout. Warming up on it
        # writes to slot 0, which holds nothing yet.
        num_words = max(layout.num_words(GRAPH_KEYS) for layout in layouts)
        self._words = self._pool.new_zeros(num_words, dtype=torch.int32)
        self._embeddings = self._pool.new_zeros(sizes[-1], self.config.hidden_size)
        self._queries, self._attended = self._per_head(sizes[-1]), self._per_head(sizes[-1])
        self._buckets = [self._record(graphs, layout) for layout in layouts[::-1]][::-1]
        self.graph_sizes, self._graphs = sizes, graphs

    def _record(self, graphs: GraphPool, layout: Layout) -> _Bucket:
        size, batch = layout.num_tokens, layout.unpack(self._words)

        def work(cut: Callable[[], None]) -> Tensor:
            def hand_over(layer: int, queries: Tensor) -> None:
                if size > WHOLE_GRAPH_TOKENS[-1]:
                    self._queries[:size] = queries
                    cut()

            ops = FusedOps(self.module, self._layer_pools, batch, self._attended[:size], hand_over)
            hidden = self.module.hidden_states(x := self._embeddings[:size], ops)
            return x.copy_(hidden)  # or each size would hold on to a result of its own

        return _Bucket(layout, batch, graphs.record(work))

    @torch.inference_mode()
    def run(self, step: Step) -> Tensor:
        num_tokens, max_length = len(step.new_slots), WHOLE_GRAPH_TOKENS[-1]
        device = self.placement.device
        index = bisect_left(self.graph_sizes, num_tokens)
        bucket = self._buckets[index] if index < len(self._buckets) else None
        tiling = bucket.layout.tiling if bucket else self._tiling(num_tokens)
        work = plan_work(step.paths, step.lengths, tiling, max_length)
        chunks = zip(step.paths, step.lengths, accumulate(step.lengths), strict=True)
        prefills = [
            _Prefill(slice(stop - length, stop), self._to_device(path))
            for path, length, stop in chunks
            if length > max_length
        ]
        if bucket and len(work.keys) <= GRAPH_KEYS:
            words = bucket.layout.pack(step, work, self._discard_slot, device)
            self._words[: words.numel()].copy_(words, non_blocking=True)
            batch, hidden = bucket.batch, self._replay(bucket, step.embeddings, prefills)
        else:
            layout = Layout(self._num_axes, num_tokens, len(work.items), tiling)
            words = layout.pack(step, work, self._discard_slot, device)
            batch = layout.unpack(words.to(device, non_blocking=True))
            hidden = self._launch(batch, step.embeddings, prefills)
        if len(step.logit_rows) == 0:
            return hidden.new_empty(0, self.config.vocab_size)
        # Outside the graph, so that only wanted rows get logits. The device is busy meanwhile.
        return self.module.head(hidden.index_select(0, batch.logit_rows[: len(step.logit_rows)]))

    def _replay(self, bucket: _Bucket, embeddings: Tensor, prefills: list[_Prefill]) -> Tensor:
        self._embeddings[: embeddings.shape[0]].copy_(embeddings)
        (first, *others), hidden = bucket.recording
        first.replay()
        for layer, piece in enumerate(others):
            self._flash(prefills, layer, self._queries, self._attended)
            piece.replay()
        return hidden

    def _launch(self, batch: StepTensors, embeddings: Tensor, prefills: list[_Prefill]) -> Tensor:
        attended = self._per_head(len(embeddings))

        def flash(layer: int, queries: Tensor) -> None:
            self._flash(prefills, layer, queries, attended)

        ops = FusedOps(self.module, self._layer_pools, batch, attended, flash)
        return self.module.hidden_states(embeddings, ops)

    def _flash(self, prefills: list[_Prefill], layer: int, queries: Tensor, out: Tensor) -> None:
        for rows, path in prefills:
            keys, values = self._pool[2 * layer : 2 * layer + 2].index_select(1, path).unbind()
            out[rows] = attend_causally(queries[rows], keys, values)

    @property
    def _num_axes(self) -> int:
        return len(self.config.rope_sections)

    def _per_head(self, num_tokens: int) -> Tensor:
        return self._pool.new_empty(num_tokens, self.config.num_heads, self.config.head_size)

    def _tiling(self, num_tokens: int) -> Tiling:
        heads, kv_heads = self.config.num_heads, self.config.num_kv_heads
        tiling = Tiling.choose(num_tokens, heads, kv_heads, self._pool.dtype, self._pool.device)
        return replace(tiling, cascade=self._cascade)
