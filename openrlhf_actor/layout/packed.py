"""The packed layout, with shared prefixes and a ring's shards.

Runs of tokens are copied as slices: the time goes into touching new memory, and index arrays would double that.
"""

import numpy as np

from . import partition
from .batch import Batch, Indices, offsets, ranges
from .layout import Layout, Segments, Tree
from .prefixes import SharedPrefix, find_shared_prefixes


def pack(batch: Batch, *, share: bool | None = False, rank: int = 0, ranks: int = 1, zigzag: bool = True) -> Layout:
    """Lays the batch's real tokens out as one row, and returns the share of `rank` among `ranks`.

    `share=None` shares prefixes when that pays. Without `zigzag`, ranks take slices of plain order.

    With `share=True`, the samples [5, 6, 7], [5, 6, 8, 9] and [4, 3] become four segments:

        input_ids      5  6 | 7       | 8  9       | 4  3
        position_ids   0  1 | 2       | 2  3       | 0  1
        multiplicity   2  2 | 1       | 1  1       | 1  1
        kv_indices     0  1 | 0  1  2 | 0  1  3  4 | 5  6
        parents       -1    | 0       | 0          | -1

    `packed_index` is [0, 1, 2,  0, 1, 3, 4,  5, 6]. The outputs at `rows` [0, 1, 1, 3, 5] score the `labels`
    [6, 7, 8, 9, 3], and `results` [0, 1,  0, 2, 3,  4] hands those back: the 6 is scored once, for two samples.
    """
    prefixes, inherited = find_shared_prefixes(batch, share), np.zeros_like(batch.lengths)
    inherited[[prefix.sample for prefix in prefixes]] = [prefix.copy.stop - prefix.copy.start for prefix in prefixes]
    split = partition.zigzag if zigzag and ranks > 1 else partition.contiguous
    owner, sample, start, stop = split(inherited, batch.lengths, ranks).T  # of each piece of a sample
    counts = np.bincount(owner, stop - start, ranks).astype(np.int64)
    # On a ring every rank gets a filler at the batch's last position: dynamic RoPE takes its frequencies
    # from the largest position it sees, and the ranks must agree on them.
    capacity = max(1, int(counts.max()) + (ranks > 1))

    first, packed_index = batch.bounds[sample], np.empty_like(batch.tokens)
    heads = offsets(stop - start)[:-1] - offsets(counts)[owner] + owner * capacity  # each piece's first packed index
    for at, head, length in np.stack([first + start, heads, stop - start], 1).tolist():
        packed_index[at : at + length] = np.arange(head, head + length)
    _fill_copies(packed_index, prefixes)

    # A segment ends where another forks from it. Kernels multiply masked values by 0, so otherwise
    # a NaN later in one sample would reach the prefix, and through it the other samples.
    if prefixes:
        forks = packed_index[[prefix.copy.stop - 1 for prefix in prefixes]] + 1
        heads, first, start, stop = _cut(forks, heads, first, start, stop)
    parents = np.where(start > 0, np.searchsorted(heads, packed_index[first + start - 1], "right") - 1, -1)
    tree = Tree(heads, heads + stop - start, parents, packed_index[batch.bounds[1:] - 1])

    mine = heads // capacity == rank
    first, start, stop = first[mine], start[mine], stop[mine]
    fillers, longest = np.arange(counts[rank], capacity) + rank * capacity, batch.lengths.max(initial=1)
    tokens = _runs(batch.tokens, first + start, first + stop, np.full_like(fillers, batch.filler_id))
    positions = _runs(np.arange(longest), start, stop, np.full_like(fillers, longest - 1))
    kv_indices = _runs(packed_index, first, first + stop, fillers) if ranks > 1 or prefixes else None
    if len(fillers):  # they are one more segment
        start, stop = np.append(start, 0), np.append(stop, len(fillers))

    rows, labels, row_capacity, results = _rows(batch, prefixes, packed_index, capacity, rank, ranks)
    return Layout(
        batch=batch,
        input_ids=tokens[None],
        position_ids=positions[None],
        multiplicity=np.bincount(packed_index, minlength=ranks * capacity).reshape(ranks, 1, capacity)[rank],
        segments=Segments(offsets(stop - start), offsets(stop), kv_indices, tree),
        packed_index=packed_index,
        rows=rows,
        labels=labels,
        row_capacity=row_capacity,
        results=results,
    )


