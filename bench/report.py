"""Writing figures down, with the hardware and versions that they were measured on."""

import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from magus.benchmark.hardware import setup


def seconds(work: Callable[..., object], *args: object, **keywords: object) -> float:
    started_at = time.perf_counter()
    work(*args, **keywords)
    return time.perf_counter() - started_at


def write(path: Path, figures: dict[str, Any], device: torch.device) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    document = figures | {"setup": setup(device)}
    path.write_text(json.dumps(document, indent=2, sort_keys=True) + "\n")
    print(f"{path.stem}: {json.dumps(figures)}", flush=True)
