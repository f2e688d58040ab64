"""Launch helpers and casts that every operator's Triton kernels use. Importing this imports Triton."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def run(kernel: Any, grid: tuple[int, ...], on: Tensor, *args: Any, **options: Any) -> None:
    """Launches `kernel` over `grid`, on the device of the tensor `on`."""
    with torch.cuda.device_of(on):  # Triton launches on the current device
        kernel[grid](*args, **options)


def with_unit_stride(tensor: Tensor) -> Tensor:
    """Returns `tensor` with a contiguous last axis, copying it only if needed."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def run_by_row(kernel: Any, out: Tensor, *args: Any) -> None:
    """Launches `kernel` with one program for each block of each row of `out`, and passes it WIDTH and BLOCK."""
    rows, width = out.shape
    block = min(1024, next_power_of_2(width))
    run(kernel, (rows, cdiv(width, block)), out, *args, WIDTH=width, BLOCK=block, num_warps=max(1, block // 512))


@triton.jit
def narrowed(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Casts the fp32 `value` to `dtype`, rounding to nearest."""
    if INTERPRETED and dtype == tl.bfloat16:  # the interpreter's cast does not round to nearest
        bits = value.to(tl.uint32, bitcast=True)
        return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return value.to(dtype)
