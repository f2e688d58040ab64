"""What every attention layer of one forward is told."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...distributed.group import Ring
from ...layout import Segments
from ...layout.upload import upload


class Options(NamedTuple):
    """One layer's kind of causal attention."""

    scale: float
    window: int | None = None  # keys that a query sees, its own included
    softcap: float | None = None
    dropout: float = 0.0
    sinks: Tensor | None = None  # (query heads,) logits that take probability and give no value


class Indexed(NamedTuple):
    cu_seqlens_q: Tensor  # int32
    cu_seqlens_k: Tensor  # int32
    keys: Tensor | None


# Queries (N, Hq, D), and listed keys and values (K, Hkv, D), to a differentiable (N, Hq, D). 8 divides D.
Kernel = Callable[[Tensor, Tensor, Tensor, "Plan", Options], Tensor]


class Plan:
    """Segments, measured and uploaded once for all layers.

    Not a dataclass or a tuple: FSDP and DeepSpeed would walk through those at every layer.
    """

    def __init__(self, segments: Segments, kernel: Kernel, ring: Ring | None = None) -> None:
        self.segments, self.kernel, self.ring = segments, kernel, ring
        queries, keys = np.diff(segments.cu_seqlens_q), np.diff(segments.cu_seqlens_k)
        self.tokens = int(queries.sum())
        self.max_seqlen_q, self.max_seqlen_k = int(queries.max()), int(keys.max())
        self.pairs = int((queries * (keys - queries / 2)).sum())  # of a query and a key, without a window
        self._uploaded: dict[torch.device, Indexed] = {}
        self._copies: dict[torch.device, tuple[Tensor, Tensor]] = {}

    def on(self, device: torch.device) -> Indexed:
        if device not in self._uploaded:
            segments = self.segments
            self._uploaded[device] = Indexed(
                upload(segments.cu_seqlens_q, device, torch.int32),
                upload(segments.cu_seqlens_k, device, torch.int32),
                None if segments.kv_indices is None else upload(segments.kv_indices, device),
            )
        return self._uploaded[device]

    def copies(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The key list turned around, for backward: slot s is listed at `order[bounds[s] : bounds[s + 1]]`."""
        keys: Any = self.on(device).keys
        if device not in self._copies:
            slots, order = keys.sort(stable=True)
            count = self.tokens * (1 if self.ring is None else self.ring.size)
            self._copies[device] = order, torch.searchsorted(slots, torch.arange(count + 1, device=device))
        return self._copies[device]
