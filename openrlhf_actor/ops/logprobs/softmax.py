"""The per-row algebra that the operators share; docs/head.md derives it.

Kernels see a row as scores `z`, a `shift`, and `d = scale_log2 * (z - shift)`, the shifted logits in base 2.
They sum `E = 2**d` and `E * d` over every token but the label, so that `1 - p` keeps its digits.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

LN2 = math.log(2)
# 2**MIN_EXPONENT is 0 in fp32, so clamping d to it leaves E unchanged and turns 0 * -inf into 0.
MIN_EXPONENT = -256.0
GROUP_SIZE = 64  # adjacent tokens for which top-k keeps one maximum


class LogProbs(NamedTuple):
    """The result of both operators.

    Attributes:
        log_probs: each label's log-probability, fp32, shaped like the labels.
        entropy: each row's entropy in nats, of the same dtype and shape. None unless it was asked for.
    """

    log_probs: Tensor
    entropy: Tensor | None


def as_log_probs(scores: Sequence[Tensor], shape: torch.Size, with_entropy: bool) -> LogProbs:
    """Reshapes flat log-probabilities and entropy, each (N,), to the labels' `shape`."""
    return LogProbs(scores[0].reshape(shape), scores[1].reshape(shape) if with_entropy else None)


@dataclass(frozen=True)
class LogitTransform:
    """Maps a raw logit `y` to the softmax's input, `softcap * tanh(scale * y / softcap) / temperature`.

    Kernels apply it in two steps. The score is `z = tanh(tanh_scale * y)`, or `z = y` without a softcap.
    `scale_log2 * z` is then the softmax's input in base 2.

    Args:
        scale: multiplies the raw logit.
        softcap: the bound on the scaled logit's magnitude, or None for no bound.
        temperature: divides the result.
    """

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    @property
    def tanh_scale(self) -> float | None:
        """The factor from a raw logit to the argument of tanh; None without a softcap."""
        return None if self.softcap is None else self.scale / self.softcap

    @property
    def scale_log2(self) -> float:
        """The factor from a score to the softmax's input in base 2."""
        return (self.softcap or self.scale) / self.temperature / LN2

    def derivative(self, z: Tensor) -> Tensor | float:
        """Returns the derivative of the softmax's input with respect to the raw logit, at scores `z`."""
        linear = self.scale / self.temperature
        return linear if self.softcap is None else linear * (1 - z * z)


class RowStats(NamedTuple):
    """The softmax statistics of each row, each fp32 (N,)."""

    label_score: Tensor  # the label's z
    shift: Tensor  # what is subtracted from every z
    sum_exp: Tensor  # sum of E, without the label's
    sum_exp_d: Tensor  # sum of E * d, without the label's


def softmax_moments(stats: RowStats, transform: LogitTransform) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the label's shifted logit, the sum of E with the label's, and the mean shifted logit, in nats."""
    shifted_label = (stats.label_score - stats.shift) * (transform.scale_log2 * LN2)
    label_exp = shifted_label.exp()
    total = stats.sum_exp + label_exp
    return shifted_label, total, (stats.sum_exp_d * LN2 + label_exp * shifted_label.clamp(min=MIN_EXPONENT)) / total


def log_probs_and_entropy(stats: RowStats, transform: LogitTransform) -> tuple[Tensor, Tensor]:
    """Computes each row's log-probability and entropy, both (N,), from its statistics."""
    shifted_label, _, mean = softmax_moments(stats, transform)
    log_total = (stats.sum_exp + shifted_label.expm1()).log1p()
    return (shifted_label - log_total).clamp(max=0), (log_total - mean).clamp(min=0)


def log_probs_of(z: Tensor, stats: RowStats, transform: LogitTransform) -> Tensor:
    """Computes the log-probabilities of any tokens from their scores `z` (N, K) and their rows' statistics."""
    log_total = (stats.sum_exp + softmax_moments(stats, transform)[0].expm1()).log1p()
    return ((z - stats.shift[:, None]) * (transform.scale_log2 * LN2) - log_total[:, None]).clamp(max=0)
