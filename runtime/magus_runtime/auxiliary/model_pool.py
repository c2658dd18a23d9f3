"""The models that come and go beside the main one: generators, listeners and retrieval."""

import gc
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from magus_engines.errors import MagusError
from magus_runtime.core.memory_budget import MemoryBudget

T = TypeVar("T")


class MemoryNeed(NamedTuple):
    name: str
    weight_bytes: int  # for as long as the model is loaded
    working_bytes: int = 0  # for each use of it

    @property
    def weights(self) -> dict[str, int]:
        return {self.name: self.weight_bytes}

    @property
    def activations(self) -> dict[str, int]:
        return {"its activations": self.working_bytes}


@dataclass
class _Entry:
    resources: ExitStack = field(default_factory=ExitStack)
    loading: threading.Lock = field(default_factory=threading.Lock)
    model: Any = None
    num_users: int = 0


class ModelPool:
    """Loads a model on first need. To make room it unloads idle ones, and waits for busy ones."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._entries: dict[str, _Entry] = {}  # least recently used first
        self._reserved: Mapping[str, int] = {}
        self._is_closed = False
        self._changed = threading.Condition()

    @property
    def room_bytes(self) -> float:
        """Beside the main model, with the pool empty. Infinite on a CPU with no limit."""
        return self._budget.room_bytes - sum(self._reserved.values())

    def require(self, need: MemoryNeed) -> None:
        """Refuses a model for which no unloading or waiting would make room."""
        self._budget.require(need.weights, need.activations, self._reserved)

    @contextmanager
    def use(self, need: MemoryNeed, load: Callable[[ExitStack], T]) -> Iterator[T]:
        """Blocks. A thread must not use one model while it holds another, or both might wait."""
        working = ExitStack()
        with self._changed:
            entry = self._entry(need)
            working.enter_context(self._budget.claim(need.activations))
            entry.num_users += 1
        try:
            with entry.loading:
                if entry.model is None:
                    entry.model = load(entry.resources)
            yield entry.model
        finally:
            with self._changed:
                working.close()
                entry.num_users -= 1
                if not entry.num_users and (entry.model is None or self._is_closed):
                    self._unload(need.name)
                self._changed.notify_all()

    @contextmanager
    def spare(self, sizes_bytes: Sequence[int]) -> Iterator[int]:
        """Within `use`, holds the largest of these rising sizes that is free, and gives its index.

        The first is 0. Nothing is unloaded or waited for.
        """
        held = ExitStack()
        with self._changed:
            index = bisect_right(sizes_bytes, self._budget.free_bytes) - 1
            held.enter_context(self._budget.claim({"a larger batch": sizes_bytes[index]}))
        try:
            yield index
        finally:
            with self._changed:
                held.close()

    @contextmanager
    def reserve(self, sizes_bytes: Mapping[str, int]) -> Iterator[None]:
        """Room for the main model. Blocks."""
        held = ExitStack()
        with self._changed:
            self._budget.require(sizes_bytes)
            while sum(sizes_bytes.values()) > self._budget.free_bytes:
                self._make_room()
            held.enter_context(self._budget.claim(sizes_bytes))
            self._reserved = sizes_bytes
        try:
            yield
        finally:
            with self._changed:
                held.close()
                self._reserved = {}

    def close(self) -> None:
        """A model in use goes when its user is done."""
        with self._changed:
            self._is_closed = True
            for name in self._idle():
                self._unload(name)

    def _entry(self, need: MemoryNeed) -> _Entry:
        """Once there is room for the activations too, so that nobody waits while holding any."""
        while not self._is_closed:
            self.require(need)
            is_new = need.name not in self._entries
            if need.working_bytes + is_new * need.weight_bytes <= self._budget.free_bytes:
                entry = self._entries.pop(need.name, None) or _Entry()
                if is_new:
                    entry.resources.enter_context(self._budget.claim(need.weights))
                return self._entries.setdefault(need.name, entry)
            self._make_room(sparing=need.name)
        raise MagusError("the model is closed")

    def _make_room(self, sparing: str | None = None) -> None:
        if idle := [name for name in self._idle() if name != sparing]:
            self._unload(idle[0])
        else:
            self._changed.wait()

    def _idle(self) -> list[str]:
        return [name for name, entry in self._entries.items() if not entry.num_users]

    def _unload(self, name: str) -> None:
        entry = self._entries.pop(name)
        entry.model = None
        entry.resources.close()
        gc.collect()  # modules have cycles
        torch.cuda.empty_cache()
