"""The PyTorch reference of each Triton kernel: the kernels' specification, and what the CPU runs.

Shapes: hidden (N, H), weight (V, H), bias (V,), labels and shift (N,), coefs (3, N), out (N, V).
A label may lie outside the V columns at hand. softmax.py defines z, d and E. Temporaries have a bounded size.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .softmax import GROUP_SIZE, LN2, MIN_EXPONENT, LogitTransform, RowStats, softmax_moments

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


def _raise_maxima(maxima: Tensor, z: Tensor, first_column: int) -> None:
    """Raises each group's entry in `maxima` to the largest of its scores in `z`, which starts at `first_column`."""
    first, skipped = divmod(first_column, GROUP_SIZE)
    padded = torch.nn.functional.pad(z, (skipped, -(skipped + z.shape[1]) % GROUP_SIZE), value=-torch.inf)
    found = padded.view(len(z), -1, GROUP_SIZE).amax(2)
    target = maxima[:, first : first + found.shape[1]]
    target.clamp_(min=found[:, : target.shape[1]])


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
    maxima: Tensor | None = None,
) -> Tensor:
    """Returns sum_exp and sum_exp_d, the sums of E and E * d without the label, as (2, N).

    `out`, if given, receives E, times `1 - z**2` under a softcap, and 0 at the label.
    `maxima` (N, V // GROUP_SIZE), if given, receives the largest z of each whole group.
    """
    sums = shift.new_zeros(2, len(hidden))
    if maxima is not None:
        maxima.fill_(-torch.inf)
    for columns, z in _scores(hidden, weight, bias, transform):
        if maxima is not None:
            _raise_maxima(maxima, z, columns.start)
        d = _exponent(z, shift, transform)
        e = d.exp2().masked_fill_(_is_label(labels, columns), 0)
        sums += torch.stack([e.sum(1), d.mul_(e).sum(1)])
        if out is not None:
            out[:, columns] = e if transform.softcap is None else e * (1 - z * z)
    return sums


def gradient_coefs(stats: RowStats, transform: LogitTransform, grad_outputs: Tensor) -> Tensor:
    """Computes the per-row coefficients of the raw logits' gradient.

    `grad_outputs` is (2, N): grad_log_probs and grad_entropy. The result is (3, N): exp_coef, entropy_coef, label_grad.
    The label's gradient is `label_grad`. Any other token's is `E * (exp_coef + entropy_coef * d)`, times `1 - z**2`
    under a softcap.
    """
    shifted_label, total, mean = softmax_moments(stats, transform)
    grad_log_probs, grad_entropy = grad_outputs / total  # E / total is a probability
    linear = transform.scale / transform.temperature
    centered_label = shifted_label.clamp(min=MIN_EXPONENT) - mean
    label_grad = grad_log_probs * stats.sum_exp - grad_entropy * shifted_label.exp() * centered_label
    exp_coef = (grad_entropy * mean - grad_log_probs) * linear
    return torch.stack([exp_coef, grad_entropy * (-LN2 * linear), label_grad * transform.derivative(stats.label_score)])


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


def logit_sums(logits: Tensor, labels: Tensor, transform: LogitTransform, maxima: Tensor | None = None) -> Tensor:
    """Returns the fields of `RowStats`, as (4, A * B), from logits (A, B, V).

    A skipped row gets zeros, which give a log-probability and an entropy of 0. `maxima` is as in `exp_sums`.
    """
    out = torch.empty(4, len(labels), dtype=torch.float32)
    for rows, z in _logit_rows(logits):
        label = labels[rows].clamp(min=0)[:, None]
        shift = z.amax(1)
        d = _exponent(z, shift, transform)
        e = d.exp2().scatter_(1, label, 0)
        out[:, rows] = torch.stack([z.gather(1, label)[:, 0], shift, e.sum(1), (e * d).sum(1)])
        if maxima is not None:
            _raise_maxima(maxima[rows].fill_(-torch.inf), z, 0)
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


def scores(hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform, out: Tensor) -> None:
    """Writes every score z to `out`, in fp32. A GPU uses cuBLAS for this."""
    for columns, z in _scores(hidden, weight, bias, transform):
        out[:, columns] = z


def selected_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, transform: LogitTransform
) -> Tensor:
    """Returns the scores z of each row's `ids` (N, K), in fp32, and 0 where an id is -1."""
    dtype, real = _accumulation_dtype(transform), ids.clamp(min=0)
    parts = _slices(len(ids), ids.shape[1] * hidden.shape[1])
    raw = torch.cat([(hidden[rows, None].to(dtype) * weight[real[rows]]).sum(2) for rows in parts])
    return _cap(raw if bias is None else raw + bias[real], transform).masked_fill_(ids < 0, 0)


def without_repeats(ids: Tensor) -> Tensor:
    """Returns `ids` (N, K) with -1 for each that occurs earlier in its row."""
    ordered, order = ids.sort(dim=1, stable=True)
    is_new = ordered.diff(dim=1, prepend=torch.full_like(ordered[:, :1], -1)) != 0
    return torch.empty_like(ids).scatter_(1, order, ordered.where(is_new, -1))


def weighted_row_sums(matrix: Tensor, index: Tensor, factors: Tensor, offsets: Tensor, out: Tensor, add: bool) -> None:
    """Writes the sum of `factors[j] * matrix[index[j]]` over `offsets[i] <= j < offsets[i + 1]` to `out[i]`.

    Sums are taken in fp32, and start from `out` if `add`. An index of -1 is skipped.
    """
    total = out.float() if add else torch.zeros_like(out, dtype=torch.float32)
    entries = torch.arange(int(offsets[0]), int(offsets[-1]))
    entries = entries[index[entries] >= 0]
    for part in _slices(len(entries), matrix.shape[1]):
        j = entries[part]
        total.index_add_(0, torch.searchsorted(offsets, j, right=True) - 1, factors[j, None] * matrix[index[j]])
    out.copy_(total)


