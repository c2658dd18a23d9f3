"""A decode step's time against the size of the KV pool."""

import time
from contextlib import ExitStack
from statistics import median
from typing import Any

import numpy as np

from magus_engines.layers.step import Step
from magus_engines.layers.weight_loader import Weights
from magus_engines.models.registry import Checkpoint
from magus_engines.placement import Placement
from magus_engines.runners.base import DecoderEngine
from magus_engines.runners.loader import EngineLoader, EngineOptions
from magus_engines.storage.cache import EngineCache
from magus_engines.utils.transfer import to_device

_POOL_TOKENS = (2048, 32_768)
_SEEN_TOKENS = 256
_ROUNDS = 200


def _steps(engine: DecoderEngine, pool_tokens: int) -> tuple[Step, Step]:
    """A prefill, scattered over the whole pool, and the decode step that follows it."""
    slots = np.linspace(0, pool_tokens - 1, _SEEN_TOKENS + 1).astype(np.int32)

    def step(start: int, stop: int) -> Step:
        positions = np.arange(start, stop, dtype=np.int32)
        embeddings = engine.embed(to_device(positions + 1, engine.placement.device))
        last_row = positions[-1:] - start
        return Step(
            embeddings, positions[None], [slots[:stop]], [stop - start], slots[start:stop], last_row
        )

    return step(0, _SEEN_TOKENS), step(_SEEN_TOKENS, _SEEN_TOKENS + 1)


def measure(checkpoint: Checkpoint, placement: Placement, cache: EngineCache) -> dict[str, Any]:
    weights = Weights(checkpoint, placement)
    with ExitStack() as resources:
        cases = {}
        for pool_tokens in _POOL_TOKENS:
            loader = EngineLoader(weights, EngineOptions(), cache, resources)
            engine = loader.decoder(pool_tokens, _SEEN_TOKENS)
            prefill, decode = _steps(engine, pool_tokens)
            engine.run(prefill)
            cases[pool_tokens] = engine, decode

        times_ms: dict[int, list[float]] = {pool_tokens: [] for pool_tokens in cases}
        for _ in range(_ROUNDS):
            for pool_tokens, (engine, decode) in cases.items():
                started_at = time.perf_counter()
                engine.run(decode).cpu()
                times_ms[pool_tokens].append(1000 * (time.perf_counter() - started_at))
    small_ms, large_ms = map(median, times_ms.values())
    return {
        "seen_tokens": _SEEN_TOKENS,
        "step_ms_by_pool_tokens": dict(zip(_POOL_TOKENS, (small_ms, large_ms), strict=True)),
        "ratio": large_ms / small_ms,
    }
