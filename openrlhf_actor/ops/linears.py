"""`linears`: up to three linear layers on one input. For the few rows of a decode step they are one kernel."""

import torch
from torch import Tensor

from .dispatch import uses_triton

MOST_LAYERS = 3
_MOST_ROWS, _MOST_RESULTS = 64, 1 << 19  # beyond both, cuBLAS is faster


def _linears(x: Tensor, weights: list[Tensor], biases: list[Tensor | None]) -> list[Tensor]:
    """`x` (B, K) through each weight (N, K) and bias (N,). All have one type, and no gradient is recorded."""
    layers = list(zip(weights, biases, strict=True))
    is_dense = all(tensor.is_contiguous() for tensor in (x, *weights, *biases) if tensor is not None)
    is_small = len(x) <= _MOST_ROWS or len(x) * sum(map(len, weights)) <= _MOST_RESULTS
    if uses_triton(x) and x.element_size() == 2 and is_small and is_dense:
        from .linears_kernels import multiply  # Triton is absent off Linux

        return multiply(x, layers)
    return [x @ weight.T if bias is None else torch.addmm(bias, x, weight.T) for weight, bias in layers]


def _fake(x: Tensor, weights: list[Tensor], biases: list[Tensor | None]) -> list[Tensor]:
    return [x.new_empty(x.shape[0], weight.shape[0]) for weight in weights]


_LIBRARY = torch.library.Library("openrlhf_actor", "FRAGMENT")
_LIBRARY.define("linears" + torch.library.infer_schema(_linears, mutates_args=()))
_LIBRARY.impl("linears", _linears, "CompositeExplicitAutograd")
torch.library.register_fake("openrlhf_actor::linears", _fake, lib=_LIBRARY)
linears = torch.ops.openrlhf_actor.linears.default
