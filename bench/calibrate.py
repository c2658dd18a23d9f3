"""Making a 4-bit GPTQ checkpoint of a small model, so that what int4 costs can be measured.

The method is GPTQ (Frantar et al., 2022): a projection's columns are rounded one by one, and each
rounding error is made up for by the columns still to come, weighted by the inputs' covariance.
"""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from magus_engines.weights.gptq import ONE_IN_EACH_NIBBLE

_DAMPING = 0.01  # of the covariance's mean diagonal, which keeps it invertible


def covariances(
    model: nn.Module, prefix: str, samples: Iterable[dict[str, Tensor]]
) -> dict[str, Tensor]:
    """Of the inputs of each projection whose name has the prefix."""
    sums: dict[str, Tensor] = {}
    names: dict[nn.Module, str] = {
        module: name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) and name.startswith(prefix)
    }

    def observe(module: nn.Module, inputs: tuple[Tensor]) -> None:
        x = inputs[0].flatten(0, -2)[1:]  # the first token's huge activations would drown the rest
        sums[names[module]] = sums.get(names[module], 0) + x.T @ x

    hooks = [module.register_forward_pre_hook(observe) for module in names]
    with torch.no_grad():
        for sample in samples:
            model(**sample, logits_to_keep=1)
    for hook in hooks:
        hook.remove()
    return sums


def quantize(weight: Tensor, covariance: Tensor, block: int) -> tuple[Tensor, dict[str, Tensor]]:
    """The rounded weight, and its GPTQ tensors. The identity as covariance gives plain rounding."""
    order = covariance.diag().argsort(
        descending=True, stable=True
    )  # busy inputs while slack remains
    covariance = covariance[order][:, order].double()
    covariance += _DAMPING * covariance.diag().mean() * torch.eye(len(order))
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
    spread = torch.linalg.cholesky(inverse, upper=True).float()

    columns = weight.float().T[order]
    codes, rounded, scales, zeros = torch.empty_like(columns), torch.empty_like(columns), [], []
    for start in range(0, len(order), block):
        stop = start + block
        low, high = columns[start:stop].aminmax(dim=0)
        scale = ((high.clamp_min(0) - low.clamp_max(0)) / 15).clamp_min(1e-6).half().float()
        zero = (-low / scale).round().clamp(0, 15)
        errors = torch.empty(block, len(weight))
        for i in range(start, stop):
            codes[i] = (columns[i] / scale + zero).round().clamp(0, 15)
            rounded[i] = (codes[i] - zero) * scale
            errors[i - start] = (columns[i] - rounded[i]) / spread[i, i]
            columns[i:stop] -= spread[i, i:stop, None] * errors[i - start]
        columns[stop:] -= spread[start:stop, stop:].T @ errors
        scales.append(scale)
        zeros.append(zero)

    place = order.argsort()
    return rounded[place].T, {
        "qweight": _words(codes[place].T).T.contiguous(),
        "qzeros": _words(torch.stack(zeros)) - ONE_IN_EACH_NIBBLE,
        "scales": torch.stack(scales).half(),
        "g_idx": (place // block).int(),
    }


def _words(nibbles: Tensor) -> Tensor:
    return (nibbles.long().unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2).int()


def save_gptq(
    source: Path, target: Path, covariance_of: dict[str, Tensor], block: int
) -> dict[str, Tensor]:
    """Copies a one-file checkpoint with the named projections in 4 bits; returns them, rounded."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors", "onnx"))
    tensors, rounded = load_file(source / "model.safetensors"), {}
    for name, covariance in covariance_of.items():
        rounded[f"{name}.weight"], parts = quantize(
            tensors.pop(f"{name}.weight"), covariance, block
        )
        tensors |= {f"{name}.{part}": tensor for part, tensor in parts.items()}
    save_file(tensors, target / "model.safetensors")

    config = json.loads((source / "config.json").read_text())
    settings = {"quant_method": "gptq", "bits": 4, "group_size": block, "desc_act": True}
    (target / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return rounded
