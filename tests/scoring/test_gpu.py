"""Whole models in 16 bits on the flash kernels."""

import warnings

import pytest
import torch

from openrlhf_actor import Actor
from openrlhf_actor.ops.attention import reference

from ..distributed.test_ring_gpu import KERNELS, grouped_batch
from ..oracle import gradient_error, gradients, one_at_a_time, scores
from ..tiny import tiny_model, twin_models

pytestmark = pytest.mark.gpu
SETTINGS = {"head_dim": 64, "max_position_embeddings": 2048}
FAMILIES = {
    "qwen2": {},
    "gemma2": {"sliding_window": 100, "attn_logit_softcapping": 2.0},
    "granite_swa": {"sliding_window": 100},  # sinks
}


@pytest.mark.parametrize("kernel", [None, *KERNELS])
@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_no_further_from_fp32_than_the_stock_model_in_bf16(family, packing, kernel, monkeypatch):
    if kernel != "sdpa" and not packing:
        pytest.skip("runs transformers' own attention")
    if family != "gemma2":  # the built-in kernel has no softcap
        monkeypatch.setattr(reference, "forward", None)
    ours, stock = twin_models(family, "cuda", **SETTINGS, **FAMILIES[family])
    for model in ours, stock:
        for parameter in model.parameters():  # RoPE's buffers stay in fp32, as when loading
            parameter.data = parameter.data.bfloat16()
    batch = [t.cuda() for t in grouped_batch()]
    got = scores(Actor(ours, packing_samples=packing, attn_implementation=kernel), *batch)
    rounded = one_at_a_time(stock, *batch)
    rounded_gradients = gradients(stock, rounded)
    exact = one_at_a_time(stock.float(), *batch)
    exact_gradients = gradients(stock, exact)
    assert (got - exact).norm() < 1.2 * (rounded - exact).norm()
    assert gradient_error(gradients(ours, got), exact_gradients) < 1.5 * gradient_error(
        rounded_gradients, exact_gradients
    )


def waits(action):
    """How often `action` makes the host wait for all that the GPU has queued, and its result."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            result = action()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught), result


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize("layers", [2, 8])
def test_the_host_waits_only_to_read_the_batch_and_the_head_s_gradient(layers, hooked):
    batch = [t.cuda() for t in grouped_batch()]
    actor = Actor(tiny_model("qwen2", layers=layers, **SETTINGS).cuda().bfloat16(), packing_samples=True).train()
    actor.gradient_checkpointing_enable()
    scores(actor, *batch).sum().backward()
    if hooked:
        actor.model.register_forward_hook(lambda *_: None)
    in_forward, loss = waits(lambda: scores(actor, *batch).sum())
    assert in_forward == 2  # the ids and the mask
    assert waits(loss.backward)[0] == 2  # which rows have a gradient, and how many when the entropy has one too


def test_a_batch_on_another_device_than_the_model():
    with pytest.raises(ValueError, match="sequences is on cpu but the model is on cuda"):
        scores(Actor(tiny_model().cuda()), *grouped_batch())
