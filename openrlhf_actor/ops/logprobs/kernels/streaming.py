"""Kernels that stream over a matrix already in memory: logits, a saved chunk of E, or gradients."""

import triton
import triton.language as tl

from ...triton_utils import narrowed
from .elementwise import GROUP_SIZE, LN2, MIN_EXPONENT, clamp_exponent, load_coefs


@triton.jit(
    do_not_specialize=["n_rows"],
    do_not_specialize_on_alignment=["label_score", "shift", "sum_exp", "sum_exp_d", "grad_outputs"],
)
def gradient_coefs(
    label_score: tl.tensor,
    shift: tl.tensor,
    sum_exp: tl.tensor,
    sum_exp_d: tl.tensor,
    grad_outputs: tl.tensor,
    out: tl.tensor,
    n_rows: tl.int32,
    scale_log2: tl.tensor,
    linear: tl.tensor,
    CAPPED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes exp_coef, entropy_coef and label_grad to `out` (3, n_rows)."""
    # One launch for two dozen of PyTorch's, at a point where the device is idle until the host is through with them.
    lanes = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rows, real = tl.minimum(lanes, n_rows - 1), lanes < n_rows
    z, others = tl.load(label_score + rows), tl.load(sum_exp + rows)
    d = clamp_exponent((z - tl.load(shift + rows)) * scale_log2)
    e = tl.exp2(d)
    total = others + e
    mean = (tl.load(sum_exp_d + rows) + e * d) / total * LN2
    grad_log_probs, grad_entropy = tl.load(grad_outputs + rows) / total, tl.load(grad_outputs + n_rows + rows) / total
    derivative = linear * (1 - z * z) if CAPPED else linear
    label_grad = (grad_log_probs * others - grad_entropy * e * (d * LN2 - mean)) * derivative
    tl.store(out + lanes, (grad_entropy * mean - grad_log_probs) * linear, mask=real)
    tl.store(out + n_rows + lanes, grad_entropy * (linear * -LN2), mask=real)
    tl.store(out + 2 * n_rows + lanes, label_grad, mask=real)


@triton.jit(do_not_specialize=["n_rows"], do_not_specialize_on_alignment=["index", "labels", "coefs"])
def gradient_from_exp(
    saved_exp: tl.tensor,
    index: tl.tensor,
    labels: tl.tensor,
    coefs: tl.tensor,
    out: tl.tensor,
    n_rows: tl.int32,
    n_columns: tl.tensor,  # rounded up into the rows' padding, so that accesses are vectors
    saved_exp_stride: tl.tensor,
    out_stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the raw logits' gradient to `out`, reading E from the rows `index` of `saved_exp`."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    exp_coef, entropy_coef, label_grad = load_coefs(coefs, n_rows, row)
    source = saved_exp + tl.load(index + row) * saved_exp_stride
    e = tl.load(source + columns, mask=columns < n_columns, other=0.0).to(tl.float32)
    gradient = e * (exp_coef + entropy_coef * tl.where(e > 0, tl.log2(tl.abs(e)), MIN_EXPONENT))
    gradient = tl.where(columns == tl.load(labels + row).to(tl.int32), label_grad, gradient)
    tl.store(out + row * out_stride + columns, narrowed(gradient, out.dtype.element_ty), mask=columns < n_columns)


@triton.jit
def _row_start(
    logits: tl.tensor,
    row: tl.tensor,
    inner: tl.tensor,
    outer_stride: tl.tensor,
    inner_stride: tl.tensor,
    ALIGN: tl.constexpr,
) -> tl.tensor:
    """Returns the address of flat row `row` in logits (A, inner, V)."""
    return logits + (row // inner * outer_stride + row % inner * inner_stride) * ALIGN


_BATCH_DEPENDENT = ["n_rows", "inner", "outer_stride", "inner_stride"]


@triton.jit(do_not_specialize=_BATCH_DEPENDENT, do_not_specialize_on_alignment=["labels"])
def logit_sums(
    logits: tl.tensor,
    labels: tl.tensor,
    out: tl.tensor,  # (4, n_rows), zeroed
    maxima: tl.tensor | None,  # (n_rows, whole groups)
    n_rows: tl.int32,
    inner: tl.int32,
    outer_stride: tl.int64,  # both strides count in ALIGN elements
    inner_stride: tl.int64,
    scale_log2: tl.tensor,
    V: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes one row's `RowStats` to `out`, by an online softmax whose shift is the running maximum."""
    row = tl.program_id(0).to(tl.int64)
    label = tl.load(labels + row).to(tl.int32)
    if label >= 0:
        start = _row_start(logits, row, inner, outer_stride, inner_stride, ALIGN)
        shift = tl.full((), -3.4028234663852886e38, tl.float32)  # finite, for rows that start with -inf
        sum_exp, sum_exp_d = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
        for first in range(0, V, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            z = tl.load(start + columns, mask=columns < V, other=0.0).to(tl.float32)
            z = tl.where(columns < V, z, float("-inf"))
            if maxima is not None:
                groups, n_groups = first // GROUP_SIZE + tl.arange(0, BLOCK // GROUP_SIZE), V // GROUP_SIZE
                largest = tl.max(tl.reshape(z, (BLOCK // GROUP_SIZE, GROUP_SIZE)), 1)
                tl.store(maxima + row * n_groups + groups, largest, mask=groups < n_groups)
            new_shift = tl.maximum(shift, tl.max(z, 0))
            rescale_log2, d = (
                clamp_exponent((shift - new_shift) * scale_log2),
                clamp_exponent((z - new_shift) * scale_log2),
            )
            e = tl.where(columns == label, 0.0, tl.exp2(d))
            sum_exp_d = (sum_exp_d + sum_exp * rescale_log2) * tl.exp2(rescale_log2) + e * d
            sum_exp = sum_exp * tl.exp2(rescale_log2) + e
            shift = new_shift
        tl.store(out + row, tl.load(start + label).to(tl.float32))
        tl.store(out + n_rows + row, shift)
        tl.store(out + 2 * n_rows + row, tl.sum(sum_exp, 0))
        tl.store(out + 3 * n_rows + row, tl.sum(sum_exp_d, 0))


@triton.jit(do_not_specialize=_BATCH_DEPENDENT, do_not_specialize_on_alignment=["labels", "shift", "coefs"])
def logit_gradient(
    logits: tl.tensor,
    labels: tl.tensor,
    shift: tl.tensor,
    coefs: tl.tensor,
    out: tl.tensor,
    n_rows: tl.int32,
    inner: tl.int32,
    outer_stride: tl.int64,
    inner_stride: tl.int64,
    scale_log2: tl.tensor,
    V: tl.constexpr,
    ALIGN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Writes the logits' gradient to `out` (n_rows, V), with zeros in skipped rows."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    label = tl.load(labels + row).to(tl.int32)
    gradient = tl.zeros((BLOCK,), tl.float32)
    if label >= 0:
        exp_coef, entropy_coef, label_grad = load_coefs(coefs, n_rows, row)
        start = _row_start(logits, row, inner, outer_stride, inner_stride, ALIGN)
        z = tl.load(start + columns, mask=columns < V, other=0.0).to(tl.float32)
        d = clamp_exponent((z - tl.load(shift + row)) * scale_log2)
        gradient = tl.where(columns == label, label_grad, tl.exp2(d) * (exp_coef + entropy_coef * d))
    tl.store(out + row * V + columns, narrowed(gradient, out.dtype.element_ty), mask=columns < V)


@triton.jit(do_not_specialize_on_alignment=["factors"])
def scale_rows(
    matrix: tl.tensor, factors: tl.tensor, out: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Writes each row of `matrix`, times its entry in `factors`, to `out`."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    scaled = tl.load(matrix + row * stride + columns, mask=columns < WIDTH).to(tl.float32) * tl.load(factors + row)
    tl.store(out + row * WIDTH + columns, narrowed(scaled, out.dtype.element_ty), mask=columns < WIDTH)
