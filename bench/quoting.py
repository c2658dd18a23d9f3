"""Speculative decoding by prompt lookup, on and off, on replies that quote and that do not."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

from bench.forced import user_prompt
from magus.profile import Profile
from magus.service import Service
from magus_runtime.llm.calls import TokenCallback
from magus_runtime.llm.constraints import Constraint
from magus_runtime.llm.local import LocalModel
from magus_runtime.llm.messages import Message, Prompt

PAGE = (
    "The tenant pays the rent on the third working day of each month, by transfer to the account "
    "that the landlord has named. Water and heating are billed once a year, in March, from the "
    "meters in the cellar. Small repairs, up to ninety euros each, fall to the tenant. Either side "
    "may end the lease with three months of notice in writing. The deposit is returned within six "
    "weeks after the keys, less the cost of any damage beyond ordinary wear. Bicycles belong in "
    "the shed, and nothing may be left on the stairs."
)
_TRANSCRIPT = (
    "Good morning, everyone. Today we look at why bread rises. Yeast eats the sugar in the flour "
    "and gives off a gas, and the gluten traps that gas in thousands of tiny pockets. If the "
    "kitchen is cold, the dough needs much longer, but it also tastes better. So mix it in the "
    "evening, leave it in the fridge overnight, and bake it before breakfast. Next week we will "
    "try the same recipe with rye, which behaves quite differently."
)
_RUNS = 5
_REPLY_TOKENS = 96


def decode_s(
    model: LocalModel, prompt: Prompt, constraint: Constraint, max_tokens: int = _REPLY_TOKENS
) -> tuple[float, list[int]]:
    """From the first token to the last, and the tokens."""
    times_s: list[float] = []

    def note(*_: object) -> bool:
        times_s.append(time.perf_counter())
        return False

    async def reply() -> list[int]:
        start = await (session := model.session()).start(prompt, max_tokens)
        return (await session.write(start, constraint, on_token=TokenCallback(note))).tokens

    tokens = asyncio.run(reply())
    return times_s[-1] - times_s[0], tokens


def repeat(text: str) -> Prompt:
    """The reply is begun, or a small model would comment on the text."""
    request = Message("user", [f"{text}\n\nRepeat that text word for word."])
    return Prompt([request], reply_start=" ".join(text.split()[:6]))


def measure(service: Service, profile: Profile, photos: Sequence[Path]) -> dict[str, Any]:
    runtime = profile.runtime.replaced({"speculative_decoding": False})
    with closing(Service(profile.model_copy(update={"runtime": runtime}))) as plain:
        on, off = service.model(), plain.model()
        prompts = {"page": repeat(PAGE), "transcript": repeat(_TRANSCRIPT)}
        for number, photo in enumerate(photos):
            prompts[f"description_{number}"] = user_prompt(on, "Describe this in detail.", [photo])
        return {name: _compare(on, off, prompt) for name, prompt in prompts.items()}


def _compare(on: LocalModel, off: LocalModel, prompt: Prompt) -> dict[str, Any]:
    runs = [[decode_s(model, prompt, Constraint()) for model in (on, off)] for _ in range(_RUNS)]
    on_s, off_s = (median(run[side][0] for run in runs) for side in (0, 1))
    replies = {tuple(tokens) for run in runs for _, tokens in run}
    return {
        "tokens": len(runs[0][0][1]),
        "has_same_tokens": len(replies) == 1,
        "on_s": on_s,
        "off_s": off_s,
        "speedup": off_s / on_s,
    }
