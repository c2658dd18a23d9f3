"""A tower under CUDA graphs. Its inputs are padded with zeros to the nearest captured shape."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from magus_engines.layers.graph_spec import Graph, GraphSpec
from magus_engines.runners.cuda_graphs import GraphPool


class _Bucket(NamedTuple):
    inputs: list[Tensor]
    graph: torch.cuda.CUDAGraph
    output: Tensor

    def holds(self, inputs: Sequence[Tensor]) -> bool:
        return all(
            size <= room
            for x, static in zip(inputs, self.inputs, strict=True)
            for size, room in zip(x.shape, static.shape, strict=True)
        )


class BucketedTower:
    """A batch is split and not padded. Where no bucket is large enough, the plain module runs."""

    @torch.inference_mode()
    def __init__(self, spec: GraphSpec, module: Graph, graphs: GraphPool) -> None:
        self._module, self._graphs, device = module, graphs, spec.weights.placement.device
        example = spec.example()
        batch_axis = next(iter(spec.dynamic_axes.values()))[0]
        self._is_batched = [spec.dynamic_axes[name].get(0) == batch_axis for name in example]

        def shape(name: str, sizes: dict[str, int]) -> list[int]:
            axes = spec.dynamic_axes[name]
            return [sizes[axes[i]] if i in axes else n for i, n in enumerate(example[name].shape)]

        shapes = [[shape(name, sizes) for name in example] for sizes in spec.buckets]
        shapes.sort(key=lambda own: math.prod(own[0]), reverse=True)
        # All buckets keep their inputs in the same memory, and their outputs too.
        memory = [
            torch.zeros(max(map(math.prod, own)), dtype=x.dtype, device=device)
            for x, own in zip(example.values(), zip(*shapes, strict=True), strict=True)
        ]
        outputs: list[Tensor] = []

        def record(inputs: list[Tensor]) -> _Bucket:
            def work(_: Callable[[], None]) -> Tensor:
                (output,) = module(*inputs, **spec.when_padded)
                outputs[:] = outputs or [output.new_empty(output.numel())]
                return _start_of(outputs[0], output.shape).copy_(output)

            (graph,), output = graphs.record(work)
            return _Bucket(inputs, graph, output)

        self._buckets = [record(list(map(_start_of, memory, own))) for own in shapes]
        # The least padding first, and then the largest batch.
        self._buckets.sort(key=lambda b: (b.inputs[0][0].numel(), -len(b.inputs[0])))

    def __call__(self, *inputs: Tensor) -> tuple[Tensor]:
        """(batch, tokens, hidden), where the tokens may end in padding."""
        one = self._part(inputs, 0, 1)
        if (smallest := next((b for b in self._buckets if b.holds(one)), None)) is None:
            return (self._module(*inputs)[0],)
        encoded = smallest.output.new_empty(len(inputs[0]), *smallest.output.shape[1:])
        start = 0
        for bucket in self._buckets:
            if bucket.output.shape[1:] == encoded.shape[1:]:
                while (stop := start + len(bucket.output)) <= len(encoded):
                    encoded[start:stop] = _replay(bucket, self._part(inputs, start, stop))
                    start = stop
        return (encoded,)

    @torch.inference_mode()
    def error(self, spec: GraphSpec) -> float:
        """The greatest relative error of any graph against the module, on the spec's example."""
        device, errors = spec.weights.placement.device, []
        one = self._part([x.to(device) for x in spec.example().values()], 0, 1)
        want = self._module(*one)[0].float()
        for bucket in self._buckets:
            if bucket.holds(one):
                batch = [
                    x.expand(len(bucket.output), *x.shape[1:]) if is_batched else x
                    for x, is_batched in zip(one, self._is_batched, strict=True)
                ]
                bucket.output.fill_(torch.nan)  # or it would hold the last graph's answer
                got = _replay(bucket, batch)[:, : want.shape[1]]
                errors.append((got - want).flatten(1).norm(dim=1) / want.norm())
        return float(torch.cat(errors).max())

    def _part(self, inputs: Sequence[Tensor], start: int, stop: int) -> list[Tensor]:
        pairs = zip(inputs, self._is_batched, strict=True)
        return [x[start:stop] if is_batched else x for x, is_batched in pairs]


def _start_of(memory: Tensor, shape: Sequence[int]) -> Tensor:
    return memory[: math.prod(shape)].view(shape)


def _replay(bucket: _Bucket, inputs: Sequence[Tensor]) -> Tensor:
    for x, static in zip(inputs, bucket.inputs, strict=True):
        if x.shape != static.shape:
            static = static.zero_()[tuple(map(slice, x.shape))]
        static.copy_(x)
    bucket.graph.replay()
    return bucket.output
