"""Records the experts that each token goes to while it is sampled, with no wait for the device."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from ..layers.routers import Routers
from ..layout.batch import Indices, ranges
from ..layout.upload import upload
from .lockstep import Step


class Routes:
    """The experts of one call's tokens, in the columns of its sequences: (rows, P + max_new_tokens, L, K)."""

    def __init__(self, routers: Routers, rows: int, prompt_width: int, new_tokens: int, device: torch.device) -> None:
        self._routers, self._prompt_width, self._new_tokens = routers, prompt_width, new_tokens
        shape = rows, prompt_width + new_tokens, len(routers.modules), routers.top_k
        self._experts = torch.full(shape, -1, dtype=torch.int32, device=device)
        self._prefilled: list[Tensor] = []

    @contextmanager
    def prefilling(self, packed_index: Indices) -> Iterator[None]:
        """Surrounds a forward on some of a wave's prompts, whose tokens are computed at `packed_index`."""
        with self._routers.recording() as chosen:
            yield
        self._prefilled.append(self._stacked(chosen)[upload(packed_index, self._experts.device)])

    def place_prompts(self, rows: Indices, bounds: Indices, prompt_of_row: Indices) -> None:
        """Gives each of `rows` the experts of its prompt. `bounds` cuts the tokens just prefilled into prompts."""
        starts, lengths, device = bounds[prompt_of_row], np.diff(bounds)[prompt_of_row], self._experts.device
        places = ranges(rows * self._experts.shape[1] + self._prompt_width - lengths, lengths)
        prefilled, self._prefilled = torch.cat(self._prefilled), []
        self._experts.flatten(0, 1)[upload(places, device)] = prefilled[upload(ranges(starts, lengths), device)]

    @contextmanager
    def decoding(self, cells: Tensor) -> Iterator[None]:
        """Surrounds a forward on the sampled tokens in `cells` (B,), which are flat in (rows, max_new_tokens)."""
        with self._routers.recording() as chosen:
            yield
        places = cells + (cells // self._new_tokens + 1) * self._prompt_width
        self._experts.flatten(0, 1)[places] = self._stacked(chosen)

    def around(self, step: Step, rows: Indices, longest: int) -> Step:
        """Returns `step` for transformers' loop, which feeds `rows` their last `longest` columns of prompt, and on."""
        index, column = upload(rows, self._experts.device), self._prompt_width - longest

        @contextmanager
        def recording() -> Iterator[None]:
            nonlocal column
            with self._routers.recording() as chosen:
                yield
            experts = self._stacked(chosen).unflatten(0, (len(rows), -1))
            self._experts[index, column : column + experts.shape[1]] = experts
            column += experts.shape[1]

        return lambda **inputs: step(within=recording(), **inputs)

    def result(self, mask: Tensor, lengths: Indices) -> Tensor:
        """The experts under `mask` (rows, P + A), and -1 elsewhere. `lengths` are those of the responses."""
        experts = self._experts[:, : mask.shape[1]].to(mask.device).masked_fill(mask[:, :, None, None] == 0, -1)
        # The last token was never an input, unless its row happened to run on with the others.
        last = np.arange(len(lengths)) * mask.shape[1] + self._prompt_width + lengths - 1
        return experts.flatten(0, 1).index_fill_(0, upload(last, mask.device), -1).view(experts.shape)

    def _stacked(self, chosen: list[Tensor]) -> Tensor:
        return torch.stack([layer.to(self._experts.device) for layer in chosen], 1).int()
