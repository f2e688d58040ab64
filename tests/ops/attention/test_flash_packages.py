"""flash-attn 2 and 3 through their own Python layers, with only the compiled extensions replaced.

scripts/environment.sh puts those layers, from flash-attn's source release, into a folder that is not on the path.
"""

import importlib
import os
import sys
from functools import partial
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from openrlhf_actor import Actor
from openrlhf_actor.ops.attention import backends, reference

from ...oracle import gradient_error, gradients, one_at_a_time, ragged_batch, scores
from ...ranks import run_cases, selected
from ...tiny import twin_models
from .oracle import FEATURES, check_dropout, compare

PACKAGE = Path(os.environ.get("FLASH_ATTN_PYTHON_LAYER", Path(sys.prefix, "flash-attn")))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def dense(q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, left, right, softcap, dropout=0.0, seed=0):
    """What the extensions compute, in float64, after the checks that they make."""
    assert q.dtype == k.dtype == v.dtype and q.stride(-1) == k.stride(-1) == v.stride(-1) == 1 and q.shape[2] % 8 == 0
    assert cu_q.dtype == cu_k.dtype == torch.int32 and cu_q.is_contiguous() and cu_k.is_contiguous()
    assert max_q >= cu_q.diff().max() and max_k >= cu_k.diff().max()
    generator, outs, lses = torch.Generator().manual_seed(seed), [], []
    k, v = (t.double().repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    for (a, b), (c, d) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        logits = torch.einsum("qhd,khd->hqk", q[a:b].double(), k[c:d]) * scale
        logits = softcap * (logits / softcap).tanh() if softcap > 0 else logits
        age = (torch.arange(a - b, 0)[:, None] - torch.arange(c - d, 0)).to(q.device)
        hidden = (causal & (age < 0)) | ((left >= 0) & (age > left)) | ((right >= 0) & (-age > right))
        logits = logits.masked_fill(hidden, -torch.inf)
        kept = (torch.rand(logits.shape, generator=generator) >= dropout).to(q.device) / (1 - dropout)
        outs.append(torch.einsum("hqk,khd->qhd", logits.softmax(-1) * kept, v[c:d]))
        lses.append(logits.logsumexp(-1))
    return torch.cat(outs), torch.cat(lses, 1)


def differentiate(grad, q, k, v, lse, grads, *settings):
    """Fills `grads`. As in the kernels, the probabilities are `exp(scores - lse)` for the `lse` that is given."""
    with torch.enable_grad(), torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False):
        leaves = [t.detach().double().requires_grad_() for t in (q, k, v)]
        out, own_lse = dense(*leaves, *settings)
        out = (
            out * torch.sigmoid(own_lse - (lse.double().exp() - own_lse.exp()).clamp(min=0).log().detach()).T[..., None]
        )
        for target, value in zip(grads, torch.autograd.grad(out, leaves, grad.double()), strict=True):
            target.copy_(value)
    return *grads, torch.empty_like(lse)


def varlen_fwd(q, k, v, out, cu_q, cu_k, used, left_pad, table, alibi, max_q, max_k, p, scale, zero, *rest):
    *masking, return_softmax, generator = rest
    assert all(x is None for x in (out, used, left_pad, table, alibi, generator)) and not return_softmax
    seed = torch.cuda.initial_seed() if q.is_cuda else torch.initial_seed()
    out, lse = dense(q, k, v, cu_q, cu_k, max_q, max_k, scale, *masking, p, seed)
    return out.to(q.dtype), lse.float(), q.new_empty(0), torch.tensor([seed, 0], device=q.device)


def varlen_bwd(grad, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, alibi, max_q, max_k, p, scale, zero, *rest):
    *masking, deterministic, generator, rng_state = rest
    assert alibi is None and generator is None and deterministic is torch.are_deterministic_algorithms_enabled()
    assert out.shape == q.shape and lse.shape == (q.shape[1], len(q))
    seed = int(rng_state[0]) if p else 0
    return differentiate(grad, q, k, v, lse, (dq, dk, dv), cu_q, cu_k, max_q, max_k, scale, *masking, p, seed)


