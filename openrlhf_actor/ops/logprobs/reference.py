"""The PyTorch reference of each Triton kernel: the kernels' specification, and what the CPU runs.

Shapes: hidden (N, H), weight (V, H), bias (V,), labels and shift (N,), coefs (3, N), out (N, V).
A label may lie outside the V columns at hand. softmax.py defines z, d and E. Temporaries have a bounded size.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .softmax import MIN_EXPONENT, LogitTransform

BLOCK_ROWS = 2048  # the most rows in a block
CHUNK_COLUMNS = 4096  # vocabulary columns in a chunk of a full block
EXP_SCRATCH_BYTES = 128 << 20  # the most that a frozen head's forward holds of E at once
_MAX_ELEMENTS = 1 << 21  # elements in one temporary
_MAX_FP32_MAGNIFICATION = 16  # of a raw logit's rounding error, by scale / temperature


def _slices(length: int, across: int) -> Iterator[slice]:
    """Splits `length` into slices that, at `across` elements for each index, fit in one temporary."""
    step = max(1, _MAX_ELEMENTS // max(1, across))
    return (slice(start, min(start + step, length)) for start in range(0, length, step))


def _accumulation_dtype(transform: LogitTransform) -> torch.dtype:
    """Returns the dtype in which to compute scores before they are rounded to fp32."""
    # A BLAS sums in an order that depends on the shapes, so in fp32 a score that backward recomputes can differ from
    # forward's in its last bits. A low temperature turns that into a large factor on E. Rounded from float64, the two
    # agree. The kernels need no such step: their tiles, and so their order, do not depend on the number of rows.
    return torch.float64 if transform.scale / transform.temperature > _MAX_FP32_MAGNIFICATION else torch.float32


def _cap(raw: Tensor, transform: LogitTransform) -> Tensor:
    """Turns raw logits into fp32 scores z."""
    return (raw if transform.tanh_scale is None else torch.tanh(raw * transform.tanh_scale)).float()


def _scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform
) -> Iterator[tuple[slice, Tensor]]:
    """Yields slices of the vocabulary, each with its scores z, fp32 (N, columns)."""
    hidden = hidden.to(_accumulation_dtype(transform))
    for columns in _slices(len(weight), max(hidden.shape)):
        raw = hidden @ weight[columns].to(hidden.dtype).T
        yield columns, _cap(raw if bias is None else raw.add_(bias[columns]), transform)


def _is_label(labels: Tensor, columns: slice) -> Tensor:
    return labels[:, None] == torch.arange(columns.start, columns.stop)


def _exponent(z: Tensor, shift: Tensor, transform: LogitTransform) -> Tensor:
    return (z - shift[:, None]).mul_(transform.scale_log2).clamp_(min=MIN_EXPONENT)


def _gradient(e: Tensor, d: Tensor, is_label: Tensor, coefs: Tensor) -> Tensor:
    exp_coef, entropy_coef, label_grad = coefs[:, :, None]
    return torch.where(is_label, label_grad, e * (exp_coef + entropy_coef * d))


def label_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, transform: LogitTransform
) -> Tensor:
    """Returns the score z of each row's label, fp32 (N,)."""
    dtype = _accumulation_dtype(transform)
    raw = torch.cat([(hidden[rows].to(dtype) * weight[labels[rows]]).sum(1) for rows in _slices(*hidden.shape)])
    return _cap(raw if bias is None else raw + bias[labels], transform)


def max_scores(hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform) -> Tensor:
    """Returns each row's largest score z, fp32 (N,)."""
    return torch.stack([z.amax(1) for _, z in _scores(hidden, weight, bias, transform)]).amax(0)


def exp_sums(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    shift: Tensor,
    transform: LogitTransform,
    out: Tensor | None,
) -> Tensor:
    """Returns sum_exp and sum_exp_d, the sums of E and E * d without the label, as (2, N).

    `out`, if given, receives E, times `1 - z**2` under a softcap, and 0 at the label.
    """
    sums = shift.new_zeros(2, len(hidden))
    for columns, z in _scores(hidden, weight, bias, transform):
        d = _exponent(z, shift, transform)
        e = d.exp2().masked_fill_(_is_label(labels, columns), 0)
        sums += torch.stack([e.sum(1), d.mul_(e).sum(1)])
        if out is not None:
            out[:, columns] = e if transform.softcap is None else e * (1 - z * z)
    return sums


def recompute_gradient(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    shift: Tensor,
    coefs: Tensor,
    transform: LogitTransform,
    out: Tensor,
) -> None:
    """Writes the raw logits' gradient to `out`, recomputing E from hidden and weight."""
    for columns, z in _scores(hidden, weight, bias, transform):
        d = _exponent(z, shift, transform)
        e = d.exp2() if transform.softcap is None else d.exp2() * (1 - z * z)
        out[:, columns] = _gradient(e, d, _is_label(labels, columns), coefs)


def gradient_from_exp(saved_exp: Tensor, index: Tensor, labels: Tensor, coefs: Tensor, out: Tensor) -> None:
    """Writes the raw logits' gradient to `out`, reading E from the rows `index` (N,) of `saved_exp`.

    Under a softcap, entropy_coef must be 0.
    """
    for columns in _slices(saved_exp.shape[1], len(index)):
        e = saved_exp[index, columns].float()
        out[:, columns] = _gradient(e, e.log2().clamp_(min=MIN_EXPONENT), _is_label(labels, columns), coefs)


def _logit_rows(logits: Tensor) -> Iterator[tuple[slice, Tensor]]:
    """Yields slices of the A * B rows of logits (A, B, V), each with its logits in fp32."""
    outer, inner, width = logits.shape
    for i in range(outer):
        for rows in _slices(inner, width):
            yield slice(i * inner + rows.start, i * inner + rows.stop), logits[i, rows].float()


def logit_sums(logits: Tensor, labels: Tensor, transform: LogitTransform) -> Tensor:
    """Returns the fields of `RowStats`, as (4, A * B), from logits (A, B, V).

    A skipped row gets zeros, which give a log-probability and an entropy of 0.
    """
    out = torch.empty(4, len(labels), dtype=torch.float32)
    for rows, z in _logit_rows(logits):
        label = labels[rows].clamp(min=0)[:, None]
        shift = z.amax(1)
        d = _exponent(z, shift, transform)
        e = d.exp2().scatter_(1, label, 0)
        out[:, rows] = torch.stack([z.gather(1, label)[:, 0], shift, e.sum(1), (e * d).sum(1)])
    return out.masked_fill_(labels < 0, 0)


def logit_gradient(
    logits: Tensor, labels: Tensor, shift: Tensor, coefs: Tensor, transform: LogitTransform, out: Tensor
) -> None:
    """Writes the gradient of logits (A, B, V) to `out` (A * B, V)."""
    for rows, z in _logit_rows(logits):
        d = _exponent(z, shift[rows], transform)
        gradient = _gradient(d.exp2(), d, _is_label(labels[rows], slice(0, z.shape[1])), coefs[:, rows])
        out[rows] = gradient.masked_fill_(labels[rows, None] < 0, 0)


def scale_rows(matrix: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """Multiplies each row of `matrix` (N, H) by its entry in `factors` (N,), and rounds the result to `dtype`."""
    return torch.mul(matrix, factors[:, None], out=matrix.new_empty(matrix.shape, dtype=dtype))