def clear_columns(chunk: Tensor, ids: Tensor, first_column: int) -> None:
    """Writes 0 at each row's `ids` (N, K) in `chunk`, whose columns are the tokens from `first_column` on."""
    inside = (ids >= first_column) & (ids < first_column + chunk.shape[1])
    chunk[inside.nonzero()[:, 0], ids[inside] - first_column] = 0


def largest(values: Tensor, k: int) -> Tensor:
    """Returns the columns (N, k) of the `k` largest of each row of the fp32 `values`, in any order. NaN is largest."""
    return values.topk(k, sorted=False).indices


def group_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, groups: Tensor, transform: LogitTransform
) -> Tensor:
    """Returns the scores z of each row's `groups` (N, K), fp32 (N, K * GROUP_SIZE). Those past V are undefined."""
    out = hidden.new_empty(groups.numel(), GROUP_SIZE, dtype=torch.float32)
    ordered, order = groups.flatten().sort()
    present, counts = ordered.unique_consecutive(return_counts=True)
    for group, entries in zip(present.tolist(), order.split(counts.tolist()), strict=True):
        tokens, rows = slice(group * GROUP_SIZE, (group + 1) * GROUP_SIZE), entries // groups.shape[1]
        for columns, z in _scores(hidden[rows], weight[tokens], None if bias is None else bias[tokens], transform):
            out[entries, columns] = z
    return out.view(len(groups), -1)


# The divergence's kernels read the scores of two models, p and q, each (N, V) with its `scale_log2`. `norms` (4, N)
# holds p's shift and log2 of its sum of E, and then q's. Logarithms are in base 2.


def _log2_probs(z: Tensor, scale_log2: float, norms: Tensor) -> Tensor:
    return ((z.float() - norms[0, :, None]) * scale_log2 - norms[1, :, None]).clamp_(max=0)


def _weighted(log_p: Tensor, values: Tensor) -> Tensor:
    """Returns `p * values`, and 0 wherever p is."""
    p = log_p.exp2()
    return torch.where(p == 0, 0, p * values)


def _over_mixture(log_p: Tensor, log_q: Tensor, beta: float) -> tuple[Tensor, Tensor]:
    """Returns log(p / m) and log(q / m), for the mixture `m = (1 - beta) * p + beta * q`."""
    ratio = log_q.clamp(min=MIN_EXPONENT) - log_p.clamp(min=MIN_EXPONENT)
    smaller = (-ratio.abs()).exp2()
    log_mixture = torch.where(ratio > 0, beta + (1 - beta) * smaller, (1 - beta) + beta * smaller).log2()
    return -log_mixture - ratio.clamp(min=0), ratio.clamp(max=0) - log_mixture


def norms_and_kl(z_p: Tensor, z_q: Tensor, scale_p: float, scale_q: float) -> Tensor:
    """Returns `norms` and then KL(p || q), as (5, N)."""
    out = torch.empty(5, len(z_p), dtype=torch.float32)
    for rows in _slices(*z_p.shape):
        logs = []
        for z, scale, norms in (z_p[rows], scale_p, out[:2, rows]), (z_q[rows], scale_q, out[2:4, rows]):
            norms[0] = z.amax(1)
            norms[1] = ((z.float() - norms[0, :, None]) * scale).exp2_().sum(1).log2()
            logs.append(_log2_probs(z, scale, norms))
        out[4, rows] = _weighted(logs[0], logs[0] - logs[1]).sum(1)
    return out


def kl_to_mixture(z_p: Tensor, z_q: Tensor, scale_p: float, scale_q: float, norms: Tensor, beta: float) -> Tensor:
    """Returns KL(p || m) and KL(q || m), as (2, N)."""
    out = torch.empty(2, len(z_p), dtype=torch.float32)
    for rows in _slices(*z_p.shape):
        logs = _log2_probs(z_p[rows], scale_p, norms[:2, rows]), _log2_probs(z_q[rows], scale_q, norms[2:, rows])
        for i, ratio in enumerate(_over_mixture(*logs, beta)):
            # The probabilities sum to 1 only roughly, and the gradient subtracts this mean from values close to it.
            out[i, rows] = _weighted(logs[i], ratio).sum(1) / logs[i].exp2().sum(1)
    return out


def divergence_gradient(
    z_p: Tensor,
    z_q: Tensor,
    scale_p: float,
    scale_q: float,
    stats: Tensor,
    beta: float,
    capped: bool,
    factors: Tensor | None,
    out: Tensor,
) -> None:
    """Writes `p - q` to `out` if beta is 0, and else `p * (log(p / m) - KL(p || m))`, where m is q if beta is 1.

    `stats` (5, N) is `norms` and that KL. The result is multiplied by `1 - z_p**2` if `capped`, and by `factors` (N,).
    """
    for rows in _slices(*z_p.shape):
        log_p, log_q = (
            _log2_probs(z_p[rows], scale_p, stats[:2, rows]),
            _log2_probs(z_q[rows], scale_q, stats[2:, rows]),
        )
        if beta == 0:
            gradient = log_p.exp2() - log_q.exp2()
        else:
            ratio = log_p - log_q if beta == 1 else _over_mixture(log_p, log_q, beta)[0]
            gradient = _weighted(log_p, ratio - stats[4, rows, None])
        if capped:
            gradient *= 1 - z_p[rows] ** 2
        out[rows] = gradient if factors is None else gradient * factors[rows, None]
