"""From logits to tokens and their log-probabilities, with no wait for the device."""

import torch
from torch import Tensor

from ..ops.nucleus import nucleus_threshold
from .request import Request

_BLOCK = 512  # tokens are drawn in two stages: a block of the vocabulary, then a token in it


class Draws:
    """The sampled tokens of one call, (rows, max_new_tokens), and what is recorded with them.

    All random numbers are drawn here, two for each cell. So a token does not depend on which rows share its batch,
    and a CUDA graph needs no generator.
    """

    def __init__(self, request: Request, rows: int, device: torch.device) -> None:
        self._request, shape = request, (rows, int(request.max_new_tokens))
        self.tokens = torch.zeros(shape, dtype=torch.int64, device=device)
        self.log_probs = torch.zeros(shape, dtype=torch.float32, device=device)
        self.support = self.tokens.new_full((*shape, request.support_width), -1) if request.return_support else None
        self._suppressed = self.tokens.new_tensor(request.suppressed) if request.suppressed else None
        if request.do_sample:
            home = device if request.generator is None else request.generator.device
            self._uniform = torch.rand(*shape, 2, dtype=torch.float64, device=home, generator=request.generator)
            self._uniform = self._uniform.to(device).view(-1, 2)

    def sample(self, logits: Tensor, cells: Tensor) -> Tensor:
        """Draws a token (B,) for each row of `logits` (B, V), and records it in its flat cell of `cells` (B,).

        Logits with NaN or +inf give a log-probability of NaN, and some valid id.
        """
        draw = self._draw if self._request.do_sample else self._greedy
        tokens, log_probs = draw(logits.float(), cells)
        self.tokens.view(-1)[cells], self.log_probs.view(-1)[cells] = tokens[:, 0], log_probs[:, 0]
        return tokens[:, 0]

    def _allowed(self, logits: Tensor) -> Tensor:
        return logits if self._suppressed is None else logits.index_fill(1, self._suppressed, -torch.inf)

    def _greedy(self, logits: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        tokens = self._allowed(logits).argmax(1, keepdim=True)
        scores = _tempered(logits - logits.amax(1, keepdim=True), self._request.policy_temperature)
        return tokens, scores.gather(1, tokens) - scores.exp_().sum(1, keepdim=True).log()

    def _draw(self, logits: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        request, logits, ids = self._request, self._allowed(logits), None
        top = logits.amax(1, keepdim=True)
        if request.top_k is not None:
            logits, ids = logits.topk(min(int(request.top_k), logits.shape[1]))
        weights = _tempered(logits - top, request.temperature).exp_()  # the likeliest token has 1
        if request.top_p is not None and request.top_p < 1:
            weights.masked_fill_(weights < nucleus_threshold(weights, float(request.top_p)), 0)
        if request.min_p:
            weights.masked_fill_(weights < float(request.min_p), 0)

        index, total = _choose(weights, self._uniform[cells])
        log_probs = _tempered(logits.gather(1, index) - top, request.temperature) - total.log().float()
        if ids is None:
            return index, log_probs
        if self.support is not None:
            self.support.flatten(0, 1)[cells, : ids.shape[1]] = ids.where(weights > 0, -1)
        return ids.gather(1, index), log_probs


def _tempered(shifted: Tensor, temperature: float) -> Tensor:
    # A GPU multiplies by the inverse, which must be finite.
    return shifted if temperature == 1 else shifted.div_(max(float(temperature), 1e-37))


def _choose(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """An index (B, 1) in proportion to `weights` (B, V), given `uniform` (B, 2); and the weights' sum."""
    width = weights.shape[1]
    if width <= _BLOCK:
        return _invert(weights, uniform[:, :1])
    whole = width // _BLOCK * _BLOCK
    sums = weights[:, :whole].unflatten(1, (-1, _BLOCK)).sum(2)
    if whole < width:
        sums = torch.cat([sums, weights[:, whole:].sum(1, keepdim=True)], 1)
    block, total = _invert(sums, uniform[:, :1])
    members = torch.arange(_BLOCK, device=weights.device).add(block, alpha=_BLOCK)
    inside = members.clamp(max=width - 1)
    member, _ = _invert(weights.gather(1, inside).where(members == inside, 0), uniform[:, 1:])
    return inside.gather(1, member), total


def _invert(weights: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Inverts the cumulative distribution. In float64, so that the rarest tokens keep their share."""
    running = weights.cumsum(1, dtype=torch.float64)
    total = running[:, -1:]
    return (running[:, :-1] <= uniform * total).sum(1, keepdim=True), total
