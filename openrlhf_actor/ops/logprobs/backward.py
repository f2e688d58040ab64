"""The fused head's backward: uses what forward saved, and recomputes the rest."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .backend import backend_for
from .chunks import Problem, Saved, matmul_into, scratch_view, weighted_column_sums
from .softmax import MIN_EXPONENT, RowStats

# With at most this share of the rows in the loss, gathering them costs less than the products that it saves.
_MAX_ACTIVE_SHARE = 0.75


class Gradients(NamedTuple):
    """The gradients of the head's inputs; None where one is not needed."""

    hidden: Tensor | None  # fp32 while it accumulates
    weight: Tensor | None
    bias: Tensor | None  # fp32


def backward(
    problem: Problem, saved: Saved, grad_log_probs: Tensor, grad_entropy: Tensor | None, needs_grad: list[bool]
) -> Gradients:
    """Computes the gradients of hidden, weight and bias, each if its flag in `needs_grad` is set.

    `grad_log_probs` and `grad_entropy` are (N,). `saved` is only read, so this can run twice.
    """
    hidden, stats, transform = problem.hidden, RowStats(*saved.stats), problem.transform
    backend = backend_for(hidden)
    # Zeros matter: an entropy that is only logged may get a gradient of zeros, and so does a token that the loss clips.
    grad_outputs = torch.stack(
        [grad_log_probs, torch.zeros_like(grad_log_probs) if grad_entropy is None else grad_entropy]
    )
    if saved.exp_times_weight.numel():  # a frozen head; its result is queued before the host waits on `any()`
        exp_coef = backend.gradient_coefs(stats, transform, grad_outputs)[0]
        grad_hidden = backend.scale_rows(saved.exp_times_weight, exp_coef, hidden.dtype)
        if grad_entropy is None or not grad_entropy.any():
            return Gradients(grad_hidden, None, None)
        del grad_hidden
    num_active, entropy_in_loss = grad_outputs.count_nonzero(1).tolist()
    if entropy_in_loss:
        num_active = int(grad_outputs.any(0).sum())

    # Under a softcap, saved_exp holds E * (1 - z**2), from which the entropy's d cannot be recovered.
    saved_exp = saved.saved_exp[:, : 0 if entropy_in_loss and transform.softcap is not None else len(problem.weight)]
    if num_active <= _MAX_ACTIVE_SHARE * len(hidden):
        index = grad_outputs.any(0).argsort(descending=True, stable=True)[: max(1, num_active)]
        subset, subset_stats = problem.select_rows(index), RowStats(*saved.stats[:, index])
        grads = _new_gradients(subset, needs_grad, zeroed=True)
        coefs = backend.gradient_coefs(subset_stats, transform, grad_outputs[:, index])
        _backward_by_chunk(subset, subset_stats, coefs, saved_exp, index, grads)
        if grads.hidden is None:
            return grads
        return grads._replace(
            hidden=hidden.new_zeros(hidden.shape).index_copy_(0, index, grads.hidden.to(hidden.dtype))
        )
    if saved_exp.numel() and not entropy_in_loss:
        grads = _new_gradients(problem, needs_grad, zeroed=False)
        return _backward_from_exp(problem, stats, saved_exp, grad_outputs, grads)
    grads, index = _new_gradients(problem, needs_grad, zeroed=True), torch.arange(len(hidden), device=hidden.device)
    _backward_by_chunk(problem, stats, backend.gradient_coefs(stats, transform, grad_outputs), saved_exp, index, grads)
    return grads


def _new_gradients(problem: Problem, needs_grad: list[bool], zeroed: bool) -> Gradients:
    """Allocates the gradients that are needed. `zeroed` clears hidden's, for callers that add to it."""
    hidden, weight = problem.hidden, problem.weight
    new_hidden = hidden.new_zeros if zeroed else hidden.new_empty
    return Gradients(
        new_hidden(hidden.shape, dtype=torch.float32) if needs_grad[0] else None,
        weight.new_empty(weight.shape) if needs_grad[1] else None,
        weight.new_zeros(len(weight), dtype=torch.float32) if needs_grad[2] else None,
    )


