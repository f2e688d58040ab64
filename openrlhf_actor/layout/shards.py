"""Deals samples out to the ranks of a ring. A sample's work is its positions from `start` to `stop`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .batch import Indices

# A rank reads all of a piece's history however few queries the piece has, so pieces are kept about this long.
PIECE_TOKENS = 2048


class Piece(NamedTuple):
    rank: int
    sample: int
    start: int
    stop: int


def contiguous(starts: Indices, stops: Indices, ranks: int) -> list[Piece]:
    """Equal slices of the packed stream. Later slices of a long sample attend to far more keys."""
    size = max(1, -(-int((stops - starts).sum()) // ranks))
    cuts = _cut([(sample, int(n)) for sample, n in enumerate(stops - starts)], [size] * ranks)
    return [Piece(rank, sample, int(starts[sample]) + lo, int(starts[sample]) + hi) for rank, sample, lo, hi in cuts]


def zigzag(starts: Indices, stops: Indices, ranks: int) -> list[Piece]:
    """Even tokens and even attention work.

    A sample is folded in half, first token onto last, so that every stretch of the fold costs the same for its
    length. A long sample is cut into one stretch a rank: an early and a late piece. Short ones are first laid
    end to end with others of like cost, so that most stay whole.
    """
    pieces: list[Piece] = []
    tokens, work = np.zeros(ranks, np.int64), np.zeros(ranks, np.int64)
    cost = starts + stops  # twice the keys that a sample's mean token sees
    for group in _groups(stops - starts, np.argsort(-cost, kind="stable"), ranks * PIECE_TOKENS):
        takers = np.argsort(work, kind="stable")  # the dearest stretch comes first, and goes to the idlest rank
        sizes = np.full(ranks, sum(n for _, n in group) // ranks)
        sizes[np.argsort(tokens[takers], kind="stable")[: sum(n for _, n in group) % ranks]] += 1
        for turn, sample, lo, hi in _cut(group, sizes.tolist()):
            rank, start, stop = int(takers[turn]), int(starts[sample]), int(stops[sample])
            # The fold lists a sample as first, last, second, second to last, ...
            early, late = (start + (lo + 1) // 2, start + (hi + 1) // 2), (stop - hi // 2, stop - lo // 2)
            spans = [(early[0], late[1])] if early[1] == late[0] else [early, late]
            pieces += [Piece(rank, sample, a, b) for a, b in spans if a < b]
            tokens[rank] += hi - lo
            work[rank] += (hi - lo) * cost[sample]
    return sorted(pieces)


def _groups(lengths: Indices, order: Indices, least: int) -> Iterator[list[tuple[int, int]]]:
    """Runs of (sample, length) that hold at least `least` tokens, except the last."""
    group, total = [], 0
    for sample in order.tolist():
        group.append((sample, int(lengths[sample])))
        total += group[-1][1]
        if total >= least:
            yield group
            group, total = [], 0
    yield group


def _cut(lengths: list[tuple[int, int]], sizes: list[int]) -> Iterator[tuple[int, int, int, int]]:
    """Lays (sample, length) pairs end to end and cuts them to `sizes`; yields (part, sample, from, to)."""
    part, room = 0, sizes[0]
    for sample, length in lengths:
        done = 0
        while done < length:
            while not room:
                part += 1
                room = sizes[part]
            take = min(room, length - done)
            yield part, sample, done, done + take
            done, room = done + take, room - take
