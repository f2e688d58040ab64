"""The packed layout, with shared prefixes and a ring's shards."""

import numpy as np

from . import shards
from .batch import Batch, Indices, offsets, ranges
from .layout import Layout, Segments
from .prefixes import find_owners


def pack(batch: Batch, *, share: bool | None = False, rank: int = 0, ranks: int = 1, zigzag: bool = True) -> Layout:
    """`share=None` shares prefixes when that pays. Without `zigzag`, ranks take slices of plain order."""
    owners, borrowed = find_owners(batch, share)
    deal = shards.zigzag if zigzag and ranks > 1 else shards.contiguous
    holder, sample, start, stop = deal(borrowed, batch.lengths, ranks).T
    counts = np.bincount(holder, stop - start, ranks).astype(np.int64)
    # On a ring every rank gets a filler at the batch's last position: dynamic RoPE takes its frequencies
    # from the largest position it sees, and the ranks must agree on them.
    capacity = max(1, int(counts.max()) + (ranks > 1))

    slots = np.empty_like(owners)
    slots[ranges(batch.bounds[sample] + start, stop - start)] = ranges(np.arange(ranks) * capacity, counts)
    slots = slots[owners]

    mine = holder == rank
    first, start, stop = batch.bounds[sample[mine]], start[mine], stop[mine]
    fillers = np.arange(counts[rank], capacity) + rank * capacity
    tokens = batch.tokens[ranges(first + start, stop - start)]
    positions = np.pad(ranges(start, stop - start), (0, len(fillers)), constant_values=batch.lengths.max(initial=1) - 1)
    queries, seen = (np.append(n, len(fillers)) if len(fillers) else n for n in (stop - start, stop))
    keys = np.append(slots[ranges(first, stop)], fillers) if ranks > 1 or borrowed.any() else None

    rows, labels, row_capacity, results = _rows(batch, owners, slots, capacity, rank, ranks)
    return Layout(
        batch=batch,
        input_ids=np.pad(tokens, (0, len(fillers)))[None],
        position_ids=positions[None],
        uses=np.bincount(slots, minlength=ranks * capacity).reshape(ranks, 1, capacity)[rank],
        segments=Segments(offsets(queries), offsets(seen), keys),
        slots=slots,
        rows=rows,
        labels=labels,
        row_capacity=row_capacity,
        results=results,
    )


def _rows(
    batch: Batch, owners: Indices, slots: Indices, capacity: int, rank: int, ranks: int
) -> tuple[Indices, Indices, int, Indices]:
    """A token is scored once however many samples hold it, by the rank that computes the token before it."""
    wanted = np.zeros(len(owners), bool)
    wanted[owners[batch.scored]] = True
    targets = np.flatnonzero(wanted)
    holder = (slots[targets - 1] // capacity).astype(np.int16 if ranks < 1 << 15 else np.int64)  # for radix sort
    counts = np.bincount(holder, minlength=ranks)
    row_capacity = max(1, int(counts.max()))
    results = np.empty_like(owners)
    results[targets[np.argsort(holder, kind="stable")]] = ranges(np.arange(ranks) * row_capacity, counts)
    mine = targets[holder == rank]
    rows, labels = slots[mine - 1] - rank * capacity, batch.tokens[mine]
    if not len(rows):
        rows = labels = np.zeros(1, np.int64)
    return rows, labels, row_capacity, results[owners[batch.scored]]
