"""Copies each token's key and value to the segments that see it, and sums the copies' gradients."""

from torch import Tensor

from ..dispatch import uses_triton
from . import reference
from .segments import Varlen


def gather(tokens: Tensor, varlen: Varlen) -> Tensor:
    """(T, ...) by token to (K, ...) by key."""
    return tokens.index_select(0, varlen.kv_indices) if varlen.kv_indices.numel() else tokens


def sum_copies(grad: Tensor, varlen: Varlen, out: Tensor) -> None:
    """The transpose of `gather`: (K, heads, D) to `out` (T, heads * D), summed in fp32 and in a fixed order."""
    sum_rows(grad.flatten(1), *varlen.kv_copies, out)


def sum_rows(matrix: Tensor, order: Tensor, offsets: Tensor, out: Tensor) -> None:
    """`reference.sum_rows`, or its kernel."""
    chosen = reference.sum_rows
    if uses_triton(matrix):
        from .kernels import sum_rows as chosen  # Triton is absent off Linux
    chosen(matrix, order, offsets, out)


def scatter(grad: Tensor, varlen: Varlen) -> Tensor:
    """The gradient of `gather`'s input: (K, heads, D) to (T, heads, D)."""
    if not varlen.kv_indices.numel():
        return grad.contiguous()
    total = grad.new_empty(varlen.kv_tokens, *grad.shape[1:])
    sum_copies(grad, varlen, total.flatten(1))
    return total
