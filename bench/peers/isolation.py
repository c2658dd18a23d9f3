"""A peer in a process of its own.

Beside magus it would share one OpenMP runtime, and libgomp stops spinning at barriers once its
teams have more threads than there are cores. That costs llama.cpp a third of its speed.
"""

import multiprocessing
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from operator import attrgetter, methodcaller
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from bench.peers.trials import Call, Peer, Rounds

T = TypeVar("T")
R = TypeVar("R")

_held: Any = None  # in the child


class Isolated(Generic[T]):
    """Holds what `make` returns. The process takes as many threads as this one."""

    def __init__(self, make: Callable[..., T], *arguments: object) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pool.submit(_hold, torch.get_num_threads(), make, *arguments).result()

    def run(self, function: Callable[..., R], *arguments: object) -> R:
        """With the held object as the first argument."""
        return self._pool.submit(_apply, function, *arguments).result()

    def close(self) -> None:
        self._pool.shutdown()


class IsolatedPeer(Isolated[Peer]):
    @property
    def version(self) -> str:
        return self.run(attrgetter("version"))

    @property
    def computed_tokens(self) -> int:
        return self.run(attrgetter("computed_tokens"))

    def encode(self, tiles: np.ndarray) -> np.ndarray:
        return self.run(methodcaller("encode", tiles))

    def answer(self, embeddings: np.ndarray, rounds: Rounds) -> list[list[int]]:
        return self.run(methodcaller("answer", embeddings, rounds))

    def decode_s(self, prefix: Sequence[int], calls: Sequence[Call]) -> float:
        return self.run(methodcaller("decode_s", prefix, calls))

    def close(self) -> None:
        self.run(methodcaller("close"))
        super().close()


def _hold(num_threads: int, make: Callable[..., object], *arguments: object) -> None:
    global _held
    torch.set_num_threads(num_threads)
    _held = make(*arguments)


def _apply(function: Callable[..., R], *arguments: object) -> R:
    return function(_held, *arguments)
