"""A capture keeps each launch with the very tensors and numbers that it was given, and a replay
runs those and none of the Python around them. So whatever is baked in stays baked in."""

import threading
from contextlib import contextmanager

import torch

from tests.helpers.fake_cuda.card import Stream, card, on_the_host
from tests.helpers.fake_cuda.tensors import poison, tensors_in


class Pool:
    """A graph's results may lie where an earlier graph of its pool keeps temporaries."""

    def __init__(self):
        self.graphs = []


class CUDAGraph:
    def __init__(self):
        self._launches, self._results, self._used, self._written = [], [], set(), set()
        self._pool = self._error = None
        self._is_captured = self._has_results = False

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if card.stream is card.default_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        if card.stream.graph or self._pool:
            raise RuntimeError("the stream is capturing already, or the graph has been captured")
        self.thread, self.error_mode = threading.current_thread(), capture_error_mode
        self._pool, card.stream.graph = pool or Pool(), self
        self._pool.graphs.append(self)
        card.captures.append(self)

    def capture_end(self):
        if card.stream.graph is not self:
            raise RuntimeError("a capture must end on the stream that it began on")
        card.stream.graph = None
        card.captures.remove(self)
        if self._error:
            raise RuntimeError(f"the capture failed: {self._error}")
        card.num_captures += 1
        self._is_captured = True

    def fail(self, what):
        self._error = f"{what} is not permitted while a stream is capturing"
        raise RuntimeError(self._error)

    def keep(self, run, outputs, results, used, written):
        """`results` are those of the `outputs` that have memory of their own."""
        places = [i for i, output in enumerate(outputs) if any(output is r for r in results)]

        def rerun():
            fresh = tensors_in(run())
            for place in places:
                outputs[place].copy_(fresh[place])

        poison(results)
        self._launches.append(rerun)
        self._results += results
        self._used.update(used)
        self._written.update(written)

    def replay(self):
        if card.stream.graph:
            card.stream.graph.fail("a replay")
        if not self._is_captured:
            raise RuntimeError("replay was called without a preceding successful capture")
        card.enqueue("a replay", self._used, self._written, is_replay=True)
        with on_the_host(), torch.inference_mode():
            for later in self._pool.graphs[self._pool.graphs.index(self) + 1 :]:
                if later._has_results:
                    poison(later._results)
                    later._has_results = False
            for launch in self._launches:
                launch()
        self._has_results = True

    def pool(self):
        return self._pool


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    card.synchronize()
    with card.using(stream or Stream()):
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()
