"""Carries out a planned step: embeddings in, one pass of the decoder, picked tokens out."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from magus_engines.decoder import DecoderEngine
from magus_engines.errors import MagusError
from magus_engines.step import NO_SLOT, Step
from magus_kernels.confidence import pick_tokens
from magus_runtime.calls import Pick
from magus_runtime.encoder import MediaEncoder
from magus_runtime.grouping import Grouper
from magus_runtime.picking import pack
from magus_runtime.scheduler import AnyCall, Plan

# A call's picked tokens, and their log-probabilities.
Outcome = tuple[list[int], list[float]]


class Executor:
    def __init__(
        self, decoder: DecoderEngine, encoder: MediaEncoder | None, pool_tokens: int
    ) -> None:
        self.decoder, self.encoder = decoder, encoder
        self._grouper = Grouper(pool_tokens)
        self.around_decoder: Callable[[Plan], AbstractContextManager[object]] = nullcontext

    @torch.inference_mode()
    def run(self, plan: Plan, picks: dict[AnyCall, list[Pick]]) -> dict[AnyCall, Outcome]:
        last_rows = np.array([plan.row_of_slot[call.tip] for call in picks], np.int32)
        logit_rows, row_of_call = np.unique(last_rows, return_inverse=True)
        step = self._step(plan, logit_rows)
        with self.around_decoder(plan):
            logits = self.decoder.run(step)
        if not picks:
            return {}

        tokens, log_probabilities = pick_tokens(
            logits, pack(list(picks.values()), row_of_call.tolist(), logits)
        )
        if tokens.is_cpu:
            picked, scores = tokens.tolist(), log_probabilities.tolist()
        else:  # in one transfer; float32 holds every token id exactly
            picked, scores = torch.stack([tokens.float(), log_probabilities]).tolist()
        if any(map(math.isnan, scores)):
            raise MagusError(
                f"the model gave non-finite logits in {self.decoder.placement.precision}; "
                "check its weights, or set the precision to fp32"
            )
        each_token, each_score = map(int, picked), iter(scores)
        return {
            call: (list(islice(each_token, len(own))), list(islice(each_score, len(own))))
            for call, own in picks.items()
        }

    def check_device(self) -> None:
        """Raises after a fault that spoils the device for this process, unlike a lack of memory."""
        if (device := self.decoder.placement.device).type == "cuda":
            torch.cuda.synchronize(device)

    def _step(self, plan: Plan, logit_rows: np.ndarray) -> Step:
        num_tokens = sum(chunk.stop - chunk.start for chunk in plan.chunks)
        positions = np.empty((len(self.decoder.config.rope_sections), num_tokens), np.int32)
        new_slots: list[int] = []
        for call, start, stop, is_stored in plan.chunks:
            row = len(new_slots)
            positions[:, row : row + stop - start] = call.positions[:, start:stop]
            new_slots += call.slots[start:stop].tolist() if is_stored else [NO_SLOT]
        return Step(
            embeddings=self._embeddings(plan),
            positions=positions,
            new_slots=np.array(new_slots, np.int32),
            groups=self._grouper.groups(plan),
            logit_rows=logit_rows,
        )

    def _embeddings(self, plan: Plan) -> Tensor:
        tokens = [call.keys[start:stop, 0] for call, start, stop, _ in plan.chunks]
        embeddings = self.decoder.embed(np.concatenate(tokens, dtype=np.int32))

        # (span, the part of its piece that a chunk covers, the rows that this part fills)
        overlaps = []
        first_row = 0
        for call, start, stop, _ in plan.chunks:
            for span in call.spans:
                low, high = max(start, span.start), min(stop, span.stop)
                if low < high:
                    rows = slice(first_row + low - start, first_row + high - start)
                    origin = span.start - span.offset
                    overlaps.append((span, slice(low - origin, high - origin), rows))
            first_row += stop - start
        if self.encoder:
            self.encoder.fill([span for span, _, _ in overlaps])
        for span, part, rows in overlaps:
            assert span.embeddings is not None
            embeddings[rows] = span.embeddings[part]
        return embeddings
