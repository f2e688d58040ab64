"""What the attention, convolution and recurrent layers of one forward are told about its batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..distributed.group import Ring, all_gather
from ..layout import Segments
from ..layout.batch import Indices
from ..layout.upload import upload
from ..ops.attention import Options, attention, encode_segments
from ..ops.recurrent import convolution, encode_tree, recurrence


class CannotPack(ValueError):
    """The model does something that attention over segments would get wrong."""

    def about(self, model: str) -> ValueError:
        return ValueError(f"{model} cannot be packed: {self}. Turn packing off with packing_samples=False.")


class AttentionMetadata:
    """A batch's segments, uploaded once for all layers, and where attention over them runs.

    What only some models need is prepared when they ask for a mask, outside any compiled layer.
    """

    tree: Any = None  # from `encode_tree`
    shifts: Any = None
    rows: Any = None  # from `Segments.in_rows`, as is the next
    row_places: Any = None

    def __init__(
        self,
        segments: Segments,
        device: torch.device,
        implementation: str | None = None,
        ring: Ring | None = None,
        spans: Indices | None = None,
    ) -> None:
        """`spans` (count, 2) holds the start and stop of each stretch of tokens that all see each other."""
        self.ranks = 1 if ring is None else ring.size
        self.segments = encode_segments(
            segments.cu_seqlens_q, segments.cu_seqlens_k, segments.kv_indices, device, self.ranks, spans
        )
        self.implementation = implementation
        self.ring = None if ring is None else ring.name
        self._given = segments, device, implementation, ring

    def prepare_tree(self) -> None:
        segments = self._given[0]
        self.tree = encode_tree(*segments.tree, int(segments.cu_seqlens_q[-1]), self.ranks)

    def prepare_shifts(self) -> None:
        segments, device, _, _ = self._given
        self.shifts = upload(segments.positions - np.arange(segments.cu_seqlens_q[-1]), device)
        torch._dynamo.maybe_mark_dynamic(self.shifts, 0)

    def prepare_rows(self) -> None:
        segments, device, _, _ = self._given
        self.rows, self.row_places = (upload(indices, device) for indices in segments.in_rows())
        torch._dynamo.maybe_mark_dynamic(self.rows, [0, 1])
        torch._dynamo.maybe_mark_dynamic(self.row_places, 0)

    def to_rows(self, by_token: Tensor) -> Tensor:
        """(N, ...) to (rows, longest, ...), with the earlier tokens that other ranks hold."""
        whole = by_token if self.ring is None else all_gather(by_token, self.ranks, self.ring)
        return whole[self.rows.to(whole.device)]

    def from_rows(self, rows: Tensor, tokens: int) -> Tensor:
        """(rows, longest, ...) back to this rank's (N, ...)."""
        return rows.flatten(0, 1)[_first(self.row_places, tokens).to(rows.device)]

    def shifts_of(self, tokens: int) -> Tensor:
        """(N,) each token's position less its index."""
        return _first(self.shifts, tokens)

    def in_chunks(self, size: int) -> "AttentionMetadata":
        """The metadata of layers in which a token sees only its own chunk of `size` positions."""
        return AttentionMetadata(self._given[0].in_chunks(size), *self._given[1:])

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None = None) -> Tensor:
        """One layer's attention: q (N, Hq, D), k (N, Hkv, D) and v (N, Hkv, Dv) to (N, Hq, Dv)."""
        return attention(q, k, v, self.segments, options, sinks, self.implementation, self.ring)

    def attend_indexed(self, module: nn.Module, by_sample: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The whole `forward` of Qwen4's attention, which `by_sample` runs on one sample a row."""
        return by_sample(*args, **kwargs)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, activate: bool) -> Tensor:
        """One layer's `convolution` of x (N, C)."""
        return convolution(x, weight, bias, self.tree, activate, self.ring)

    def recur(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None) -> Tensor:
        """One layer's `recurrence`, to a result like v (N, Hv, Dv)."""
        return recurrence(q, k, v, g, beta, self.tree, self.ring)


def _first(values: Tensor, count: int) -> Tensor:
    """All `count` values. Gathered, they have the layer's own symbolic length, so a compiler need not compare two."""
    return values[torch.arange(count, device=values.device)]


class PackedMask:
    """Stands in the place of a layer's attention mask.

    Not a dataclass or a tuple: FSDP and DeepSpeed would walk through those at every layer, and move the host's tensor.
    """

    def __init__(self, metadata: AttentionMetadata, window: int | None) -> None:
        self.metadata, self.window = metadata, window

    def __getitem__(self, index: Any) -> "PackedMask":
        parts = index if isinstance(index, tuple) else [index]
        if not all(isinstance(part, slice) and part in (slice(None), slice(0, None)) for part in parts):
            raise CannotPack("it cuts its attention mask")
        return self
