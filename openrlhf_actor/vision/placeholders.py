"""Tells the placeholder tokens that stand for an image from those that a policy sampled as text."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor

from ..hf.placeholders import Disguised, types_by_id
from ..layout import Batch, Layout
from ..layout.batch import Indices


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


def ordinary_token(config: Any, batch: Batch) -> int:
    """An id that is no placeholder. It is one of the batch's if possible, for the reason that `filler_id` is."""
    return int(np.append(batch.tokens[types_by_id(config, batch.tokens) == 0], 0)[0])


def disguise(
    config: Any, layout: Layout, types: Indices, embedded_as: dict[int, int] | None
) -> tuple[Indices, Disguised | None]:
    """Returns the layout's ids with an ordinary token for each placeholder whose type is text, fillers included."""
    ids = layout.input_ids
    hidden = (types_by_id(config, ids) > 0) & (types == 0)
    shown = np.where(hidden, ordinary_token(config, layout.batch), ids)
    rows, columns = np.nonzero(hidden & (layout.multiplicity > 0))
    if not len(rows):
        return shown, None
    if embedded_as is None:
        raise ValueError(
            f"sequences holds the placeholder {ids[rows[0], columns[0]]} where it stands for no image, which "
            f"{config.model_type} cannot score beside images; leave that row out, or mark the token as padding."
        )
    return shown, Disguised(rows, columns, np.array([embedded_as[token] for token in ids[rows, columns].tolist()]))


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
