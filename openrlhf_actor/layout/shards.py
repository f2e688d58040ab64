"""Deals samples out to the ranks of a ring. A sample's work is its positions from `start` to `stop`."""

import numpy as np

from .batch import Indices, offsets

_SPLITS = 512  # ways to divide a rank's tokens between the two ends that are tried


def contiguous(starts: Indices, stops: Indices, ranks: int) -> Indices:
    """Equal slices of the packed stream, as rows of (rank, sample, start, stop). Late slices attend to far more."""
    size, samples = -(-int((stops - starts).sum()) // ranks), np.arange(len(starts))
    return np.concatenate([_pieces(r, samples, starts, stops, r * size, (r + 1) * size) for r in range(ranks)])


def zigzag(starts: Indices, stops: Indices, ranks: int) -> Indices:
    """Even tokens and even attention work, as rows of (rank, sample, start, stop).

    What is left of the samples is lined up by mean cost. Each rank in turn takes cheap tokens from the front
    and dear ones from the back, in the proportion that gives it an even share of the work. One sample is thus cut
    into an early and a late chunk for each rank. In a mixed batch most samples stay whole, which matters because
    a rank reads all of a piece's history however few queries the piece has.
    """
    starts, stops, dealt = starts.copy(), stops.copy(), []
    for rank in range(ranks):
        order = np.flatnonzero(starts < stops)
        order = order[np.argsort((starts + stops)[order], kind="stable")]
        lo, hi = starts[order], stops[order]
        total = int((hi - lo).sum())
        quota = -(-total // (ranks - rank))
        front = quota if quota == total else _balanced_front(lo, hi, quota)
        early, late = (_pieces(rank, order, lo, hi, *span) for span in [(0, front), (total - quota + front, total)])
        starts[early[:, 1]], stops[late[:, 1]] = early[:, 3], late[:, 2]
        dealt += [early, late]
    return np.concatenate(dealt)


def _pieces(rank: int, samples: Indices, starts: Indices, stops: Indices, first: int, last: int) -> Indices:
    """Tokens `first` to `last` of the samples laid end to end."""
    shift = starts - offsets(stops - starts)[:-1]
    lo, hi = np.maximum(starts, first + shift), np.minimum(stops, last + shift)
    return np.stack([np.full_like(samples, rank), samples, lo, hi], 1)[lo < hi]


def _balanced_front(starts: Indices, stops: Indices, quota: int) -> int:
    """How many of `quota` tokens to take from the front, the rest from the back, to get the mean work per token."""
    tokens, work = offsets(stops - starts), offsets(stops**2 - starts**2)

    def work_before(count: Indices) -> Indices:
        at = np.minimum(np.searchsorted(tokens, count, side="right"), len(starts)) - 1
        return work[at] + (starts[at] + count - tokens[at]) ** 2 - starts[at] ** 2

    front = np.arange(_SPLITS + 1) * quota // _SPLITS
    taken = work_before(front) + work[-1] - work_before(tokens[-1] - quota + front)
    return int(front[np.abs(taken - work[-1] * (quota / tokens[-1])).argmin()])
