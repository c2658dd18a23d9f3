"""Loading a 7B GPTQ checkpoint with `desc_act`, from the page cache. It takes 26 GB of disk."""

import shutil
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from bench import random_gptq, random_omni
from bench.report import seconds
from magus_engines.layers.weight_loader import Weights
from magus_engines.models.registry import Checkpoint
from magus_engines.placement import Placement
from magus_engines.runners.fused.runner import FusedDecoder

_STAGING_BYTES = 2**22
_RUNS = 3


def measure(scratch: Path) -> dict[str, Any]:
    source = random_omni.save(scratch / "omni", "7b")
    folder = random_gptq.save(source, scratch / "gptq", 128, torch.device("cpu"))
    shutil.rmtree(source)
    return time_loads(folder)


def time_loads(folder: Path) -> dict[str, Any]:
    """Onto the meta device. Each byte that is sent is still copied, as a driver would stage it."""
    staging, send = torch.empty(_STAGING_BYTES, dtype=torch.uint8), Tensor.to

    def staged(tensor: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        sent = send(tensor, *arguments, **keywords)
        if tensor.is_cpu and sent.is_meta:
            for part in tensor.reshape(-1).view(torch.uint8).split(_STAGING_BYTES):
                staging[: len(part)] = part
        return sent

    def load(repack_on_device: bool) -> None:
        placement = Placement("torch", torch.device("meta"), "int4", stands_in_for_gpu=True)
        weights = Weights(Checkpoint.open(str(folder)), placement)
        weights = replace(weights, repack_on_device=repack_on_device)
        FusedDecoder(weights, pool_tokens=1)
        for spec in weights.checkpoint.config.towers(weights, 1280):
            spec.module(weights)

    with patch.object(Tensor, "to", staged):
        load(True)  # reads the files, and imports the meta device's operators
        return {
            "checkpoint_gb": sum(path.stat().st_size for path in folder.iterdir()) / 1e9,
            "load_s": median(seconds(load, True) for _ in range(_RUNS)),
            "repacking_on_the_host_s": seconds(load, False),
        }
