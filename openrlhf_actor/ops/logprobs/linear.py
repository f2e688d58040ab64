"""`linear_logprobs`: its arguments, and its registration with autograd and torch.compile."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...checks import check_count
from . import chunks
from .backward import backward
from .forward import forward
from .operands import (
    IGNORE_INDEX,
    check_gathered,
    check_labels,
    check_operands,
    check_range,
    check_transform,
    in_range,
    to_device,
)
from .softmax import LogitTransform, LogProbs, as_log_probs

DEFAULT_SAVED_BYTES = 4 << 30


def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    return_entropy: bool = False,
    max_saved_bytes: int = DEFAULT_SAVED_BYTES,
) -> LogProbs:
    """Computes the log-probabilities of `labels` under a linear head, without building its logits.

    With `z = logit_scale * (hidden @ weight.T + bias)`, then `z = softcap * tanh(z / softcap)` if given,
    the distribution is `softmax(z / temperature)`.

    Args:
        hidden: (..., H) in bf16, fp16 or fp32.
        weight: (V, H) in the same dtype, unless autocast is on.
        labels: (...) token ids. A row labelled -100 is skipped and gives 0. On the CPU, they are checked without
            waiting for the GPU.
        bias: (V,) or None. It may hold -inf, to ban a token.
        temperature: divides the logits, after the scale and the softcap. From 1e-12 to 1e12.
        logit_scale: multiplies the logits, before the softcap.
        softcap: the bound on the scaled logits' magnitude, or None for no bound. No two of temperature, logit_scale
            and softcap may differ by a factor of more than 1e15.
        return_entropy: whether to return each row's entropy too.
        max_saved_bytes: memory that forward may keep so that backward recomputes less.

    Returns:
        Log-probabilities and entropy (None unless asked for): fp32, shaped like `labels`, and differentiable.
    """
    transform = check_transform(logit_scale, softcap, temperature)
    budget = check_count("max_saved_bytes", max_saved_bytes)
    hidden, weight = check_operands(hidden, weight, bias)
    flat = check_labels(labels, "hidden", hidden)
    hidden = hidden.reshape(-1, hidden.shape[-1])
    trained = weight.requires_grad or (bias is not None and bias.requires_grad)
    if not (torch.is_grad_enabled() and (trained or hidden.requires_grad)):
        budget = 0

    def score(rows: Tensor, ids: Tensor) -> Sequence[Tensor]:
        return _forward(
            rows, weight, bias, ids, transform.temperature, transform.scale, transform.softcap, budget, trained
        )[:2]

    skips = not torch.compiler.is_compiling() and check_range(flat, len(weight))
    flat = to_device(flat, hidden.device)
    if torch.compiler.is_compiling():  # a graph's shapes cannot depend on the labels
        live = flat != IGNORE_INDEX
        scores = score(hidden.where(live[:, None], 0), in_range(flat, len(weight)).clamp(min=0))
        scores = [values.where(live, 0) for values in scores]
    elif skips:
        live = (flat != IGNORE_INDEX).nonzero()[:, 0]
        scores = score(hidden.index_select(0, live), flat[live])
        scores = [values.new_zeros(len(flat)).index_copy(0, live, values) for values in scores]
    else:
        scores = score(hidden, flat)
    return as_log_probs(scores, labels.shape, return_entropy)


@torch.library.custom_op("openrlhf_actor::linear_logprobs", mutates_args=())
def _forward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    temperature: float,
    scale: float,
    softcap: float | None,
    budget: int,
    trained: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    transform = LogitTransform(scale, softcap, temperature)
    saved = chunks.allocate(hidden, len(weight), budget, trained)
    if not len(hidden):
        return saved[0].new_empty(0), saved[0].new_empty(0), *saved
    with torch.autocast(hidden.device.type, enabled=False):
        return *forward(
            chunks.Problem(hidden, weight, bias, labels, transform, budget), chunks.unflatten(*saved)
        ), *saved


@_forward.register_fake
def _(hidden: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    *_, budget, trained = rest
    log_probs = hidden.new_empty(hidden.shape[0], dtype=torch.float32)
    return log_probs, torch.empty_like(log_probs), *chunks.allocate(hidden, weight.shape[0], budget, trained)


@torch.library.custom_op("openrlhf_actor::linear_logprobs_backward", mutates_args=())
def _backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    saved: list[Tensor],
    grad_log_probs: Tensor,
    grad_entropy: Tensor | None,
    temperature: float,
    scale: float,
    softcap: float | None,
    needs_grad: list[bool],
) -> list[Tensor]:
    check_gathered("weight", weight)
    inputs = _select((hidden, weight, bias), needs_grad)
    if not len(hidden):
        return [tensor.new_zeros(tensor.shape) for tensor in inputs]
    problem = chunks.Problem(hidden, weight, bias, labels, LogitTransform(scale, softcap, temperature))
    with torch.autocast(hidden.device.type, enabled=False):
        grads = backward(problem, chunks.unflatten(*saved), grad_log_probs, grad_entropy, needs_grad)
    return [grad.to(tensor.dtype) for grad, tensor in zip(_select(grads, needs_grad), inputs, strict=True)]


@_backward.register_fake
def _(hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in _select((hidden, weight, bias), rest[-1])]


def _select(tensors: tuple[Tensor | None, ...], needs_grad: list[bool]) -> list[Tensor]:
    """Returns the tensors whose flag in `needs_grad` is set."""
    return [tensor for tensor, want in zip(tensors, needs_grad, strict=True) if want and tensor is not None]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output[2:])
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)
    ctx.transform_args = inputs[4:7]


def _autograd_backward(
    ctx: Any, grad_log_probs: Tensor | None, grad_entropy: Tensor | None, *_: None
) -> tuple[Any, ...]:
    if grad_log_probs is None:
        if grad_entropy is None:
            return (None,) * 9
        grad_log_probs = torch.zeros_like(grad_entropy)
    hidden, weight, bias, labels, *saved = ctx.saved_tensors
    needs_grad = list(ctx.needs_input_grad[:3])
    grads = iter(
        _backward(hidden, weight, bias, labels, saved, grad_log_probs, grad_entropy, *ctx.transform_args, needs_grad)
    )
    return *(next(grads) if want else None for want in needs_grad), *(None,) * 6


_forward.register_autograd(_autograd_backward, setup_context=_setup_context)
