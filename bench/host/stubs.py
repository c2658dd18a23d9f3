"""A device that does no work, under the product's own host code.

A stub returns at once, so the driver's and Triton's time for a launch is in no figure here. That is
why launches are counted too.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast
from unittest.mock import patch

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from bench import random_omni
from magus_engines.layers.weight_loader import Weights
from magus_engines.models.registry import Checkpoint, parse_config
from magus_engines.placement import Placement
from magus_engines.runners.cuda_graphs import CapturedGraphs, GraphPool

_H100_PROCESSORS = 132

launches = Counter[str]()


class _Outline(Checkpoint):
    def __init__(self, text_changes: dict[str, Any], device: str) -> None:
        text, vision, audio = random_omni._SIZES["7b"]
        text, self._device = text | text_changes, device
        thinker = {"text_config": text, "vision_config": vision, "audio_config": audio}
        self.name, self.folder = "outline", Path()
        self.config = parse_config("", {"model_type": "qwen2_5_omni", "thinker_config": thinker})
        self._shapes = random_omni._shapes(text, vision, audio)

    def has_tensor(self, name: str) -> bool:
        return f"thinker.{name}" in self._shapes

    def shape(self, name: str) -> tuple[int, ...]:
        return self._shapes[f"thinker.{name}"]

    def tensor(self, name: str) -> Tensor:
        return torch.zeros(self.shape(name), dtype=torch.bfloat16, device=self._device)


def weights(device: str, **text_changes: Any) -> Weights:
    """Zeros at the 7B model's shapes, but for those changes to its decoder."""
    return Weights(_Outline(text_changes, device), Placement("torch", torch.device(device), "bf16"))


def graph_pool() -> GraphPool:
    def record(work: Callable[[Callable[[], None]], Any]) -> CapturedGraphs[Any]:
        graph = SimpleNamespace(replay=lambda: launches.update(["graphs"]))
        pieces: list[Any] = [graph]
        return CapturedGraphs(pieces, work(lambda: pieces.append(graph)))

    return cast(GraphPool, SimpleNamespace(record=record))


@contextmanager
def idle_device() -> Iterator[None]:
    """Takes the kernels, products and flash attention out of a decoder on the CPU."""
    token = iter(range(1 << 40))

    def launch(kernel: Any, *arguments: Any, **_: object) -> None:
        launches["kernels"] += 1
        if kernel.__name__ == "merge_chunks_kernel":  # the host reads what this one writes
            arguments[4].numpy()[:], arguments[5].numpy()[:] = 1 + next(token) % 1000, -1

    def multiply(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        launches["kernels"] += 1
        return x.new_empty(len(x), len(weight))

    def flash(queries: Tensor, *_: object, **__: object) -> Tensor:
        launches["kernels"] += 1
        return queries

    def upload(array: Any, device: torch.device) -> Tensor:
        return torch.as_tensor(array).clone()  # as into pinned memory

    stubs: dict[str, object] = {
        "magus_kernels.dispatch.TRITON_DEVICE_TYPES": {"cpu"},
        "magus_kernels.attention_plan._INTERPRETER_PROCESSORS": _H100_PROCESSORS,
        "torch.nn.functional.linear": multiply,
        "torch.nn.functional.scaled_dot_product_attention": flash,
        "magus_engines.runners.base.to_device": upload,
        "magus_runtime.core.executor.to_device": upload,
    }
    with ExitStack() as stack:
        stack.enter_context(patch.object(triton.JITFunction, "run", launch))
        for name, stub in stubs.items():
            stack.enter_context(patch(name, stub))
        yield


class _Counting(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        name = op.overloadpacket.__name__
        is_view = op.is_view and all(_shares_memory(x, args[0]) for x in _as_list(result))
        launches["kernels"] += not (is_view or "empty" in name or name.endswith("_view"))
        return result


def _as_list(result: Any) -> list[Tensor]:
    return list(result) if isinstance(result, list | tuple) else [result]


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def count_launches(work: Callable[[], object]) -> dict[str, int]:
    """Graphs replayed, and kernels or copies outside them. An operator of torch's counts as one."""
    launches.clear()
    # torch cannot make that bias under a dispatch mode.
    with patch("magus_kernels.attention_prefill.causal_lower_right"), _Counting():
        work()
    return {kind: launches[kind] for kind in ("graphs", "kernels")}
