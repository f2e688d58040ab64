"""The lean LoRA forward, against peft's own."""

import copy
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from openrlhf_actor import Actor

from ..oracle import assert_matches, gradient_error, gradients, one_at_a_time, ragged_batch, scores
from ..tiny import twin_models
from .test_compiled_layers import with_adapter


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.types = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            self.types.add(args[-1].dtype)
        return op(*args, **kwargs or {})


def test_fp32_adapters_compute_in_bf16_and_get_fp32_gradients(device):
    ours, usual = (with_adapter(model.bfloat16()) for model in twin_models("qwen2", device))
    actor, batch, exact = Actor(ours, packing_samples=True), ragged_batch(device), copy.deepcopy(usual).double()
    got, rounded, want = scores(actor, *batch), one_at_a_time(usual, *batch), one_at_a_time(exact, *batch)
    assert (got - want).norm() < 1.5 * (rounded - want).norm()
    got, want = gradients(ours, got), gradients(exact, want)
    assert {gradient.dtype for gradient in got.values()} == {torch.float32}
    assert gradient_error(got, want) < 2 * gradient_error(gradients(usual, rounded), want)
    with Products() as products:
        ours.get_decoder().layers[0].mlp(torch.randn(1, 3, 32, device=device).bfloat16()).sum().backward()
    assert products.types == {torch.bfloat16}


def second_adapter(model):
    model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
    model.base_model.set_adapter(["default", "second"])
    for name, parameter in model.named_parameters():
        if "second" in name:
            parameter.data.fill_(0.05)


def hook(part):
    return lambda model: (
        model.get_decoder()
        .layers[0]
        .mlp.up_proj.get_submodule(part)
        .register_forward_hook(lambda module, args, out: out.tanh())
    )


@pytest.mark.parametrize(
    ("settings", "change"),
    [
        ({"use_rslora": True, "bias": "all"}, None),
        ({"use_dora": True}, None),
        ({"lora_bias": True}, None),
        ({}, second_adapter),
        ({}, hook("lora_A.default")),
        ({}, hook("lora_B.default")),
        ({}, hook("base_layer")),
    ],
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_every_kind_of_adapter_computes_what_peft_does(settings, change):
    ours, stock = (with_adapter(model, **settings) for model in twin_models("qwen2"))
    actor = Actor(ours, packing_samples=True)
    for model in (ours, stock) if change else ():
        change(model)
    assert_matches(actor, stock)


def test_a_selective_checkpoint_may_keep_the_base_product():
    ours, stock = (with_adapter(model) for model in twin_models())
    actor = Actor(ours, packing_samples=True).train()
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    actor.gradient_checkpointing_enable({"context_fn": contexts})
    assert_matches(actor, stock)
