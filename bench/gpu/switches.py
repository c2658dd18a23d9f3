"""Each switch of [runtime], on and off, on the workload that it bears on. Less is better."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from statistics import mean, median
from typing import Any

import numpy as np
import torch
from PIL import Image

from bench import quoting
from bench.gpu import decode
from bench.gpu.run import Figures, Run
from bench.report import seconds
from magus.benchmark.samples import draw
from magus.benchmark.workloads import QUESTION
from magus_runtime.llm.constraints import Constraint, Mask
from magus_runtime.llm.local import LocalModel
from magus_runtime.llm.messages import Message, Part, Prompt
from magus_runtime.media import Picture

Workload = Callable[[Run, dict[str, Any]], dict[str, float]]  # it is given keys of [runtime]

_CALLS = 32
_STEP_TOKENS = (129, 200, 256, 400, 512, 1000, 2048)
_PHOTO_SIZES = 24
_ANSWER_TOKENS = 16
_RUNS = 5
_photo_seeds = count()


def _decode_step(prefix_tokens: int, top_p: float = 1.0) -> Workload:
    def measure(run: Run, runtime: dict[str, Any]) -> dict[str, float]:
        calls, prefix = (3, 40) if run.tiny else (_CALLS, prefix_tokens)
        with run.service(**runtime) as service:
            generate = decode.branches(service.model(), calls, prefix, top_p)
            return {"step_ms": run.step_ms(generate, 128)}

    return measure


def _prefill_steps(run: Run, runtime: dict[str, Any]) -> dict[str, float]:
    """With no prefix cache, a prompt is one step of exactly its length."""
    with run.service(prefix_cache=False, **runtime) as service:
        model, figures = service.model(), {}
        framing = len(model.encode(_prompt(" the")).tokens) - 1
        for num_tokens in _STEP_TOKENS[:1] if run.tiny else _STEP_TOKENS:
            prompt = _prompt(" the" * (num_tokens - framing))
            _, *times_ms = (_reply_ms(model, prompt, 1) for _ in range(1 + _RUNS))
            figures[f"{len(model.encode(prompt).tokens)}_tokens_ms"] = median(times_ms)
        return figures


def _photos_of_many_sizes(run: Run, runtime: dict[str, Any]) -> dict[str, float]:
    """The time to a new photo's first token: when its size is new too, and when it is not."""
    bounds_px, num_sizes = ((56, 140), 3) if run.tiny else ((224, 1000), _PHOTO_SIZES)
    sizes = np.random.default_rng(0).integers(*bounds_px, (1 + num_sizes, 2)).tolist()
    with run.service(**runtime) as service:
        model = service.model()
        _reply_ms(model, _about_a_photo(model, sizes.pop()), 1)
        return {
            name: mean(_reply_ms(model, _about_a_photo(model, size), 1) for size in sizes)
            for name in ("new_size_ms", "known_size_ms")
        }


def _answer_beside_other_work(run: Run, runtime: dict[str, Any]) -> dict[str, float]:
    size, runs = ([56, 56], 1) if run.tiny else ([640, 480], _RUNS)
    with run.service(**runtime) as service:
        model = service.model()

        def answer_ms() -> float:
            prompts = [_about_a_photo(model, size) for _ in range(runs)]
            return median(_reply_ms(model, prompt, _ANSWER_TOKENS) for prompt in prompts)

        answer_ms()  # compiles and captures
        alone_ms = answer_ms()
        with _busy_default_stream(run):
            return {"alone_ms": alone_ms, "beside_ms": answer_ms()}


class _Dictation(Constraint):
    """Random weights quote nothing of themselves."""

    def __init__(self, model: LocalModel, text: str) -> None:
        self._masks = [model.constraints.mask_of([t]) for t in model.tokenizer.encode_text(text)]

    def mask(self) -> Mask:
        return self._masks[0]

    def advance(self, token: int) -> bool:
        del self._masks[0]
        return not self._masks


def _forced_quotation(run: Run, runtime: dict[str, Any]) -> dict[str, float]:
    page, runs = (quoting.PAGE[:20], 1) if run.tiny else (quoting.PAGE, _RUNS)
    with run.service(**runtime) as service:
        model = service.model()
        replies = [
            quoting.decode_s(model, _prompt(f"{number} {page}"), _Dictation(model, f" {page}"))
            for number in range(1 + runs)
        ]
        return {"token_ms": median(1000 * s / (len(tokens) - 1) for s, tokens in replies[1:])}


def _gptq_load(run: Run, runtime: dict[str, Any]) -> dict[str, float]:
    if runtime["repack_on_device"]:  # which comes first, and would pay for Triton's compiling
        with run.service("gptq", **runtime) as service:
            service.model()
    with run.service("gptq", **runtime) as service:
        return {"load_s": run.load_s(service)}


WORKLOADS: dict[str, Workload] = {
    "cascade_attention": _decode_step(prefix_tokens=16_384),
    "overlap_scheduling": _decode_step(decode.SHORT_PROMPT_TOKENS),
    "speculative_decoding": _forced_quotation,
    "piecewise_graphs": _prefill_steps,
    "tower_graphs": _photos_of_many_sizes,
    "batched_sampling": _decode_step(decode.SHORT_PROMPT_TOKENS, top_p=0.9),
    "stream_priority": _answer_beside_other_work,
    "repack_on_device": _gptq_load,
}


def measure(switch: str, run: Run) -> Figures:
    yield {"on": (on := WORKLOADS[switch](run, {switch: True}))}
    yield {"off": (off := WORKLOADS[switch](run, {switch: False}))}
    yield {"off_over_on": {name: off[name] / on[name] for name in on}}


def _prompt(*parts: Part) -> Prompt:
    return Prompt([Message("user", parts)])


def _about_a_photo(model: LocalModel, size: list[int]) -> Prompt:
    """Of one that no cache has seen."""
    pixels = np.array(draw().resize((size[0], size[1])))
    pixels[:8] = np.random.default_rng(next(_photo_seeds)).integers(256, size=pixels[:8].shape)
    return _prompt(model.prepare(Picture(Image.fromarray(pixels))), QUESTION)


def _reply_ms(model: LocalModel, prompt: Prompt, num_tokens: int) -> float:
    reply = model.session().generate(prompt, num_tokens, ignore_eos=True)
    return 1000 * seconds(asyncio.run, reply)


@contextmanager
def _busy_default_stream(run: Run) -> Iterator[None]:
    """As a denoiser keeps it: products of about 0.2 ms on an H100, some 20 ms of them queued."""
    side = 64 if run.tiny else 4096
    matrix = torch.randn(side, side, device=run.device).bfloat16()
    is_over = threading.Event()

    def multiply() -> None:
        while not is_over.is_set():
            for _ in range(100):
                product = matrix @ matrix
            product[0, 0].item()

    with ThreadPoolExecutor(1) as thread:
        work = thread.submit(multiply)
        try:
            yield
        finally:
            is_over.set()
        work.result()
