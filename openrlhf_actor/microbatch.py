"""Cuts a rollout batch into micro-batches under a token budget."""

import numpy as np
import torch.distributed as dist
from torch import Tensor

from .checks import check_count
from .distributed.errors import together
from .layout import read_batch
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
    while len(bins) < count:
        fullest = max((b for b in bins if len(b) > 1), key=lambda b: _cost(b, shared))
        bins.remove(fullest)
        bins += _halves(fullest)
    return [sorted(index for index, _, _ in members) for members in bins]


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


def _halves(rows: list[_Row]) -> list[list[_Row]]:
    """Cuts where neighbours have least in common, and among equals nearest the middle."""
    at = min(range(1, len(rows)), key=lambda i: (rows[i][2], abs(2 * i - len(rows))))
    return [rows[:at], rows[at:]]


def _families(rows: list[_Row], budget: int, shared: bool) -> list[list[_Row]]:
    """The largest branches of the prefix tree that fit. Each one's first row is marked as sharing nothing."""
    families, todo = [], [rows]
    while todo:
        branch = todo.pop()
        if _cost(branch, shared) > budget:
            todo += _halves(branch)
        else:
            families.append([(*branch[0][:2], 0), *branch[1:]])
    return families


def _first_fit(families: list[list[_Row]], budget: int, shared: bool) -> list[list[_Row]]:
    """Puts each family, the costliest first, into the first bin that has room."""
    bins: list[list[_Row]] = []
    loads: list[int] = []
    for family in sorted(families, key=lambda family: -_cost(family, shared)):
        cost = _cost(family, shared)
        at = next((i for i, load in enumerate(loads) if load + cost <= budget), len(bins))
        if at == len(bins):
            bins.append([])
            loads.append(0)
        bins[at] += family
        loads[at] += cost
    return bins
