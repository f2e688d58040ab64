"""Splits the fused head's work into blocks of rows and chunks of the vocabulary, and allocates what it saves."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import backend_for
from .softmax import LogitTransform

_ALIGN = 256  # chunks start on tile boundaries, and their rows on cache lines
_SLACK = 2  # extra elements in each flat buffer, because torch.compile specialises on sizes of 0 and 1
_FREE_WORKSPACE = 512 << 20  # backward's accumulator counts against the budget beyond this


@dataclass(frozen=True)
class Problem:
    """The inputs of one call of the fused head."""

    hidden: Tensor  # (N, H)
    weight: Tensor  # (V, H)
    bias: Tensor | None  # (V,)
    labels: Tensor  # (N,), all inside the vocabulary
    transform: LogitTransform
    budget: int = 0  # bytes; a small one also keeps scratch memory small
    excluded: Tensor | None = None  # (N, K) ids, -1 pads: they count in the sums, and backward leaves them out
    maxima: Tensor | None = None  # (N, V // GROUP_SIZE): a forward that saves no E writes each group's largest z

    def tile(self, rows: slice, columns: slice) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        """Returns hidden, weight, bias and labels for `rows` and `columns`. Labels count from the first column."""
        bias = None if self.bias is None else self.bias[columns]
        labels = self.labels[rows] - columns.start if columns.start else self.labels[rows]
        return self.hidden[rows], self.weight[columns], bias, labels

    def select_rows(self, index: Tensor) -> "Problem":
        """Returns the same problem on a copy of the rows in `index`."""
        excluded = None if self.excluded is None else self.excluded[index]
        return replace(self, hidden=self.hidden[index], labels=self.labels[index], excluded=excluded, maxima=None)

    def clear_excluded(self, chunk: Tensor, rows: slice, first_column: int) -> None:
        """Writes 0 at the excluded ids in `chunk`, a part of E or of the logits' gradient."""
        if self.excluded is not None:
            backend_for(chunk).clear_columns(chunk, self.excluded[rows], first_column)

    def blocks(self) -> Iterator[slice]:
        """Splits the rows into blocks of even size, so that none is too short to fill the device."""
        rows = len(self.hidden)
        count = max(1, -(-rows // backend_for(self.hidden).BLOCK_ROWS))
        return spans(0, rows, round_up(max(1, -(-rows // count))))

    def chunks(self, start: int, stop: int) -> Iterator[slice]:
        """Splits the vocabulary columns from `start` to `stop` into chunks."""
        return spans(start, stop, self._chunk_width)

    def scratch(self) -> Tensor:
        """Allocates a buffer for one block of rows by one chunk of columns."""
        return self.hidden.new_empty(next(self.blocks()).stop, min(self._chunk_width, round_up(len(self.weight))))

    @property
    def _chunk_width(self) -> int:
        backend = backend_for(self.hidden)
        return backend.CHUNK_COLUMNS * min(8, max(1, backend.BLOCK_ROWS // len(self.hidden)))


class Saved(NamedTuple):
    """What forward saves for backward. At least one of `saved_exp` and `exp_times_weight` is empty."""

    stats: Tensor  # (4, N): the fields of RowStats
    saved_exp: Tensor  # (N, K): E for the first K columns, with -sum_exp at the label
    exp_times_weight: Tensor  # fp32 (N, H): the same matrix, all columns, times the weight


def round_up(size: int) -> int:
    """Rounds `size` up to a multiple of `_ALIGN`."""
    return (size + _ALIGN - 1) // _ALIGN * _ALIGN


def spans(start: int, stop: int, step: int) -> Iterator[slice]:
    """Splits the range from `start` to `stop` into slices of at most `step`."""
    return (slice(at, min(at + step, stop)) for at in range(start, stop, step))


def scratch_view(scratch: Tensor, rows: slice, columns: slice) -> Tensor:
    """Returns the top left of `scratch`, with as many rows and columns as the two slices have."""
    return scratch[: rows.stop - rows.start, : columns.stop - columns.start]


def matmul_into(out: Tensor, left: Tensor, right: Tensor, *, add: bool, alpha: float = 1.0) -> None:
    """Writes `alpha * left @ right` to `out`, or adds it if `add`. Accumulates in fp32 whatever the dtypes."""
    if out.is_cuda and out.dtype != left.dtype:
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(add), alpha=alpha, out=out)
    elif out.is_cuda or left.dtype == torch.float32:
        out.addmm_(left, right, beta=int(add), alpha=alpha)
    else:  # the CPU has no mixed-precision product
        total = out.float() if add else torch.zeros_like(out, dtype=torch.float32)
        for inner in spans(0, len(right), 1024):
            for rows in spans(0, len(left), 4096):
                total[rows].addmm_(left[rows, inner].float(), right[inner].float(), alpha=alpha)
        out.copy_(total)


def weighted_column_sums(coefs: Tensor, matrix: Tensor) -> Tensor:
    """`coefs @ matrix` in fp32. Each of `coefs` (N,) enters as two numbers of the matrix's dtype, for its digits."""
    high, sums = coefs.to(matrix.dtype), coefs.new_empty(2, matrix.shape[1])
    matmul_into(sums, torch.stack([high, (coefs - high).to(matrix.dtype)]), matrix, add=False)
    return sums.sum(0)


def allocate(hidden: Tensor, vocab_size: int, budget: int, trained: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Allocates the three buffers of `Saved`, within `budget` bytes. `unflatten` gives them their shapes.

    A `trained` head gets `saved_exp` and a frozen one `exp_times_weight`: each saves its backward the most products.
    """
    # Sizes may be symbolic. The buffers are flat and never empty, so that torch.compile has nothing to branch on.
    # Its disk cache does not see this function: a change of shapes here needs a new operator name.
    rows, hidden_size = hidden.shape
    accumulator = 4 * torch.sym_max(1, rows) * hidden_size
    exp_columns = product_columns = spare = 0
    if hidden.dtype != torch.float16:  # E needs fp32's exponent range
        if trained:
            spare = torch.sym_max(0, budget - torch.sym_max(0, accumulator - _FREE_WORKSPACE))
            fit = spare // (torch.sym_max(1, rows) * hidden.element_size() * _ALIGN) * _ALIGN
            exp_columns = torch.sym_min(fit, round_up(vocab_size))
        else:
            product_columns = hidden_size * torch.sym_min(1, budget // accumulator)
    return (
        hidden.new_empty(4, rows, dtype=torch.float32),
        _in_size_class(hidden, rows * exp_columns + _SLACK, spare // hidden.element_size()),
        hidden.new_empty(rows * product_columns + _SLACK, dtype=torch.float32),
    )


def _in_size_class(like: Tensor, size: int | torch.SymInt, max_size: int) -> Tensor:
    """Allocates `size` elements, in a storage rounded up to 3 significant bits but not past `max_size`."""
    # Without rounding, PyTorch adds a block of gigabytes to its cache for each batch a little larger than any before.
    if isinstance(size, torch.SymInt):
        return like.new_empty(size)
    step = 1 << max(0, size.bit_length() - 3)
    return like.new_empty(max(size, min(max_size, -(-size // step) * step))).resize_(size)


def unflatten(stats: Tensor, saved_exp: Tensor, exp_times_weight: Tensor) -> Saved:
    """Views the flat buffers from `allocate` as matrices with one row for each token."""
    saved_exp, exp_times_weight = (
        flat[:-_SLACK].view(stats.shape[1], (len(flat) - _SLACK) // stats.shape[1])
        for flat in (saved_exp, exp_times_weight)
    )
    return Saved(stats, saved_exp, exp_times_weight)
