"""What each row of a wave carries through a hybrid model's mixers: convolutions' windows and recurrences' states."""

import numpy as np
import torch
from torch import Tensor

from ..layout import Layout
from ..layout.batch import Indices
from ..layout.upload import upload
from ..ops.recurrent import recurrence_keeping_states

_PREFILL_COPIES = 4  # of one layer's states: a level's initial and final ones, the kernel's own, and all levels' joined


class Carried:
    """What one call of a mixer's operator keeps, (rows, ...). The calls of a kind form a ring, as `LayerCache`s do."""

    def __init__(self, by_row: Tensor) -> None:
        self.by_row, self.next = by_row, self
        torch._dynamo.maybe_mark_dynamic(by_row, 0)


class StateCache:
    """Every token changes these, so rows cannot share their prompt's. The first prefill allocates them."""

    def __init__(self, prompt_of_row: Indices) -> None:
        self.prompt_of_row = prompt_of_row
        self.windows: list[Carried] = []
        self.states: list[Carried] = []

    def close(self) -> None:
        for carried in *self.windows, *self.states:
            vars(carried).clear()

    @property
    def row_bytes(self) -> int:
        """The most that a row takes, while its prompt is prefilled too."""
        sizes = [carried.by_row[0].nbytes for carried in (*self.windows, *self.states)]
        return sum(sizes) + _PREFILL_COPIES * max(sizes, default=0)


class StateWriter:
    """Starts each row where its prompt ends. The prompts in `layout` are the wave's from number `first` on."""

    def __init__(self, cache: StateCache, layout: Layout, first: int) -> None:
        self._cache, self._packed_index, bounds = cache, layout.packed_index, layout.batch.bounds
        self._rows = slice(*np.searchsorted(cache.prompt_of_row, [first, first + len(bounds) - 1]).tolist())
        prompts = cache.prompt_of_row[self._rows] - first
        self._starts, self._stops = bounds[prompts], bounds[prompts + 1]
        self._convolutions = self._recurrences = 0

    def keep_windows(self, x: Tensor, width: int) -> None:
        """Stores the prompts' last inputs of a convolution, from x (N, C), as `decode_convolution` takes them."""
        windows = self._of_rows(self._cache.windows, self._convolutions, x, (width, x.shape[1]), x.dtype)
        self._convolutions += 1
        last = (self._stops - self._starts - 1)[:, None]
        positions = last - (last - np.arange(width)) % width  # the latest that falls in each slot
        tokens = self._packed_index[self._starts[:, None] + positions.clip(min=0)]
        torch.index_select(x, 0, upload(tokens.reshape(-1), x.device), out=windows.flatten(0, 1))
        windows.masked_fill_(upload(positions[..., None], x.device) < 0, 0)

    def recur(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, tree: Tensor) -> Tensor:
        """Runs a `recurrence`, and stores the prompts' final states."""
        shape = v.shape[1], k.shape[2], v.shape[2]
        states = self._of_rows(self._cache.states, self._recurrences, v, shape, torch.float32)
        self._recurrences += 1
        return recurrence_keeping_states(q, k, v, g, beta, tree, self._packed_index[self._stops - 1], states)

    def _of_rows(
        self, ring: list[Carried], call: int, like: Tensor, shape: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        if call == len(ring):
            ring.append(Carried(like.new_empty(len(self._cache.prompt_of_row), *shape, dtype=dtype)))
            ring[call - 1].next, ring[call].next = ring[call], ring[0]
        return ring[call].by_row[self._rows]
