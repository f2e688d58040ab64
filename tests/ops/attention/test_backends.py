"""Every variable-length kernel against dense float64 attention."""

import sys
import types

import pytest
import torch

from openrlhf_actor.layers.attention import check_choice
from openrlhf_actor.layout import pack, read_batch
from openrlhf_actor.ops.attention import backends
from openrlhf_actor.ops.attention.backends import choose_kernel
from openrlhf_actor.ops.attention.op import attend
from openrlhf_actor.ops.attention.segments import Options, Plan

from ..logprobs.oracle import relative_error
from .oracle import dense, draw, shared_batch

FEATURES = {
    "causal": {},
    "window": {"window": 37},
    "softcap": {"softcap": 1.5},
    "sinks": {"sinks": True, "window": 37},
    "narrow-values": {"depths": (44, 20)},
}


def compare(kernel, device, dtype, tolerance, depths=(64, 64), sinks=False, batch=None, **options):
    batch = batch or shared_batch()
    layout = pack(batch, share=True)
    ours = draw(layout.input_ids.size, device, dtype, depths, sinks)
    exact = [t.detach().double().requires_grad_() for t in ours]
    options = Options(0.2, **options)
    got = attend(*ours[:3], Plan(layout.segments, kernel), options._replace(sinks=ours[3] if sinks else None))
    got = got[layout.packed_index]
    want = dense(
        *(t[layout.packed_index] for t in exact[:3]), batch, options._replace(sinks=exact[3] if sinks else None)
    )
    upstream = torch.randn_like(got)
    assert relative_error(got.detach(), want.detach()) < tolerance
    for a, b in zip(torch.autograd.grad(got, ours, upstream), torch.autograd.grad(want, exact, upstream), strict=True):
        assert relative_error(a, b) < 2 * tolerance


@pytest.mark.parametrize("feature", FEATURES)
def test_plain_kernel(feature, device):
    compare(choose_kernel("eager"), device, torch.float32, 1e-5, **FEATURES[feature])


@pytest.mark.gpu
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("name", ["sdpa", "flash_attention_2", "flash_attention_3", "flash_attention_4"])
def test_flash_kernels(name, feature, monkeypatch):
    if name != "sdpa" and not callable(backends._load(name)):
        pytest.skip(f"{name} is not installed")
    if feature == "sinks" and name in ("flash_attention_2", "flash_attention_3"):
        pytest.skip("has no sinks")
    if (name, feature) != ("sdpa", "softcap"):
        monkeypatch.setattr(backends, "plain_kernel", None)
    compare(choose_kernel(name), "cuda", torch.bfloat16, 5e-3, **FEATURES[feature])


@pytest.mark.gpu
def test_one_query_in_every_segment():
    batch = read_batch(torch.tensor([[1, 0, 0], [1, 2, 0], [1, 2, 3]]), torch.ones(3, 3).tril())
    compare(choose_kernel("sdpa"), "cuda", torch.float16, 2e-3, batch=batch)


def test_dropout_is_unbiased_and_the_same_in_backward(device):
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    layout = pack(shared_batch())
    q, k, v = draw(layout.input_ids.size, device, dtype)
    ones = torch.ones_like(v).requires_grad_()
    out = attend(q, k, ones, Plan(layout.segments, choose_kernel(None)), Options(0.05, dropout=0.5)).float()
    assert out.mean().item() == pytest.approx(1, abs=0.02)
    assert out.std() > 0.05
    upstream = torch.randn_like(out[:, :, :1]).expand_as(out) + 1
    # The output is linear in the values, so this holds exactly if backward drops the same weights.
    by_values = torch.autograd.grad(out, ones, upstream)[0].float().sum()
    assert by_values.item() == pytest.approx((out * upstream).sum().item(), rel=1e-3 if device == "cuda" else 1e-5)


@pytest.mark.parametrize("name", ["flash_attention_2", "flash_attention_3", "flash_attention_4"])
def test_a_missing_package_is_an_error(name, monkeypatch):
    monkeypatch.setattr(backends, "_load", backends._load.__wrapped__)
    monkeypatch.setitem(sys.modules, "flash_attn", types.ModuleType("flash_attn"))  # as version 4 alone leaves it
    monkeypatch.setitem(sys.modules, backends._PACKAGES[name][0], None)
    with pytest.raises(ImportError, match=f"attn_implementation='{name}' needs the flash-attn"):
        check_choice(name, packing=True)


def test_a_requested_package_never_falls_back(monkeypatch):
    monkeypatch.setattr(backends, "_load", lambda name: print)
    with pytest.raises(ValueError, match=r"'flash_attention_2' cannot run torch\.float32 on cpu"):
        compare(choose_kernel("flash_attention_2"), "cpu", torch.float32, 0)


def test_an_implementation_that_cannot_pack_is_refused():
    with pytest.raises(ValueError, match="'flex_attention' cannot run packed"):
        check_choice("flex_attention", packing=True)
