"""QLoRA, against the same weights dequantized."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from openrlhf_actor import Actor

from ..oracle import counting_fused_calls, gradient_error, gradients, one_at_a_time, ragged_batch, scores
from .helpers import saved, stir_adapter, stock, with_same_adapter

bnb = pytest.importorskip("bitsandbytes")

SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16}  # whole blocks of 64
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def qlora(folder, device, **options):
    actor = Actor(folder, load_in_4bit=True, lora_rank=4, target_modules="all-linear", device_map=device, **options)
    stir_adapter(actor.model, 0.03)
    return actor


def dequantized(folder, actor, device):
    """An fp32 stock model with the values of the Actor's base weights."""
    model = stock(folder, dtype=torch.bfloat16).float().to(device)
    for name, layer in actor.model.get_base_model().named_modules():
        if isinstance(layer, bnb.nn.Linear4bit):
            weight = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
            model.get_submodule(name.removesuffix(".base_layer")).weight.data = weight.float()
    return model


def assert_as_close_as_bf16(actor, oracle, device):
    """The Actor may be twice as far from the fp32 oracle as that oracle is when it runs in bf16."""
    batch = ragged_batch(device)
    rounded = copy.deepcopy(oracle)
    for parameter in rounded.parameters():
        parameter.data = parameter.data.bfloat16()
    want, usual, got = one_at_a_time(oracle, *batch), one_at_a_time(rounded, *batch), scores(actor, *batch)
    assert (got - want).norm() < 2 * (usual - want).norm()
    exact = gradients(oracle, want)
    assert gradient_error(gradients(actor.model, got), exact) < 2 * gradient_error(gradients(rounded, usual), exact)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("autocast", "packing"), [(False, False), (True, True)])
def test_trains_after_a_forward_without_gradients(autocast, packing, device, tmp_path):
    actor = qlora(saved(tmp_path, **SIZES), device, packing_samples=packing)
    layers = [module for module in actor.modules() if isinstance(module, bnb.nn.Linear4bit)]
    assert len(layers) == 14
    for layer in layers:
        state = layer.weight.quant_state
        assert (state.quant_type, state.nested, layer.compute_dtype) == ("nf4", True, torch.bfloat16)
        assert not layer.support_avx512bf16_for_cpu
    oracle = with_same_adapter(dequantized(tmp_path, actor, device), actor)
    with actor.reference():
        scores(actor, *ragged_batch(device))
    actor.train().gradient_checkpointing_enable()
    if autocast:
        actor.forward = torch.autocast(device, torch.bfloat16)(actor.forward)
    with counting_fused_calls() as operator:
        assert_as_close_as_bf16(actor, oracle, device)
    assert operator.call_count == 1


def test_a_built_4_bit_model_takes_an_adapter(tmp_path):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16)
    settings = {"quantization_config": config, "dtype": torch.bfloat16, "device_map": "cpu"}
    actor = Actor(AutoModelForCausalLM.from_pretrained(saved(tmp_path, **SIZES), **settings), lora_rank=4)
    stir_adapter(actor.model, 0.03)
    assert_as_close_as_bf16(actor, with_same_adapter(dequantized(tmp_path, actor, "cpu"), actor), "cpu")
