"""Growth-Aware Search: the C++ scheduler decides, and this runs its rounds concurrently."""

import asyncio
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from magus.profile import SearchSettings
from magus_engines.storage.cache import digest_of
from magus_runtime._core import BeamScheduler, Expansion
from magus_runtime.concurrency import cancel_all, together
from magus_runtime.core.sampling import SamplingParams

C = TypeVar("C")


@dataclass(frozen=True)
class Scored(Generic[C]):
    content: C
    score: float


class PendingNode(NamedTuple, Generic[C]):
    actions: list[int]  # in the order in which they were applied
    parent: C | None


class ScoredNode(NamedTuple, Generic[C]):
    actions: list[int]
    parent: int | None
    score: float
    content: C


class SearchTree(NamedTuple, Generic[C]):
    nodes: list[ScoredNode[C]]  # the scored ones; a parent is an index into this list
    best: ScoredNode[C]
    stop: str


class Agents(Protocol[C]):
    async def grow(self, unscored: list[PendingNode[C]]) -> list[Coroutine[Any, Any, Scored[C]]]:
        """Does what a round's nodes do together, and returns what is left for each."""

    async def rank(self, node: C) -> list[int]:
        """The Selector: every action, best first."""


class StopSearch(Exception):
    """Raised by the agents after the root, to end with the nodes so far. Its text is the stop."""


async def search(
    agents: Agents[C],
    num_actions: int,
    settings: SearchSettings,
    threshold: float,
    expires_at: float | None,
    ordered: bool = False,
    on_scored: Callable[[int, ScoredNode[C]], None] = lambda id_, node: None,
) -> SearchTree[C]:
    """`expires_at` is on the event loop's clock. The root is always finished, even past it."""
    selects = settings.expansion != "all"
    expansion = Expansion.__members__["selector" if selects else "all"]
    scheduler = BeamScheduler(
        num_actions, settings.beam, settings.depth, threshold, expansion, ordered
    )
    unscored: dict[int, PendingNode[C]] = {0: PendingNode([], None)}
    contents: dict[int, C] = {}

    async def open_round() -> list[int]:
        beam = scheduler.beam if selects else []
        ids = scheduler.expand(await together(agents.rank(contents[id_]) for id_ in beam))
        nodes = scheduler.nodes
        for id_ in ids:
            parent = nodes[id_].parent or 0
            used = unscored[parent].actions
            added = set(nodes[id_].actions) - set(used)
            unscored[id_] = PendingNode([*used, *added], contents[parent])
        return ids

    async def run_round(ids: list[int]) -> None:
        work = await agents.grow([unscored[id_] for id_ in ids])
        tasks = dict(zip(ids, map(asyncio.create_task, work), strict=True))
        pending = dict(tasks)
        try:
            while pending:
                await asyncio.wait(pending.values(), return_when=asyncio.FIRST_COMPLETED)
                id_ = min(id_ for id_, task in pending.items() if task.done())
                scored = pending.pop(id_).result()
                contents[id_] = scored.content
                parent = scheduler.nodes[id_].parent
                on_scored(
                    id_, ScoredNode(unscored[id_].actions, parent, scored.score, scored.content)
                )
                for later in scheduler.report(id_, scored.score):
                    pending.pop(later).cancel()
        finally:
            await cancel_all(tasks.values())

    await run_round([0])
    try:
        async with asyncio.timeout_at(expires_at) as deadline:
            while scheduler.stop is None:
                await asyncio.sleep(0)  # a deadline that has passed fires before work is started
                await run_round(await open_round())
        stop = scheduler.stop.name
    except StopSearch as reason:
        stop = str(reason)
    except TimeoutError:
        if not deadline.expired():
            raise
        scheduler.expire()
        assert scheduler.stop is not None
        stop = scheduler.stop.name

    # Unscored nodes are all in the last round, so leaving them out moves no parent's index.
    grown = {
        id_: ScoredNode(unscored[id_].actions, node.parent, node.score, contents[id_])
        for id_, node in enumerate(scheduler.nodes)
        if node.score is not None
    }
    assert scheduler.best is not None
    return SearchTree(list(grown.values()), grown[scheduler.best], stop)


def seed_of(settings: SearchSettings, identity: list[str]) -> int:
    """From what a node is and not from when it ran, so that timing cannot change a sample."""
    return int(digest_of(settings.seed, identity), 16) % 2**63


def sampling_of(settings: SearchSettings, identity: list[str]) -> SamplingParams:
    return SamplingParams(settings.temperature, settings.top_p, seed_of(settings, identity))
