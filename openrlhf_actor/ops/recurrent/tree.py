"""A batch's prefix tree, and the indices that the operators work out from it.

The tree travels as one tensor on the host, so no batch makes a compiled graph compile again. It holds the segments of
all ranks: their offsets in packed order, their parents, and whether a sample ends with each.
"""

from collections.abc import Callable, Hashable
from functools import wraps
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]
Plan = TypeVar("Plan")

CHUNK = 64  # tokens that a kernel, or the reference, takes at a time
# A fork's state takes one more launch to hand on. Up to this many tokens in all, its branches each repeat it instead.
_REPEATED_TOKENS = 1024


class Sequences(NamedTuple):
    """S sequences, end to end, as the kernels take them."""

    lengths: list[int]
    cu_seqlens: Tensor  # (S + 1,)
    host_cu_seqlens: Tensor
    chunk_indices: Tensor  # (chunks, 2): each chunk's sequence, and its number in that


class Levels(NamedTuple):
    """The launches of a recurrence. Each sequence of a level starts from the final state of one in the level before."""

    sequences: list[Sequences]
    parents: list[Tensor]  # for each level but the first, (S,)
    last_tokens: (
        Indices  # the packed index at which each sequence of all levels ends. Every sample's end is among them.
    )
    # The K tokens of all levels, end to end. None: they are the N tokens in packed order.
    tokens: Tensor | None = None
    order: Tensor | None = None  # the inverse: token t is at order[offsets[t] : offsets[t + 1]]
    offsets: Tensor | None = None
    first_copies: Tensor | None = None  # (N,) order[offsets[t]]


class Histories(NamedTuple):
    """A rank's S segments, and the W tokens before each."""

    sequences: Sequences
    rows: Tensor | None = None  # (S, W), oldest first; -1 before a sample's start. None: every segment starts a sample.
    sent: Tensor | None = None  # on a ring, this rank's tokens that `rows` of some rank count through, rank by rank


def encode_tree(
    starts: Indices, stops: Indices, parents: Indices, last_tokens: Indices, tokens: int, ranks: int = 1
) -> Tensor:
    """Returns the host's tensor for segments of `ranks` times `tokens` packed indices. Gaps become segments too."""
    bounds = np.unique(np.concatenate([starts, stops, np.arange(ranks + 1) * tokens]))
    numbers, renumbered = np.searchsorted(bounds, starts), np.full(len(bounds) - 1, -1)
    renumbered[numbers] = np.where(parents < 0, -1, numbers[parents])
    tree = torch.from_numpy(np.concatenate([bounds, renumbered, np.isin(bounds[1:] - 1, last_tokens)], dtype=np.int64))
    torch._dynamo.maybe_mark_dynamic(tree, 0)
    return tree


def token_count(tree: Tensor) -> int:
    """Of all ranks."""
    return int(tree[len(tree) // 3])


def _once_a_batch(plan: Callable[..., Plan]) -> Callable[..., Plan]:
    """Turns a function of a tree's three arrays and of settings into one of the tree, which remembers the results."""

    @wraps(plan)
    def planned(tree: Tensor, *settings: Hashable) -> Plan:
        plans, key = vars(tree).setdefault("plans", {}), (plan.__name__, *settings)
        if key not in plans:
            numbers = tree.numpy().copy()  # a view would keep its owner alive
            count = len(numbers) // 3
            plans[key] = plan(*np.split(numbers, [count + 1, 2 * count + 1]), *settings)
        return plans[key]

    return planned


@_once_a_batch
def levels(bounds: Indices, parents: Indices, ends: Indices, device: torch.device) -> Levels:
    """Arranges the whole tree into as few launches as pay."""
    if (parents < 0).all():
        return Levels([sequences(np.diff(bounds), device)], [], bounds[1:] - 1)
    children: list[list[int]] = [[] for _ in range(len(parents) + 1)]  # the last are the roots
    for segment, parent in enumerate(parents.tolist()):
        children[parent].append(segment)

    launches, sources, runs = [], [], []
    waiting = [(segment, -1, bounds[:0]) for segment in children[-1]]  # with its state's source, and the tokens since
    while waiting:
        lengths: list[int] = []
        source_of, later = [], []
        for segment, source, before in waiting:  # which grows
            run, branches = np.append(before, np.arange(bounds[segment], bounds[segment + 1])), children[segment]
            if len(branches) == 1 and not ends[segment]:  # only a ring cuts here
                waiting.append((branches[0], source, run))
                continue
            # A fork's own results never come from a branch: within a chunk, a NaN reaches the tokens before it.
            if len(branches) * len(run) <= _REPEATED_TOKENS:
                waiting += [(branch, source, run) for branch in branches]
            else:
                later += [(branch, len(lengths), run[:0]) for branch in branches]
            lengths.append(len(run))
            source_of.append(source)
            runs.append(run)
        launches.append(sequences(np.array(lengths), device))
        sources.append(np.array(source_of))
        waiting = later

    tokens = _upload(np.concatenate(runs), device)
    in_order, order = tokens.sort(stable=True)
    offsets = torch.searchsorted(in_order, torch.arange(bounds[-1] + 1, device=device))
    starts_from, last_tokens = [_upload(s, device) for s in sources[1:]], np.array([run[-1] for run in runs])
    return Levels(launches, starts_from, last_tokens, tokens, order, offsets, order[offsets[:-1]])


@_once_a_batch
def histories(
    bounds: Indices, parents: Indices, ends: Indices, device: torch.device, window: int, rank: int, ranks: int
) -> Histories:
    """Finds the `window` tokens before each segment of `rank`, through as many ancestors as that takes."""
    tokens = bounds[-1] // ranks
    mine = bounds[:-1] // tokens == rank
    own = sequences(np.diff(bounds)[mine], device)
    if (parents < 0).all():
        return Histories(own)
    columns, inherited = [bounds[:-1]], np.where(parents < 0, -1, bounds[parents + 1] - 1)
    for _ in range(window):
        at = columns[-1]
        segment = np.searchsorted(bounds[:-1], at, "right") - 1
        columns.append(np.where(at < 0, -1, np.where(at == bounds[segment], inherited[segment], at - 1)))
    rows = np.stack(columns[:0:-1], 1)
    if ranks == 1:
        return Histories(own, _upload(rows, device))
    wanted = np.unique(rows[rows >= 0])
    owner = wanted // tokens
    place = np.arange(len(wanted)) - np.searchsorted(owner, owner)
    sent = np.zeros((ranks, place.max() + 1), np.int64)
    sent[owner, place] = wanted % tokens
    received = (owner * sent.shape[1] + place)[np.searchsorted(wanted, rows[mine])]
    return Histories(own, _upload(np.where(rows[mine] < 0, -1, received), device), _upload(sent[rank], device))


def sequences(lengths: Indices, device: torch.device) -> Sequences:
    """Describes sequences of these lengths. The kernels would wait for the device to number their chunks."""
    cu_seqlens, chunks = np.append(0, lengths.cumsum()), -(-lengths // CHUNK)
    owner = np.repeat(np.arange(len(lengths)), chunks)
    chunk_indices = np.stack([owner, np.arange(len(owner)) - (chunks.cumsum() - chunks)[owner]], 1)
    on_host = torch.from_numpy(cu_seqlens)
    return Sequences(lengths.tolist(), _upload(cu_seqlens, device), on_host, _upload(chunk_indices, device))


def _upload(indices: Indices, device: torch.device) -> Tensor:
    return torch.from_numpy(indices).to(device, non_blocking=True)
