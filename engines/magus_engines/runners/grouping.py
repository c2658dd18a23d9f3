"""Sorting a step's tokens into groups of siblings, each with the slots it sees and its mask.

The exported and the native decoders attend group by group. A shared prefix is indexed once, and not
once for each chunk.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from magus_engines.layers.config import MaskSpec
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
    def __init__(self, pool_tokens: int, masks: Sequence[MaskSpec] = (MaskSpec(),)) -> None:
        self._masks = masks
        self._is_causal = all(mask == MaskSpec() for mask in masks)
        # Scratch, by slot. Kept between steps so that no step pays for the size of the pool.
        self._is_fresh = np.zeros(pool_tokens, np.bool_)  # has a row in this step
        self._column = np.empty(pool_tokens, np.int32)  # in the mask being built

    def groups(self, step: Step) -> list[Group]:
        """Each token is in exactly one."""
        members = list(map(_Member, step.paths, accumulate(step.lengths, initial=0), step.lengths))
        fresh = _own_slots(members)
        self._is_fresh[fresh] = True
        try:
            return [self._group(family, step) for family in self._families(members)]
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

    def _group(self, family: list[_Member], step: Step) -> Group:
        seen = np.concatenate([member.path[member.num_shared :] for member in family])
        cached, fresh = seen[~self._is_fresh.take(seen)], _own_slots(family)
        columns = np.concatenate([cached, fresh], dtype=np.intp)
        self._column[columns] = np.arange(len(columns), dtype=np.int32)

        mask = np.empty((len(fresh), len(columns)), np.bool_)
        is_on_path = np.zeros(len(columns), np.bool_)
        depths = np.empty(len(columns), np.int32)
        rows: list[int] = []
        previous_path = seen[:0]
        for path, first_row, num_rows, num_shared in family:
            is_on_path[self._column.take(previous_path[num_shared:])] = False
            unshared = self._column.take(path[num_shared:])
            is_on_path[unshared], depths[unshared] = True, np.arange(num_shared, len(path))
            previous_path, own = path, slice(len(rows), len(rows) + num_rows)
            mask[own] = is_on_path
            if num_rows > 1:
                mask[own, len(cached) :][:, own] = np.tri(num_rows, dtype=np.bool_)
            rows += range(first_row, first_row + num_rows)
        group = Group(np.array(rows, np.int32), cached, mask[None], depths)
        if self._is_causal:
            return group
        masks = [_adjusted(group, spec, depths, step.bidirectional) for spec in self._masks]
        return group._replace(masks=np.stack(masks))


def _adjusted(
    causal: Group, spec: MaskSpec, depths: Indices, bidirectional: Sequence[range]
) -> NDArray[np.bool_]:
    mask, num_slots = causal.masks[0].copy(), len(causal.slots)
    for rows in bidirectional if spec.sees_whole_images else ():
        is_inside = (rows.start <= causal.rows) & (causal.rows < rows.stop)
        mask[:, num_slots:][np.ix_(is_inside, is_inside)] = True
    if spec.window:
        mask &= depths > depths[num_slots:, None] - spec.window
    return mask


def _own_slots(members: list[_Member]) -> Indices:
    return np.concatenate([member.path[-member.num_rows :] for member in members])


def _common_prefix(a: Indices, b: Indices) -> Indices:
    # Paths in a tree never meet again once they part, so counting equal places is enough.
    length = min(len(a), len(b))
    return a[: np.count_nonzero(a[:length] == b[:length])]
