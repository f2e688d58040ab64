"""What is read off the model for each scored token."""

import math
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from ..checks import check_count, check_positive, check_temperature
from ..layers.lm_head import HeadOutputs
from ..ops.logprobs import Head, LogitTransform, read_head
from ..ops.logprobs.divergence import check_beta, divergence
from ..ops.logprobs.operands import check_transform


class Readout(Protocol):
    """Turns M scored rows into named tensors (M, ...), at least one of them floating-point.

    The ranks of a ring compare its `repr`, so that must show every setting. `labels` (M,) is on the host.
    """

    def check(self) -> None:
        """Raises for a bad setting."""

    def from_hidden(self, layer: Any, hidden: Tensor, labels: Tensor, transform: LogitTransform) -> HeadOutputs:
        """From the input (M, H) of a plain linear output `layer`, whose result the model would `transform`."""

    def from_logits(self, logits: Tensor, labels: Tensor) -> HeadOutputs:
        """The same results from the model's own output (M, V)."""


@dataclass(frozen=True)
class LogProbReadout:
    """A policy's results: `log_probs`, and whatever else of `read_head`'s is asked for. A teacher adds `divergence`."""

    temperature: float
    entropy: bool
    max_saved_bytes: int
    top_k: int | None = None
    divergence_beta: float = 1.0
    # For this rank's rows. `forward` fills these in once it has a layout.
    head_ids: dict[str, Any] = field(default_factory=dict, repr=False)  # `score_ids` and `support_ids`
    teacher: Head | None = field(default=None, repr=False)
    vocab_size: int = field(default=0, repr=False)  # what the ids and `top_k` were checked against

    def check(self) -> None:
        check_temperature("temperature", self.temperature)
        check_count("max_saved_bytes", self.max_saved_bytes)
        check_beta("divergence_beta", self.divergence_beta)
        if self.top_k is not None:
            check_count("return_top_k", self.top_k, 1)

    def from_hidden(self, layer: Any, hidden: Tensor, labels: Tensor, transform: LogitTransform) -> HeadOutputs:
        return self._read(_linear_head(layer, hidden, transform, self.temperature), labels)

    def from_logits(self, logits: Tensor, labels: Tensor) -> HeadOutputs:
        return self._read(Head.of_logits(logits, self.temperature), labels)

    def _read(self, head: Head, labels: Tensor) -> HeadOutputs:
        if head.vocab_size < self.vocab_size:
            raise ValueError(
                f"The output layer has {head.vocab_size} tokens but had {self.vocab_size} at an earlier forward; "
                "change the vocabulary with resize_token_embeddings, or build a new Actor."
            )
        read = partial(read_head, head, labels, entropy=self.entropy, top_k=int(self.top_k or 0), **self.head_ids)
        if self.teacher is None:
            return read(budget=self.max_saved_bytes)
        # The divergence gets the whole budget: what it cannot save costs the teacher's product as well.
        values = divergence(head, self.teacher, float(self.divergence_beta), self.max_saved_bytes)
        return read(budget=0) | {"divergence": values}


@dataclass
class TeacherReadout:
    """A teacher's result: `hidden`, which is its head's input, or else its logits. It keeps the rest in `head`."""

    temperature: float
    sharded: bool = field(default=False, repr=False)  # the weight is whole only for now, and must be copied
    head: Any = field(default=None, repr=False)

    def check(self) -> None:
        check_temperature("teacher.temperature", self.temperature)

    def from_hidden(self, layer: Any, hidden: Tensor, labels: Tensor, transform: LogitTransform) -> HeadOutputs:
        head = _linear_head(layer, hidden, transform, self.temperature)
        weight, bias = (t.clone() if self.sharded and t is not None else t for t in (head.weight, head.bias))
        self.head = head._replace(weight=weight, bias=bias)
        return {"hidden": head.hidden}

    def from_logits(self, logits: Tensor, labels: Tensor) -> HeadOutputs:
        self.head = Head.of_logits(logits, self.temperature)
        return {"hidden": logits}


@dataclass(frozen=True)
class ValueReadout:
    """A value model's results: `values`, less `mean` and over `std`, and `scored`, which is 1 wherever one is read."""

    mean: float = 0.0
    std: float = 1.0

    def check(self) -> None:
        check_positive("std", self.std)
        if not math.isfinite(self.mean):
            raise ValueError(f"mean={self.mean!r} would make every value infinite or NaN; set a finite number.")

    def from_hidden(self, layer: Any, hidden: Tensor, labels: Tensor, transform: LogitTransform) -> HeadOutputs:
        # Only a plain layer is fused, so someone has put one in the place of the head.
        raise TypeError("The value head is now a plain nn.Linear, which rounds values; copy its weight into the head.")

    def from_logits(self, logits: Tensor, labels: Tensor) -> HeadOutputs:
        if logits.dtype != torch.float32:
            raise TypeError(f"The model casts its values to {logits.dtype}, which rounds them; unset output_dtype.")
        values = (logits[:, 0] - self.mean) / self.std
        return {"values": values, "scored": torch.ones_like(values, dtype=torch.int32)}


def _linear_head(layer: Any, hidden: Tensor, transform: LogitTransform, temperature: float) -> Head:
    return Head.linear(
        hidden, layer.weight, layer.bias, check_transform(transform.scale, transform.softcap, temperature)
    )
