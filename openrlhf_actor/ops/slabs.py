"""The fused head's schedule: which products run, on which slabs of the vocabulary, and what is kept between them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import backend_for
from .softmax import FLOOR, Form, Rows, gradient_terms

_ALIGN = 256  # slabs start on tile boundaries, and their rows on cache lines
# Past this sum a row is redone with its true maximum as the shift. fp32 would hold 2**127,
# but `hidden * gradient / sum` must stay clear of underflow too.
_LARGEST_SUM = 2.0**64
_SLACK = 2  # elements; torch.compile specialises on sizes of 0 and 1
_FREE_WORKSPACE = 512 << 20  # backward's accumulator counts against the budget beyond this


@dataclass(frozen=True)
class Problem:
    hidden: Tensor  # (N, H)
    weight: Tensor  # (V, H)
    bias: Tensor | None  # (V,)
    labels: Tensor  # (N,), all inside the vocabulary
    form: Form

    def tile(
        self, rows: slice | Tensor, columns: slice = slice(0, None)
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
        bias = None if self.bias is None else self.bias[columns]
        labels = self.labels[rows] - columns.start if columns.start else self.labels[rows]
        return self.hidden[rows], self.weight[columns], bias, labels

    def blocks(self) -> Iterator[slice]:
        """Blocks of rows, of even size so that none is too short to fill the device."""
        rows = len(self.hidden)
        count = max(1, -(-rows // backend_for(self.hidden).BLOCK_ROWS))
        return _spans(0, rows, _round_up(max(1, -(-rows // count))))

    def slabs(self, start: int, stop: int) -> Iterator[slice]:
        return _spans(start, stop, self._slab_width)

    def scratch(self) -> Tensor:
        """Room for one block of one slab."""
        return self.hidden.new_empty(next(self.blocks()).stop, min(self._slab_width, _round_up(len(self.weight))))

    @property
    def _slab_width(self) -> int:
        backend = backend_for(self.hidden)
        return backend.SLAB_COLUMNS * min(8, max(1, backend.BLOCK_ROWS // len(self.hidden)))


class Saved(NamedTuple):
    """What forward leaves for backward. At most one of the last two is not empty."""

    rows: Tensor  # (4, N): the fields of Rows
    kept: Tensor  # (N, K): E for the first K columns, with minus the sum of the others at the label
    pulled: Tensor  # fp32 (N, H): the same matrix, all columns, times the weight


def _round_up(size: int) -> int:
    return (size + _ALIGN - 1) // _ALIGN * _ALIGN


def _spans(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(at, min(at + step, stop)) for at in range(start, stop, step))


def _corner(scratch: Tensor, rows: slice, columns: slice) -> Tensor:
    return scratch[: rows.stop - rows.start, : columns.stop - columns.start]


def _product(out: Tensor, left: Tensor, right: Tensor, *, add: bool, alpha: float = 1.0) -> None:
    """`out (+)= alpha * left @ right`, accumulated in fp32 whatever the dtypes."""
    if out.is_cuda and out.dtype != left.dtype:
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(add), alpha=alpha, out=out)
    elif out.is_cuda or left.dtype == torch.float32:
        out.addmm_(left, right, beta=int(add), alpha=alpha)
    else:  # the CPU has no mixed-precision product
        total = out.float() if add else torch.zeros_like(out, dtype=torch.float32)
        for inner in _spans(0, len(right), 1024):
            for rows in _spans(0, len(left), 4096):
                total[rows].addmm_(left[rows, inner].float(), right[inner].float(), alpha=alpha)
        out.copy_(total)


def allocate(hidden: Tensor, vocabulary: int, budget: int, trained: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Buffers for `Saved`, spending `budget` bytes on what spares backward the most products.

    Sizes may be symbolic. The buffers are flat and never empty, so that torch.compile has nothing to branch on.
    Its disk cache does not see this function: a change of shapes here needs a new operator name.
    """
    rows, width = hidden.shape
    accumulator = 4 * torch.sym_max(1, rows) * width
    kept = pulled = 0
    if hidden.dtype != torch.float16:  # E needs fp32's exponent range
        if trained:
            spare = torch.sym_max(0, budget - torch.sym_max(0, accumulator - _FREE_WORKSPACE))
            fit = spare // (torch.sym_max(1, rows) * hidden.element_size() * _ALIGN) * _ALIGN
            kept = torch.sym_min(fit, _round_up(vocabulary))
        else:
            pulled = width * torch.sym_min(1, budget // accumulator)
    return (
        hidden.new_empty(4, rows, dtype=torch.float32),
        hidden.new_empty(rows * kept + _SLACK),
        hidden.new_empty(rows * pulled + _SLACK, dtype=torch.float32),
    )


def view(rows: Tensor, kept: Tensor, pulled: Tensor) -> Saved:
    kept, pulled = (
        flat[:-_SLACK].view(rows.shape[1], (len(flat) - _SLACK) // rows.shape[1]) for flat in (kept, pulled)
    )
    return Saved(rows, kept, pulled)


def forward(problem: Problem, saved: Saved) -> None:
    """Fills `saved`, taking each label's own score as the shift where that does not overflow."""
    backend, rows = backend_for(problem.hidden), Rows(*saved.rows)
    for block in problem.blocks():
        rows.label[block] = backend.label_scores(*problem.tile(block), problem.form)
    rows.shift.copy_(rows.label)
    _sweep(problem, saved)
    overflowed = (~(rows.others <= _LARGEST_SUM)).nonzero()[:, 0]
    for part in _spans(0, len(overflowed), backend.BLOCK_ROWS // 8):
        _redo(problem, saved, overflowed[part])


def _redo(problem: Problem, saved: Saved, index: Tensor) -> None:
    """Sweeps the rows in `index` again, shifted by their maximum."""
    few = Problem(*problem.tile(index), problem.form)
    again = Saved(saved.rows[:, index], saved.kept[index], saved.pulled[index])
    Rows(*again.rows).shift.copy_(backend_for(few.hidden).max_scores(few.hidden, few.weight, few.bias, few.form))
    _sweep(few, again)
    saved.rows[:, index], saved.kept[index], saved.pulled[index] = again


def _sweep(problem: Problem, saved: Saved) -> None:
    backend, rows = backend_for(problem.hidden), Rows(*saved.rows)
    vocabulary = len(problem.weight)
    kept = min(saved.kept.shape[1], vocabulary)
    scratch = problem.scratch() if saved.pulled.numel() else None
    sums = saved.rows[2:].zero_()

    def add(block: slice, columns: slice, out: Tensor | None) -> None:
        sums[:, block].add_(backend.exp_sums(*problem.tile(block, columns), rows.shift[block], problem.form, out))

    def at_label() -> Tensor:
        return -rows.others if problem.form.softcap is None else rows.others * (rows.label**2 - 1)

    for block in problem.blocks():
        if scratch is not None:
            for columns in problem.slabs(0, vocabulary):
                slab = _corner(scratch, block, columns)
                add(block, columns, slab)
                _product(saved.pulled[block], slab, problem.weight[columns], add=columns.start > 0)
            saved.pulled[block].addcmul_(at_label()[block, None], problem.weight[problem.labels[block]])
            continue
        if kept:
            add(block, slice(0, kept), saved.kept[block, :kept])
        if kept < vocabulary:
            add(block, slice(kept, vocabulary), None)
    if kept:
        # With the label's term inside the slab, dW needs no scatter, and so no atomics.
        column = problem.labels.clamp(max=kept - 1)[:, None]
        value = at_label()[:, None].to(saved.kept.dtype)
        saved.kept.scatter_(1, column, value.where(problem.labels[:, None] < kept, saved.kept.gather(1, column)))


class Gradients(NamedTuple):
    """None where no gradient is wanted."""

    hidden: Tensor | None  # fp32
    weight: Tensor | None
    bias: Tensor | None  # fp32


def backward(problem: Problem, saved: Saved, upstream: Tensor, wanted: list[bool]) -> Gradients:
    """Gradients of hidden, weight and bias. `saved` is only read, so this can run twice."""
    hidden, weight = problem.hidden, problem.weight
    tilted = bool(upstream[1].any())  # entropy that is only logged arrives as zeros
    terms = gradient_terms(Rows(*saved.rows), problem.form, upstream)
    if saved.pulled.numel() and not tilted:
        return Gradients(saved.pulled * terms[0, :, None], None, None)

    grads = Gradients(
        hidden.new_zeros(hidden.shape, dtype=torch.float32) if wanted[0] else None,
        weight.new_empty(weight.shape) if wanted[1] else None,
        weight.new_zeros(len(weight), dtype=torch.float32) if wanted[2] else None,
    )
    kept = min(saved.kept.shape[1], len(weight))
    if kept and not tilted:
        _from_kept(problem, saved.kept[:, :kept], terms[0], grads)
    elif kept and problem.form.softcap is None:
        _by_slab(problem, saved, terms, slice(0, kept), grads, recompute=False)
    else:
        kept = 0  # E * (1 - z**2) does not give d back
    if kept < len(weight):
        _by_slab(problem, saved, terms, slice(kept, len(weight)), grads, recompute=True)
    return grads


def _from_kept(problem: Problem, kept: Tensor, base: Tensor, grads: Gradients) -> None:
    """The logits' gradient is `base * kept`, row by row, so the factor moves onto the thin operands."""
    columns = slice(0, kept.shape[1])
    if grads.hidden is not None:
        _product(grads.hidden, kept, problem.weight[columns], add=False)
        grads.hidden.mul_(base[:, None])
    if grads.weight is not None:
        scaled = torch.mul(problem.hidden, base[:, None], out=torch.empty_like(problem.hidden))
        _product(grads.weight[columns], kept.T, scaled, add=False)
    if grads.bias is not None:
        _product(grads.bias[None, columns], base[None].to(kept.dtype), kept, add=False)


def _by_slab(problem: Problem, saved: Saved, terms: Tensor, span: slice, grads: Gradients, recompute: bool) -> None:
    """Forms the logits' gradient a slab at a time, and multiplies it out."""
    backend, rows = backend_for(problem.hidden), Rows(*saved.rows)
    boost = _fp16_boost(rows, terms) if problem.hidden.dtype == torch.float16 else 1.0
    blocks = [(block, terms[:, block] * boost) for block in problem.blocks()]
    scratch = problem.scratch()
    for columns in problem.slabs(span.start, span.stop):
        finished = total = None if grads.weight is None else grads.weight[columns]
        if finished is not None and len(blocks) > 1:
            total = torch.empty_like(finished, dtype=torch.float32)
        for block, block_terms in blocks:
            hidden, weight, bias, labels = problem.tile(block, columns)
            slab = _corner(scratch, block, columns)
            if recompute:
                shift = rows.shift[block]
                backend.recompute_gradient(hidden, weight, bias, labels, shift, block_terms, problem.form, slab)
            else:
                backend.reweigh(saved.kept[block, columns], labels, block_terms, slab)
            if grads.hidden is not None:
                _product(grads.hidden[block], slab, weight, add=True, alpha=1 / boost)
            if total is not None:
                _product(total, slab.T, hidden, add=block.start > 0, alpha=1 / boost)
            if grads.bias is not None:
                grads.bias[columns].add_(slab.sum(0, dtype=torch.float32), alpha=1 / boost)
        if finished is not None and total is not None and total is not finished:
            finished.copy_(total)


def _fp16_boost(rows: Rows, terms: Tensor) -> float:
    """A power of two that lifts the logits' gradient to the top of fp16's narrow range."""
    base, tilt, at_label = terms.abs()
    # No E exceeds the sum of the others, and no |d| exceeds -FLOOR.
    bound = float(torch.maximum(rows.others * (base - FLOOR * tilt), at_label).max())
    return 2.0 ** min(60, math.floor(15 - math.log2(bound))) if 0 < bound < math.inf else 1.0
