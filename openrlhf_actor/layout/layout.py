"""What a layout is."""

from dataclasses import dataclass

from .batch import Batch, Indices


@dataclass(frozen=True)
class Segments:
    """Runs of this rank's tokens, each attending causally to a list of keys that ends with the run itself."""

    cu_seqlens_q: Indices  # (segments + 1,)
    cu_seqlens_k: Indices  # (segments + 1,) offsets into keys
    kv_indices: Indices | None  # packed_index; None when each segment's keys are just its own tokens


@dataclass(frozen=True)
class Layout:
    """One rank's share of a batch.

    Every rank feeds the model the same number N of tokens; a slot is `rank * N + position`.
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
