"""The convolution and the recurrences in float64, a sample and a token at a time."""

from itertools import pairwise

import torch
from torch.nn.functional import conv1d, normalize, silu

from openrlhf_actor.layers.metadata import AttentionMetadata
from openrlhf_actor.layout import pack, read_batch

KINDS = ["convolution", "plain convolution", "delta rule", "mamba-2"]


def draw(kind, tokens, device="cpu", dtype=torch.float32, heads=(2, 4), dims=(16, 24)):
    """The operator's tensors, by name."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    width = heads[1] * dims[1]
    if kind == "convolution":
        drawn = {"x": random(tokens, width), "weight": random(width, 4), "bias": random(width)}
    elif kind == "plain convolution":
        drawn = {"x": random(tokens, width), "weight": random(width, 3)}
    else:
        drawn = {name: random(tokens, heads[0], dims[0]) for name in "qk"}
        drawn |= {"v": random(tokens, heads[1], dims[1]), "g": -0.05 * random(tokens, heads[1]).float().abs()}
        drawn |= {"beta": 2 * random(tokens, heads[1]).sigmoid()} if kind == "delta rule" else {}
    return {name: tensor.requires_grad_() for name, tensor in drawn.items()}


def run(metadata, given):
    metadata.prepare_tree()
    if "x" in given:
        return metadata.convolve(given["x"], given["weight"], given.get("bias"), "bias" in given)
    return metadata.recur(*(given.get(name) for name in ("q", "k", "v", "g", "beta")))


def _convolved(x, weight, bias=None):
    out = conv1d(x.T, weight[:, None], bias, padding=weight.shape[1] - 1, groups=len(weight)).T[: len(x)]
    return out if bias is None else silu(out)


def _recurred(q, k, v, g, beta=None):
    q, k = (t.repeat_interleave(v.shape[1] // t.shape[1], 1) for t in (q, k))
    if beta is not None:
        q, k = normalize(q, dim=-1) / q.shape[2] ** 0.5, normalize(k, dim=-1)
    state, outs = v.new_zeros(*k.shape[1:], v.shape[2]), []
    for t in range(len(v)):
        state = state * g[t, :, None, None].exp()
        written = v[t] if beta is None else beta[t, :, None] * (v[t] - (k[t, :, :, None] * state).sum(1))
        state = state + k[t, :, :, None] * written[:, None]
        outs.append((q[t, :, :, None] * state).sum(1))
    return torch.stack(outs)


def assert_exact(kind, batch, share=True, device="cpu", dtype=torch.float32, tolerance=2e-5, **sizes):
    """Compares the result and every gradient, each relative to its norm."""
    layout = pack(read_batch(*batch), share=share)
    given = draw(kind, layout.input_ids.size, device, dtype, **sizes)
    exact = {name: tensor.detach().double().requires_grad_() for name, tensor in given.items()}
    index, samples = torch.from_numpy(layout.packed_index).to(device), []
    for start, stop in pairwise(layout.batch.bounds):
        own = {name: t if name in ("weight", "bias") else t[index[start:stop]] for name, t in exact.items()}
        samples.append((_convolved if "x" in own else _recurred)(**own))
    got, want = run(AttentionMetadata(layout.segments, torch.device(device)), given)[index], torch.cat(samples)
    upstream = torch.randn(want.shape, generator=torch.Generator().manual_seed(1)).to(device, dtype)
    results = [
        [out, *torch.autograd.grad(out, list(inputs.values()), upstream.to(out.dtype))]
        for out, inputs in ((got, given), (want, exact))
    ]
    for name, a, b in zip(["out", *given], *results, strict=True):
        assert (a - b).norm() <= tolerance * b.norm() + 1e-6, name
