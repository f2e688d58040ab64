"""Each Triton kernel in plain PyTorch, a bounded piece at a time. These definitions are the kernels' specification.

Shapes: hidden (N, H), weight (V, H), bias (V,), labels and shift (N,), terms (3, N), out (N, V).
A label may lie outside the V columns at hand.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .softmax import FLOOR, Form

BLOCK_ROWS = 2048
SLAB_COLUMNS = 4096
PULL_BYTES = 128 << 20
_PIECE = 1 << 21  # elements in one temporary


def _pieces(length: int, across: int) -> Iterator[slice]:
    step = max(1, _PIECE // max(1, across))
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def _cap(raw: Tensor, form: Form) -> Tensor:
    return raw if form.squash is None else torch.tanh(raw * form.squash)


def _scores(hidden: Tensor, weight: Tensor, bias: Tensor | None, form: Form) -> Iterator[tuple[slice, Tensor]]:
    hidden = hidden.float()
    for columns in _pieces(len(weight), max(hidden.shape)):
        raw = hidden @ weight[columns].float().T
        yield columns, _cap(raw if bias is None else raw.add_(bias[columns]), form)


def _is_label(labels: Tensor, columns: slice) -> Tensor:
    return labels[:, None] == torch.arange(columns.start, columns.stop)


def _bits(z: Tensor, shift: Tensor, form: Form) -> Tensor:
    return (z - shift[:, None]).mul_(form.gain).clamp_(min=FLOOR)


def _gradient(e: Tensor, d: Tensor, is_label: Tensor, terms: Tensor) -> Tensor:
    base, tilt, at_label = terms[:, :, None]
    return torch.where(is_label, at_label, e * (base + tilt * d))


def label_scores(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, form: Form) -> Tensor:
    raw = torch.cat([(hidden[rows].float() * weight[labels[rows]]).sum(1) for rows in _pieces(*hidden.shape)])
    return _cap(raw if bias is None else raw + bias[labels], form)


def max_scores(hidden: Tensor, weight: Tensor, bias: Tensor | None, form: Form) -> Tensor:
    return torch.stack([z.amax(1) for _, z in _scores(hidden, weight, bias, form)]).amax(0)


def exp_sums(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, shift: Tensor, form: Form, out: Tensor | None
) -> Tensor:
    """The sums of E and E * d, as (2, N). `out` receives E, times `1 - z**2` under a softcap, and 0 at the label."""
    sums = shift.new_zeros(2, len(hidden))
    for columns, z in _scores(hidden, weight, bias, form):
        d = _bits(z, shift, form)
        e = d.exp2().masked_fill_(_is_label(labels, columns), 0)
        sums += torch.stack([e.sum(1), d.mul_(e).sum(1)])
        if out is not None:
            out[:, columns] = e if form.softcap is None else e * (1 - z * z)
    return sums


def recompute_gradient(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    shift: Tensor,
    terms: Tensor,
    form: Form,
    out: Tensor,
) -> None:
    """Writes the raw logits' gradient."""
    for columns, z in _scores(hidden, weight, bias, form):
        d = _bits(z, shift, form)
        e = d.exp2() if form.softcap is None else d.exp2() * (1 - z * z)
        out[:, columns] = _gradient(e, d, _is_label(labels, columns), terms)


def reweigh(kept: Tensor, index: Tensor, labels: Tensor, terms: Tensor, out: Tensor) -> None:
    """Writes the raw logits' gradient from the rows `index` of a stored E. Under a softcap the tilt must be 0."""
    for columns in _pieces(kept.shape[1], len(index)):
        e = kept[index, columns].float()
        out[:, columns] = _gradient(e, e.log2().clamp_(min=FLOOR), _is_label(labels, columns), terms)


def _logit_rows(logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
    outer, inner, width = logits.shape
    for i in range(outer):
        for rows in _pieces(inner, width):
            yield slice(i * inner + rows.start, i * inner + rows.stop), logits[i, rows].float()


def logit_sums(logits: Tensor, labels: Tensor, form: Form) -> Tensor:
    """The fields of `Rows`, as (4, A * B), from logits (A, B, V). A skipped row reads as certain: (0, 0, 0, 0)."""
    out = torch.empty(4, len(labels), dtype=torch.float32)
    for rows, z in _logit_rows(logits):
        label = labels[rows].clamp(min=0)[:, None]
        shift = z.amax(1)
        d = _bits(z, shift, form)
        e = d.exp2().scatter_(1, label, 0)
        out[:, rows] = torch.stack([z.gather(1, label)[:, 0], shift, e.sum(1), (e * d).sum(1)])
    return out.masked_fill_(labels < 0, 0)


def logit_gradient(logits: Tensor, labels: Tensor, shift: Tensor, terms: Tensor, form: Form, out: Tensor) -> None:
    """Writes the gradient of logits (A, B, V) to `out` (A * B, V)."""
    for rows, z in _logit_rows(logits):
        d = _bits(z, shift[rows], form)
        gradient = _gradient(d.exp2(), d, _is_label(labels[rows], slice(0, z.shape[1])), terms[:, rows])
        out[rows] = gradient.masked_fill_(labels[rows, None] < 0, 0)


def scale_rows(matrix: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.mul(matrix, factors[:, None], out=matrix.new_empty(matrix.shape, dtype=dtype))
