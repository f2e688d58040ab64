"""How the fused head cuts its work into blocks of rows and slabs of the vocabulary, and what it keeps of them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import backend_for
from .softmax import Form

_ALIGN = 256  # slabs start on tile boundaries, and their rows on cache lines
_SLACK = 2  # elements; torch.compile specialises on sizes of 0 and 1
_FREE_WORKSPACE = 512 << 20  # backward's accumulator counts against the budget beyond this


@dataclass(frozen=True)
class Problem:
    hidden: Tensor  # (N, H)
    weight: Tensor  # (V, H)
    bias: Tensor | None  # (V,)
    labels: Tensor  # (N,), all inside the vocabulary
    form: Form
    budget: int = 0  # bytes; a small one also keeps scratch memory small

    def tile(self, rows: slice, columns: slice) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        bias = None if self.bias is None else self.bias[columns]
        labels = self.labels[rows] - columns.start if columns.start else self.labels[rows]
        return self.hidden[rows], self.weight[columns], bias, labels

    def only(self, index: Tensor) -> "Problem":
        return replace(self, hidden=self.hidden[index], labels=self.labels[index])

    def blocks(self) -> Iterator[slice]:
        """Blocks of rows, of even size so that none is too short to fill the device."""
        rows = len(self.hidden)
        count = max(1, -(-rows // backend_for(self.hidden).BLOCK_ROWS))
        return spans(0, rows, round_up(max(1, -(-rows // count))))

    def slabs(self, start: int, stop: int) -> Iterator[slice]:
        return spans(start, stop, self._slab_width)

    def scratch(self) -> Tensor:
        """Room for one block of one slab."""
        return self.hidden.new_empty(next(self.blocks()).stop, min(self._slab_width, round_up(len(self.weight))))

    @property
    def _slab_width(self) -> int:
        backend = backend_for(self.hidden)
        return backend.SLAB_COLUMNS * min(8, max(1, backend.BLOCK_ROWS // len(self.hidden)))


class Saved(NamedTuple):
    """What forward leaves for backward. At most one of the last two is not empty."""

    rows: Tensor  # (4, N): the fields of Rows
    kept: Tensor  # (N, K): E for the first K columns, with minus the sum of the others at the label
    pulled: Tensor  # fp32 (N, H): the same matrix, all columns, times the weight


def round_up(size: int) -> int:
    return (size + _ALIGN - 1) // _ALIGN * _ALIGN


def spans(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(at, min(at + step, stop)) for at in range(start, stop, step))


def corner(scratch: Tensor, rows: slice, columns: slice) -> Tensor:
    return scratch[: rows.stop - rows.start, : columns.stop - columns.start]


def product(out: Tensor, left: Tensor, right: Tensor, *, add: bool, alpha: float = 1.0) -> None:
    """`out (+)= alpha * left @ right`, accumulated in fp32 whatever the dtypes."""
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


def allocate(hidden: Tensor, vocabulary: int, budget: int, trained: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Buffers for `Saved`, spending `budget` bytes on what spares backward the most products.

    Sizes may be symbolic. The buffers are flat and never empty, so that torch.compile has nothing to branch on.
    Its disk cache does not see this function: a change of shapes here needs a new operator name.
    """
    rows, width = hidden.shape
    accumulator = 4 * torch.sym_max(1, rows) * width
    kept = pulled = spare = 0
    if hidden.dtype != torch.float16:  # E needs fp32's exponent range
        if trained:
            spare = torch.sym_max(0, budget - torch.sym_max(0, accumulator - _FREE_WORKSPACE))
            fit = spare // (torch.sym_max(1, rows) * hidden.element_size() * _ALIGN) * _ALIGN
            kept = torch.sym_min(fit, round_up(vocabulary))
        else:
            pulled = width * torch.sym_min(1, budget // accumulator)
    return (
        hidden.new_empty(4, rows, dtype=torch.float32),
        _in_size_class(hidden, rows * kept + _SLACK, spare // hidden.element_size()),
        hidden.new_empty(rows * pulled + _SLACK, dtype=torch.float32),
    )


def _in_size_class(like: Tensor, size: int | torch.SymInt, most: int) -> Tensor:
    """Rounds the storage up to 3 significant bits, within `most` elements.

    PyTorch would otherwise add a block of gigabytes to its cache for each batch a little larger than any before.
    """
    if isinstance(size, torch.SymInt):
        return like.new_empty(size)
    step = 1 << max(0, size.bit_length() - 3)
    return like.new_empty(max(size, min(most, -(-size // step) * step))).resize_(size)


def view(rows: Tensor, kept: Tensor, pulled: Tensor) -> Saved:
    kept, pulled = (
        flat[:-_SLACK].view(rows.shape[1], (len(flat) - _SLACK) // rows.shape[1]) for flat in (kept, pulled)
    )
    return Saved(rows, kept, pulled)
