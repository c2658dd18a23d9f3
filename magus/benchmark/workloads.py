"""What is asked in each workload, and how many ask at once."""

import random
from typing import NamedTuple

from pydantic import BaseModel

from magus.profile import SearchOptions

QUESTION = "Is there a dog in the image?"
ADVICE_TOKENS = 48
EXPERTS = ["text_logic_vision_expert", "general_vision_expert", "cultural_vision_expert"]
STANDARD_SEARCH = SearchOptions(
    task="answer",
    threshold=1,
    expansion="all",
    beam=3,
    depth=2,
    advice_tokens=ADVICE_TOKENS,
    actions=EXPERTS,
)

_WORDS = """river stone market winter garden engine letter window forest harbour music bridge
doctor island mirror pocket shadow ticket valley yellow basket candle dinner farmer"""


class Workload(NamedTuple):
    text: str  # "{}" stands for random words
    options: SearchOptions | None = None  # None asks the bare model
    media: str | None = None  # its kind
    choices: list[str] | None = None

    @property
    def needs_only_the_main_model(self) -> bool:
        """So that a plain server can run it, and all other time is Python's."""
        return self.options is None or self.options["task"] == "answer"

    def fresh_text(self, num_words: int) -> str:
        """Unseeded, or a second run would find its prompts in a server's cache."""
        return self.text.format(" ".join(random.choices(_WORDS.split(), k=num_words)))


WORKLOADS = {
    "answer": Workload(QUESTION, SearchOptions(task="answer", threshold=0), "image"),
    "search": Workload(QUESTION, STANDARD_SEARCH, "image"),
    "long-video": Workload(
        "What colour is the roof of the house?",
        SearchOptions(task="long-video"),
        "video",
        ["red", "blue", "green", "black"],
    ),
    "generation": Workload(
        "A painting of these things: {}",
        SearchOptions(task="image", threshold=1, expansion="selector", beam=1, depth=1),
    ),
    "decode": Workload("{}"),
}


class Load(NamedTuple):
    requests: int  # in all
    clients: int | None = None  # each asks again as soon as it is answered
    rate_per_s: float | None = None  # or requests arrive evenly, answered or not


class BenchPlan(BaseModel):
    """One workload under each load in turn."""

    workload: str
    loads: list[Load]
    inputs: list[str] = []  # pictures or videos, as fits the workload
    tokens: int = 128  # of a reply in `decode`
    prompt_words: int = 8
