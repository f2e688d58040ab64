"""The Triton kernel behind `nucleus_threshold`. Positive floats are ordered as their bits, so it searches those."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import triton_utils

_BLOCK = 4096


@triton.jit(do_not_specialize=["shift"])
def _masses(
    weights: tl.tensor, lowest: tl.tensor, out: tl.tensor, shift: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """For each digit d of 16, the sum of a block's weights whose bits are at least `lowest + (d << shift)`."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    weight = tl.load(weights + row * WIDTH + columns, columns < WIDTH, 0.0)
    digits = (weight.to(tl.int32, bitcast=True) - tl.load(lowest + row)) >> shift
    out += (row * tl.num_programs(1) + block) * 16
    for digit in tl.static_range(16):
        tl.store(out + digit, tl.sum(tl.where(digits >= digit, weight, 0.0), 0))


def search(weights: Tensor, share: float) -> Tensor:
    """Settles four of the threshold's bits in each pass. No weight exceeds 1, so the two highest are 0."""
    weights, (rows, width) = weights.contiguous(), weights.shape
    lowest = weights.new_zeros(rows, 1, dtype=torch.int32)
    grid = rows, triton.cdiv(width, _BLOCK)
    parts = weights.new_empty(*grid, 16)
    target = None
    for shift in range(26, 0, -4):
        triton_utils.run(_masses, grid, weights, weights, lowest, parts, shift, WIDTH=width, BLOCK=_BLOCK)
        masses = parts.sum(1)
        target = share * masses[:, :1] if target is None else target
        lowest.add_((masses[:, 1:] >= target).sum(1, keepdim=True, dtype=torch.int32), alpha=1 << shift)
    return lowest.view(torch.float32)