def _backward_from_exp(
    problem: Problem, stats: RowStats, saved_exp: Tensor, grad_outputs: Tensor, grads: Gradients
) -> Gradients:
    """Fills `grads` by multiplying `saved_exp` (N, K) directly, and recomputes the columns past K.

    The entropy must have no gradient: only then is the logits' gradient `exp_coef * saved_exp`, row by row.
    """
    backend, columns = backend_for(saved_exp), slice(0, saved_exp.shape[1])
    if grads.hidden is not None:  # first, because the device is idle and this needs no coefficients
        matmul_into(grads.hidden, saved_exp, problem.weight[columns], add=False)
    coefs = backend.gradient_coefs(stats, problem.transform, grad_outputs)
    exp_coef = coefs[0]
    if grads.weight is not None:
        matmul_into(
            grads.weight[columns], saved_exp.T, backend.scale_rows(problem.hidden, exp_coef, saved_exp.dtype), add=False
        )
    if grads.bias is not None:
        grads.bias[columns] = weighted_column_sums(exp_coef, saved_exp)
    if grads.hidden is not None:
        if columns.stop == len(problem.weight):
            return grads._replace(hidden=backend.scale_rows(grads.hidden, exp_coef, saved_exp.dtype))
        grads.hidden.mul_(exp_coef[:, None])
    _backward_by_chunk(problem, stats, coefs, saved_exp, None, grads)
    return grads


def _backward_by_chunk(
    problem: Problem, stats: RowStats, coefs: Tensor, saved_exp: Tensor, index: Tensor | None, grads: Gradients
) -> None:
    """Builds the logits' gradient one vocabulary chunk at a time, and multiplies each into `grads`.

    `index` (N,) gives each row's position in `saved_exp`, or is None if the caller has handled the saved columns.
    The other columns are recomputed.
    """
    backend, num_saved = backend_for(problem.hidden), saved_exp.shape[1]
    chunks = [
        *problem.chunks(num_saved if index is None else 0, num_saved),
        *problem.chunks(num_saved, len(problem.weight)),
    ]
    if not chunks:
        return
    grad_scale = _fp16_grad_scale(stats, coefs) if problem.hidden.dtype == torch.float16 else 1.0
    blocks = [(block, coefs[:, block] * grad_scale) for block in problem.blocks()]
    scratch = problem.scratch()
    for columns in chunks:
        grad_weight = accumulator = None if grads.weight is None else grads.weight[columns]
        if grad_weight is not None and len(blocks) > 1:
            accumulator = torch.empty_like(grad_weight, dtype=torch.float32)
        for block, block_coefs in blocks:
            hidden, weight, bias, labels = problem.tile(block, columns)
            chunk = scratch_view(scratch, block, columns)
            if index is None or columns.start >= num_saved:
                shift = stats.shift[block]
                backend.recompute_gradient(hidden, weight, bias, labels, shift, block_coefs, problem.transform, chunk)
            else:
                backend.gradient_from_exp(saved_exp[:, columns], index[block], labels, block_coefs, chunk)
            problem.clear_excluded(chunk, block, columns.start)
            if grads.hidden is not None:
                matmul_into(grads.hidden[block], chunk, weight, add=True, alpha=1 / grad_scale)
            if accumulator is not None:
                matmul_into(accumulator, chunk.T, hidden, add=block.start > 0, alpha=1 / grad_scale)
            if grads.bias is not None:
                grads.bias[columns].add_(chunk.sum(0, dtype=torch.float32), alpha=1 / grad_scale)
        if grad_weight is not None and accumulator is not None and accumulator is not grad_weight:
            grad_weight.copy_(accumulator)


def _fp16_grad_scale(stats: RowStats, coefs: Tensor) -> float:
    """Returns a power of two that scales the logits' gradient to the top of fp16's narrow range."""
    exp_coef, entropy_coef, label_grad = coefs.abs()
    # No E exceeds sum_exp, and no |d| exceeds -MIN_EXPONENT.
    return fp16_scale(torch.maximum(stats.sum_exp * (exp_coef - MIN_EXPONENT * entropy_coef), label_grad))


def fp16_scale(bounds: Tensor) -> float:
    """Returns the largest power of two by which values within `bounds` can be multiplied in fp16."""
    bound = float(bounds.max())
    return 2.0 ** min(60, math.floor(15 - math.log2(bound))) if 0 < bound < math.inf else 1.0