def _cut(at: Indices, heads: Indices, first: Indices, start: Indices, stop: Indices) -> tuple[Indices, ...]:
    """Cuts the pieces before the packed indices `at`, and returns the same four columns for the parts."""
    ends = heads + stop - start
    # NumPy's own set functions take longer on so few numbers, and the GPU is waiting.
    cuts = np.array(sorted(set(heads.tolist()) | (set(at.tolist()) - set(ends.tolist()))))
    piece = np.searchsorted(heads, cuts, "right") - 1
    lengths = np.minimum(np.append(cuts[1:], ends[-1:]), ends[piece]) - cuts
    start = start[piece] + cuts - heads[piece]
    return cuts, first[piece], start, start + lengths


def _runs(values: Indices, starts: Indices, stops: Indices, tail: Indices) -> Indices:
    """`values[start:stop]` for each pair, end to end, and then `tail`."""
    return np.concatenate([*(values[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)), tail])


def _fill_copies(by_token: Indices, prefixes: list[SharedPrefix]) -> None:
    """Gives each token that is not computed the value of the token that stands for it."""
    for prefix in prefixes:
        by_token[prefix.copy] = by_token[prefix.original]


def _rows(
    batch: Batch, prefixes: list[SharedPrefix], packed_index: Indices, capacity: int, rank: int, ranks: int
) -> tuple[Indices, Indices, int, Indices]:
    """Returns a layout's `rows`, `labels`, `row_capacity` and `results`.

    A token is scored by the rank that computes the token before it.
    """
    tokens, copy_of = _distinct_scored(batch, prefixes, packed_index)
    rows, labels = packed_index[tokens - batch.lag], batch.tokens[tokens]
    results, row_capacity = np.arange(len(rows)), max(1, len(rows))
    if ranks > 1:
        owner = (rows // capacity).astype(np.int16 if ranks < 1 << 15 else np.int64)  # for radix sort
        counts, mine = np.bincount(owner, minlength=ranks), owner == rank
        row_capacity = max(1, int(counts.max()))
        results[np.argsort(owner, kind="stable")] = ranges(np.arange(ranks) * row_capacity, counts)
        rows, labels = rows[mine] - rank * capacity, labels[mine]
    if not len(rows):
        rows = labels = np.zeros(1, np.int64)
    return rows, labels, row_capacity, results[copy_of]


def _distinct_scored(
    batch: Batch, prefixes: list[SharedPrefix], packed_index: Indices
) -> tuple[Indices, Indices | slice]:
    """The tokens to score, and which of them serves each of `batch.scored`. Copies with one head key are one."""
    if not prefixes:
        return batch.scored, slice(None)
    if batch.head_keys is not None:
        pairs = np.stack([packed_index[batch.scored], batch.head_keys], 1)
        _, firsts, copy_of = np.unique(pairs, return_index=True, return_inverse=True, axis=0)
        return batch.scored[firsts], copy_of.reshape(-1)
    wanted = np.zeros(len(packed_index), bool)
    wanted[batch.scored] = True
    for prefix in reversed(prefixes):
        wanted[prefix.original] |= wanted[prefix.copy]
        wanted[prefix.copy] = False
    tokens, by_token = np.flatnonzero(wanted), np.empty_like(packed_index)
    by_token[tokens] = np.arange(len(tokens))
    _fill_copies(by_token, prefixes)
    return tokens, by_token[batch.scored]
