"""The packed layout, with shared prefixes and a ring's shards.

Runs of tokens are copied as slices: the time goes into touching new memory, and index arrays would double that.
"""

import numpy as np

from . import partition
from .batch import Batch, Indices, offsets, ranges
from .layout import Layout, Segments
from .prefixes import SharedPrefix, find_shared_prefixes


def pack(batch: Batch, *, share: bool | None = False, rank: int = 0, ranks: int = 1, zigzag: bool = True) -> Layout:
    """`share=None` shares prefixes when that pays. Without `zigzag`, ranks take slices of plain order."""
    loans, borrowed = find_shared_prefixes(batch, share), np.zeros_like(batch.lengths)
    borrowed[[loan.sample for loan in loans]] = [loan.copy.stop - loan.copy.start for loan in loans]
    deal = partition.zigzag if zigzag and ranks > 1 else partition.contiguous
    holder, sample, start, stop = deal(borrowed, batch.lengths, ranks).T
    counts = np.bincount(holder, stop - start, ranks).astype(np.int64)
    # On a ring every rank gets a filler at the batch's last position: dynamic RoPE takes its frequencies
    # from the largest position it sees, and the ranks must agree on them.
    capacity = max(1, int(counts.max()) + (ranks > 1))

    first, packed_index = batch.bounds[sample], np.empty_like(batch.tokens)
    first_slot = offsets(stop - start)[:-1] - offsets(counts)[holder] + holder * capacity
    for at, slot, length in np.stack([first + start, first_slot, stop - start], 1).tolist():
        packed_index[at : at + length] = np.arange(slot, slot + length)
    _lend(packed_index, loans)

    first, start, stop = (column[holder == rank] for column in (first, start, stop))
    fillers, longest = np.arange(counts[rank], capacity) + rank * capacity, batch.lengths.max(initial=1)
    tokens = _runs(batch.tokens, first + start, first + stop, np.zeros_like(fillers))
    positions = _runs(np.arange(longest), start, stop, np.full_like(fillers, longest - 1))
    keys = _runs(packed_index, first, first + stop, fillers) if ranks > 1 or loans else None
    queries, seen = (np.append(n, len(fillers)) if len(fillers) else n for n in (stop - start, stop))

    rows, labels, row_capacity, results = _rows(batch, loans, packed_index, capacity, rank, ranks)
    return Layout(
        batch=batch,
        input_ids=tokens[None],
        position_ids=positions[None],
        multiplicity=np.bincount(packed_index, minlength=ranks * capacity).reshape(ranks, 1, capacity)[rank],
        segments=Segments(offsets(queries), offsets(seen), keys),
        packed_index=packed_index,
        rows=rows,
        labels=labels,
        row_capacity=row_capacity,
        results=results,
    )


def _runs(values: Indices, starts: Indices, stops: Indices, tail: Indices) -> Indices:
    return np.concatenate([*(values[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)), tail])


def _lend(by_token: Indices, loans: list[SharedPrefix]) -> None:
    for loan in loans:
        by_token[loan.copy] = by_token[loan.original]


def _rows(
    batch: Batch, loans: list[SharedPrefix], packed_index: Indices, capacity: int, rank: int, ranks: int
) -> tuple[Indices, Indices, int, Indices]:
    """A token is scored once however many samples hold it, by the rank that computes the token before it."""
    wanted = np.zeros(len(packed_index), bool)
    wanted[batch.scored] = True
    for loan in reversed(loans):
        wanted[loan.original] |= wanted[loan.copy]
        wanted[loan.copy] = False
    rows, labels = packed_index[:-1][wanted[1:]], batch.tokens[wanted]
    results, row_capacity = np.arange(len(rows)), max(1, len(rows))
    if ranks > 1:
        holder = (rows // capacity).astype(np.int16 if ranks < 1 << 15 else np.int64)  # for radix sort
        counts, mine = np.bincount(holder, minlength=ranks), holder == rank
        row_capacity = max(1, int(counts.max()))
        results[np.argsort(holder, kind="stable")] = ranges(np.arange(ranks) * row_capacity, counts)
        rows, labels = rows[mine] - rank * capacity, labels[mine]
    if loans:
        by_token = np.empty_like(packed_index)
        by_token[wanted] = results
        _lend(by_token, loans)
        results = by_token[batch.scored]
    if not len(rows):
        rows = labels = np.zeros(1, np.int64)
    return rows, labels, row_capacity, results
