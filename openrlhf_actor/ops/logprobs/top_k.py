"""The likeliest tokens of each row, exactly, without storing its scores.

The sweep that sums a row also keeps the maximum of each group of GROUP_SIZE adjacent tokens. The k groups with the
largest maxima hold the k largest scores, so only those groups are multiplied again.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from . import chunks
from .backend import backend_for
from .forward import start_forward
from .head import Head
from .softmax import GROUP_SIZE, RowStats, log_probs_and_entropy, log_probs_of

_BYTES_PER_ID = 64  # of the sorts and the indices


class TopK(NamedTuple):
    """The labels' log-probabilities and the entropy, both (N,), and the likeliest tokens, (N, k) in order."""

    log_probs: Tensor
    entropy: Tensor
    top_ids: Tensor
    top_log_probs: Tensor


@torch.no_grad()
def find_top_k(head: Head, labels: Tensor, k: int, budget: int) -> TopK:
    """Finds each row's `k` likeliest tokens. `labels` (N,) is contiguous, and on the head's device."""
    num_groups = head.vocab_size // GROUP_SIZE + 1
    # Logits that exist already are gathered, which takes an index and a copy for each candidate.
    # Scores that end in a short group are a slice, which `torch.topk` copies.
    score_bytes = 16 if head.weight is None else 8 if head.vocab_size % GROUP_SIZE else 4
    candidate_bytes = score_bytes * GROUP_SIZE * min(k + 1, num_groups)
    with torch.autocast(labels.device.type, enabled=False):
        parts = [
            _find_in_block(head._replace(hidden=head.hidden[block]), labels[block], k)
            for block in head.blocks(12 * num_groups + candidate_bytes + _BYTES_PER_ID * k, budget)
        ]
    return parts[0] if len(parts) == 1 else TopK(*map(torch.cat, zip(*parts, strict=True)))


def _find_in_block(head: Head, labels: Tensor, k: int) -> TopK:
    hidden, weight, bias, transform = head
    maxima = hidden.new_empty(len(hidden), head.vocab_size // GROUP_SIZE, dtype=torch.float32)
    if weight is None:
        stats, finish = RowStats(*backend_for(hidden).logit_sums(hidden[None], labels, transform, maxima)), None
    else:
        saved = chunks.unflatten(*chunks.allocate(hidden, len(weight), 0, False))
        problem = chunks.Problem(hidden, weight, bias, labels, transform, maxima=maxima)
        stats, finish = RowStats(*saved.stats), start_forward(problem, saved)
    ids, z = _search_groups(head, maxima, k)  # queued before `finish` makes the host wait
    top = z.where(ids != labels[:, None], stats.label_score[:, None]).sort(dim=1, descending=True, stable=True)
    results = log_probs_and_entropy(stats, transform) if finish is None else finish()
    return TopK(*results, ids.gather(1, top.indices), log_probs_of(top.values, stats, transform))


def _search_groups(head: Head, maxima: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Returns the ids and the scores z of each row's `k` likeliest tokens, in any order."""
    backend, (num_rows, num_whole), rest = backend_for(maxima), maxima.shape, head.vocab_size % GROUP_SIZE
    if k < num_whole:
        groups = backend.largest(maxima, k)
    else:
        groups = torch.arange(num_whole, device=maxima.device).expand(num_rows, -1)
    width = groups.shape[1] * GROUP_SIZE + rest
    if rest:  # a short last group has no maximum, and is always searched
        groups = torch.nn.functional.pad(groups, (0, 1), value=num_whole)
    if head.weight is None:
        ids = groups[:, :, None] * GROUP_SIZE + torch.arange(GROUP_SIZE, device=groups.device)
        z = head.hidden.gather(1, ids.flatten(1)[:, :width]).float()
    else:
        z = backend.group_scores(head.hidden, head.weight, head.bias, groups, head.transform)[:, :width]
    columns = backend.largest(z, k)
    return groups.gather(1, columns // GROUP_SIZE) * GROUP_SIZE + columns % GROUP_SIZE, z.gather(1, columns)
