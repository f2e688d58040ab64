"""The likeliest tokens of each row, exactly, from one product and one pass over its result."""

import torch
from torch import Tensor

from .backend import backend_for
from .head import Head
from .softmax import GROUP_SIZE, RowStats


@torch.no_grad()
def find_top_k(head: Head, labels: Tensor, k: int, budget: int) -> tuple[Tensor, Tensor, RowStats]:
    """Returns the ids and the scores z of each row's `k` likeliest tokens, (N, k) in order, and the rows' statistics.

    `labels` (N,) is on the head's device.
    """
    backend, vocab_size = backend_for(head.hidden), head.vocab_size
    blocks = list(head.blocks(4, budget))
    scratch, parts = head.scratch(blocks[0].stop, vocab_size), []
    within_group = torch.arange(GROUP_SIZE, device=labels.device)
    for block in blocks:
        with torch.autocast(labels.device.type, enabled=False):
            z = head.scores(block, slice(0, vocab_size), scratch)
        maxima = z.new_empty(len(z), -(-vocab_size // GROUP_SIZE), dtype=torch.float32)
        stats = backend.logit_sums(z[None], labels[block], head.transform, maxima)
        # The k groups with the largest maxima hold the k largest scores. The last group may be short, so it is always
        # searched, and never counts among the k.
        whole = vocab_size // GROUP_SIZE
        groups = maxima[:, :whole].topk(min(k, whole), sorted=False).indices
        ids = (groups[:, :, None] * GROUP_SIZE + within_group).flatten(1)
        if vocab_size % GROUP_SIZE:
            ids = torch.cat([ids, (whole * GROUP_SIZE + within_group[: vocab_size % GROUP_SIZE]).expand(len(z), -1)], 1)
        top = z.gather(1, ids).topk(k)
        parts.append((ids.gather(1, top.indices), top.values.float(), stats.T))
    ids, scores, stats = map(torch.cat, zip(*parts, strict=True))
    return ids, scores, RowStats(*stats.T)
