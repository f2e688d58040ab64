"""Which layers a new adapter reaches, against the stock model with the adapter's products added to its weights."""

import re
import warnings

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn
from transformers import AutoModelForImageTextToText

from openrlhf_actor import Actor
from openrlhf_actor.hf.structure import adapter_layers

from ..oracle import assert_matches, ragged_batch, scores
from ..tiny import GEMMA4_MOE, tiny_config, tiny_model
from .helpers import assert_same_scores, saved, stir_adapter, stock

ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
EXPERTS = {"experts.gate_up_proj", "experts.down_proj"}


def changed(actor, plain):
    """The ends of the names of the weights that merging the adapter changes."""
    before, after = dict(plain.named_parameters()), dict(actor.inference_weights(torch.float32))
    names = [name.removesuffix(".weight") for name in before if not torch.equal(before[name], after[name])]
    return {re.search(r"((shared_expert|experts)\.)?\w+$", name)[0] for name in names}


def assert_right_and_standard(actor, folder):
    """Plain peft loads the adapter and gives its gradients; the merged weights, without peft, give its scores."""
    actor.eval().save_pretrained(folder / "adapter")
    assert_matches(actor, stock(folder / "base", folder / "adapter"))
    assert all(p.grad.any() for p in actor.parameters() if p.requires_grad)
    merged = stock(folder / "base")
    merged.load_state_dict(dict(actor.inference_weights(torch.float32)), strict=False)
    assert_same_scores(actor, merged)
    assert_same_scores(Actor(folder / "adapter", bf16=False), merged)


@pytest.mark.parametrize(
    ("family", "overrides", "targets", "reached"),
    [
        ("llama4_text", {}, "all-linear", {*ATTENTION, *EXPERTS, "router", "shared_expert.down_proj"}),
        ("llama4_text", {}, ["router"], {"router"}),
        ("gpt_oss", {}, "all-linear", ATTENTION | EXPERTS),
        ("gpt_oss", {}, ["q_proj", "gate_proj", "up_proj", "down_proj"], {"q_proj", *EXPERTS}),
        ("gpt_oss", {}, r".*\.down_proj", {"experts.down_proj"}),
        ("qwen3_moe", {}, ["gate_up_proj"], {"experts.gate_up_proj"}),
        ("gemma4_text", GEMMA4_MOE, "all-linear", ATTENTION | EXPERTS),
        ("mamba2", {"head_dim": 16}, "all-linear", {"in_proj"}),
    ],
)
def test_targets_are_reached(family, overrides, targets, reached, tmp_path):
    actor = Actor(saved(tmp_path / "base", family, **overrides), bf16=False, lora_rank=4, target_modules=targets)
    stir_adapter(actor.model, 0.03)
    got = changed(actor, stock(tmp_path / "base"))
    assert got >= reached if targets == "all-linear" else got == reached
    assert_right_and_standard(actor, tmp_path)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_dropout_spares_the_experts(family, tmp_path):
    with pytest.warns(UserWarning, match="not to its fused experts"):
        actor = Actor(
            saved(tmp_path / "base", family), bf16=False, lora_rank=4, lora_dropout=0.5, target_modules="all-linear"
        )
    stir_adapter(actor.model, 0.03)
    assert changed(actor, stock(tmp_path / "base")) >= ATTENTION | EXPERTS
    assert_right_and_standard(actor, tmp_path)
    assert not torch.equal(scores(actor.train(), *ragged_batch()), scores(actor, *ragged_batch()))


def test_all_linear_resumes_with_dropout_and_from_plain_peft(tmp_path):
    base, options = saved(tmp_path / "base", "gpt_oss"), {"lora_rank": 4, "lora_dropout": 0.5, "bf16": False}
    Actor(base, target_modules="all-linear", **options).save_pretrained(tmp_path / "ours")
    config = LoraConfig(r=4, lora_alpha=16, lora_dropout=0.5, target_modules="all-linear")
    stir_adapter(get_peft_model(stock(base), config)).save_pretrained(tmp_path / "plain")
    for folder in tmp_path / "ours", tmp_path / "plain":
        actor = Actor(folder, target_modules="all-linear", **options)
        assert [module.p for module in actor.modules() if isinstance(module, nn.Dropout)] == [0.5] * 8
        assert_same_scores(actor, stock(base, folder))


def test_dropout_is_saved_where_peft_can_load_it(tmp_path):
    actor = Actor(saved(tmp_path / "base"), lora_rank=4, lora_dropout=0.25)
    actor.save_pretrained(tmp_path / "adapter")
    for model in actor.model, stock(tmp_path / "base", tmp_path / "adapter"):
        assert [module.p for module in model.modules() if isinstance(module, nn.Dropout)] == [0.25] * 4


def test_a_name_that_stops_at_the_shared_expert_warns_with_a_fix():
    with pytest.warns(UserWarning, match=r"no adapter on .*\['feed_forward.experts.down_proj'\]"):
        Actor(tiny_model("llama4_text"), lora_rank=4, target_modules=["down_proj"])
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        actor = Actor(
            tiny_model("llama4_text"), lora_rank=4, target_modules=["down_proj", "feed_forward.experts.down_proj"]
        )
    stir_adapter(actor.model)
    assert changed(actor, tiny_model("llama4_text")) == {"experts.down_proj", "shared_expert.down_proj"}


def test_experts_that_cannot_be_adapted_are_named():
    model = tiny_model("gpt_oss")
    for layer in model.model.layers:
        layer.mlp.experts.down_proj = nn.Parameter(layer.mlp.experts.down_proj.to(torch.float8_e4m3fn))
    with pytest.warns(UserWarning, match=r"no adapter on .*\['mlp.experts.down_proj'\]"):
        Actor(model, lora_rank=4, target_modules="all-linear")


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        (["q_proj", "gate_proj"], r"no \['gate_proj'\]"),
        (["mlp"], r"linear layers.*'k_proj'"),
        ("q_proj(", "no regular expression"),
    ],
)
def test_targets_that_do_not_fit(targets, message):
    with pytest.raises(ValueError, match=message):
        Actor(tiny_model("gpt_oss"), lora_rank=4, target_modules=targets)


def gemma4_with_vision():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "head_dim": 8}
    vision = {**sizes, "num_attention_heads": 4, "num_key_value_heads": 4, "use_clipped_linears": True}
    config = tiny_config("gemma4", vision_config={**vision, "position_embedding_size": 16})
    return AutoModelForImageTextToText.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], r".*\.(q|v)_proj"])
def test_a_name_reaches_into_gemma_4s_clipped_linears(targets, frozen, tmp_path):
    actor = Actor(gemma4_with_vision(), lora_rank=4, target_modules=targets, freeze_visual_encoder=frozen)
    stir_adapter(actor.model)
    assert len(adapter_layers(actor.model.model.model.vision_tower)) == (0 if frozen else 2)
    actor.save_pretrained(tmp_path)
    plain = PeftModel.from_pretrained(gemma4_with_vision(), tmp_path, is_trainable=True).eval()
    torch.testing.assert_close(plain.state_dict(), actor.model.state_dict(), atol=0, rtol=0)
    assert_matches(actor, plain)
