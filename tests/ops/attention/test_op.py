"""The attention operator as PyTorch's dispatcher and compiler see it."""

from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from openrlhf_actor.layout import pack
from openrlhf_actor.ops.attention import Options, attention, encode_segments, reference

from .oracle import draw, shared_batch


def inputs(share, device, sinks=False):
    segments = pack(shared_batch(), share=share).segments
    encoded = encode_segments(segments.cu_seqlens_q, segments.cu_seqlens_k, segments.kv_indices, torch.device(device))
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    return draw(segments.cu_seqlens_q[-1], device, dtype, sinks=sinks), encoded


@pytest.mark.parametrize("share", [False, True])
def test_the_registration_agrees_with_the_kernels(share, device):
    tensors, segments = inputs(share, device, sinks=True)
    args = *tensors, torch.tensor(7), *segments, *Options(0.2, 50, None, 0.25), None, None
    torch.library.opcheck(
        torch.ops.openrlhf_actor.attention.default, args, atol=0.05 if device == "cuda" else 0, rtol=0
    )


def test_selective_checkpointing_can_keep_the_result(monkeypatch):
    tensors, segments = inputs(True, "cpu")
    calls, forward = [], reference.forward
    monkeypatch.setattr(reference, "forward", lambda *args: calls.append(1) or forward(*args))

    def layer(q, k, v):
        return attention(q.sin(), k, v, segments, Options(0.2)).square()

    def keep_attention():
        return create_selective_checkpoint_contexts([torch.ops.openrlhf_actor.attention.default])

    got = torch.autograd.grad(
        checkpoint(layer, *tensors, use_reentrant=False, context_fn=keep_attention).sum(), tensors
    )
    assert len(calls) == 1
    torch.testing.assert_close(got, torch.autograd.grad(layer(*tensors).sum(), tensors), atol=0, rtol=0)


def test_shared_keys_are_sorted_only_for_backward_and_once_for_all_layers():
    with mock.patch.object(torch, "searchsorted", wraps=torch.searchsorted) as inverted:
        tensors, segments = inputs(True, "cpu")
        outs = [attention(*tensors, segments, Options(scale)) for scale in (0.2, 0.3)]
        assert inverted.call_count == 0
        sum(outs).sum().backward()
        assert inverted.call_count == 1


def test_tokens_that_do_not_fit_the_segments_are_refused():
    tensors, segments = inputs(False, "cpu")
    with pytest.raises(ValueError, match="738 queries and 738 keys for 739 tokens"):
        attention(*(t[1:] for t in tensors), segments, Options(0.2))
