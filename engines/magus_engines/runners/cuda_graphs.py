"""Recording work as CUDA graphs."""

import gc
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import torch

from magus_engines.errors import ModelError, first_line

T = TypeVar("T")


class CapturedGraphs(NamedTuple, Generic[T]):
    """Replaying its pieces in order repeats the work, on the tensors that it read back then."""

    pieces: list[torch.cuda.CUDAGraph]
    result: T


class GraphPool:
    """Graphs that share their memory, so a result is valid only until any of them runs again.

    Record the largest work first, and keep its inputs alive. Keep the pool too, for as long as any
    of its graphs runs: they share cuBLAS's workspace, which torch frees with the first that dies.
    """

    def __init__(self, device: torch.device) -> None:
        gc.collect()  # freeing an older graph in the middle of a capture would break it
        self._device, self._memory = device, torch.cuda.graph_pool_handle()
        self._all_pieces: list[torch.cuda.CUDAGraph] = []
        # A graph's kernels keep the priority of the stream that they were captured on.
        priority = torch.cuda.current_stream(device).priority
        self._stream = torch.cuda.Stream(device, priority=priority)

    def record(self, work: Callable[[Callable[[], None]], T]) -> CapturedGraphs[T]:
        """`work` may call its argument to end a piece, where the host will step in."""
        pieces: list[torch.cuda.CUDAGraph] = []

        def begin() -> None:
            pieces.append(torch.cuda.CUDAGraph())
            self._all_pieces.append(pieces[-1])
            # thread_local: other models may be using the GPU from their own threads.
            pieces[-1].capture_begin(self._memory, capture_error_mode="thread_local")

        def end() -> None:
            try:
                pieces[-1].capture_end()
            except RuntimeError as error:  # after which some versions of torch never free memory
                raise ModelError(
                    f"cannot capture a CUDA graph ({first_line(error.__context__ or error)}); "
                    "set runtime.cuda_graphs to false"
                ) from error

        def cut() -> None:
            end()
            begin()

        caller = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(caller)
        with torch.cuda.stream(self._stream):
            work(lambda: None)  # compiles kernels and starts cuBLAS, which a capture may not do
            self._stream.synchronize()
            torch.cuda.empty_cache()  # no other stream could reuse what that run has freed
            begin()
            try:
                result = work(cut)
            finally:
                end()
        return CapturedGraphs(pieces, result)
