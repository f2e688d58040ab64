"""Partitions samples among the ranks of a ring. A sample's work is its positions from `start` to `stop`."""

import numpy as np

from .batch import Indices, offsets

_SPLITS = 512  # ways to divide a rank's tokens between the two ends that are tried
_KEY_WORK = 768  # listing a key and returning its gradient takes as long as 384 pairs of a query and a key, on an H100


def contiguous(starts: Indices, stops: Indices, ranks: int) -> Indices:
    """Equal slices of the packed stream, as rows of (rank, sample, start, stop). Late slices attend to far more."""
    size, samples = -(-int((stops - starts).sum()) // ranks), np.arange(len(starts))
    return np.concatenate([_pieces(r, samples, starts, stops, r * size, (r + 1) * size) for r in range(ranks)])


def zigzag(starts: Indices, stops: Indices, ranks: int) -> Indices:
    """Even tokens and even attention work, as rows of (rank, sample, start, stop).

    What is left of the samples is lined up by mean cost. Each rank in turn takes cheap tokens from the front
    and costly ones from the back, in the proportion that gives it an even share of the work. One sample is thus cut
    into an early and a late chunk for each rank. In a mixed batch most samples stay whole, which matters because
    a rank reads all of a piece's history however few queries the piece has.
    """
    # Each cut adds a history to read, so the whole work is known only after partitioning. The first try ignores keys.
    work, tries = _work(starts, stops, 0), []
    for key_work in 0, _KEY_WORK, _KEY_WORK:
        pieces = _partition(starts, stops, ranks, work.sum(), key_work)
        work = np.bincount(pieces[:, 0], _work(pieces[:, 2], pieces[:, 3], _KEY_WORK), ranks).astype(np.int64)
        tries.append((work.max(), pieces))
    return min(tries, key=lambda tried: tried[0])[1]


def _work(starts: Indices, stops: Indices, key_work: int) -> Indices:
    """Twice each piece's pairs of a query and a key, and the cost of its keys."""
    return (stops**2 - starts**2 + key_work * stops) * (starts < stops)


def _partition(starts: Indices, stops: Indices, ranks: int, work: int, key_work: int) -> Indices:
    """One try of `zigzag`, which shares out `work` in all."""
    starts, stops, pieces = starts.copy(), stops.copy(), []
    for rank in range(ranks):
        order = np.flatnonzero(starts < stops)
        order = order[np.argsort((starts + stops)[order], kind="stable")]
        lo, hi = starts[order], stops[order]
        total = int((hi - lo).sum())
        quota = -(-total // (ranks - rank))
        front = quota if quota == total else _balanced_front(lo, hi, quota, work / (ranks - rank), key_work)
        early, late = (_pieces(rank, order, lo, hi, *span) for span in [(0, front), (total - quota + front, total)])
        starts[early[:, 1]], stops[late[:, 1]] = early[:, 3], late[:, 2]
        mine = np.concatenate([early, late])[
            ::-1
        ]  # the costliest first, so that short ones fill the kernel's last wave
        work -= _work(mine[:, 2], mine[:, 3], key_work).sum()
        pieces.append(mine)
    return np.concatenate(pieces)


def _pieces(rank: int, samples: Indices, starts: Indices, stops: Indices, first: int, last: int) -> Indices:
    """Tokens `first` to `last` of the samples laid end to end."""
    shift = starts - offsets(stops - starts)[:-1]
    lo, hi = np.maximum(starts, first + shift), np.minimum(stops, last + shift)
    return np.stack([np.full_like(samples, rank), samples, lo, hi], 1)[lo < hi]


def _balanced_front(starts: Indices, stops: Indices, quota: int, share: float, key_work: int) -> int:
    """How many of `quota` tokens to take from the front, the rest from the back, to get `share` of work."""
    tokens, work = offsets(stops - starts), offsets(_work(starts, stops, key_work))

    def cut(count: Indices) -> tuple[Indices, Indices]:
        """The sample and the position that lie `count` tokens from the front."""
        at = np.minimum(np.searchsorted(tokens, count, side="right"), len(starts)) - 1
        return at, starts[at] + count - tokens[at]

    front = np.arange(_SPLITS + 1) * quota // _SPLITS
    (early, end), (late, begin) = cut(front), cut(tokens[-1] - quota + front)
    whole = work[early] + work[-1] - work[late + 1]
    taken = whole + _work(starts[early], end, key_work) + _work(begin, stops[late], key_work)
    return int(front[np.abs(taken - share).argmin()])