def fwd(q, k, v, k_new, v_new, qv, out, cu_q, cu_k, cu_new, used_q, used_k, max_q, max_k, *rest):
    unused, (scale, causal, left, right, chunk, softcap) = rest[:9], rest[9:15]
    assert all(x is None for x in (k_new, v_new, qv, out, cu_new, used_q, used_k, *unused)) and not chunk
    out, lse = dense(q, k, v, cu_q, cu_k, max_q, max_k, scale, causal, left, right, softcap)
    return out.to(q.dtype), lse.float(), None, None


def bwd(grad, q, k, v, out, lse, dq, dk, dv, cu_q, cu_k, used_q, used_k, *rest):
    *settings, deterministic, _ = rest
    assert used_q is None and used_k is None and deterministic is torch.are_deterministic_algorithms_enabled()
    return differentiate(grad, q, k, v, lse, (dq, dk, dv), cu_q, cu_k, *settings)


def install():
    if "flash_attn_2_cuda" in sys.modules:
        return
    sys.path[:0] = [str(PACKAGE), str(PACKAGE / "hopper")]
    for name in [name for name in sys.modules if name.partition(".")[0] == "flash_attn"]:
        del sys.modules[name]
    sys.modules["flash_attn_2_cuda"] = SimpleNamespace(varlen_fwd=varlen_fwd, varlen_bwd=varlen_bwd)
    sys.modules["flash_attn_3"] = sys.modules["flash_attn_3._C"] = SimpleNamespace()
    torch.ops.flash_attn_3.fwd, torch.ops.flash_attn_3.bwd = fwd, bwd
    layer = importlib.import_module("flash_attn.flash_attn_interface")
    assert PACKAGE in Path(layer.__file__).parents
    for operator in layer._flash_attn_varlen_forward, layer._flash_attn_varlen_backward:
        operator.register_kernel("cpu", operator._init_fn)  # the package registers the same function for CUDA
    backends._load.cache_clear()
    backends._generation, reference.forward = lambda device: 9, None


def whole_model(**options):
    """No further from fp32 than the stock model in bf16."""
    ours, stock = twin_models("gemma2", DEVICE, attn_logit_softcapping=2.0)
    batch = ragged_batch(DEVICE)
    got = scores(Actor(ours.bfloat16(), packing_samples=True, share_prefixes=True, **options), *batch)
    rounded = one_at_a_time(stock.bfloat16(), *batch)
    rounded_gradients = gradients(stock, rounded)
    exact = one_at_a_time(stock.float(), *batch)
    exact_gradients = gradients(stock, exact)
    assert (got - exact).norm() < 1.2 * (rounded - exact).norm()
    usual = gradient_error(rounded_gradients, exact_gradients)
    assert gradient_error(gradients(ours, got), exact_gradients) < 1.5 * usual


def installed(check, *args, **options):
    install()
    check(*args, **options)


CASES = {
    **{
        f"{name}, {feature}": partial(installed, compare, name, DEVICE, torch.bfloat16, 5e-3, **settings)
        for name in ("flash_attention_2", "flash_attention_3")
        for feature, settings in {**FEATURES, "unshared": {"share": False}}.items()
    },
    "flash_attention_2, dropout": partial(installed, check_dropout, "flash_attention_2", DEVICE, torch.bfloat16, 1e-3),
    "flash_attention_2, a model": partial(installed, whole_model, use_flash_attention_2=True),
    "flash_attention_3, a model": partial(installed, whole_model, attn_implementation="flash_attention_3"),
}


@pytest.fixture(scope="module")
def reports(request):
    if not PACKAGE.is_dir() and not Path(sys.prefix, "installed").exists():
        pytest.skip("needs the folder that scripts/environment.sh makes, or FLASH_ATTN_PYTHON_LAYER")
    return run_cases(selected(CASES, request), 1)  # in a process of its own, whose modules can be replaced


@pytest.mark.xdist_group("flash-attn")
@pytest.mark.parametrize("case", CASES)
def test_through_the_python_layer(case, reports):
    assert reports[case] is None, reports[case]
