"""A CUDA stream for an engine that runs outside torch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class EngineStream:
    """On the default stream, TensorRT would make the host wait. On a CPU this does nothing."""

    def __init__(self, device: torch.device) -> None:
        self._stream = None
        if device.type == "cuda":  # its work is as urgent as that of whoever loads it
            priority = torch.cuda.current_stream(device).priority
            self._stream = torch.cuda.Stream(device, priority=priority)
        self.handle = 0 if self._stream is None else self._stream.cuda_stream
        self.device = device if self._stream is None else self._stream.device  # with its index

    @contextmanager
    def in_order(self) -> Iterator[None]:
        """Makes the device current. Work enqueued meanwhile takes its turn among torch's.

        So torch may reuse a tensor's memory as soon as this ends. The host does not wait.
        """
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self.device):
            torch_stream = torch.cuda.current_stream()
            self._stream.wait_stream(torch_stream)
            try:
                yield
            finally:
                torch_stream.wait_stream(self._stream)
