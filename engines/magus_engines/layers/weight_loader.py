"""The layers that the graphs share, and `Weights`, which makes them from a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Generic, Self, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from magus_engines.layers import linear
from magus_engines.layers.native import NativeLinear
from magus_engines.placement import Placement
from magus_engines.storage.cache import EngineCache
from magus_engines.weights.checkpoint import CheckpointFiles
from magus_engines.weights.matrices import is_quantized, matrix_shape, read_matrix
from magus_engines.weights.quantized import Matrix, QuantizedWeight, layout_of, padded, unpacked
from magus_kernels import native
from magus_kernels.native import Activation, Norm

C = TypeVar("C", bound=CheckpointFiles)

_HOST = torch.device("cpu")


class RMSNorm(nn.Module):
    def __init__(self, weights: "Weights", eps: float, offset: float = 0.0) -> None:
        super().__init__()
        # In 16 bits, the sum would lose most digits of a small weight.
        weight = weights["weight"].float() + offset if offset else weights["weight"]
        self.weight, self.eps = nn.Buffer(weight), eps

    def forward(self, x: Tensor) -> Tensor:
        normed = F.rms_norm(x.to(self.weight.dtype), self.weight.shape, self.weight, self.eps)
        return normed.to(x.dtype)


def unweighted_norm(x: Tensor, eps: float) -> Tensor:
    # ONNX's operator cannot do without a weight.
    return F.rms_norm(x, x.shape[-1:], x.new_ones(x.shape[-1]), eps)


class LayerNorm(nn.Module):
    def __init__(self, weights: "Weights", eps: float) -> None:
        super().__init__()
        self.weight, self.eps = nn.Buffer(weights["weight"]), eps
        self.bias = nn.Buffer(weights["bias"])

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


@dataclass(frozen=True)
class Weights(Generic[C]):
    """The part of a checkpoint under a prefix, delivered on a device and in a precision.

    A quantised projection has a `weight` too, which is unpacked when it is asked for by that name.
    """

    checkpoint: C
    placement: Placement
    prefix: str = ""
    allows_coarse_int8: bool = False
    repack_on_device: bool = True  # of quantised weights; else on the host
    # The native backend's products, by their first weight's name. Missing ones are added.
    packed: dict[str, tuple[Tensor, ...]] = field(default_factory=dict, compare=False)
    # Inputs of each product, by the same names. Torch's products add theirs; packing takes them.
    samples: dict[str, list[Tensor]] | None = field(default=None, compare=False)

    def digest(self, cache: EngineCache) -> str:
        return self.checkpoint.digest(cache)

    def under(self, prefix: str) -> Self:
        return replace(self, prefix=self.prefix + prefix)

    def __contains__(self, name: object) -> bool:
        name = f"{self.prefix}{name}"
        return self.checkpoint.has_tensor(name) or self._is_quantized(name)

    def __getitem__(self, name: str) -> Tensor:
        return self.stored(name).to(self.placement.device, self.placement.dtype)

    def stored(self, name: str) -> Tensor:
        """On the host. Unless it has to be unpacked, it is memory-mapped, in the file's dtype."""
        module, _, part = (self.prefix + name).rpartition(".")
        if part == "weight":
            return unpacked(read_matrix(self.checkpoint, module, _HOST))
        return self.checkpoint.tensor(self.prefix + name)

    def shape(self, name: str) -> tuple[int, ...]:
        if self._is_quantized(name := self.prefix + name):
            return matrix_shape(self.checkpoint, name.removesuffix(".weight"))
        return self.checkpoint.shape(name)

    def _is_quantized(self, name: str) -> bool:
        module, _, part = name.rpartition(".")
        return part == "weight" and is_quantized(self.checkpoint, module)

    @property
    def workbench(self) -> torch.device:
        """Where quantised weights are repacked."""
        return self.placement.device if self.repack_on_device else _HOST

    @property
    def rounds_to_int8(self) -> bool:
        """The matrices that are not kept in a quantised form of their own."""
        if self.placement.precision not in ("int8", "int4"):
            return False
        own = self.checkpoint.quantization
        return not (own and own.is_kept(self.placement)) or own.rounds_the_rest

    def kept_or_unpacked(self, matrix: Matrix) -> Matrix:
        own = None if isinstance(matrix, Tensor) else self.checkpoint.quantization
        return matrix if own and own.is_kept(self.placement) else unpacked(matrix)

    def joined(self, matrices: Sequence[Matrix]) -> Matrix:
        """Of one layout, along their outputs, and in the placement's precision."""
        if quantized := [matrix for matrix in matrices if isinstance(matrix, QuantizedWeight)]:
            return QuantizedWeight.cat(quantized)
        plain, device = list(map(unpacked, matrices)), self.placement.device
        if self.rounds_to_int8:
            return linear.round_to_int8(plain, device)
        # Not `cat`, under which the device would hold a head of gigabytes twice.
        rows, inputs = list(map(len, plain)), plain[0].shape[1]
        whole = torch.empty(sum(rows), inputs, dtype=self.placement.dtype, device=device)
        for part, matrix in zip(whole.split(rows), plain, strict=True):
            part.copy_(matrix)
        return whole

    def linear(self, *names: str, more_inputs: int = 0, more_outputs: int = 0) -> nn.Module:
        """The named projections of one input, fused into one product where their formats agree.

        Each may be padded with zeros, unless it is for the native backend.
        """
        if self.placement.backend == "native":
            return self.native_linear(names)
        matrices = {}
        for name in names:
            matrix = read_matrix(self.checkpoint, self.prefix + name, self.workbench)
            matrices[name] = padded(self.kept_or_unpacked(matrix), more_inputs, more_outputs)
        products = []
        for _, (*run,) in groupby(names, lambda name: layout_of(matrices[name])):
            bias = None
            if f"{run[0]}.bias" in self:
                bias = torch.cat([F.pad(self[f"{name}.bias"], (0, more_outputs)) for name in run])
            products.append(self._product([matrices[name] for name in run], bias))
        product = products[0] if len(products) == 1 else linear.JoinedLinear(products)
        if self.samples is not None:
            seen = self.samples[self.prefix + names[0]] = []
            product.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone()))
        return product

    def _product(self, matrices: Sequence[Matrix], bias: Tensor | None) -> nn.Module:
        device = self.placement.device
        if isinstance(matrices[0], Tensor) and self.rounds_to_int8:  # in layers that also export
            plain = list(map(unpacked, matrices))
            if self.placement.mixes_int8:
                product = linear.CoarseInt8Linear if self.allows_coarse_int8 else linear.Int8Linear
                return linear.MixedInt8Linear(plain, bias, device, product)
            return linear.Int8Linear(plain, bias, device)
        if isinstance(weight := self.joined(matrices), Tensor):
            return linear.Linear(weight, bias)
        return linear.QuantizedLinear(weight, bias, device)

    def native_linear(
        self,
        names: Sequence[str],
        norm: tuple[Norm, str, float] = (Norm.NONE, "", 0.0),  # its kind, name and epsilon
        then: Activation = native.IDENTITY,
        norm_offset: float = 0.0,
    ) -> NativeLinear:
        """As `linear`, in W8A8, with the norm's weights folded in."""
        kind, norm_name, eps = norm
        rows, widths = zip(*(self.shape(f"{name}.weight") for name in names), strict=True)
        if (key := self.prefix + names[0]) not in self.packed:
            matrices = [self.stored(f"{name}.weight") for name in names]
            matrix = torch.cat(matrices) if len(names) > 1 else matrices[0]  # a head is not copied
            bias, gains = torch.zeros(len(matrix)), torch.ones(widths[0])
            if f"{names[0]}.bias" in self:
                bias = torch.cat([self[f"{name}.bias"] for name in names])
            if kind != Norm.NONE:
                gains = self[f"{norm_name}.weight"] + norm_offset
            if kind == Norm.LAYER:
                bias = bias + matrix.float() @ self[f"{norm_name}.bias"]
            samples = torch.cat(self.samples.pop(key)) if self.samples else None
            self.packed[key] = tuple(native.pack(matrix, bias, gains, then.is_gated, samples))
        arrays = [tensor.numpy() for tensor in self.packed[key]]
        kernel = native.kernels().Linear(*arrays, widths[0], kind, eps, then)
        return NativeLinear(kernel, widths[0], sum(rows) // (1 + then.is_gated))
