"""Choosing a peer's settings by a short trial on the work that it will race on."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from bench.peers.tiles import TILE_PX
from bench.report import seconds

_FAR_BEHIND = 1.5  # times the best; noise does not explain such a loss
_TURNS, _LONG_S = 4, 6  # a comparison ends after as many of either
PREFIX_TOKENS, STEPS = 256, 48

Call = tuple[Sequence[int], int]  # a prompt, and how many tokens to generate; 0 only reads logits
Rounds = Sequence[Sequence[Call]]
Settings = Mapping[str, Any]


class Peer(Protocol):
    @property
    def version(self) -> str: ...

    @property
    def computed_tokens(self) -> int:
        """That the last answer put through the decoder, generated ones too."""

    def encode(self, tiles: np.ndarray) -> np.ndarray:
        """An embedding for each image token."""

    def answer(self, embeddings: np.ndarray, rounds: Rounds) -> list[list[int]]:
        """From an empty cache, each call's greedy tokens: at least one, and on past the end."""

    def decode_s(self, prefix: Sequence[int], calls: Sequence[Call]) -> float:
        """The time for the calls, once their shared prefix is cached."""

    def close(self) -> None: ...


@dataclass
class Entrant:
    """A runtime, with the changes to its settings that are worth a try."""

    start: Callable[[Settings], Peer]
    settings: Settings  # the best so far
    tower_changes: Sequence[Settings]
    decoder_changes: Sequence[Settings]
    trial_s: dict[str, float] = field(default_factory=dict)

    def fit_to(self, rounds: Rounds, num_tiles: int) -> None:
        """Tower and decoder are tried apart. Their times do not depend on what a tile shows."""
        tile = np.random.default_rng(0).integers(256, size=(1, TILE_PX, TILE_PX, 3), dtype=np.uint8)
        encoded: list[np.ndarray] = []
        self._descend(
            self.tower_changes,
            lambda peer: encoded.append(peer.encode(tile)),
            lambda peer: seconds(peer.encode, tile),
        )
        embeddings = np.tile(encoded[0], (num_tiles, 1))
        self._descend(
            self.decoder_changes, warm_up, lambda peer: seconds(peer.answer, embeddings, rounds)
        )

    def fit_to_decoding(self, branches: int) -> None:
        self._descend(
            self.decoder_changes, warm_up, lambda peer: 1 / decode_rate(peer, branches, STEPS // 2)
        )

    def _descend(
        self,
        changes: Sequence[Settings],
        prepare: Callable[[Peer], object],
        time_s: Callable[[Peer], float],
    ) -> None:
        """Makes one change at a time, and keeps each that saves time.

        A change takes turns with the best so far, since a shared machine's speed drifts.
        """
        names = dict.fromkeys(name for change in changes for name in change)
        peers = [self.start(self.settings)]  # the best so far, and then its challenger
        try:
            prepare(peers[0])
            for change in changes:
                sides = self.settings, {**self.settings, **change}
                peers.append(self.start(sides[1]))
                prepare(peers[1])
                best_s, challenger_s = times_s = _fastest_in_turns(peers, time_s)
                for settings, own_s in zip(sides, times_s, strict=True):
                    self.trial_s[" ".join(f"{name}={settings[name]}" for name in names)] = own_s
                has_won = challenger_s < best_s
                self.settings = sides[has_won]
                peers.pop(not has_won).close()
        finally:
            for peer in peers:
                peer.close()


def _fastest_in_turns(peers: Sequence[Peer], time_s: Callable[[Peer], float]) -> list[float]:
    fastest_s, spent_s = [math.inf] * len(peers), 0.0
    for _ in range(_TURNS):
        times_s = list(map(time_s, peers))
        fastest_s, spent_s = list(map(min, fastest_s, times_s)), spent_s + sum(times_s)
        if spent_s > _LONG_S or max(fastest_s) > _FAR_BEHIND * min(fastest_s):
            break
    return fastest_s


def warm_up(peer: Peer) -> None:
    peer.decode_s([1000] * 16, [([1000] * 17, 2)])


def decode_rate(peer: Peer, branches: int, steps: int = STEPS) -> float:
    """Tokens a second over all the branches, which share a prefix that is not timed."""
    prefix = list(range(1000, 1000 + PREFIX_TOKENS))
    calls = [([*prefix, 100 + branch], steps) for branch in range(branches)]
    return branches * steps / peer.decode_s(prefix, calls)
