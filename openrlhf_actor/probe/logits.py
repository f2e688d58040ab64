"""Finds out what happens between a model's output layer and its logits."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..hf.hooks import user_hooks
from ..ops.logprobs import LogitTransform


def after_the_head(
    run: Callable[..., Any], model: nn.Module, layer: nn.Module | None, ids: Tensor
) -> tuple[LogitTransform | None, set[int]]:
    """Returns what the model's code does to its output layer's result, and the model's hooks if they edit that.

    Known values take the place of the layer's result for one call, and a scale and a cap are fitted to what comes out.
    """
    if layer is None:
        return None, set()
    known: list[Tensor] = []
    before_hooks: list[Tensor] = []

    def inject(module: nn.Module, args: tuple[Any, ...], out: Any) -> Tensor | None:
        if len(args) != 1 or not isinstance(out, Tensor) or not args[0].shape[:-1] == out.shape[:-1] == ids.shape:
            raise TypeError("The output layer does not map each token's hidden state to its logits.")
        ladder = torch.logspace(-3, 4, 29, device=out.device, dtype=torch.float32)
        known.append(torch.cat([ladder, -ladder])[torch.arange(out.numel(), device=out.device).view(out.shape) % 58])
        return known[-1].clone()

    def note(module: nn.Module, args: Any, output: Any) -> None:
        before_hooks.append(output["logits"].cpu().double())

    try:
        with layer.register_forward_hook(inject), model.register_forward_hook(note, prepend=True):
            logits = run(ids)["logits"].cpu().double()
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, RuntimeError, TypeError):  # later code takes only the layer's own type, dtype or shape
        return None, set()
    if len(known) != 1 or before_hooks[0].shape != known[0].shape:
        return None, set()
    transform = _fit(known[0].cpu().double().flatten(), before_hooks[0].flatten())
    if torch.equal(logits, before_hooks[0]):
        return transform, set()
    hooks = user_hooks([model])
    return transform if hooks else None, hooks


def _fit(known: Tensor, got: Tensor) -> LogitTransform | None:
    """The scale, and the softcap if any, that turn `known` into `got`."""

    def tidy(value: float) -> float:
        return float(f"{value:.6g}") if math.isclose(float(f"{value:.6g}"), value, rel_tol=2e-7) else value

    top = int(known.argmax())
    scale, cap = tidy(float(got[top] / known[top])), tidy(float(got[top]))
    if scale > 0 and torch.allclose(got, scale * known, rtol=2e-6, atol=0):
        return LogitTransform(scale, None)
    if cap > 0:
        small = (known > 0) & (got < cap / 4)
        scale = tidy(float((cap * torch.atanh(got[small] / cap) / known[small]).mean()))
        if scale > 0 and torch.allclose(got, cap * torch.tanh(scale * known / cap), rtol=2e-6, atol=0):
            return LogitTransform(scale, cap)
    return None
