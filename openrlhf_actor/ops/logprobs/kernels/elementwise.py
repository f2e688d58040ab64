"""Element-wise pieces that the kernels share."""

import triton
import triton.language as tl

from .. import softmax

MIN_EXPONENT = tl.constexpr(softmax.MIN_EXPONENT)
LN2 = tl.constexpr(softmax.LN2)
GROUP_SIZE = tl.constexpr(softmax.GROUP_SIZE)


@triton.jit
def clamp_exponent(d: tl.tensor) -> tl.tensor:
    """Clamps `d` from below at MIN_EXPONENT, and keeps NaN."""
    return tl.where(d < MIN_EXPONENT, MIN_EXPONENT, d)  # tl.maximum would swallow a NaN


@triton.jit
def tanh(y: tl.tensor) -> tl.tensor:
    """Computes tanh to fp32 precision."""
    # The hardware's tanh is good to 5e-4 only, and the closed form cancels near 0.
    s = y * y
    series = y + y * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
    return tl.where(s < 0.0625, series, 1 - 2 / (tl.exp2(y * 2.8853900817779268) + 1))


@triton.jit
def load_coefs(coefs: tl.tensor, n_rows: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Loads exp_coef, entropy_coef and label_grad for `rows` from `coefs` (3, n_rows)."""
    return tl.load(coefs + rows), tl.load(coefs + n_rows + rows), tl.load(coefs + 2 * n_rows + rows)
