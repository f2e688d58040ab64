"""Dense attention over each sample alone."""

from itertools import pairwise

import torch

from openrlhf_actor.layout import read_batch


def shared_batch():
    """Samples of 300, 211, 150, 1 and 77 tokens; the first three have nested prefixes."""
    sequences = torch.randint(1000, (5, 300), generator=torch.Generator().manual_seed(0))
    sequences[1, :140], sequences[2, :60] = sequences[0, :140], sequences[0, :60]
    return read_batch(sequences, torch.arange(300) < torch.tensor([300, 211, 150, 1, 77])[:, None])


def draw(tokens, device, dtype, depths=(64, 64), sinks=False):
    """Queries, keys, values and perhaps sinks, with three query heads to a key head."""
    shapes = [(tokens, 6, depths[0]), (tokens, 2, depths[0]), (tokens, 2, depths[1])]
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes + [(6,)] * sinks]


def dense(q, k, v, batch, options):
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    out = []
    for start, stop in pairwise(batch.bounds):
        scores = torch.einsum("qhd,khd->hqk", q[start:stop], k[start:stop]) * options.scale
        if options.softcap:
            scores = options.softcap * (scores / options.softcap).tanh()
        age = torch.arange(stop - start, device=q.device)[:, None] - torch.arange(stop - start, device=q.device)
        scores = scores.masked_fill((age < 0) | (age >= (options.window or stop)), -torch.inf)
        if options.sinks is not None:
            scores = torch.cat([scores, options.sinks[:, None, None].expand(-1, stop - start, 1)], -1)
        out.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1)[:, :, : stop - start], v[start:stop]))
    return torch.cat(out)
