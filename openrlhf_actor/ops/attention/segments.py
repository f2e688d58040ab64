"""What the attention operator is told about a layer and about a batch.

A batch's segments travel as two flat tensors, one on the device and one on the host. A compiled graph guards on
integers and on which tensors are None, but not on a tensor's content, so no batch makes it compile again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_HEADER = 5  # numbers in the host's tensor before its copy of cu_seqlens_q and cu_seqlens_k, and the spans


class Options(NamedTuple):
    """One layer's kind of causal attention."""

    scale: float
    window: int | None = None  # keys that a query sees, its own included
    softcap: float | None = None
    dropout: float = 0.0


@dataclass(frozen=True)
class Varlen:
    """S segments of N queries and K keys in all, as the kernels take them. The tensors are int32, on the device."""

    cu_seqlens_q: Tensor  # (S + 1,)
    cu_seqlens_k: Tensor  # (S + 1,)
    kv_indices: Tensor  # (K,) the token of each key; empty when each segment's keys are its own tokens
    tokens: int  # N
    kv_tokens: int  # T, which `kv_indices` count through: those of all ranks
    max_seqlen_q: int
    max_seqlen_k: int
    pairs: int  # of a query and a key that it sees, without a window
    host_cu_seqlens: NDArray[np.int64]  # cu_seqlens_q, then cu_seqlens_k
    spans: Sequence[Sequence[int]] = ()  # the start and stop of each stretch of queries that all see each other

    @cached_property
    def kv_copies(self) -> tuple[Tensor, Tensor]:
        """The inverse of `kv_indices`, for backward: token t is at the keys `order[offsets[t] : offsets[t + 1]]`."""
        tokens, order = self.kv_indices.sort(stable=True)
        every = torch.arange(self.kv_tokens + 1, device=tokens.device, dtype=torch.int32)
        return order.int(), torch.searchsorted(tokens, every, out_int32=True)


def encode_segments(
    cu_seqlens_q: NDArray[np.int64],
    cu_seqlens_k: NDArray[np.int64],
    kv_indices: NDArray[np.int64] | None,
    device: torch.device,
    ranks: int = 1,
    spans: NDArray[np.int64] | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the device's tensor and the host's, without waiting for the device. `ranks` is the ring's size.

    `spans` (count, 2) are stretches of bidirectional attention. Each must lie in one segment; a ring takes none.
    """
    queries, keys = np.diff(cu_seqlens_q), np.diff(cu_seqlens_k)
    arrays = [cu_seqlens_q, cu_seqlens_k] + ([] if kv_indices is None else [kv_indices])
    on_device = torch.from_numpy(np.concatenate(arrays, dtype=np.int32)).to(device, non_blocking=True)
    header = [ranks * cu_seqlens_q[-1], queries.max(), keys.max(), (queries * (2 * keys - queries)).sum() // 2]
    numbers = [np.array([*header, len(cu_seqlens_q)]), cu_seqlens_q, cu_seqlens_k]
    numbers += [] if spans is None else [spans.ravel()]
    on_host = torch.from_numpy(np.concatenate(numbers, dtype=np.int64))
    for tensor in on_device, on_host:
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return on_device, on_host


def decode_segments(on_device: Tensor, on_host: Tensor, device: torch.device) -> Varlen:
    """Views the result of `encode_segments` by field, once for all layers. Another `device` gets a copy."""
    decoded = vars(on_host).setdefault("decoded", {})
    if device not in decoded:
        numbers = on_host.numpy().copy()  # a view would keep its owner alive
        kv_tokens, max_seqlen_q, max_seqlen_k, pairs, bounds = numbers[:_HEADER].tolist()
        cu_seqlens, spans = numbers[_HEADER : _HEADER + 2 * bounds], numbers[_HEADER + 2 * bounds :]
        cu_q, cu_k, indices = on_device.to(device).tensor_split([bounds, 2 * bounds])
        sizes = int(numbers[_HEADER + bounds - 1]), kv_tokens, max_seqlen_q, max_seqlen_k, pairs
        decoded[device] = Varlen(cu_q, cu_k, indices, *sizes, cu_seqlens, spans.reshape(-1, 2).tolist())
    return decoded[device]
