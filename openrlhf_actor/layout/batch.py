"""Checks a caller's tensors, and reduces them to the real tokens."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..checks import check_count, check_tensor, check_token_ids

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Limits:
    """What a model can look up without indexing out of bounds."""

    inputs: int | None = None
    labels: int | None = None
    positions: int | None = None


@dataclass(frozen=True)
class Batch:
    """The T real tokens in row-major order, called plain order, cut into non-empty samples."""

    shape: tuple[int, int]  # the caller's (B, S)
    tokens: Indices  # (T,)
    batch_index: Indices  # (T,) flat positions in (B, S)
    bounds: Indices  # (samples + 1,) offsets into tokens
    scored: Indices  # the tokens whose log-probability is wanted; none starts a sample
    # (T,) Equal where two tokens with the same history are computed alike. None: their ids say so.
    share_keys: Indices | None = None
    # Like `scored`. Equal where the head gets the same inputs beside the label. None: it gets no others.
    head_keys: Indices | None = None
    lag: int = 1  # a scored token's result is read this many tokens before it

    def at_last_tokens(self) -> "Batch":
        """Returns the batch with one result for each sample, which is read at its last token itself."""
        return replace(self, scored=self.bounds[1:] - 1, lag=0)

    def distinguished_by(self, values: Indices) -> "Batch":
        """Returns the batch with `values` (T, ...) mixed into its share keys: tokens that differ there stay apart."""
        keys = self.tokens if self.share_keys is None else self.share_keys
        for column in values.reshape(len(keys), math.prod(values.shape[1:])).T:  # sorting whole rows is far slower
            distinct, codes = np.unique(column, return_inverse=True)
            keys = np.unique(keys * len(distinct) + codes, return_inverse=True)[1]
        return replace(self, share_keys=keys)

    @property
    def lengths(self) -> Indices:
        return np.diff(self.bounds)

    @property
    def columns(self) -> Indices:
        """Where each scored token's result goes, flat in (B, S - lag)."""
        columns = self.batch_index[self.scored]
        if self.lag:
            columns -= columns // self.shape[1] + 1
        return columns

    @property
    def filler_id(self) -> int:
        """An id for fillers. The batch uses it anyway; another might have a NaN embedding, which no mask stops."""
        return int(self.tokens[0]) if len(self.tokens) else 0

    def digest(self) -> bytes:
        digest = hashlib.sha1(repr((self.shape, len(self.tokens), len(self.bounds))).encode(), usedforsecurity=False)
        for array in self.tokens, self.batch_index, self.bounds, self.scored, self.share_keys, self.head_keys:
            digest.update(b"none" if array is None else array.data)
        return digest.digest()


def ranges(starts: Indices, lengths: Indices) -> Indices:
    """`arange(start, start + length)` for each pair, end to end."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def offsets(lengths: Indices) -> Indices:
    """The running sum from 0, one longer than `lengths`."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths)])


def read_batch(
    sequences: Tensor,
    attention_mask: Tensor | None = None,
    action_mask: Tensor | None = None,
    packed_seq_lens: Sequence[int] | Tensor | None = None,
    position_ids: Tensor | None = None,
    limits: Limits = Limits(),
) -> Batch:
    """Checks a padded batch and copies it to the host, which waits for the device.

    Without `action_mask`, every token that follows another is scored. Padding may hold any id.
    """
    if check_token_ids("sequences", sequences).ndim != 2 or 0 in sequences.shape:
        raise ValueError(f"sequences has shape {tuple(sequences.shape)}; pass (batch, length), with neither size 0.")
    rows, width = sequences.shape
    if attention_mask is None:
        batch_index = np.arange(rows * width)
    else:
        if check_tensor("attention_mask", attention_mask).shape != sequences.shape:
            raise ValueError(
                f"attention_mask has shape {tuple(attention_mask.shape)}; pass the shape of sequences, {(rows, width)}."
            )
        batch_index = np.flatnonzero(_flags("attention_mask", attention_mask))
    tokens = sequences.cpu().long().numpy().reshape(-1)[batch_index]

    if packed_seq_lens is None:
        bounds = np.unique(np.searchsorted(batch_index, np.arange(rows + 1) * width))
    else:
        bounds = np.unique(_declared_bounds(packed_seq_lens, batch_index, rows, width))
    if position_ids is not None:
        counted = _counted_bounds(position_ids, (rows, width), batch_index, bounds)
        if packed_seq_lens is not None and len(counted) != len(bounds):
            raise ValueError("position_ids return to 0 inside a sample of packed_seq_lens; pass one of the two.")
        bounds = counted

    wanted = np.ones(len(tokens), bool) if action_mask is None else _actions(action_mask, rows, width)[batch_index]
    wanted[bounds[:-1]] = False
    batch = Batch((rows, width), tokens, batch_index, bounds, np.flatnonzero(wanted))
    _check_limits(batch, limits)
    return batch


