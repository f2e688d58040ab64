"""Element-wise pieces that the kernels share."""

import triton
import triton.language as tl

from .. import softmax

FLOOR = tl.constexpr(softmax.FLOOR)


@triton.jit
def floored(d: tl.tensor) -> tl.tensor:
    return tl.where(d < FLOOR, FLOOR, d)  # tl.maximum would swallow a NaN


@triton.jit
def tanh(y: tl.tensor) -> tl.tensor:
    # The hardware's tanh is good to 5e-4 only, and the closed form cancels near 0.
    s = y * y
    series = y + y * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
    return tl.where(s < 0.0625, series, 1 - 2 / (tl.exp2(y * 2.8853900817779268) + 1))


@triton.jit
def load_terms(terms: tl.tensor, n_rows: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return tl.load(terms + rows), tl.load(terms + n_rows + rows), tl.load(terms + 2 * n_rows + rows)
