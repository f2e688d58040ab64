"""Log-probabilities that involve a few chosen ids a row: of those ids, or normalised over them.

Ids are int64 (N, K) on the head's device, inside the vocabulary or -1. They may repeat. There is at least one row.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import chunks
from .backend import backend_for
from .backward import Gradients, backward
from .forward import forward
from .head import Head
from .logits import logprobs_from_logits
from .operands import check_gathered
from .softmax import LN2, MIN_EXPONENT, LogitTransform, RowStats, log_probs_of


def support_log_probs(head: Head, labels: Tensor, support_ids: Tensor) -> Tensor:
    """Returns each label's log-probability (N,) among itself and its row's `support_ids`, with no other token read."""
    ids = backend_for(head.hidden).without_repeats(torch.cat([labels[:, None], support_ids], 1))
    z = head.hidden.gather(1, ids.clamp(min=0)) if head.weight is None else _SelectedScores.apply(*head, ids)
    return _FirstAmongAll.apply(z.float(), ids, head.transform.scale_log2 * LN2)


def score_log_probs(head: Head, labels: Tensor, score_ids: Tensor, budget: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the labels' log-probabilities and the entropy, both (N,), and the log-probabilities of `score_ids`.

    All are normalised over the whole vocabulary. An id of -1 gives 0.
    """
    if head.weight is not None:
        return _Scored.apply(*head, labels, score_ids, budget if head.differentiable else 0, head.trained)
    logits, temperature = head.hidden, head.transform.temperature
    log_probs, entropy = logprobs_from_logits(logits, labels, temperature=temperature, return_entropy=True)
    # Counted from the likeliest token: from an unlikely label, the difference would lose its digits.
    likeliest = logits.argmax(1)
    z = logits.gather(1, torch.cat([likeliest[:, None], score_ids.clamp(min=0)], 1)).float()
    largest = logprobs_from_logits(logits, likeliest, temperature=temperature).log_probs
    scored = ((z[:, 1:] - z[:, :1]) / temperature + largest[:, None]).where(score_ids >= 0, 0)
    return log_probs, entropy, scored  # type: ignore[return-value]


class _FirstAmongAll(torch.autograd.Function):
    """The log-softmax of `scale * z` (N, K) at column 0, over the columns whose id is not -1."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, ids: Tensor, scale: float) -> Tensor:
        z = z.masked_fill(ids < 0, -math.inf)
        # Both clamps are for a row of only -inf: its result may go unused, and then its gradient must be 0, not NaN.
        shifted = z.sub_(z.amax(1, keepdim=True).clamp_(min=torch.finfo(z.dtype).min)).mul_(scale)
        # As in the whole vocabulary, the label stays out of the sum, so that `1 - p` keeps its digits.
        e = shifted.exp()
        rest = e[:, 1:].sum(1)
        factors = (rest + e[:, 0]).clamp_(min=1).reciprocal_().mul_(-scale)
        torch.neg(rest, out=e[:, 0])
        ctx.save_for_backward(e.mul_(factors[:, None]))
        return (shifted[:, 0] - (rest + shifted[:, 0].expm1()).log1p()).clamp(max=0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * grad[:, None], None, None


class _SelectedScores(torch.autograd.Function):
    """The scores z of the given ids."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform, ids: Tensor
    ) -> Tensor:
        z = backend_for(hidden).selected_scores(hidden, weight, bias, ids, transform)
        ctx.save_for_backward(hidden, weight, ids, z)
        ctx.tanh_scale = transform.tanh_scale
        return z

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_z: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, ids, z = ctx.saved_tensors
        check_gathered("weight", weight)
        grad_raw = grad_z if ctx.tanh_scale is None else grad_z * (1 - z * z) * ctx.tanh_scale
        need_hidden, need_weight, need_bias = ctx.needs_input_grad[:3]
        grads = Gradients(
            hidden.new_empty(hidden.shape) if need_hidden else None,
            weight.new_empty(weight.shape) if need_weight else None,
            weight.new_empty(len(weight), dtype=torch.float32) if need_bias else None,
        )
        _sparse_backward(hidden, weight, ids, grad_raw, grads, add=False)
        return *grads, None, None