def _flags(name: str, mask: Tensor) -> NDArray[np.bool_]:
    mask = mask.detach().cpu()
    values = (mask.double() if mask.is_floating_point() else mask).numpy()
    flags = values.astype(bool)
    if (values != flags).any():
        hint = " Give sample boundaries in packed_seq_lens." if name == "attention_mask" else ""
        raise ValueError(f"{name} holds {values[values != flags][0]}; a mask holds only 0 and 1.{hint}")
    return flags


def _actions(action_mask: Tensor, rows: int, width: int) -> NDArray[np.bool_]:
    shape = tuple(check_tensor("action_mask", action_mask).shape)
    if len(shape) != 2 or shape[0] != rows or shape[1] >= width:
        raise ValueError(
            f"action_mask has shape {shape} and sequences {(rows, width)}; "
            f"pass ({rows}, A) for the last A tokens, with A at most {width - 1}."
        )
    actions = np.zeros((rows, width), bool)
    actions[:, width - shape[1] :] = _flags("action_mask", action_mask)
    return actions.reshape(-1)


def _declared_bounds(declared: Sequence[int] | Tensor, batch_index: Indices, rows: int, width: int) -> Indices:
    """Turns `packed_seq_lens` into offsets into the real tokens. It may count the row's columns, or only those."""
    listed = declared.tolist() if isinstance(declared, Tensor | np.ndarray) else declared
    if not isinstance(listed, Sequence):
        raise TypeError(f"packed_seq_lens={declared!r} is not a sequence; pass a list of sample lengths.")
    if rows != 1:
        raise ValueError(f"packed_seq_lens describes one row, but sequences has {rows}; pass one row, or drop it.")
    bounds = offsets(np.array([check_count(f"packed_seq_lens[{i}]", n) for i, n in enumerate(listed)], np.int64))
    if bounds[-1] == width:
        return np.searchsorted(batch_index, bounds)
    if bounds[-1] != len(batch_index):
        raise ValueError(
            f"packed_seq_lens adds up to {bounds[-1]}, but the row has {width} columns and {len(batch_index)} real "
            "tokens; make it add up to either."
        )
    return bounds


def _counted_bounds(position_ids: Tensor, shape: tuple[int, int], batch_index: Indices, known: Indices) -> Indices:
    """Offsets of the samples that `position_ids` mark: each return to 0 starts one, and so must each `known` bound."""
    if check_tensor("position_ids", position_ids).shape != shape:
        raise ValueError(f"position_ids has shape {tuple(position_ids.shape)}; pass the shape of sequences, {shape}.")
    if position_ids.is_floating_point() or position_ids.is_complex():
        raise TypeError(f"position_ids has dtype {position_ids.dtype}; pass integers (torch.int64).")
    positions = position_ids.cpu().long().numpy().reshape(-1)[batch_index]
    bounds = np.union1d(np.flatnonzero(positions == 0), known)
    counted = np.arange(len(positions)) - np.repeat(bounds[:-1], np.diff(bounds))
    if (wrong := np.flatnonzero(positions != counted)).size:
        row, column = divmod(int(batch_index[wrong[0]]), shape[1])
        raise ValueError(
            f"position_ids[{row}, {column}] is {positions[wrong[0]]}, but that is token {counted[wrong[0]]} of its "
            "sample; count each sample's real tokens from 0, and mark padding in attention_mask."
        )
    return bounds


def _check_limits(batch: Batch, limits: Limits) -> None:
    lowest, highest = batch.tokens.min(initial=0), batch.tokens.max(initial=0)
    for which, limit in (slice(None), limits.inputs), (batch.scored, limits.labels):
        end = limit or np.iinfo(np.int64).max
        if lowest >= 0 and highest < end:
            continue
        tokens = batch.tokens[which]
        if (bad := tokens[(tokens < 0) | (tokens >= end)]).size:
            raise ValueError(
                f"sequences holds token id {bad[0]}, outside the model's vocabulary of {limit}; "
                "use the model's own tokenizer, or mark that position as padding in attention_mask."
            )
    longest = batch.lengths.max(initial=0)
    if limits.positions is not None and longest > limits.positions:
        raise ValueError(
            f"sequences holds a sample of {longest} tokens, but the model has {limits.positions} positions; shorten it."
        )
