"""Finds the tokens that samples have in common."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from .batch import Batch

# Sharing copies keys in every layer. Below these savings that costs more than it spares.
_LEAST_TOKENS = 128
_LEAST_FRACTION = 0.05


class SharedPrefix(NamedTuple):
    """A sample's leading tokens, which are not computed, and the same tokens in another sample."""

    sample: int
    copy: slice  # of plain order
    original: slice  # may itself be a copy, of an earlier prefix


def neighbours(batch: Batch) -> Iterator[tuple[int, int]]:
    """Yields the samples in dictionary order of their share keys, each with what it has in common with the one before.

    No earlier sample shares more than that neighbour does, so this walks the whole prefix tree.
    """
    keys = batch.tokens if batch.share_keys is None else batch.share_keys
    samples = [keys[start:stop] for start, stop in pairwise(batch.bounds.tolist())]
    previous = batch.tokens[:0]
    for index in sorted(range(len(samples)), key=lambda i: samples[i].tobytes()):
        length = min(len(previous), len(samples[index]))
        first_difference = (previous[:length] != samples[index][:length]).tobytes().find(True)
        yield index, length if first_difference < 0 else first_difference
        previous = samples[index]


def find_shared_prefixes(batch: Batch, share: bool | None) -> list[SharedPrefix]:
    """Returns the prefixes to leave out, originals first. `share=None` gives none unless sharing pays."""
    walk = [] if share is False else list(neighbours(batch))
    if not share and sum(common for _, common in walk) < max(_LEAST_TOKENS, _LEAST_FRACTION * len(batch.tokens)):
        return []
    first = batch.bounds.tolist()
    return [
        SharedPrefix(
            sample, slice(first[sample], first[sample] + common), slice(first[neighbour], first[neighbour] + common)
        )
        for (neighbour, _), (sample, common) in pairwise(walk)
        if common
    ]
