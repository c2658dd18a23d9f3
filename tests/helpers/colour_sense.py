"""Stand-ins that know the colours of `tests/videos.py`, where random weights would know nothing."""

import re

import numpy as np
import torch
import torch.nn.functional as F

from magus_runtime.auxiliary.embedding import Embedder
from magus_runtime.llm.calls import Choice, Generation
from magus_runtime.llm.local import ModelSession
from tests.helpers.videos import COLOURS, colour_of


def _vector(colours):
    """Its last axis is for all that has no colour."""
    return F.normalize(torch.tensor([0.1 * (name in colours) for name in COLOURS] + [0.01]), dim=0)


def teach_retrieval(monkeypatch):
    """Gives the list to which each embedded frame's colour is added."""
    embedded = []

    def embed_frames(self, frames):
        embedded.extend(map(colour_of, frames))
        return torch.stack([_vector([colour_of(frame)]) for frame in frames])

    monkeypatch.setattr(Embedder, "embed_frames", embed_frames)
    monkeypatch.setattr(
        Embedder, "embed_texts", lambda _, ts: torch.stack([_vector(t) for t in ts])
    )
    return embedded


class Oracle:
    """Plays every role by reading its prompt. A test bends it through `beliefs` and `replies`."""

    def __init__(self, monkeypatch):
        self.prompts = []  # (text, colours of its frames)
        self.pieces = set()
        self.beliefs = {}  # a phrase of the prompt -> the winning option, or None for no verdict
        self.replies = {}  # a phrase of the prompt -> the reply
        monkeypatch.setattr(ModelSession, "choose", lambda _, *given: self._choose(*given))
        monkeypatch.setattr(
            ModelSession, "generate", lambda _, prompt, *a, **k: self._generate(prompt)
        )

    def _read(self, prompt):
        parts = [part for message in prompt.messages for part in message.parts]
        text = "".join(part for part in parts if isinstance(part, str)) + prompt.reply_start
        pieces = [media.spans[0].piece for media in prompt.media]
        self.pieces.update(piece.digest for piece in pieces)
        self.prompts.append((text, [colour_of(p.data.permute(1, 2, 0).numpy()) for p in pieces]))
        return self.prompts[-1]

    async def _choose(self, prompt, options):
        text, seen = self._read(prompt)
        bent = (winner for phrase, winner in self.beliefs.items() if phrase in text)
        if (winner := next(bent, self._truth(text, seen, options))) is None:
            return Choice([1 / len(options)] * len(options), [0.0] * len(options))
        weights = np.array([99.0 if option == winner else 1 for option in options])
        return Choice(*[(weights / weights.sum()).tolist()] * 2)

    def _truth(self, text, seen, options):
        if text.endswith("->"):
            return "see"  # the router's; the planner is left to its leanings
        if lines := re.findall(r"^([A-Z])\. (.*)$", text, re.MULTILINE):
            heard = text.partition("Choices:")[0]
            fitting = (k for k, v in lines if any(c in v for c in seen) or f" {v}" in heard)
            return next(fitting, lines[-1][0])
        if asked := re.search(r"Is there (.*) in the", text):
            return "yes" if any(colour in asked[1] for colour in seen) else "no"
        said, _, question = text.partition("Does the text answer the question")
        if question:
            return (
                "yes" if any(name in said for name in re.findall(r" [A-Z]\w\w", question)) else "no"
            )
        return options[0]

    async def _generate(self, prompt):
        text, seen = self._read(prompt)
        reply = f" {seen[0]}." if seen else " words."
        if text.endswith("->"):
            named = re.findall("|".join([*COLOURS, "purple"]), text.splitlines()[-1])
            reply = "; ".join(f"the {colour} scene" for colour in named)
        reply = next((given for phrase, given in self.replies.items() if phrase in text), reply)
        return Generation(reply, [0], [0.9], is_complete=True)
