"""Runs Qwen4's indexed attention, which picks each query's keys by a learned score, on a packed batch.

No kernel here does that, so the layer's own code runs on the samples laid out one in a row. The rest of the model stays
packed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ..metadata import AttentionMetadata


def in_rows(
    forward: Callable[..., Any],
    config: Any,
    metadata: AttentionMetadata,
    hidden_states: Tensor,
    position_embeddings: tuple[Tensor, ...],
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """What an attention layer's `forward` gives when each sample is a row of its own."""
    shape = hidden_states.shape[:2]
    states, *embeddings = [
        metadata.to_rows(t.expand(*shape, -1).flatten(0, 1)) for t in (hidden_states, *position_embeddings)
    ]
    # Attention multiplies masked values by 0. So a NaN would reach the tokens before it, which other samples share.
    broken = ~states.isfinite().all(-1, keepdim=True)
    mask = masking_utils.create_compression_mask(config, states, None)
    out, _ = forward(states.masked_fill(broken, 0), tuple(embeddings), attention_mask=mask, in_rows=True, **kwargs)
    out = out.masked_fill(broken.cumsum(1) > 0, torch.nan)
    return metadata.from_rows(out, shape[0] * shape[1]).unflatten(0, shape), None
