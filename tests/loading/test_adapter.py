"""Adapters: new, saved, and switched off."""

import copy
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from openrlhf_actor import Actor

from ..oracle import assert_matches, counting_fused_calls, gradients, ragged_batch, scores
from ..tiny import tiny_model, twin_models
from .helpers import assert_same_scores, saved, stir_adapter, stock, with_same_adapter


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(
    ("family", "targets", "fused"),
    [
        ("llama", None, True),
        ("llama", "all-linear", True),
        ("llama", ["all-linear"], True),
        ("llama", ["q_proj", "lm_head", "embed_tokens"], False),
        ("gpt2", None, True),
        ("qwen3_moe", ["q_proj", "gate_proj", "up_proj", "down_proj"], True),
    ],
)
def test_matches_plain_peft(family, targets, fused, built, tmp_path):
    source = twin_models(family)[0] if built else saved(tmp_path, family)
    actor = Actor(source, bf16=False, lora_rank=4, target_modules=targets, packing_samples=True, temperature=0.7)
    stir_adapter(actor.model)
    assert all(("lora_" in name) == p.requires_grad for name, p in actor.model.named_parameters())
    with counting_fused_calls() as operator:
        assert_matches(actor, with_same_adapter(tiny_model(family), actor))
    assert operator.call_count == fused


@pytest.mark.parametrize("reentrant", [False, True])
def test_trains_under_checkpointing(reentrant):
    actor = Actor(tiny_model(), lora_rank=4).train()
    stir_adapter(actor.model)
    actor.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_matches(actor, with_same_adapter(tiny_model(), actor))


@pytest.fixture
def adapter(tmp_path):
    config = LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "v_proj"], modules_to_save=["lm_head"])
    stir_adapter(get_peft_model(stock(saved(tmp_path / "base")), config)).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.parametrize("options", [{}, {"lora_rank": 4, "lora_alpha": 8, "target_modules": ["v_proj", "q_proj"]}])
def test_resumes_a_saved_adapter(adapter, options):
    assert_matches(Actor(adapter, bf16=False, **options), stock(adapter.with_name("base"), adapter))


def test_model_kwargs_find_the_adapter_and_reach_the_config(adapter):
    actor = Actor(adapter.parent, bf16=False, model_kwargs={"subfolder": "adapter", "attention_dropout": 0.25})
    assert actor.model.config.attention_dropout == 0.25
    assert_same_scores(actor, stock(adapter.with_name("base"), adapter))


def test_refuses_to_resume_with_other_options(adapter):
    with pytest.raises(ValueError, match=r"lora_rank=4, lora_alpha=8, target_modules=.*lora_rank=0"):
        Actor(adapter, lora_rank=2, target_modules="all-linear")


def test_refuses_an_adapter_that_lacks_a_weight(adapter):
    weights = load_file(adapter / "adapter_model.safetensors")
    del weights["base_model.model.model.layers.1.self_attn.q_proj.lora_B.weight"]
    save_file(weights, adapter / "adapter_model.safetensors")
    with pytest.raises(ValueError, match=r"lacks .*layers.1.self_attn.q_proj.lora_B"):
        Actor(adapter)


def test_names_a_base_model_that_has_moved(adapter):
    config = json.loads((adapter / "adapter_config.json").read_text())
    config["base_model_name_or_path"] += "-gone"
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(FileNotFoundError, match=r"base model of the adapter .*base-gone"):
        Actor(adapter)


def test_reference_is_the_base_model_and_leaves_no_trace(adapter):
    actor = Actor(adapter, bf16=False, model_kwargs={"attention_dropout": 0.5}).train()
    next(p for p in actor.parameters() if p.requires_grad).requires_grad_(False)
    flags = [p.requires_grad for p in actor.parameters()]
    with actor.reference():
        with actor.reference():
            assert not scores(actor, *ragged_batch()).requires_grad
        assert_same_scores(actor, stock(adapter.with_name("base")))
    with pytest.raises(KeyError), actor.reference():
        raise KeyError
    assert [p.requires_grad for p in actor.parameters()] == flags
    assert all(module.training for module in actor.modules())
    assert_same_scores(actor.eval(), stock(adapter.with_name("base"), adapter))


def test_reference_between_forward_and_backward_keeps_the_gradients():
    actor = Actor(tiny_model(), lora_rank=4).train()
    stir_adapter(actor.model)
    actor.gradient_checkpointing_enable()
    want = gradients(actor.model, scores(actor, *ragged_batch()))
    assert all(gradient is not None for gradient in want.values())
    values = scores(actor, *ragged_batch())
    with actor.reference():
        scores(actor, *ragged_batch())
    torch.testing.assert_close(gradients(actor.model, values), want, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "reason"), [(None, "has none"), ({"bias": "all"}, "biases"), ({"init_lora_weights": "pissa"}, "pissa")]
)
def test_reference_is_refused_where_the_first_weights_are_gone(settings, reason):
    model = tiny_model() if settings is None else get_peft_model(tiny_model(), LoraConfig(**settings))
    with pytest.raises(ValueError, match=f"{reason}.*second Actor"), Actor(model).reference():
        pass


def test_a_deep_copy_is_independent():
    actor = Actor(twin_models()[0], lora_rank=4, packing_samples=True)
    scores(actor, *ragged_batch())
    twin = copy.deepcopy(actor)
    stir_adapter(twin.model)
    assert_matches(twin, with_same_adapter(tiny_model(), twin))
    assert_same_scores(actor, tiny_model())


@pytest.mark.parametrize("settings", [{}, {"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [5]}])
def test_reference_is_refused_once_the_base_model_is_trained_too(settings):
    actor = Actor(get_peft_model(tiny_model(), LoraConfig(**settings)))
    stir_adapter(actor.model)
    with actor.reference():
        assert_same_scores(actor, tiny_model())
    actor.model.get_decoder().norm.requires_grad_()
    with pytest.raises(ValueError, match=r"norm\.weight is trained"), actor.reference():
        pass


def test_an_adapter_made_from_the_base_weights_resumes(tmp_path):
    base = saved(tmp_path / "base")
    model = stir_adapter(get_peft_model(stock(base), LoraConfig(task_type="CAUSAL_LM", init_lora_weights="pissa")))
    model.save_pretrained(tmp_path / "adapter")
    assert_same_scores(Actor(tmp_path / "adapter", bf16=False), model.eval())
    with pytest.raises(ValueError, match=r"init_lora_weights='pissa'.*stage 2"):
        Actor(tmp_path / "adapter", ds_config={"zero_optimization": {"stage": 3}})
