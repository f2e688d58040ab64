"""Cuts a rollout batch into micro-batches under a token budget."""

import heapq
import itertools

import numpy as np
import torch.distributed as dist
from torch import Tensor

from .checks import check_count
from .distributed.errors import together
from .layout import read_batch
from .layout.batch import Indices, offsets
from .layout.prefixes import neighbours

_Row = tuple[int, int, int]  # index, tokens, tokens in common with the row before it in dictionary order


def split_batch(
    sequences: Tensor,
    attention_mask: Tensor | None = None,
    *,
    max_tokens: int,
    shared: bool = False,
    group: "dist.ProcessGroup | None" = None,
) -> list[list[int]]:
    """Returns row indices for each micro-batch. Rows with a common prompt stay together wherever they fit.

    Args:
        sequences: (B, S) token ids.
        attention_mask: (B, S), 0 at padding.
        max_tokens: the most real tokens in one micro-batch.
        shared: count a common prefix once. That is the true cost only with `Actor(share_prefixes=True)`.
        group: the data-parallel group. Its ranks all call this, and all get the same number of micro-batches.
    """
    device = sequences.device if isinstance(sequences, Tensor) else None
    with together(group, "split_batch", device) as exchange:
        budget = check_count("max_tokens", max_tokens, minimum=1)
        rows = _rows(sequences, attention_mask, budget)
        bins = _first_fit(_families(rows, budget, shared), budget, shared)
        exchange.mine = len(bins), len(rows)
    count, fewest_rows = max(count for count, _ in exchange.everyone), min(rows for _, rows in exchange.everyone)
    if count > fewest_rows:
        raise ValueError(
            f"With max_tokens={budget} one rank of group needs {count} micro-batches, "
            f"but another has only {fewest_rows} rows; raise max_tokens, or even out the ranks' rows."
        )
    return [sorted(index for index, _, _ in members) for members in _split_further(bins, count, shared)]


def _rows(sequences: Tensor, attention_mask: Tensor | None, budget: int) -> list[_Row]:
    batch = read_batch(sequences, attention_mask)
    index, lengths = batch.batch_index[batch.bounds[:-1]] // batch.shape[1], batch.lengths
    if lengths.max(initial=0) > budget:
        raise ValueError(
            f"max_tokens={budget} is less than the {lengths.max()} tokens of row {index[lengths.argmax()]}; raise it."
        )
    empty = [(int(row), 0, 0) for row in np.setdiff1d(np.arange(batch.shape[0]), index)]
    return empty + [(int(index[sample]), int(lengths[sample]), common) for sample, common in neighbours(batch)]


def _cost(rows: list[_Row], shared: bool) -> int:
    return sum(tokens for _, tokens, _ in rows) - (sum(common for _, _, common in rows[1:]) if shared else 0)


def _weakest_link(common: Indices) -> int:
    """Where to cut a run of rows: before the one with least in `common`, and among equals nearest the middle."""
    candidates = np.flatnonzero(common[1:] == common[1:].min()) + 1
    return int(candidates[np.abs(2 * candidates - len(common)).argmin()])


def _families(rows: list[_Row], budget: int, shared: bool) -> list[list[_Row]]:
    """The largest branches of the prefix tree that fit. Each one's first row is marked as sharing nothing."""
    _, tokens, common = np.array(rows).T
    spared = common * bool(shared)
    costs, families, todo = offsets(tokens - spared), [], [(0, len(rows))]
    while todo:
        start, stop = todo.pop()
        if costs[stop] - costs[start] + spared[start] > budget:
            cut = start + _weakest_link(common[start:stop])
            todo += [(start, cut), (cut, stop)]
        else:
            families.append([(*rows[start][:2], 0), *rows[start + 1 : stop]])
    return families


def _first_fit(families: list[list[_Row]], budget: int, shared: bool) -> list[list[_Row]]:
    """Puts each family, the costliest first, into the first bin that has room."""
    bins: list[list[_Row]] = [[] for _ in families]
    leaves = 1 << len(families).bit_length()
    room = [budget] * (2 * leaves)  # a binary tree over the bins: each node holds the most room below it
    for family in sorted(families, key=lambda family: -_cost(family, shared)):
        cost, node = _cost(family, shared), 1
        while node < leaves:
            node = 2 * node + (room[2 * node] < cost)
        bins[node - leaves] += family
        room[node] -= cost
        while node := node // 2:
            room[node] = max(room[2 * node], room[2 * node + 1])
    return [members for members in bins if members]


def _split_further(bins: list[list[_Row]], count: int, shared: bool) -> list[list[_Row]]:
    """Halves the fullest bin that has several rows, until there are `count` bins."""
    order = itertools.count()
    heap = sorted((len(rows) == 1, -_cost(rows, shared), next(order), rows) for rows in bins)
    while len(heap) < count:
        rows = heapq.heappop(heap)[-1]
        cut = _weakest_link(np.array([common for _, _, common in rows]))
        for half in rows[:cut], rows[cut:]:
            heapq.heappush(heap, (len(half) == 1, -_cost(half, shared), next(order), half))
    return [rows for *_, rows in sorted(heap, key=lambda entry: entry[2])]
