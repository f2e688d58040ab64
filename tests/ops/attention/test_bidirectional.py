"""Spans of bidirectional attention against float64."""

import numpy as np
import pytest
import torch

from openrlhf_actor.ops.attention import Options, attention, encode_segments

# Tokens 0 to 9 are a prefix of the next two segments. The last segment is a sample of its own.
CU_SEQLENS_Q = np.array([0, 10, 22, 30, 40])
KEYS = [np.arange(10), np.arange(22), np.r_[:10, 22:30], np.arange(30, 40)]
SPANS = np.array([[2, 10], [10, 14], [16, 21], [30, 36]])


def attend(q, k, v, options):
    cu_seqlens_k = np.cumsum([0, *map(len, KEYS)])
    segments = encode_segments(CU_SEQLENS_Q, cu_seqlens_k, np.concatenate(KEYS), q.device, spans=SPANS)
    return attention(q, k, v, segments, options)


def exact(q, k, v, options):
    rows = []
    for token in range(len(q)):
        keys = KEYS[np.searchsorted(CU_SEQLENS_Q, token, "right") - 1]
        last = next((stop - 1 for start, stop in SPANS if start <= token < stop), token)
        oldest = 0 if options.window is None else max(0, np.searchsorted(keys, token) - options.window + 1)
        seen = keys[oldest : np.searchsorted(keys, last) + 1].tolist()
        scores = torch.einsum("hd,khd->hk", q[token], k[seen].repeat_interleave(2, 1)) * options.scale
        scores = options.softcap * (scores / options.softcap).tanh() if options.softcap else scores
        rows.append(torch.einsum("hk,khd->hd", scores.softmax(1), v[seen].repeat_interleave(2, 1)))
    return torch.stack(rows)


def draw(device, dtype):
    return [torch.randn(40, heads, 16, device=device).to(dtype).requires_grad_() for heads in (4, 2, 2)]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("options", [Options(0.3), Options(0.3, window=3), Options(0.3, window=12, softcap=2.0)])
def test_values_and_gradients_match_float64(options, dtype, tolerance, device):
    tensors = draw(device, dtype)
    wide = [t.detach().double().requires_grad_() for t in tensors]
    got, want = attend(*tensors, options), exact(*wide, options)
    grad = torch.randn_like(got)
    results = [got, *torch.autograd.grad(got, tensors, grad)], [want, *torch.autograd.grad(want, wide, grad.double())]
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() < tolerance * theirs.norm()


def test_backward_repeats_the_forwards_dropout():
    q, k, v = draw("cpu", torch.float32)
    out = attend(q, k, v, Options(0.3, dropout=0.5))
    grad = torch.randn_like(out)
    # The result is linear in v, so this holds only if both passes drop the same weights.
    torch.testing.assert_close((torch.autograd.grad(out, v, grad)[0] * v).sum(), (out * grad).sum(), atol=1e-4, rtol=0)
    assert not torch.allclose(out[2:10], attend(q, k, v, Options(0.3))[2:10])
