"""Runs a small step as a CUDA graph, padded to the next size, and a large one launch by launch."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from magus_engines.decoder import DecoderEngine
from magus_engines.fused.batch import Layout, split_attention
from magus_engines.fused.capture import Pass, capture
from magus_engines.fused.layers import run_layers
from magus_engines.graphs.decoder import Decoder
from magus_engines.graphs.layers import Weights
from magus_engines.step import Step
from magus_kernels.attention_plan import Tiling, plan_work

# Up to here a step's time is that of reading the weights, so padding costs little.
GRAPH_TOKENS = (1, 2, 4, 8, 16, 32, 64, 128)
# The room for a graph's list of keys. A step that reads more takes far longer than its launches.
GRAPH_KEYS = 2**20
# Flash attention needs a copy of the chunk's whole prefix, which shorter chunks do not repay.
FLASH_TOKENS = 128


class FusedDecoder(DecoderEngine):
    def __init__(
        self, weights: Weights, pool_tokens: int, step_tokens: int, cuda_graphs: bool
    ) -> None:
        super().__init__(weights, pool_tokens)
        model = Decoder(weights)
        self._head = model.head
        self._run_layers = partial(run_layers, model, self._pool.unbind())
        self._graphs = self._capture(step_tokens) if cuda_graphs else []

    def _capture(self, step_tokens: int) -> list[tuple[Layout, Pass]]:
        """The smallest first."""
        device = self.placement.device
        sizes = sorted({min(size, step_tokens) for size in GRAPH_TOKENS}, reverse=True)
        layouts = [self._graph_layout(size) for size in sizes]
        # The inputs of all graphs.
        num_words = max(layout.num_words(GRAPH_KEYS) for layout in layouts)
        self._words = torch.zeros(num_words, dtype=torch.int32, device=device)
        self._embeddings = self._pool.new_zeros(sizes[0], self.config.hidden_size)
        # Zeros are a batch with no work in any layout. Warming up on it writes to slot 0, which
        # holds nothing yet.
        passes = [
            partial(self._run_layers, self._embeddings[:size], layout.unpack(self._words))
            for size, layout in zip(sizes, layouts, strict=True)
        ]
        return list(zip(layouts, capture(passes, device), strict=True))[::-1]

    @torch.inference_mode()
    def run(self, step: Step) -> Tensor:
        hidden = self._replay(step)
        if hidden is None:
            hidden = self._launch(step)
        if len(step.logit_rows) == 0:
            return hidden.new_empty(0, self.config.vocab_size)
        # Outside the graph, so that only wanted rows get logits. The device is busy meanwhile.
        return self._head(hidden.index_select(0, self._to_device(step.logit_rows)))

    def _replay(self, step: Step) -> Tensor | None:
        """None if the step fits no graph."""
        num_tokens = len(step.new_slots)
        fitting = [graph for graph in self._graphs if graph[0].num_tokens >= num_tokens]
        if not fitting:
            return None
        layout, replay = fitting[0]
        siblings, _ = split_attention(step, flash_tokens=math.inf)
        work = plan_work(siblings, num_tokens, layout.tiling)
        if len(work.keys) > GRAPH_KEYS:
            return None
        words = layout.pack(step, work, self._discard_slot)
        self._words[: len(words)] = self._to_device(words)
        self._embeddings[:num_tokens] = step.embeddings
        return replay()

    def _launch(self, step: Step) -> Tensor:
        num_tokens = len(step.new_slots)
        tiling = self._tiling(num_tokens)
        siblings, prefills = split_attention(step, FLASH_TOKENS)
        work = plan_work(siblings, num_tokens, tiling)
        layout = Layout(len(step.positions), num_tokens, len(work.items), tiling)
        return self._run_layers(
            step.embeddings,
            layout.unpack(self._to_device(layout.pack(step, work, self._discard_slot))),
            [(self._to_device(r.astype(np.int64)), self._to_device(s)) for r, s in prefills],
        )

    def _graph_layout(self, num_tokens: int) -> Layout:
        tiling, num_axes = self._tiling(num_tokens), len(self.config.rope_sections)
        return Layout(num_axes, num_tokens, tiling.most_items(num_tokens), tiling)

    def _tiling(self, num_tokens: int) -> Tiling:
        heads, kv_heads = self.config.num_heads, self.config.num_kv_heads
        return Tiling.choose(num_tokens, heads, kv_heads, self._pool.dtype, self._pool.device)
