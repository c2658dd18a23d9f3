"""Our logits on forced tokens, taken from the real step loop: prefill, then one token a step."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import cast
from unittest.mock import patch

import torch
from torch import Tensor

from magus_engines.layers.step import Step
from magus_runtime.core.call import Call, EncodedPrompt, RequestUsage
from magus_runtime.core.sampling import Pick
from magus_runtime.llm.local import LocalModel
from magus_runtime.llm.messages import Message, Prompt
from magus_runtime.media import Picture, open_media


def user_prompt(model: LocalModel, text: str, photos: Sequence[Path] = ()) -> Prompt:
    pictures = [model.prepare(cast(Picture, open_media(photo)), len(photos)) for photo in photos]
    return Prompt([Message("user", [*pictures, text])])


class _ForcedCall(Call[bool]):
    def __init__(self, prompt: EncodedPrompt, forced: Sequence[int]) -> None:
        super().__init__(RequestUsage(), prompt, len(prompt.tokens) + len(forced) - 1)
        self.keys[self.length :, 0] = forced[:-1]

    def picks(self) -> list[Pick]:
        return [Pick()]

    def accept(self, tokens: list[int], log_probabilities: list[float]) -> bool | None:
        if self.length == len(self.keys):
            return True
        self.length += 1
        return None


def forced_logits(model: LocalModel, prompt: Prompt, forced: Sequence[int]) -> Tensor:
    """Row i is the distribution from which `forced[i]` would be drawn. The model must be idle."""
    decoder = model.loop.executor.decoder
    run, logits = decoder.run, []

    def run_and_keep(step: Step) -> Tensor:
        logits.append(run(step))
        return logits[-1]

    with patch.object(decoder, "run", run_and_keep):
        asyncio.run(model.loop.run(_ForcedCall(model.encode(prompt), forced)))
    return torch.cat(logits).float()


def mean_kl(reference_logits: Tensor, logits: Tensor) -> float:
    """KL(reference || ours) in nats, averaged over the rows."""
    want, got = reference_logits.double().log_softmax(1), logits.double().log_softmax(1)
    return float((want.exp() * (want - got)).sum(1).mean())
