"""The C++ scheduler against sequential statements of the paper's two algorithms."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from magus_runtime._core import BeamScheduler, Expansion


def sequential(expansion, ordered, num_actions, width, depth, threshold, score_of, ranking_of):
    """Returns the nodes, each as (actions, parent), and why the search stopped."""
    nodes, beam = [((), None)], [0]
    identity = tuple if ordered else frozenset

    def accepted():
        return threshold < 1 and score_of(nodes[-1][0]) >= threshold

    def offers(i, order=range(num_actions)):
        used, visited = nodes[i][0], {identity(actions) for actions, _ in nodes}
        return [a for a in order if a not in used and identity((*used, a)) not in visited]

    if accepted():
        return nodes, "threshold"
    for _ in range(depth):
        first_new = len(nodes)
        for i in beam:
            chosen = offers(i) if expansion == "all" else offers(i, ranking_of(nodes[i][0]))[:1]
            for action in chosen:
                nodes.append(((*nodes[i][0], action), i))
                if accepted():
                    return nodes, "threshold"
        if not (new := list(range(first_new, len(nodes)))):
            return nodes, "exhausted"
        pool = new if expansion == "all" else [i for i in beam + new if offers(i)]
        beam = sorted(pool, key=lambda i: (-score_of(nodes[i][0]), i))[:width]
    return nodes, "depth"


@settings(max_examples=600)
@given(
    expansion=st.sampled_from(["selector", "all"]),
    ordered=st.booleans(),
    num_actions=st.integers(0, 6),
    width=st.integers(1, 4),
    depth=st.integers(0, 7),
    threshold=st.sampled_from([0, 0.5, 0.9, 0.99, 1]),
    levels=st.sampled_from([2, 10, 1000]),  # few levels make many ties
    seed=st.integers(0, 10**6),
)
def test_any_order_of_reports_gives_the_sequential_search(
    expansion, ordered, num_actions, width, depth, threshold, levels, seed
):
    def score_of(actions):
        return random.Random(f"{seed} {sorted(actions)}").randint(0, levels) / levels

    def ranking_of(actions):
        return random.Random(f"{sorted(actions)} {seed}").sample(range(num_actions), num_actions)

    scheduler = BeamScheduler(
        num_actions, width, depth, threshold, Expansion.__members__[expansion], ordered
    )
    order, pending = random.Random(seed), [0]
    while True:
        nodes = scheduler.nodes
        order.shuffle(pending)
        while pending:
            finished = pending.pop()
            for cancelled in scheduler.report(finished, score_of(nodes[finished].actions)):
                assert cancelled > finished
                pending.remove(cancelled)
        if scheduler.stop is not None:
            break
        pending = scheduler.expand([ranking_of(nodes[i].actions) for i in scheduler.beam])

    want, stop = sequential(
        expansion, ordered, num_actions, width, depth, threshold, score_of, ranking_of
    )
    assert [(n.actions, n.parent) for n in scheduler.nodes] == [(sorted(a), p) for a, p in want]
    assert scheduler.stop.name == stop
    assert scheduler.best == max(range(len(want)), key=lambda i: score_of(want[i][0]))


def first_round(threshold=0.9):
    scheduler = BeamScheduler(3, 3, 3, threshold, Expansion.all)
    scheduler.report(0, 0.1)
    assert scheduler.expand([]) == [1, 2, 3]
    return scheduler


def test_a_winner_waits_for_earlier_nodes_and_late_reports_are_ignored():
    scheduler = first_round()
    assert scheduler.report(2, 0.99) == [3]
    assert scheduler.report(3, 1.0) == []
    assert scheduler.stop is None
    scheduler.report(1, 0.9)
    assert (scheduler.best, scheduler.stop.name) == (1, "threshold")


def test_a_deadline_keeps_the_best_score_so_far():
    scheduler = first_round()
    scheduler.report(3, 0.5)
    scheduler.expire()
    assert (scheduler.best, scheduler.stop.name) == (3, "deadline")


def test_the_last_of_64_actions_is_usable():
    scheduler = BeamScheduler(64, 1, 1, 1, Expansion.selector)
    scheduler.report(0, 0.5)
    scheduler.expand([range(63, -1, -1)])
    assert scheduler.nodes[1].actions == [63]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda s: s.report(1, math.nan), "must lie in"),
        (lambda s: s.report(4, 0.5), "no such node"),
        (lambda s: s.report(0, 0.5), "has a score"),
        (lambda s: s.expand([]), "unscored"),
        (lambda s: BeamScheduler(65, 1, 1, 1, Expansion.all), "64 actions"),
    ],
)
def test_misuse_is_refused(misuse, message):
    with pytest.raises((ValueError, IndexError, RuntimeError), match=message):
        misuse(first_round())
