"""The fused head's schedule: which products run, on which slabs of the vocabulary, and what is kept between them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import backend_for
from .softmax import FLOOR, Form, Rows, gradient_terms, summarise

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
    budget: int = 0  # bytes; a small one also keeps scratch memory small

    def tile(self, rows: slice, columns: slice) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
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


def forward(problem: Problem, saved: Saved) -> Tensor:
    """Fills `saved` and returns the (2, N) scores. A label's own score is its row's shift, unless that overflows."""
    backend, rows = backend_for(problem.hidden), Rows(*saved.rows)
    saved.rows[:2] = backend.label_scores(problem.hidden, problem.weight, problem.bias, problem.labels, problem.form)
    _sweep(problem, saved)
    scores = summarise(rows, problem.form)  # queued before the host waits, on the next line
    overflowed = (~(rows.others <= _LARGEST_SUM)).nonzero()
    for part in _spans(0, len(overflowed), backend.BLOCK_ROWS // 8):
        _redo(problem, saved, overflowed[part, 0])
    return summarise(rows, problem.form) if len(overflowed) else scores


def _redo(problem: Problem, saved: Saved, index: Tensor) -> None:
    """Sweeps the rows in `index` again, shifted by their maximum."""
    few = replace(problem, hidden=problem.hidden[index], labels=problem.labels[index])
    again = Saved(saved.rows[:, index], saved.kept[index], saved.pulled[index])
    Rows(*again.rows).shift.copy_(backend_for(few.hidden).max_scores(few.hidden, few.weight, few.bias, few.form))
    _sweep(few, again)
    saved.rows[:, index], saved.kept[index], saved.pulled[index] = again


def _sweep(problem: Problem, saved: Saved) -> None:
    if not saved.pulled.numel():
        for block in problem.blocks():
            _sweep_block(problem, saved.rows, block, saved.kept[block])
        return
    # Whole rows at a time: one deep product is much faster than a product for each slab.
    tokens, vocabulary = len(problem.hidden), len(problem.weight)
    most = backend_for(problem.hidden).PULL_BYTES
    fit = min(most, max(problem.budget, most // 8)) // (vocabulary * problem.hidden.element_size())
    height = min(tokens, 1 << max(0, fit.bit_length() - 1))
    scratch = problem.hidden.new_empty(height, _round_up(vocabulary))
    for block in _spans(0, tokens, height):
        slab = _corner(scratch, block, slice(0, vocabulary))
        _sweep_block(problem, saved.rows, block, slab)
        _product(saved.pulled[block], slab, problem.weight, add=False)


def _sweep_block(problem: Problem, fields: Tensor, block: slice, slab: Tensor) -> None:
    """Fills the block's sums, and `slab` with as many columns of E as it has."""
    backend, form, vocabulary = backend_for(problem.hidden), problem.form, len(problem.weight)
    rows, kept = Rows(*fields[:, block]), min(slab.shape[1], vocabulary)
    parts = [(slice(0, kept), slab[:, :kept]), (slice(kept, vocabulary), None)]
    sums = [backend.exp_sums(*problem.tile(block, c), rows.shift, form, out) for c, out in parts if c.start < c.stop]
    fields[2:, block] = sum(sums[1:], sums[0])
    if kept:
        # With the label's term inside the slab, dW needs no scatter, and so no atomics.
        value = -rows.others if form.softcap is None else rows.others * (rows.label**2 - 1)
        labels = problem.labels[block, None]
        column = labels.clamp(max=kept - 1)
        slab.scatter_(1, column, value[:, None].to(slab.dtype).where(labels < kept, slab.gather(1, column)))


class Gradients(NamedTuple):
    """None where no gradient is wanted."""

    hidden: Tensor | None  # fp32 until it is finished
    weight: Tensor | None
    bias: Tensor | None  # fp32


def backward(problem: Problem, saved: Saved, upstream: Tensor, wanted: list[bool]) -> Gradients:
    """Gradients of hidden, weight and bias. `saved` is only read, so this can run twice."""
    hidden, weight, scale_rows = problem.hidden, problem.weight, backend_for(problem.hidden).scale_rows
    terms = gradient_terms(Rows(*saved.rows), problem.form, upstream)
    tilted = bool(upstream[1].any())  # entropy that is only logged arrives as zeros
    if saved.pulled.numel() and not tilted:
        return Gradients(scale_rows(saved.pulled, terms[0], hidden.dtype), None, None)

    kept = min(saved.kept.shape[1], len(weight))
    if tilted and problem.form.softcap is not None:
        kept = 0  # E * (1 - z**2) does not give d back
    direct = kept > 0 and not tilted
    grads = Gradients(
        (hidden.new_empty if direct else hidden.new_zeros)(hidden.shape, dtype=torch.float32) if wanted[0] else None,
        weight.new_empty(weight.shape) if wanted[1] else None,
        weight.new_zeros(len(weight), dtype=torch.float32) if wanted[2] else None,
    )
    if direct:
        _from_kept(problem, saved.kept[:, :kept], terms[0], grads)
        if grads.hidden is not None and kept == len(weight):
            return grads._replace(hidden=scale_rows(grads.hidden, terms[0], hidden.dtype))
        if grads.hidden is not None:
            grads.hidden.mul_(terms[0, :, None])
    elif kept:
        _by_slab(problem, saved, terms, slice(0, kept), grads, recompute=False)
    if kept < len(weight):
        _by_slab(problem, saved, terms, slice(kept, len(weight)), grads, recompute=True)
    return grads


def _from_kept(problem: Problem, kept: Tensor, base: Tensor, grads: Gradients) -> None:
    """The logits' gradient is `base * kept`, row by row. `grads.hidden` is left without that factor."""
    columns = slice(0, kept.shape[1])
    if grads.hidden is not None:
        _product(grads.hidden, kept, problem.weight[columns], add=False)
    if grads.weight is not None:
        scaled = backend_for(kept).scale_rows(problem.hidden, base, kept.dtype)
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
