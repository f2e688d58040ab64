"""Makes a layer's backward look the same from outside, compiled or not.

Ranks may differ in that: one has a longer batch, or a hook. DeepSpeed's ZeRO-2 and 3 fill their buckets in the order in
which gradients arrive, and would then add up different parameters' gradients without noticing.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .switches import all_modules


def trained_parameters(module: nn.Module) -> list[Tensor]:
    parameters = (parameter for inner in all_modules(module) for parameter in inner._parameters.values())
    return [parameter for parameter in parameters if parameter is not None and parameter.requires_grad]


def is_watched(parameters: list[Tensor]) -> bool:
    """Whether something, such as DeepSpeed, acts on each gradient as it arrives."""
    return any(parameter._post_accumulate_grad_hooks for parameter in parameters)


def in_order(hidden: Tensor, parameters: list[Tensor]) -> Tensor:
    """A layer's input, such that backward goes through the whole layer and then finishes `parameters` last to first."""
    if is_watched(parameters):
        # Autograd finishes a parameter when all its uses are done, and runs the latest of the ready nodes first.
        return _Gate.apply(hidden, *(torch.ops.aten.alias.default(parameter) for parameter in parameters))
    # On a ring, attention's backward is collective. A graph always runs it, so uncompiled layers must too.
    return hidden.detach().requires_grad_() if parameters and not hidden.requires_grad else hidden


class _Gate(torch.autograd.Function):
    """The identity, and one more use of each parameter, which adds nothing to its gradient."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *parameters: Tensor) -> Tensor:
        ctx.count = len(parameters)
        return hidden.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, *(None,) * ctx.count
