"""The cache of a wave, and the two kinds of metadata through which attention and the mixers fill and read it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..layers.metadata import AttentionMetadata
from ..layout import Layout
from ..layout.batch import Indices, offsets
from ..layout.upload import upload
from ..ops.attention import Options
from ..ops.attention.decode import POSITION, RESPONSE_START, decode_attention
from ..ops.recurrent.decode import decode_convolution, decode_recurrence
from .indexed import IndexedStep, PromptWriter
from .state_cache import StateCache, StateWriter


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
        self.mixers = StateCache(prompt_of_row)
        self.prompt_starts, self._room = offsets(prompt_lengths), room
        response_starts = self.prompt_starts[-1] + room * np.arange(len(prompt_of_row))
        self.slots = int(response_starts[-1]) + room
        self.longest = int(prompt_lengths.max()) + room
        lengths = prompt_lengths[prompt_of_row]
        # As `decode_attention` takes them, for each row's first new token.
        self.spans = np.stack([self.prompt_starts[prompt_of_row], lengths, response_starts, lengths], 1)

    def layer(self, index: int, k: Tensor, v: Tensor) -> LayerCache:
        if index == len(self.layers):
            self.layers.append(LayerCache(self.slots, k, v))
            self.layers[index - 1].next, self.layers[index].next = self.layers[index], self.layers[0]
        return self.layers[index]

    def rows_of(self, spans: Tensor) -> Tensor:
        """(B,) the number in the wave of each row of `spans`, whichever rows have been dropped."""
        return (spans[:, RESPONSE_START] - int(self.prompt_starts[-1])) // self._room

    def close(self) -> None:
        """Frees the memory now. The ring would keep it until the next garbage collection."""
        for layer in self.layers:
            vars(layer).clear()
        self.mixers.close()

    @property
    def slot_bytes(self) -> int:
        return sum(layer.keys[0].nbytes + layer.values[0].nbytes for layer in self.layers)


class Prefilling(AttentionMetadata):
    """For packed prompts, which are the wave's from number `first` on. It also stores what decoding needs of them."""

    def __init__(
        self,
        layout: Layout,
        device: torch.device,
        implementation: str | None,
        cache: KVCache,
        first: int,
        bidirectional: Indices | None = None,
    ) -> None:
        super().__init__(layout.segments, device, implementation, spans=bidirectional)
        self._cache, self._calls, start = cache, 0, int(cache.prompt_starts[first])
        self._tokens = upload(layout.packed_index, device)  # prompts may share a prefix, which was computed once
        self._slots = slice(start, start + len(self._tokens))
        self._mixers = StateWriter(cache.mixers, layout, first)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None = None) -> Tensor:
        self._store(k, v)
        return super().attend(q, k, v, options, sinks)

    def attend_indexed(self, module: nn.Module, by_sample: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return by_sample(*args, **kwargs | {"cache": PromptWriter(self, self._store)})

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, activate: bool) -> Tensor:
        self._mixers.keep_windows(x, weight.shape[1])
        return super().convolve(x, weight, bias, activate)

    def recur(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None) -> Tensor:
        return self._mixers.recur(q, k, v, g, beta, self.tree)

    def _store(self, k: Tensor, v: Tensor) -> None:
        layer = self._cache.layer(self._calls, k, v)
        self._calls += 1
        torch.index_select(k, 0, self._tokens, out=layer.keys[self._slots])
        torch.index_select(v, 0, self._tokens, out=layer.values[self._slots])


class Decoding(AttentionMetadata):
    """For one new token in each row, which continues from the cache."""

    def __init__(self, cache: KVCache, spans: Tensor) -> None:
        rings: list[list[Any]] = [cache.layers, cache.mixers.windows, cache.mixers.states]
        firsts: list[Any] = [ring[0] if ring else None for ring in rings]
        self.layer, self.window, self.state = firsts
        self.spans, self._cache = spans, cache
        torch._dynamo.maybe_mark_dynamic(spans, 0)

    def prepare_tree(self) -> None:
        """Only a hybrid model asks for this. Its mixers need no tree, but each token's row and position."""
        self.wave_rows = self._cache.rows_of(self.spans)
        self.positions = self.spans[:, POSITION].clone(memory_format=torch.contiguous_format)
        for tensor in self.wave_rows, self.positions:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)

    def prepare_rows(self) -> None:
        """Each token is a row already."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: Options, sinks: Tensor | None = None) -> Tensor:
        layer, self.layer = self.layer, self.layer.next
        return decode_attention(q, k, v, layer.keys, layer.values, self.spans, options, sinks)

    def attend_indexed(self, module: nn.Module, by_sample: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        layer, self.layer = self.layer, self.layer.next.next
        return IndexedStep(module, layer, layer.next, self.spans, self._cache.longest).run(*args, **kwargs)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, activate: bool) -> Tensor:
        window, self.window = self.window, self.window.next
        return decode_convolution(x, weight, bias, window.by_row, self.wave_rows, self.positions, activate)

    def recur(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None) -> Tensor:
        state, self.state = self.state, self.state.next
        return decode_recurrence(q, k, v, g, beta, state.by_row, self.wave_rows)
