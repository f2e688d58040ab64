"""A layout: which tokens a rank computes, which keys each sees, and which rows it scores."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .batch import Batch, Indices, offsets, ranges


class Tree(NamedTuple):
    """The segments of all ranks, without those of fillers. A segment continues from the last token of its parent."""

    starts: Indices  # packed indices
    stops: Indices
    parents: Indices  # -1 for a segment that starts a sample
    last_tokens: Indices  # the packed index of each sample's last token, which ends a segment


@dataclass(frozen=True)
class Segments:
    """Runs of this rank's tokens, each attending causally to a list of keys that ends with the run itself."""

    cu_seqlens_q: Indices  # (segments + 1,)
    cu_seqlens_k: Indices  # (segments + 1,) offsets into kv_indices
    kv_indices: Indices | None  # packed indices; None when each segment's keys are just its own tokens
    tree: Tree

    @property
    def fork_positions(self) -> Indices:
        """(segments,) the position of each segment's first token in its sample."""
        return np.diff(self.cu_seqlens_k) - np.diff(self.cu_seqlens_q)

    @property
    def positions(self) -> Indices:
        """(N,) the position of each token in its sample."""
        return ranges(self.fork_positions, np.diff(self.cu_seqlens_q))

    def in_rows(self) -> tuple[Indices, Indices]:
        """Whole histories, one in a row, that between them hold all of this rank's tokens.

        Returns their packed indices (rows, longest), in which a row's first token pads it, and where each of the N
        tokens is among those.
        """
        keys = np.arange(self.cu_seqlens_k[-1]) if self.kv_indices is None else self.kv_indices
        is_leaf = np.bincount(keys)[keys[self.cu_seqlens_k[1:] - 1]] == 1
        starts, lengths = self.cu_seqlens_k[:-1][is_leaf, None], np.diff(self.cu_seqlens_k)[is_leaf, None]
        columns = np.arange(lengths.max())
        rows = keys[starts + columns * (columns < lengths)]
        held, places = np.unique(rows, return_index=True)
        own = keys[ranges(self.cu_seqlens_k[:-1] + self.fork_positions, np.diff(self.cu_seqlens_q))]
        return rows, places[np.searchsorted(held, own)]

    def in_chunks(self, size: int) -> "Segments":
        """The segments of attention in which a token sees only its own chunk of `size` positions. `tree` stays."""
        positions = self.positions
        cu_seqlens_q = np.union1d(self.cu_seqlens_q, np.flatnonzero(positions % size == 0))
        if self.kv_indices is None:
            return Segments(cu_seqlens_q, cu_seqlens_q, None, self.tree)
        first = cu_seqlens_q[:-1]
        segment, earlier = np.searchsorted(self.cu_seqlens_q, first, "right") - 1, positions[first] % size
        lengths = earlier + np.diff(cu_seqlens_q)
        keys = ranges(self.cu_seqlens_k[segment] + positions[first] - earlier, lengths)
        return Segments(cu_seqlens_q, offsets(lengths), self.kv_indices[keys], self.tree)


@dataclass(frozen=True)
class Layout:
    """One rank's share of a batch.

    Every rank feeds the model the same number N of tokens; a packed index is `rank * N + position`.
    Tokens that belong to no sample are fillers. There is always at least one token and one row,
    so that every rank runs every module and every collective.
    """

    batch: Batch
    input_ids: Indices  # (1, N) when packed, else (samples, longest)
    position_ids: Indices | None  # None: the model counts from 0 in each row
    multiplicity: Indices  # like input_ids: how many of the batch's tokens each stands for; 0 for a filler
    segments: Segments
    packed_index: Indices  # (T,) where each token of the batch is computed
    rows: Indices  # (M,) flat positions whose output this rank scores
    labels: Indices  # (M,)
    row_capacity: int  # the largest M of any rank
    results: Indices  # for each of batch.scored, `rank * row_capacity + row`
