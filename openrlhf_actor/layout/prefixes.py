"""Finds the tokens that samples have in common."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from .batch import Batch, Indices

# Sharing copies keys in every layer. Below these savings that costs more than it spares.
_LEAST_TOKENS = 128
_LEAST_FRACTION = 0.05


def neighbours(batch: Batch) -> Iterator[tuple[int, int]]:
    """Samples in dictionary order, each with the length of the prefix it shares with the one before.

    No earlier sample shares more than that neighbour does, so this walks the whole prefix tree.
    """
    samples = [batch.tokens[start:stop] for start, stop in pairwise(batch.bounds)]
    previous = batch.tokens[:0]
    for index in sorted(range(len(samples)), key=lambda i: samples[i].tobytes()):
        length = min(len(previous), len(samples[index]))
        differs = np.append(previous[:length] != samples[index][:length], True)
        yield index, int(differs.argmax())
        previous = samples[index]


def find_owners(batch: Batch, share: bool | None) -> tuple[Indices, Indices]:
    """For each token, the one that is computed in its stead; for each sample, how many leading tokens it borrows.

    `share=None` shares when it pays.
    """
    owners, borrowed = np.arange(len(batch.tokens)), np.zeros_like(batch.lengths)
    walk = [] if share is False else list(neighbours(batch))
    if share or sum(common for _, common in walk) >= max(_LEAST_TOKENS, _LEAST_FRACTION * len(owners)):
        for (lender, _), (sample, common) in pairwise(walk):
            source, target = batch.bounds[lender], batch.bounds[sample]
            owners[target : target + common] = owners[source : source + common]
            borrowed[sample] = common
    return owners, borrowed
