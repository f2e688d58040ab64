"""Puts a rank's results back in the caller's shape."""

from typing import Any, NoReturn

from torch import Tensor
from torch.nn.functional import pad

from ..distributed.group import Ring
from ..layout import Layout
from ..layout.upload import upload

_HOW = {
    "logits": "Logits are built only on request: pass return_logits=True.",
    "entropy": "Entropy is returned only on request: pass return_entropy=True.",
    "aux_loss": 'This model has no load-balancing loss: test `"aux_loss" in output` first.',
    "last_hidden_state": "Hidden states are returned only on request: pass return_hidden_states=True.",
    "top_ids": "The likeliest tokens are returned only on request: pass return_top_k.",
    "top_log_probs": "The likeliest tokens are returned only on request: pass return_top_k.",
    "score_log_probs": "There were no ids to score: pass score_ids.",
    "divergence": "There was no model to compare with: pass teacher.",
    "routed_experts": "Routes are returned only on request: pass return_routed_experts=True.",
}


class ActorOutput(dict[str, Tensor]):
    """Holds what a forward was asked for beside the log-probabilities, by key or by attribute."""

    def __missing__(self, key: str) -> NoReturn:
        raise KeyError(_HOW.get(key, key))

    def __getattr__(self, name: str) -> Tensor:
        if name not in self:
            raise AttributeError(_HOW.get(name, f"The output has no {name!r}; it holds {list(self)}."))
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def by_scored_token(values: Tensor, layout: Layout, ring: Ring | None) -> Tensor:
    """This rank's (M, ...) to the batch's (scored tokens, ...)."""
    if ring is not None:
        values = ring.gather(pad(values, (0, 0) * (values.ndim - 1) + (0, layout.row_capacity - len(values))))
    return values[upload(layout.results, values.device)]


def restore(values: Tensor, layout: Layout, ring: Ring | None) -> Tensor:
    """This rank's (M, ...) to the batch's (B, S - lag, ...), with 0, or -1 for integers, where nothing was scored."""
    (rows, width), trailing = layout.batch.shape, values.shape[1:]
    width -= layout.batch.lag
    blank = values.new_full((rows * width, *trailing), 0 if values.is_floating_point() else -1)
    found = by_scored_token(values, layout, ring)
    return blank.index_copy(0, upload(layout.batch.columns, values.device), found).view(rows, width, *trailing)


def restore_tokens(values: Tensor, layout: Layout, ring: Ring | None) -> Tensor:
    """This rank's (N, ...) to the batch's (B, S, ...), with 0, or -1 for integers, at padding."""
    (rows, width), device = layout.batch.shape, values.device
    values = values if ring is None else ring.gather(values)
    placed = values.new_full((rows * width, *values.shape[1:]), 0 if values.is_floating_point() else -1)
    placed[upload(layout.batch.batch_index, device)] = values[upload(layout.packed_index, device)]
    return placed.unflatten(0, (rows, width))


def restore_logits(logits: Tensor, layout: Layout, ring: Ring | None, padded: bool) -> Tensor:
    """This rank's (N, V) to the batch's (B, S, V) with zeros at padding, or else to (1, T, V) in plain order.

    On a ring the latter is this rank's equal slice, with zeros past the end.
    """
    device, tokens = logits.device, len(layout.packed_index)
    if padded:
        return restore_tokens(logits, layout, ring)
    if ring is not None:
        real = int(layout.multiplicity.sum())
        return pad(logits[:real], (0, 0, 0, -(-tokens // ring.size) - real))[None]
    if layout.segments.kv_indices is not None:
        return logits[upload(layout.packed_index, device)][None]
    return logits[None, :tokens]
