"""Finds out how a vision-language model embeds a placeholder token that comes without an image."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..hf.placeholders import Disguised, embedding_true_ids, placeholder_types
from ..hf.structure import has_vision
from ..hf.unwrap import base_model


def embedded_as(
    run: Callable[..., Any], model: nn.Module, ids: Tensor, limit: int | None, differ: Callable[[Tensor, Tensor], bool]
) -> dict[int, int] | None:
    """The id that the embedding gets for each placeholder, or None if a disguise does not give the same logits."""
    base = base_model(model)
    tokens = [token for token in placeholder_types(base.config) if limit is None or 0 <= token < limit]
    if not has_vision(base.config) or not tokens:
        return {}
    rows, columns = np.zeros(len(tokens), np.int64), np.arange(len(tokens))
    real = ids.clone()
    real[0, : len(tokens)] = ids.new_tensor(tokens)
    seen: list[Tensor] = []
    try:
        with base.get_input_embeddings().register_forward_pre_hook(lambda _, args: seen.append(args[0])):
            want = run(real)["logits"][0]
        true_ids = seen[0][0, : len(tokens)].cpu().numpy()
        with embedding_true_ids(model, Disguised(rows, columns, true_ids)):
            got = run(ids)["logits"][0]
    except torch.OutOfMemoryError:
        raise
    except (IndexError, RuntimeError, TypeError, ValueError):  # the model refuses a placeholder without its image
        return None
    same = not any(differ(got[[at, at, -1]], want[[at, at, -1]]) for at in range(len(tokens)))
    return dict(zip(tokens, true_ids.tolist(), strict=True)) if same else None
