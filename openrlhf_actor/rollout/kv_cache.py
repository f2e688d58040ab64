"""The keys and values of a wave, and the two kinds of metadata through which attention fills and reads them."""

import numpy as np
import torch
from torch import Tensor

from ..layers.metadata import AttentionMetadata
from ..layout import Layout
from ..layout.batch import Indices, offsets
from ..layout.upload import upload
from ..ops.attention import Options
from ..ops.attention.decode import decode_attention


class LayerCache:
    """What one call of attention keeps. The calls of a forward form a ring, in their order.

    A compiled layer follows `next`, where an index would make it compile again for each layer.
    """

    def __init__(self, slots: int, k: Tensor, v: Tensor) -> None:
        self.keys, self.values = k.new_empty(slots, *k.shape[1:]), v.new_empty(slots, *v.shape[1:])
        self.next = self
        for tensor in self.keys, self.values:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)


class KVCache:
    """Holds each prompt once, and after all of them `room` slots for each response. The first prefill allocates it."""

    def __init__(self, prompt_lengths: Indices, prompt_of_row: Indices, room: int) -> None:
        self.layers: list[LayerCache] = []
        self.prompt_starts = offsets(prompt_lengths)
        response_starts = self.prompt_starts[-1] + room * np.arange(len(prompt_of_row))
        self.slots = int(response_starts[-1]) + room
        lengths = prompt_lengths[prompt_of_row]
        # As `decode_attention` takes them, for each row's first new token.
        self.spans = np.stack([self.prompt_starts[prompt_of_row], lengths, response_starts, lengths], 1)

    def layer(self, index: int, k: Tensor, v: Tensor) -> LayerCache:
        if index == len(self.layers):
            self.layers.append(LayerCache(self.slots, k, v))
            self.layers[index - 1].next, self.layers[index].next = self.layers[index], self.layers[0]
        return self.layers[index]

    def close(self) -> None:
        """Frees the memory now. The ring would keep it until the next garbage collection."""
        for layer in self.layers:
            vars(layer).clear()

    @property
    def slot_bytes(self) -> int:
        return sum(layer.keys[0].nbytes + layer.values[0].nbytes for layer in self.layers)


class Prefilling(AttentionMetadata):
    """Attention over packed prompts, which also stores their keys and values from slot `start` on."""

    def __init__(
        self,
        layout: Layout,
        device: torch.device,
        implementation: str | None,
        cache: KVCache,
        start: int,
        bidirectional: Indices | None = None,
    ) -> None:
        super().__init__(layout.segments, device, implementation, spans=bidirectional)
        self._cache, self._calls = cache, 0
        self._tokens = upload(layout.packed_index, device)  # prompts may share a prefix, which was computed once
        self._slots = slice(start, start + len(self._tokens))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None = None) -> Tensor:
        layer = self._cache.layer(self._calls, k, v)
        self._calls += 1
        torch.index_select(k, 0, self._tokens, out=layer.keys[self._slots])
        torch.index_select(v, 0, self._tokens, out=layer.values[self._slots])
        return super().attend(q, k, v, options, sinks)


class Decoding(AttentionMetadata):
    """Attention of one new token in each row over the cache."""

    def __init__(self, cache: KVCache, spans: Tensor) -> None:
        self.layer, self.spans = cache.layers[0], spans
        torch._dynamo.maybe_mark_dynamic(spans, 0)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None = None) -> Tensor:
        layer, self.layer = self.layer, self.layer.next
        return decode_attention(q, k, v, layer.keys, layer.values, self.spans, options, sinks)
