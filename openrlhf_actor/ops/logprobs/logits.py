"""`logprobs_from_logits`: its arguments, and its registration with autograd and torch.compile."""

from typing import Any

import torch
from torch import Tensor

from ...checks import check_temperature
from .backend import backend_for
from .operands import check_floats, check_labels, check_range, to_device
from .softmax import LogitTransform, LogProbs, RowStats, as_log_probs, log_probs_and_entropy


def logprobs_from_logits(
    logits: Tensor, labels: Tensor, *, temperature: float = 1.0, return_entropy: bool = False
) -> LogProbs:
    """Computes the log-probabilities of `labels` under `softmax(logits / temperature)`, in one pass with no copy.

    Args:
        logits: (..., V) in bf16, fp16 or fp32. It may hold -inf, and is left unchanged.
        labels: (...) token ids. A row labelled -100 is skipped and gives 0.
        temperature: divides the logits. From 1e-12 to 1e12.
        return_entropy: whether to return each row's entropy too.

    Returns:
        Log-probabilities and entropy (None unless asked for): fp32, shaped like `labels`, and differentiable.
    """
    temperature = check_temperature("temperature", temperature)
    flat = check_labels(labels, "logits", check_floats("logits", logits))
    if not logits.shape[-1]:
        raise ValueError(f"logits has shape {tuple(logits.shape)}; its last size is the vocabulary and cannot be 0.")
    # Two leading axes let `logits[:, :-1]` through without a copy.
    logits = logits.flatten(0, -3) if logits.ndim > 2 else logits[(None,) * (3 - logits.ndim)]
    return as_log_probs(_forward(logits, to_device(flat, logits.device), temperature)[:2], labels.shape, return_entropy)


@torch.library.custom_op("openrlhf_actor::logprobs_from_logits", mutates_args=())
def _forward(logits: Tensor, labels: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    check_range(labels, logits.shape[-1])
    transform = LogitTransform(temperature=temperature)
    stats = backend_for(logits).logit_sums(logits, labels, transform)
    return *log_probs_and_entropy(RowStats(*stats), transform), stats


@_forward.register_fake
def _(logits: Tensor, labels: Tensor, temperature: float) -> tuple[Tensor, ...]:
    return tuple(logits.new_empty(*fields, labels.shape[0], dtype=torch.float32) for fields in ([], [], [4]))


@torch.library.custom_op("openrlhf_actor::logprobs_from_logits_backward", mutates_args=())
def _backward(logits: Tensor, labels: Tensor, saved: Tensor, grad_outputs: Tensor, temperature: float) -> Tensor:
    transform, stats = LogitTransform(temperature=temperature), RowStats(*saved)
    out = logits.new_empty(logits.shape)
    coefs = backend_for(logits).gradient_coefs(stats, transform, grad_outputs)
    backend_for(logits).logit_gradient(logits, labels, stats.shift, coefs, transform, out.flatten(0, 1))
    return out


@_backward.register_fake
def _(logits: Tensor, *rest: Any) -> Tensor:
    return logits.new_empty(logits.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    logits, labels, ctx.temperature = inputs
    ctx.save_for_backward(logits, labels, output[2])
    ctx.mark_non_differentiable(output[2])


def _autograd_backward(ctx: Any, grad_log_probs: Tensor, grad_entropy: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
    return _backward(*ctx.saved_tensors, torch.stack([grad_log_probs, grad_entropy]), ctx.temperature), None, None


_forward.register_autograd(_autograd_backward, setup_context=_setup_context)
