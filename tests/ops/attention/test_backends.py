"""Every variable-length kernel against dense float64 attention, and the choice between them."""

import re
import sys
import types

import pytest
import torch

from openrlhf_actor.layers.attention import check_choice
from openrlhf_actor.layout import read_batch
from openrlhf_actor.ops.attention import backends, reference

from .oracle import FEATURES, check_dropout, compare

FLASH = ["sdpa", "flash_attention_2", "flash_attention_3", "flash_attention_4"]


@pytest.fixture
def fresh_choice(monkeypatch):
    monkeypatch.setattr(backends, "_load", backends._load.__wrapped__)
    monkeypatch.setattr(backends, "_choose", backends._choose.__wrapped__)


@pytest.mark.parametrize(
    "feature", [pytest.param(name, marks=[pytest.mark.interpreter] * (name == "narrow-values")) for name in FEATURES]
)
def test_the_reference(feature, device):
    compare("eager", device, torch.float32, 1e-5, **FEATURES[feature])


@pytest.mark.gpu
@pytest.mark.parametrize("feature", FEATURES)
@pytest.mark.parametrize("name", FLASH)
def test_flash_kernels(name, feature, monkeypatch):
    if isinstance(backends._load(name), Exception):
        pytest.skip(f"{name} is not installed")
    if (name, feature) != ("sdpa", "softcap"):
        monkeypatch.setattr(reference, "forward", None)
    compare(name, "cuda", torch.bfloat16, 5e-3, **FEATURES[feature])


@pytest.mark.gpu
def test_one_query_in_every_segment():
    batch = read_batch(torch.tensor([[1, 0, 0], [1, 2, 0], [1, 2, 3]]), torch.ones(3, 3).tril())
    compare("sdpa", "cuda", torch.float16, 2e-3, batch=batch)


def test_dropout(device):
    check_dropout(None, device, *((torch.bfloat16, 1e-3) if device == "cuda" else (torch.float32, 1e-5)))


@pytest.mark.parametrize(
    ("name", "module"),
    [
        ("flash_attention_2", "flash_attn.flash_attn_interface"),
        ("flash_attention_3", "flash_attn_interface"),
        ("flash_attention_4", "flash_attn.cute.interface"),
    ],
)
def test_a_missing_package_is_an_error(name, module, monkeypatch, fresh_choice):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=f"attn_implementation='{name}' needs the flash-attn"):
        check_choice(name, packing=True)


def test_the_preview_inside_flash_attn_2_is_not_taken_for_version_4(monkeypatch, fresh_choice):
    preview = types.SimpleNamespace(_flash_attn_fwd=print, _flash_attn_bwd=lambda q, k, v, out, dout, lse: None)
    monkeypatch.setitem(sys.modules, "flash_attn.cute.interface", preview)
    with pytest.raises(ImportError, match=r"flash-attn-4 package.*preview"):
        check_choice("flash_attention_4", packing=True)


def test_a_requested_package_never_falls_back(monkeypatch, fresh_choice):
    monkeypatch.setattr(backends, "_load", lambda name: reference)
    with pytest.raises(ValueError, match=r"'flash_attention_2' cannot run torch\.float32 on cpu"):
        compare("flash_attention_2", "cpu", torch.float32, 0)


def test_an_implementation_that_cannot_pack_is_refused():
    with pytest.raises(ValueError, match="'flex_attention' cannot run packed"):
        check_choice("flex_attention", packing=True)


@pytest.mark.parametrize(
    ("installed", "asked", "change", "is_long", "message"),
    [
        (FLASH, None, {}, True, r"flash-attn 4\.$"),
        (FLASH, None, {}, False, r"PyTorch's built-in.* Not flash-attn 4 or flash-attn 3: .*only on long segments"),
        (FLASH, "sdpa", {}, True, r"PyTorch's built-in.*attn_implementation='sdpa' rules it out"),
        (FLASH, None, {"dropout": True}, True, r"PyTorch's built-in.*cannot run this attention dropout"),
        (FLASH, None, {"head_dim": 512}, True, r"plain PyTorch.*heads of size 512"),
        (FLASH[:3], None, {"head_dim": 256}, True, r"flash-attn 3\. Not flash-attn 4: it does not import \(absent\)"),
        (FLASH[:3], None, {"head_dim": 256, "deterministic": True}, True, r"PyTorch's built-in.*deterministic"),
        (FLASH[:2], None, {"softcap": True}, False, r"flash-attn 2\..*softcap"),
        (FLASH[:1], None, {"softcap": True}, False, r"plain PyTorch.*does not import.*softcap"),
    ],
)
def test_the_choice_on_hopper_and_its_reasons(installed, asked, change, is_long, message, monkeypatch, fresh_choice):
    monkeypatch.setattr(backends, "_generation", lambda device: 9)
    monkeypatch.setattr(
        backends, "_load", lambda name: name if name in [*installed, "eager"] else ImportError("absent")
    )
    call = backends._Call(torch.device("cuda"), torch.bfloat16, 128, False, False, False)._replace(**change)
    chosen, said = backends._choose(asked, call, is_long)
    assert said.startswith(f"Attention kernel: {backends.IMPLEMENTATIONS[chosen].label}.")
    assert re.match(f"Attention kernel: {message}", said), said
