"""Dense attention over each sample alone."""

from itertools import pairwise

import torch

from openrlhf_actor.layers.metadata import AttentionMetadata
from openrlhf_actor.layout import pack, read_batch
from openrlhf_actor.ops.attention import Options

from ..logprobs.oracle import relative_error

FEATURES = {
    "causal": {},
    "window": {"window": 37},
    "softcap": {"softcap": 1.5},
    "sinks": {"sinks": True, "window": 37},
    "narrow-values": {"head_dims": (44, 20)},
}


def shared_batch():
    """Samples of 300, 211, 150, 1 and 77 tokens; the first three have nested prefixes."""
    sequences = torch.randint(1000, (5, 300), generator=torch.Generator().manual_seed(0))
    sequences[1, :140], sequences[2, :60] = sequences[0, :140], sequences[0, :60]
    return read_batch(sequences, torch.arange(300) < torch.tensor([300, 211, 150, 1, 77])[:, None])


def draw(tokens, device, dtype, head_dims=(64, 64), sinks=False):
    """Queries, keys, values and perhaps sinks, with three query heads to a key head."""
    shapes = [(tokens, 6, head_dims[0]), (tokens, 2, head_dims[0]), (tokens, 2, head_dims[1])]
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes + [(6,)] * sinks]


def dense(q, k, v, batch, options, sinks=None):
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    out = []
    for start, stop in pairwise(batch.bounds):
        scores = torch.einsum("qhd,khd->hqk", q[start:stop], k[start:stop]) * options.scale
        if options.softcap:
            scores = options.softcap * (scores / options.softcap).tanh()
        age = torch.arange(stop - start, device=q.device)[:, None] - torch.arange(stop - start, device=q.device)
        scores = scores.masked_fill((age < 0) | (age >= (options.window or stop)), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, stop - start, 1)], -1)
        out.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1)[:, :, : stop - start], v[start:stop]))
    return torch.cat(out)


def compare(name, device, dtype, tolerance, head_dims=(64, 64), sinks=False, batch=None, share=True, **options):
    """The operator on the kernel `name`, in values and gradients."""
    batch = batch or shared_batch()
    layout, options = pack(batch, share=share), Options(0.2, **options)
    ours = draw(layout.input_ids.size, device, dtype, head_dims, sinks)
    exact = [t.detach().double().requires_grad_() for t in ours]
    got = AttentionMetadata(layout.segments, ours[0].device, name).attend(*ours[:3], options, *ours[3:])
    got = got[layout.packed_index]
    want = dense(*(t[layout.packed_index] for t in exact[:3]), batch, options, *exact[3:])
    upstream = torch.randn_like(got)
    assert relative_error(got.detach(), want.detach()) < tolerance
    for a, b in zip(torch.autograd.grad(got, ours, upstream), torch.autograd.grad(want, exact, upstream), strict=True):
        assert relative_error(a, b) < 2 * tolerance


def check_dropout(name, device, dtype, tolerance):
    """Dropout is unbiased, differs between calls, follows the seed, and is the same in backward."""
    layout = pack(shared_batch())
    q, k, v = draw(layout.input_ids.size, device, dtype)
    ones, metadata = torch.ones_like(v).requires_grad_(), AttentionMetadata(layout.segments, q.device, name)

    def attend():
        return metadata.attend(q, k, ones, Options(0.05, dropout=0.5)).float()

    torch.manual_seed(1)
    out, other = attend(), attend()
    torch.manual_seed(1)
    assert torch.equal(out, attend())
    assert not torch.equal(out, other)
    assert abs(out.mean().item() - 1) < 0.02
    assert out.std() > 0.05
    # The output is linear in the values, so these agree only if backward drops the same weights.
    upstream = (out.detach() - 1).to(dtype).float()
    by_values, want = torch.autograd.grad(out, ones, upstream)[0].float().sum(), (out * upstream).sum()
    assert abs(by_values / want - 1) < tolerance
