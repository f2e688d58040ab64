"""The per-row algebra that both operators share; docs/head.md derives it.

Kernels see a row as scores `z`, a `shift`, and `d = gain * (z - shift)`, the tempered logits in bits.
They sum `E = 2**d` and `E * d` over every token but the label, so that `1 - p` keeps its digits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

LN2 = math.log(2)
# 2**FLOOR is 0 in fp32. Raising d to it turns 0 * -inf into 0.
FLOOR = -256.0


class LogProbs(NamedTuple):
    """fp32 tensors shaped like the labels. `entropy` is None unless it was asked for."""

    log_probs: Tensor
    entropy: Tensor | None


def shaped(scores: Sequence[Tensor], shape: torch.Size, with_entropy: bool) -> LogProbs:
    return LogProbs(scores[0].reshape(shape), scores[1].reshape(shape) if with_entropy else None)


@dataclass(frozen=True)
class Form:
    """The map from a raw logit `y` to a score: `z = y`, or `z = tanh(squash * y)` under a softcap."""

    temperature: float
    scale: float = 1.0
    softcap: float | None = None

    @property
    def squash(self) -> float | None:
        return None if self.softcap is None else self.scale / self.softcap

    @property
    def gain(self) -> float:
        return (self.softcap or self.scale) / self.temperature / LN2

    def slope(self, z: Tensor) -> Tensor | float:
        """The derivative of the tempered logit, in nats, by the raw logit."""
        linear = self.scale / self.temperature
        return linear if self.softcap is None else linear * (1 - z * z)


class Rows(NamedTuple):
    """What a pass over the vocabulary leaves of each row, as fp32 (N,)."""

    label: Tensor  # the label's z
    shift: Tensor
    others: Tensor  # sum of E
    moment: Tensor  # sum of E * d


def _moments(rows: Rows, form: Form) -> tuple[Tensor, Tensor, Tensor]:
    """The label's shifted logit, the partition sum and the mean shifted logit, in nats."""
    label = (rows.label - rows.shift) * (form.gain * LN2)
    own = label.exp()
    total = rows.others + own
    return label, total, (rows.moment * LN2 + own * label.clamp(min=FLOOR)) / total


def summarise(rows: Rows, form: Form) -> tuple[Tensor, Tensor]:
    """Log-probabilities and entropy."""
    label, _, mean = _moments(rows, form)
    log_total = (rows.others + label.expm1()).log1p()
    return (label - log_total).clamp(max=0), (log_total - mean).clamp(min=0)


def gradient_terms(rows: Rows, form: Form, upstream: Tensor) -> Tensor:
    """Rows (base, tilt, at_label) of a (3, N) tensor, from the gradients of `summarise`, stacked as (2, N).

    A raw logit's gradient is `E * (base + tilt * d)`, times `1 - z**2` under a softcap; the label's is `at_label`.
    """
    label, total, mean = _moments(rows, form)
    by_log_prob, by_entropy = upstream / total
    linear = form.scale / form.temperature
    at_label = by_log_prob * rows.others - by_entropy * label.exp() * (label.clamp(min=FLOOR) - mean)
    base = (by_entropy * mean - by_log_prob) * linear
    return torch.stack([base, by_entropy * (-LN2 * linear), at_label * form.slope(rows.label)])
