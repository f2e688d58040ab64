"""A layout: which tokens a rank computes, which keys each sees, and which rows it scores."""

from dataclasses import dataclass

import numpy as np

from .batch import Batch, Indices


@dataclass(frozen=True)
class Segments:
    """Runs of this rank's tokens, each attending causally to a list of keys that ends with the run itself.

    They form a prefix tree: a segment continues from the last token of its parent. Parents are numbered through the
    segments of all ranks in turn, without those of fillers.
    """

    cu_seqlens_q: Indices  # (segments + 1,)
    cu_seqlens_k: Indices  # (segments + 1,) offsets into kv_indices
    kv_indices: Indices | None  # packed indices; None when each segment's keys are just its own tokens
    parents: Indices  # (segments,); -1 for a segment that starts a sample

    @property
    def fork_positions(self) -> Indices:
        """(segments,) the position of each segment's first token in its sample."""
        return np.diff(self.cu_seqlens_k) - np.diff(self.cu_seqlens_q)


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