class _Scored(torch.autograd.Function):
    """`linear_logprobs`, and the log-probabilities of further ids.

    The gradient at those ids and the label is a difference of terms that nearly cancel when a student is close to its
    teacher. So it is formed in fp32, and the 16-bit matrix of the other tokens holds 0 there.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        transform: LogitTransform,
        labels: Tensor,
        score_ids: Tensor,
        budget: int,
        trained: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ids = torch.cat([labels[:, None], score_ids], 1)
        buffers = chunks.allocate(hidden, len(weight), budget, trained)
        saved = chunks.unflatten(*buffers)
        z = backend_for(hidden).selected_scores(hidden, weight, bias, score_ids, transform)
        with torch.autocast(hidden.device.type, enabled=False):
            results = forward(chunks.Problem(hidden, weight, bias, labels, transform, budget, ids), saved)
        stats = RowStats(*saved.stats)
        z = torch.cat(
            [stats.label_score[:, None], z.where(score_ids != labels[:, None], stats.label_score[:, None])], 1
        )
        ctx.save_for_backward(hidden, weight, bias, labels, ids, z, *buffers)
        ctx.transform = transform
        scored = log_probs_of(z[:, 1:], stats, transform).where(score_ids >= 0, 0)
        return *results, scored

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_log_probs: Tensor, grad_entropy: Tensor, grad_scored: Tensor) -> tuple[Any, ...]:
        hidden, weight, bias, labels, ids, z, *buffers = ctx.saved_tensors
        check_gathered("weight", weight)
        transform, saved = ctx.transform, chunks.unflatten(*buffers)
        stats = RowStats(*saved.stats)
        # log p(id) is log p(label) plus the difference of their logits.
        grad_scored = grad_scored.where(ids[:, 1:] >= 0, 0)
        grad_log_probs = grad_log_probs + grad_scored.sum(1)
        grad_scored = grad_scored.where(ids[:, 1:] != ids[:, :1], 0)
        problem = chunks.Problem(hidden, weight, bias, labels, transform, excluded=ids)
        with torch.autocast(hidden.device.type, enabled=False):
            grads = backward(problem, saved, grad_log_probs, grad_entropy, list(ctx.needs_input_grad[:3]))

        coefs = backend_for(hidden).gradient_coefs(stats, transform, torch.stack([grad_log_probs, grad_entropy]))
        exp_coef, entropy_coef, label_grad = coefs[:, :, None]
        d = ((z - stats.shift[:, None]) * transform.scale_log2).clamp(min=MIN_EXPONENT)
        left_out = d.exp2() * (exp_coef + entropy_coef * d) * (1 if transform.softcap is None else 1 - z * z)
        left_out[:, :1] = label_grad
        direct = torch.cat([-grad_scored.sum(1, keepdim=True), grad_scored], 1) * transform.derivative(z)
        is_first = backend_for(hidden).without_repeats(ids) >= 0
        _sparse_backward(hidden, weight, ids, left_out.where(is_first, 0) + direct, grads, add=True)
        return *grads, *(None,) * 5


def _sparse_backward(
    hidden: Tensor, weight: Tensor, ids: Tensor, grad_raw: Tensor, grads: Gradients, add: bool
) -> None:
    """Writes or adds to `grads` what follows from `grad_raw` (N, K), the gradient of the raw logits at `ids`."""
    backend, (num_rows, width) = backend_for(hidden), ids.shape
    ids, grad_raw = ids.flatten(), grad_raw.flatten()
    if grads.hidden is not None:
        offsets = torch.arange(0, (num_rows + 1) * width, width, device=ids.device)
        backend.weighted_row_sums(weight, ids, grad_raw, offsets, grads.hidden, add)
    if grads.weight is None and grads.bias is None:
        return
    # Sorted by token, so that one program sums each token's row: no atomics, and the same bits in every run.
    tokens, order = ids.int().sort(stable=True)
    offsets = torch.searchsorted(tokens, torch.arange(len(weight) + 1, device=ids.device, dtype=torch.int32))
    rows, grad_raw = order // width, grad_raw[order]
    if grads.weight is not None:
        backend.weighted_row_sums(hidden, rows, grad_raw, offsets, grads.weight, add)
    if grads.bias is not None:
        backend.weighted_row_sums(hidden.new_ones(num_rows, 1), rows, grad_raw, offsets, grads.bias[:, None], add)
