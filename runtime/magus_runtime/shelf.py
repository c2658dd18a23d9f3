"""The models that come and go beside the main one: generators, listeners and retrieval."""

import gc
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from magus_engines.errors import MagusError, ModelError
from magus_runtime.budget import MemoryBudget

T = TypeVar("T")


@dataclass
class _Entry:
    resources: ExitStack = field(default_factory=ExitStack)
    loading: threading.Lock = field(default_factory=threading.Lock)
    model: Any = None
    num_users: int = 0


class Shelf:
    """Loads a model on first need. To make room it unloads idle ones, and waits for busy ones."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self._entries: dict[str, _Entry] = {}  # least recently used first
        self._is_closed = False
        self._changed = threading.Condition()

    @contextmanager
    def use(self, name: str, size_bytes: int, load: Callable[[ExitStack], T]) -> Iterator[T]:
        """Blocks. A thread must not use one model while it holds another, or both might wait."""
        with self._changed:
            entry = self._entry(name, size_bytes)
            entry.num_users += 1
        try:
            with entry.loading:
                if entry.model is None:
                    entry.model = load(entry.resources)
            yield entry.model
        finally:
            with self._changed:
                entry.num_users -= 1
                if not entry.num_users and (entry.model is None or self._is_closed):
                    self._unload(name)
                self._changed.notify_all()

    def reserve(self, sizes_bytes: Mapping[str, int], resources: ExitStack) -> None:
        """Room for the main model, which stays until `resources` close. Blocks."""
        with self._changed:
            while not self._claim_or_make_room(sizes_bytes, resources):
                pass

    def close(self) -> None:
        """A model in use goes when its user is done."""
        with self._changed:
            self._is_closed = True
            for name in self._idle():
                self._unload(name)

    def _entry(self, name: str, size_bytes: int) -> _Entry:
        while not self._is_closed:
            if name in self._entries:
                return self._entries.setdefault(name, self._entries.pop(name))
            entry = _Entry()
            if self._claim_or_make_room({name: size_bytes}, entry.resources):
                self._entries[name] = entry
        raise MagusError("the model is closed")

    def _claim_or_make_room(self, sizes_bytes: Mapping[str, int], resources: ExitStack) -> bool:
        try:
            resources.enter_context(self._budget.claim(sizes_bytes))
        except ModelError:
            if not self._entries:
                raise
            if idle := self._idle():
                self._unload(idle[0])
            else:
                self._changed.wait()
            return False
        return True

    def _idle(self) -> list[str]:
        return [name for name, entry in self._entries.items() if not entry.num_users]

    def _unload(self, name: str) -> None:
        entry = self._entries.pop(name)
        entry.model = None
        entry.resources.close()
        gc.collect()  # modules have cycles
        torch.cuda.empty_cache()
