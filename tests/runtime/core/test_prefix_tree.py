"""The prefix tree against a dictionary of prefixes, with a pool too small for comfort."""

import itertools

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from magus_runtime._core import KEY_WORDS, ROOT, PrefixTree

CAPACITY = 8


def keys(tokens):
    array = np.zeros((len(tokens), KEY_WORDS), np.int64)
    array[:, 0] = tokens
    return array


class TreeMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.tree = PrefixTree(CAPACITY)
        self.contents = {}  # slot -> the prefix whose KV was last written there
        self.placeholders = itertools.count(-1, -1)
        self.pinned = []  # the paths of live branches
        self.reserved = []  # the oldest first

    @rule(tokens=st.lists(st.integers(0, 1), min_size=1, max_size=6))
    def fork(self, tokens):
        path = self.tree.match(ROOT, keys(tokens)).tolist()
        assert [self.contents[slot] for slot in path] == [tokens[: i + 1] for i in range(len(path))]
        room = CAPACITY - len(self.held() | set(path))
        new = self.tree.fork(path[-1] if path else ROOT, keys(tokens[len(path) :])).tolist()
        assert len(new) == min(room, len(tokens) - len(path))
        assert not set(new) & (self.held() | set(path))
        for slot in new:
            path.append(slot)
            self.contents[slot] = tokens[: len(path)]
        self.reserved += new
        if path:
            self.tree.pin(path[-1])
            self.pinned.append(path)

    @precondition(lambda self: self.pinned)
    @rule(choice=st.integers(0, 100))
    def cancel(self, choice):
        self.tree.unpin(self.pinned.pop(choice % len(self.pinned))[-1])

    @precondition(lambda self: self.pinned and self.tree.num_available)
    @rule(choice=st.integers(0, 100), token=st.integers(0, 1), is_known=st.booleans())
    def decode(self, choice, token, is_known):
        path = self.pinned[choice % len(self.pinned)]
        prefix = [*self.contents[path[-1]], token]
        exists = len(self.tree.match(ROOT, keys(prefix))) == len(prefix)
        key = token if is_known else next(self.placeholders)
        slot, is_new = self.tree.advance(path[-1], keys([5, key]), 1)
        assert is_new == (not (exists and is_known))
        if not is_known:
            self.tree.rename(slot, token)
            prefix[-1] = key if exists else token
        path.append(slot)
        self.contents[slot] = prefix
        self.reserved += [slot] * is_new

    @rule(count=st.integers(0, CAPACITY))
    def commit(self, count):
        self.tree.commit(min(count, len(self.reserved)))
        del self.reserved[:count]

    @rule()
    def roll_back(self):
        for path in [path for path in self.pinned if path[-1] in self.reserved]:
            self.pinned.remove(path)
            self.tree.unpin(path[-1])
        num_free = self.tree.num_free
        self.tree.rollback()
        assert self.tree.num_free == num_free + len(self.reserved)
        while self.reserved:
            del self.contents[self.reserved.pop()]

    @rule(count=st.integers(1, CAPACITY))
    def evict(self, count):
        idle = CAPACITY - self.tree.num_free - len(self.held())
        assert self.tree.evict(count) == min(count, idle)

    def held(self):
        tips = set(self.reserved) | {path[-1] for path in self.pinned}
        return {int(s) for tip in tips for s in self.tree.match(ROOT, keys(self.contents[tip]))}

    @invariant()
    def books_balance_and_pinned_paths_survive(self):
        assert self.tree.violations() == []
        assert self.tree.num_held == len(self.held())
        for path in self.pinned:
            assert self.tree.is_reserved(path[-1]) == (path[-1] in self.reserved)
            assert self.tree.match(ROOT, keys(self.contents[path[-1]])).tolist() == path


TestTreeMachine = TreeMachine.TestCase
TestTreeMachine.settings = settings(max_examples=150, stateful_step_count=40)


def test_the_branch_used_longest_ago_is_evicted_from_its_leaf():
    tree = PrefixTree(4)
    first = tree.fork(ROOT, keys([1, 2]))
    tree.fork(ROOT, keys([3, 4]))
    tree.commit(4)
    tree.pin(first[-1])
    tree.unpin(first[-1])
    tree.evict(1)
    assert [len(tree.match(ROOT, keys(tokens))) for tokens in ([1, 2], [3, 4])] == [2, 1]


@pytest.mark.parametrize("word", range(1, KEY_WORDS))
def test_every_word_of_a_digest_tells_media_apart(word):
    tree, other = PrefixTree(4), keys([7])
    tree.fork(ROOT, keys([7]))
    other[0, word] = 1
    assert len(tree.match(ROOT, other)) == 0


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda tree: tree.unpin(0), "not pinned"),
        (lambda tree: tree.advance(0, keys([1]), 0), "not pinned"),
        (lambda tree: tree.advance(ROOT, keys([1]), 1), "no such key"),
        (lambda tree: tree.rename(ROOT, 1), "no token"),
        (lambda tree: tree.commit(2), "fewer are reserved"),
        (lambda tree: tree.pin(3), "not in the tree"),
        (lambda tree: tree.fork(ROOT, keys([1])), "exists already"),
        (lambda tree: (tree.pin(0), tree.rollback()), "still pinned"),
        (lambda tree: tree.match(ROOT, np.zeros(3, np.int64)), "shape"),
    ],
)
def test_misuse_is_refused_and_harms_nothing(misuse, message):
    tree = PrefixTree(4)
    tree.fork(ROOT, keys([1]))
    with pytest.raises((ValueError, IndexError, RuntimeError), match=message):
        misuse(tree)
    assert tree.violations() == []
