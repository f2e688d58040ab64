"""A model's scores for N rows, as the operators that need whole rows of them read them: one block at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from . import reference
from .backend import backend_for
from .chunks import matmul_into, round_up, scratch_view, spans
from .operands import check_operands
from .softmax import LogitTransform


class Head(NamedTuple):
    """A linear head and its input, or else logits that exist already."""

    hidden: Tensor  # (N, H); without a weight, the logits (N, V)
    weight: Tensor | None  # (V, H)
    bias: Tensor | None  # (V,)
    transform: LogitTransform  # without a weight it has no softcap

    @classmethod
    def linear(
        cls, hidden: Tensor, weight: Tensor, bias: Tensor | None, transform: LogitTransform, prefix: str = ""
    ) -> "Head":
        """Checks the operands, which errors call by `prefix`, and flattens hidden (..., H)."""
        hidden, weight = check_operands(hidden, weight, bias, prefix)
        return cls(hidden.reshape(-1, hidden.shape[-1]), weight, bias, transform)

    @classmethod
    def of_logits(cls, logits: Tensor, temperature: float) -> "Head":
        return cls(logits, None, None, LogitTransform(temperature=temperature))

    @property
    def vocab_size(self) -> int:
        return self.hidden.shape[1] if self.weight is None else len(self.weight)

    @property
    def trained(self) -> bool:
        """Whether the weight or the bias will get a gradient."""
        return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (self.weight, self.bias))

    @property
    def differentiable(self) -> bool:
        return self.trained or (torch.is_grad_enabled() and self.hidden.requires_grad)

    def blocks(self, row_bytes: int, budget: int) -> Iterator[slice]:
        """Splits the rows into blocks whose scratch memory is bounded, and smaller under a small `budget`."""
        max_bytes = backend_for(self.hidden).EXP_SCRATCH_BYTES
        rows = max(1, min(max_bytes, max(budget, max_bytes // 8)) // row_bytes)
        return spans(0, len(self.hidden), rows // 128 * 128 or rows)  # whole tiles of a product

    def scratch(self, rows: int, columns: int) -> Tensor:
        """Allocates what `scores` needs for a block of this size."""
        return self.hidden.new_empty(0 if self.weight is None else rows, round_up(columns), dtype=torch.float32)

    def scores(self, rows: slice, columns: slice, scratch: Tensor) -> Tensor:
        """Returns the scores z of `rows` and `columns`: a view of the logits, or else of `scratch`, in fp32."""
        if self.weight is None:
            return self.hidden[rows, columns]
        hidden, weight, out = self.hidden[rows], self.weight[columns], scratch_view(scratch, rows, columns)
        bias, tanh_scale = None if self.bias is None else self.bias[columns], self.transform.tanh_scale
        if not out.is_cuda:
            reference.scores(hidden, weight, bias, self.transform, out)
            return out
        matmul_into(out, hidden, weight.T, add=False, alpha=tanh_scale or 1.0)
        if bias is not None:
            out.add_(bias, alpha=tanh_scale or 1.0)
        return out if tanh_scale is None else out.tanh_()
