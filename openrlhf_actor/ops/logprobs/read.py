"""Reads everything that is asked of a head, with the fewest passes over the vocabulary."""

import torch
from torch import Tensor

from .forward import async_item
from .head import Head
from .linear import DEFAULT_SAVED_BYTES, linear_logprobs
from .logits import logprobs_from_logits
from .operands import IGNORE_INDEX, to_device
from .selected import score_log_probs, support_log_probs
from .softmax import LogProbs
from .top_k import find_top_k


def read_head(
    head: Head,
    labels: Tensor,
    *,
    entropy: bool = False,
    top_k: int = 0,
    score_ids: Tensor | None = None,
    support_ids: Tensor | None = None,
    budget: int = DEFAULT_SAVED_BYTES,
) -> dict[str, Tensor]:
    """Returns `log_probs` (N,), and as asked for `entropy`, `top_ids` with `top_log_probs`, and `score_log_probs`.

    The caller has checked the ids: `labels` (N,) are inside the vocabulary, and the others, (N, K), may also be -1.
    `support_ids` changes `log_probs` alone, and only in rows that have an id.
    """
    device, labels = head.hidden.device, labels.long().contiguous()  # as the kernels read them
    score_ids, support_ids = (None if ids is None else ids.to(device, torch.int64) for ids in (score_ids, support_ids))
    results: dict[str, Tensor] = {}
    if top_k or score_ids is not None:
        results = _with_other_ids(head, to_device(labels, device), top_k, score_ids, budget)
    elif entropy or support_ids is None:
        results = _whole_vocabulary(head, labels, budget)._asdict()
    if support_ids is not None:
        results["log_probs"] = _within_support(head, labels, support_ids, results.get("log_probs"), budget)
    return {name: values for name, values in results.items() if entropy or name != "entropy"}


def _whole_vocabulary(head: Head, labels: Tensor, budget: int) -> LogProbs:
    hidden, weight, bias, transform = head
    if weight is None:
        return logprobs_from_logits(hidden, labels, temperature=transform.temperature, return_entropy=True)
    return linear_logprobs(
        hidden,
        weight,
        labels,
        bias=bias,
        temperature=transform.temperature,
        logit_scale=transform.scale,
        softcap=transform.softcap,
        return_entropy=True,
        max_saved_bytes=budget,
    )


@torch.compiler.disable
def _within_support(head: Head, labels: Tensor, support_ids: Tensor, whole: Tensor | None, budget: int) -> Tensor:
    """Rows without a support take `whole`, the log-probabilities over all tokens, which are computed if need be."""
    labels, supported = to_device(labels, support_ids.device), (support_ids >= 0).any(1)
    all_supported = async_item(supported.all())
    within = support_log_probs(head, labels, support_ids)  # queued before the host waits
    if whole is None:
        if all_supported():
            return within
        whole = _whole_vocabulary(head, labels.masked_fill(supported, IGNORE_INDEX), budget).log_probs
    return within.where(supported, whole)


@torch.compiler.disable
def _with_other_ids(head: Head, labels: Tensor, top_k: int, score_ids: Tensor | None, budget: int) -> dict[str, Tensor]:
    ids = [] if score_ids is None else [score_ids]
    if top_k:
        found = find_top_k(head, labels, top_k, budget)
        if score_ids is None and not head.differentiable:
            return found._asdict()
        top_ids = found.top_ids
        ids.insert(0, top_ids)
    log_probs, entropy, scored = score_log_probs(head, labels, torch.cat(ids, 1), budget)
    results = {"log_probs": log_probs, "entropy": entropy}
    if top_k:  # sorted again: a second product may round a near tie the other way
        top = scored[:, :top_k].sort(dim=1, descending=True, stable=True)
        results |= {"top_ids": top_ids.gather(1, top.indices), "top_log_probs": top.values}
    return results if score_ids is None else results | {"score_log_probs": scored[:, top_k:]}
