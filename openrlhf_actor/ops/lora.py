"""A frozen linear layer with a LoRA adapter, as one operator for compiled graphs.

The base product is added in place onto the adapter's, in forward and in backward. That saves a pass over the result,
which a graph cannot do by itself: it has no products in place.
"""

from typing import Any

import torch
from torch import Tensor


def lora_linear(x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor) -> Tensor:
    """`x @ (weight + up @ down).T + bias` for x (N, I), weight (O, I), down (R, I) and up (O, R), of one type.

    `weight` and `bias` get no gradient.
    """
    return _LoraLinear.apply(x, weight, bias, down, up)


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor) -> Tensor:
        low = x @ down.T
        ctx.save_for_backward(x, weight, down, up, low)
        return _two_products(low, up.T, x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, down, up, low = ctx.saved_tensors
        grad_low = grad @ up
        return _two_products(grad_low, down, grad, weight, None), None, None, grad_low.T @ x, grad.T @ low


@torch.library.custom_op("openrlhf_actor::two_products", mutates_args=())
def _two_products(a: Tensor, b: Tensor, c: Tensor, d: Tensor, bias: Tensor | None) -> Tensor:
    """`a @ b + c @ d + bias`."""
    return (a @ b if bias is None else torch.addmm(bias, a, b)).addmm_(c, d)


@_two_products.register_fake
def _(a: Tensor, b: Tensor, c: Tensor, d: Tensor, bias: Tensor | None) -> Tensor:
    return a.new_empty(a.shape[0], b.shape[1])
