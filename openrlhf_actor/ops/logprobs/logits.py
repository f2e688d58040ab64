"""`logprobs_from_logits`: its arguments, and its registration with autograd and torch.compile."""

from typing import Any

import torch
from torch import Tensor

from ...checks import check_positive
from .backend import backend_for
from .operands import check_floats, check_labels, check_range, moved
from .softmax import Form, LogProbs, Rows, gradient_terms, shaped, summarise


def logprobs_from_logits(
    logits: Tensor, labels: Tensor, *, temperature: float = 1.0, return_entropy: bool = False
) -> LogProbs:
    """Log-probabilities of `labels` under `softmax(logits / temperature)`, in one pass and with no copy.

    Args:
        logits: (..., V) in bf16, fp16 or fp32. It may hold -inf, and is left unchanged.
        labels: (...) token ids. A row labelled -100 is skipped and gives 0.
    """
    temperature = check_positive("temperature", temperature)
    flat = check_labels(labels, "logits", check_floats("logits", logits))
    if not logits.shape[-1]:
        raise ValueError(f"logits has shape {tuple(logits.shape)}; its last size is the vocabulary and cannot be 0.")
    # Two leading axes let `logits[:, :-1]` through without a copy.
    logits = logits.flatten(0, -3) if logits.ndim > 2 else logits[(None,) * (3 - logits.ndim)]
    return shaped(_forward(logits, moved(flat, logits.device), temperature)[:2], labels.shape, return_entropy)


@torch.library.custom_op("openrlhf_actor::logprobs_from_logits", mutates_args=())
def _forward(logits: Tensor, labels: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    check_range(labels, logits.shape[-1])
    form = Form(temperature)
    rows = backend_for(logits).logit_sums(logits, labels, form)
    return *summarise(Rows(*rows), form), rows


@_forward.register_fake
def _(logits: Tensor, labels: Tensor, temperature: float) -> tuple[Tensor, ...]:
    return tuple(logits.new_empty(*fields, labels.shape[0], dtype=torch.float32) for fields in ([], [], [4]))


@torch.library.custom_op("openrlhf_actor::logprobs_from_logits_backward", mutates_args=())
def _backward(logits: Tensor, labels: Tensor, saved: Tensor, upstream: Tensor, temperature: float) -> Tensor:
    form, rows = Form(temperature), Rows(*saved)
    out = logits.new_empty(logits.shape)
    terms = gradient_terms(rows, form, upstream)
    backend_for(logits).logit_gradient(logits, labels, rows.shift, terms, form, out.flatten(0, 1))
    return out


@_backward.register_fake
def _(logits: Tensor, *rest: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, labels, ctx.temperature = inputs
    ctx.save_for_backward(logits, labels, output[2])
    ctx.mark_non_differentiable(output[2])


def _differentiate(ctx: Any, by_log_prob: Tensor, by_entropy: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
    return _backward(*ctx.saved_tensors, torch.stack([by_log_prob, by_entropy]), ctx.temperature), None, None


_forward.register_autograd(_differentiate, setup_context=_remember)
