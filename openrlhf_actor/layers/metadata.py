"""What the attention layers of one forward are told about its batch."""

from typing import Any

import torch
from torch import Tensor

from ..distributed.group import Ring
from ..layout import Segments
from ..ops.attention import Options, attention, encode_segments


class CannotPack(ValueError):
    """The model does something that attention over segments would get wrong."""

    def about(self, model: str) -> ValueError:
        return ValueError(f"{model} cannot be packed: {self}. Turn packing off with packing_samples=False.")


class AttentionMetadata:
    """A batch's segments, uploaded once for all layers, and where attention over them runs."""

    def __init__(
        self, segments: Segments, device: torch.device, implementation: str | None = None, ring: Ring | None = None
    ) -> None:
        ranks = 1 if ring is None else ring.size
        self.segments = encode_segments(
            segments.cu_seqlens_q, segments.cu_seqlens_k, segments.kv_indices, device, ranks
        )
        self.implementation = implementation
        self.ring = None if ring is None else ring.name

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None = None) -> Tensor:
        """One layer's attention: q (N, Hq, D), k (N, Hkv, D) and v (N, Hkv, Dv) to (N, Hq, Dv)."""
        return attention(q, k, v, self.segments, options, sinks, self.implementation, self.ring)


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
