"""A vision-language model's placeholder tokens, and a way to have one treated as text.

transformers finds placeholders by id, and needs one for each image feature. So it is shown another id in the place
of one that stands for no image, and only the embedding gets the id that it would see without images.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .unwrap import base_model

Indices = NDArray[np.int64]
_TYPES = {"image_token_id": 1, "video_token_id": 2, "audio_token_id": 3}  # as processors number them


class Disguised(NamedTuple):
    """Real tokens of a layout that the model is shown under another id."""

    rows: Indices
    columns: Indices
    true_ids: Indices  # for the embedding


def placeholder_types(config: Any) -> dict[int, int]:
    """The kind of each placeholder id."""
    return {token: number for name, number in _TYPES.items() if (token := getattr(config, name, None)) is not None}


def types_by_id(config: Any, ids: Indices) -> Indices:
    """The kind of placeholder that each id is; 0 for text."""
    types = np.zeros_like(ids)
    for token, number in placeholder_types(config).items():
        types[ids == token] = number
    return types


@contextmanager
def embedding_true_ids(model: nn.Module, disguised: Disguised | None) -> Iterator[None]:
    """While this is open, the model's token embeddings see through the disguise."""
    if disguised is None:
        yield
        return

    @torch.compiler.disable
    def reveal(table: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        rows, columns, ids = (torch.from_numpy(indices).to(args[0].device) for indices in disguised)
        if table in per_layer:  # Gemma's second table may be smaller, and then has row 0 for the rest
            ids = ids.where(ids < base.config.get_text_config().vocab_size_per_layer_input, 0)
        return args[0].index_put((rows, columns), ids), *args[1:]

    base = base_model(model)
    per_layer = [table for name, table in base.named_modules() if name.endswith(".embed_tokens_per_layer")]
    with ExitStack() as stack:
        for table in base.get_input_embeddings(), *per_layer:
            stack.enter_context(table.register_forward_pre_hook(reveal, prepend=True))
        yield
