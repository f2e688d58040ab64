"""The layout without packing: one sample a row, moved to the left."""

import numpy as np

from .batch import Batch, ranges
from .layout import Layout, Segments, Tree


def pad(batch: Batch, min_width: int = 1) -> Layout:
    """Lays the batch out with one sample in each row, and all padding on the right.

    Then any causal model sees each sample as if it were alone. Masks and position ids cannot promise that:
    recurrent layers carry padding in their state, windows count it, and some models ignore position ids.
    """
    lengths = batch.lengths
    shape = max(1, len(lengths)), int(lengths.max(initial=min_width))
    packed_index = ranges(np.arange(len(lengths)) * shape[1], lengths)
    input_ids, multiplicity = np.zeros((2, *shape), np.int64)
    input_ids[: len(lengths)] = batch.tokens[
        batch.bounds[:-1], None
    ]  # as `Batch.filler_id`, from each row's own sample
    input_ids.reshape(-1)[packed_index], multiplicity.reshape(-1)[packed_index] = batch.tokens, 1
    multiplicity[0, 0] = 1  # a batch of padding still needs one key to attend to
    bounds = np.arange(shape[0] + 1) * shape[1]
    rows, labels = packed_index[batch.scored - batch.lag], batch.tokens[batch.scored]
    if not len(rows):
        rows = labels = np.zeros(1, np.int64)
    return Layout(
        batch=batch,
        input_ids=input_ids,
        position_ids=None,
        multiplicity=multiplicity,
        segments=Segments(bounds, bounds, None, Tree(bounds[:-1], bounds[1:], np.full(shape[0], -1), bounds[1:] - 1)),
        packed_index=packed_index,
        rows=rows,
        labels=labels,
        row_capacity=len(rows),
        results=np.arange(len(batch.scored)),
    )
