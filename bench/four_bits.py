"""What 4-bit weights cost in KL from fp32, calibrated and plainly rounded."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench import calibrate, fidelity
from bench.reference import Reference
from magus.profile import Profile
from magus.service import Service
from magus_engines.models.registry import Checkpoint

_BLOCK = 32
_PROMPTS = ("Write a long caption.", "List what you see.", "Tell a story about this picture.")
_SAMPLED_TOKENS = 96


def _samples(peer: Reference, photos: Sequence[Path]) -> Iterator[dict[str, Tensor]]:
    """Photos with the model's own words about them."""
    torch.manual_seed(0)
    for i, photo in enumerate(photos):
        inputs = peer.inputs(_PROMPTS[i % len(_PROMPTS)], [photo])
        lengths = {"min_new_tokens": _SAMPLED_TOKENS, "max_new_tokens": _SAMPLED_TOKENS}
        tokens = peer.model.generate(**inputs, **lengths, do_sample=True, use_cache=True)
        yield inputs | {"input_ids": tokens}


def measure(
    profile: Profile, calibration: Sequence[Path], photos: Sequence[Path], scratch: Path
) -> dict[str, Any]:
    checkpoint, peer = Checkpoint.open(profile.model.name), Reference(profile.model.name)
    samples = list(_samples(peer, calibration))
    measured = calibrate.covariances(peer.model, checkpoint.config.decoder.weight_prefix, samples)
    identity = {name: torch.eye(len(covariance)) for name, covariance in measured.items()}

    report: dict[str, Any] = {
        "block": _BLOCK,
        "calibration_tokens": sum(sample["input_ids"].numel() for sample in samples),
    }
    for method, covariance_of in (("calibrated", measured), ("plain_rounding", identity)):
        calibrate.save_gptq(checkpoint.folder, scratch / method, covariance_of, _BLOCK)
        model = profile.model.replaced({"name": str(scratch / method), "precision": "int4"})
        with closing(Service(profile.model_copy(update={"model": model}))) as service:
            report[method] = fidelity.divergence(service.model(), peer, photos)
            report["int4_runs_on"] = str(service.placement)
    return report
