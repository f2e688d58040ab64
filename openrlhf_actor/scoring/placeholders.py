"""Tells the placeholder tokens that stand for an image from those that a policy sampled as text.

transformers finds placeholders by id, and needs one for each image feature. So it is shown another id in the place
of a sampled one, and the embedding gets the true id back, as it did when the token was generated.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..hf.unwrap import base_model
from ..layout import Batch, Layout
from ..layout.batch import Indices
from ..layout.upload import upload

_TYPES = {"image_token_id": 1, "video_token_id": 2, "audio_token_id": 3}  # as processors number them


class Disguised(NamedTuple):
    """Real tokens of a layout that the model is shown under another id."""

    rows: Indices
    columns: Indices
    true_ids: Indices


def types_by_id(config: Any, ids: Indices) -> Indices:
    """The kind of placeholder that each id is; 0 for text."""
    types = np.zeros_like(ids)
    for name, number in _TYPES.items():
        if (token := getattr(config, name, None)) is not None:
            types[ids == token] = number
    return types


def token_types(config: Any, batch: Batch, marks: Tensor | None, has_actions: bool) -> Indices:
    """What each of the batch's tokens stands for, (T,); 0 for text.

    The processor's `marks` count if they cover the batch and lie on its placeholders. Otherwise the ids decide,
    except that a few placeholders among the actions are text.
    """
    types = types_by_id(config, batch.tokens)
    if marks is not None and marks.shape == batch.shape:
        flat = marks.cpu().long().numpy().reshape(-1)
        given, marked = flat[batch.batch_index], np.count_nonzero(flat)
        on_placeholders = np.count_nonzero(given[types > 0])
        if marked and on_placeholders in (marked, np.count_nonzero(types)):
            return given
    return np.where(_sampled(types, batch), 0, types) if has_actions else types


def _sampled(types: Indices, batch: Batch) -> Any:
    """Marks runs of placeholders that lie wholly among the actions, and are shorter than every run outside them."""
    starts = np.diff(types, prepend=-1) != 0
    starts[batch.bounds[:-1]] = True
    run = np.cumsum(starts) - 1
    lengths = np.bincount(run)
    among_actions = np.bincount(run[batch.scored], minlength=len(lengths)) == lengths
    images = lengths[(types[starts] > 0) & ~among_actions]
    return (among_actions & (lengths < (images.min() if len(images) else 0)))[run]


def disguise(config: Any, layout: Layout, types: Indices) -> tuple[Indices, Disguised | None]:
    """Returns the layout's ids with an ordinary token for each placeholder whose type is text, fillers included."""
    ids, tokens = layout.input_ids, layout.batch.tokens
    hidden = (types_by_id(config, ids) > 0) & (types == 0)
    ordinary = np.append(tokens[types_by_id(config, tokens) == 0], 0)[0]
    real = np.nonzero(hidden & (layout.multiplicity > 0))
    return np.where(hidden, ordinary, ids), Disguised(real[0], real[1], ids[real]) if len(real[0]) else None


@contextmanager
def embedding_true_ids(model: nn.Module, disguised: Disguised | None) -> Iterator[None]:
    """While this is open, the model's token embeddings see through the disguise."""
    if disguised is None:
        yield
        return

    @torch.compiler.disable
    def reveal(table: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        rows, columns, ids = (upload(indices, args[0].device) for indices in disguised)
        if table in per_layer:  # Gemma's second table may be smaller, and then has row 0 for the rest
            ids = ids.where(ids < base.config.get_text_config().vocab_size_per_layer_input, 0)
        return args[0].index_put((rows, columns), ids), *args[1:]

    base = base_model(model)
    per_layer = [table for name, table in base.named_modules() if name.endswith(".embed_tokens_per_layer")]
    with ExitStack() as stack:
        for table in base.get_input_embeddings(), *per_layer:
            stack.enter_context(table.register_forward_pre_hook(reveal, prepend=True))
        yield


@contextmanager
def explaining_a_mismatch() -> Iterator[None]:
    """Adds the likely cause, and its fix, to transformers' error about the number of placeholders."""
    try:
        yield
    except ValueError as error:
        if "tokens do not match" not in str(error):
            raise
        raise ValueError(
            f"{error}. Pass the images that the prompts were processed with. If the policy sampled a placeholder, "
            "pass an action_mask that covers the responses alone, which marks it as text."
        ) from error
