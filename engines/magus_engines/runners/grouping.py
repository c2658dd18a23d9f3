"""Sorting a step's tokens into groups of siblings, each with the slots it sees and its mask.

The exported and the native decoders attend group by group. A shared prefix is indexed once, and not
once for each chunk.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from magus_engines.layers.step import Group, Indices, Step

# Fetching a slot's keys and values takes about as long as scoring this many queries against them.
_FETCH_COST = 16


def attention_cost(num_queries: int, num_keys: int) -> int:
    """The work of one group, in (query, key) pairs."""
    return (num_queries + _FETCH_COST) * num_keys


class _Member(NamedTuple):
    path: Indices
    first_row: int
    num_rows: int
    num_shared: int = 0  # slots in common with the member before it


class Grouper:
    def __init__(self, pool_tokens: int) -> None:
        # Scratch, by slot. Kept between steps so that no step pays for the size of the pool.
        self._is_fresh = np.zeros(pool_tokens, np.bool_)  # has a row in this step
        self._column = np.empty(pool_tokens, np.int32)  # in the mask being built

    def groups(self, step: Step) -> list[Group]:
        """Each token is in exactly one."""
        members = list(map(_Member, step.paths, accumulate(step.lengths, initial=0), step.lengths))
        fresh = _own_slots(members)
        self._is_fresh[fresh] = True
        try:
            return [self._group(family) for family in self._families(members)]
        finally:
            self._is_fresh[fresh] = False

    def _families(self, members: list[_Member]) -> list[list[_Member]]:
        """Chunks attend together if one needs the other's new tokens, or if that is cheaper."""
        # In this order, a chunk shares no more with any earlier one than with its neighbour.
        members = sorted(members, key=lambda member: member.path.tobytes())
        families = [[members[0]]]
        num_queries, num_keys = members[0].num_rows, len(members[0].path)
        for previous, member in pairwise(members):
            shared = _common_prefix(previous.path, member.path)
            own = member.num_rows, len(member.path)
            joint = num_queries + own[0], num_keys + own[1] - len(shared)
            cost_apart = attention_cost(num_queries, num_keys) + attention_cost(*own)
            if attention_cost(*joint) <= cost_apart or self._is_fresh[shared].any():
                families[-1].append(member._replace(num_shared=len(shared)))
                num_queries, num_keys = joint
            else:
                families.append([member])
                num_queries, num_keys = own
        return families

    def _group(self, family: list[_Member]) -> Group:
        seen = np.concatenate([member.path[member.num_shared :] for member in family])
        cached, fresh = seen[~self._is_fresh.take(seen)], _own_slots(family)
        columns = np.concatenate([cached, fresh], dtype=np.intp)
        self._column[columns] = np.arange(len(columns), dtype=np.int32)

        mask = np.empty((len(fresh), len(columns)), np.bool_)
        is_on_path = np.zeros(len(columns), np.bool_)
        rows: list[int] = []
        previous_path = seen[:0]
        for path, first_row, num_rows, num_shared in family:
            is_on_path[self._column.take(previous_path[num_shared:])] = False
            is_on_path[self._column.take(path[num_shared:])] = True
            previous_path, own = path, slice(len(rows), len(rows) + num_rows)
            mask[own] = is_on_path
            if num_rows > 1:
                mask[own, len(cached) :][:, own] = np.tri(num_rows, dtype=np.bool_)
            rows += range(first_row, first_row + num_rows)
        return Group(np.array(rows, np.int32), cached, mask)


def _own_slots(members: list[_Member]) -> Indices:
    return np.concatenate([member.path[-member.num_rows :] for member in members])


def _common_prefix(a: Indices, b: Indices) -> Indices:
    # Paths in a tree never meet again once they part, so counting equal places is enough.
    length = min(len(a), len(b))
    return a[: np.count_nonzero(a[:length] == b[:length])]
