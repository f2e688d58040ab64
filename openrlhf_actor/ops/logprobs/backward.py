"""The fused head's backward: from what forward kept where it can, and by recomputing where it cannot."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import backend_for
from .chunks import Problem, Saved, corner, product
from .softmax import FLOOR, Rows, gradient_terms

_SPARSE = 0.75  # with at most this share of the rows in the loss, picking them out costs less than it spares


class Gradients(NamedTuple):
    """None where no gradient is wanted."""

    hidden: Tensor | None  # fp32 until it is finished
    weight: Tensor | None
    bias: Tensor | None  # fp32


def backward(
    problem: Problem, saved: Saved, by_log_prob: Tensor, by_entropy: Tensor | None, wanted: list[bool]
) -> Gradients:
    """Gradients of hidden, weight and bias. `saved` is only read, so this can run twice."""
    hidden, rows, form = problem.hidden, Rows(*saved.rows), problem.form
    # Entropy that is only logged may arrive as zeros, and a clipped token does.
    upstream = torch.stack([by_log_prob, torch.zeros_like(by_log_prob) if by_entropy is None else by_entropy])
    if saved.pulled.numel():  # queued before the host waits for the answer
        pulled = backend_for(hidden).scale_rows(saved.pulled, gradient_terms(rows, form, upstream)[0], hidden.dtype)
        if by_entropy is None or not by_entropy.any():
            return Gradients(pulled, None, None)
        del pulled
    count, tilted = upstream.count_nonzero(1).tolist()
    if tilted:
        count = int(upstream.any(0).sum())

    # Under a softcap, what was kept is E * (1 - z**2), which does not give d back.
    kept = saved.kept[:, : 0 if tilted and form.softcap is not None else len(problem.weight)]
    if count <= _SPARSE * len(hidden):
        index = upstream.any(0).argsort(descending=True, stable=True)[: max(1, count)]
        few, few_rows = problem.only(index), Rows(*saved.rows[:, index])
        grads = _new_gradients(few, wanted, zeroed=True)
        _by_slab(few, few_rows, gradient_terms(few_rows, form, upstream[:, index]), kept, index, grads)
        if grads.hidden is None:
            return grads
        return grads._replace(
            hidden=hidden.new_zeros(hidden.shape).index_copy_(0, index, grads.hidden.to(hidden.dtype))
        )
    if kept.numel() and not tilted:
        return _from_kept(problem, rows, kept, upstream, _new_gradients(problem, wanted, zeroed=False))
    grads, index = _new_gradients(problem, wanted, zeroed=True), torch.arange(len(hidden), device=hidden.device)
    _by_slab(problem, rows, gradient_terms(rows, form, upstream), kept, index, grads)
    return grads


def _new_gradients(problem: Problem, wanted: list[bool], zeroed: bool) -> Gradients:
    hidden, weight = problem.hidden, problem.weight
    return Gradients(
        (hidden.new_zeros if zeroed else hidden.new_empty)(hidden.shape, dtype=torch.float32) if wanted[0] else None,
        weight.new_empty(weight.shape) if wanted[1] else None,
        weight.new_zeros(len(weight), dtype=torch.float32) if wanted[2] else None,
    )


def _from_kept(problem: Problem, rows: Rows, kept: Tensor, upstream: Tensor, grads: Gradients) -> Gradients:
    """Without a tilt, the logits' gradient is `base * kept`, row by row. Columns past `kept` are recomputed."""
    backend, columns = backend_for(kept), slice(0, kept.shape[1])
    if grads.hidden is not None:  # first, because the device is idle and this needs no terms
        product(grads.hidden, kept, problem.weight[columns], add=False)
    terms = gradient_terms(rows, problem.form, upstream)
    base = terms[0]
    if grads.weight is not None:
        product(grads.weight[columns], kept.T, backend.scale_rows(problem.hidden, base, kept.dtype), add=False)
    if grads.bias is not None:
        product(grads.bias[None, columns], base[None].to(kept.dtype), kept, add=False)
    if grads.hidden is not None:
        if columns.stop == len(problem.weight):
            return grads._replace(hidden=backend.scale_rows(grads.hidden, base, kept.dtype))
        grads.hidden.mul_(base[:, None])
    _by_slab(problem, rows, terms, kept, None, grads)
    return grads


def _by_slab(problem: Problem, rows: Rows, terms: Tensor, kept: Tensor, index: Tensor | None, grads: Gradients) -> None:
    """Forms the logits' gradient a slab at a time, and multiplies it out.

    `index` holds each row's place in `kept`, or is None if those columns are done. The other columns are recomputed.
    """
    backend, edge = backend_for(problem.hidden), kept.shape[1]
    slabs = [*problem.slabs(edge if index is None else 0, edge), *problem.slabs(edge, len(problem.weight))]
    if not slabs:
        return
    boost = _fp16_boost(rows, terms) if problem.hidden.dtype == torch.float16 else 1.0
    blocks = [(block, terms[:, block] * boost) for block in problem.blocks()]
    scratch = problem.scratch()
    for columns in slabs:
        finished = total = None if grads.weight is None else grads.weight[columns]
        if finished is not None and len(blocks) > 1:
            total = torch.empty_like(finished, dtype=torch.float32)
        for block, block_terms in blocks:
            hidden, weight, bias, labels = problem.tile(block, columns)
            slab = corner(scratch, block, columns)
            if index is None or columns.start >= edge:
                shift = rows.shift[block]
                backend.recompute_gradient(hidden, weight, bias, labels, shift, block_terms, problem.form, slab)
            else:
                backend.reweigh(kept[:, columns], index[block], labels, block_terms, slab)
            if grads.hidden is not None:
                product(grads.hidden[block], slab, weight, add=True, alpha=1 / boost)
            if total is not None:
                product(total, slab.T, hidden, add=block.start > 0, alpha=1 / boost)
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
