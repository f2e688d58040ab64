"""What the constructor takes, and what it refuses."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, dynamic_module_utils

from openrlhf_actor import Actor, Critic
from openrlhf_actor.layers import liger
from openrlhf_actor.loading import conflicts

from ..oracle import assert_matches, ragged_batch
from ..tiny import tiny_model, twin_models
from .helpers import assert_same_scores, saved, stock

ZERO3 = {"zero_optimization": {"stage": 3}}


@pytest.fixture
def no_weights(tmp_path):
    """A refusal from this folder came before any weight was read."""
    tiny_model().config.save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("use_flash_attention_2", "sdpa"),
        ("bf16", "fp16"),
        ("load_in_4bit", "no"),
        ("lora_rank", -1),
        ("lora_rank", 2.5),
        ("lora_rank", True),
        ("lora_alpha", float("nan")),
        ("lora_dropout", 1),
        ("lora_dropout", "0.1"),
        ("target_modules", []),
        ("target_modules", ""),
        ("target_modules", [3]),
        ("target_modules", ["all-linear", "lm_head"]),
        ("ds_config", "config.json"),
        ("ds_config", {"zero_optimization": 3}),
        ("ds_config", {"zero_optimization": {"stage": "3"}}),
        ("device_map", ["cpu"]),
        ("use_liger_kernel", "yes"),
        ("attn_implementation", True),
        ("attn_implementation", "quick"),
        ("param_dtype", "float16"),
        ("param_dtype", torch.float16),
        ("experts_implementation", "eager"),
        ("freeze_visual_encoder", True),
        ("trust_remote_code", "False"),
        ("model_kwargs", ["revision"]),
        ("model_kwargs", {"torch_dtype": torch.float16}),
        ("lora_rnak", 8),
    ],
)
def test_a_bad_argument_is_named(name, value, no_weights):
    with pytest.raises((TypeError, ValueError), match=name):
        Actor(no_weights, **{name: value})


def test_a_bad_source_is_named(tmp_path):
    with pytest.raises(TypeError, match="pretrain_or_model is a NoneType"):
        Actor(None)
    with pytest.raises(TypeError, match="holds no transformers model"):
        Actor(torch.nn.Linear(2, 2))
    with pytest.raises(FileNotFoundError, match=r"absent.*not a folder"):
        Actor(tmp_path / "absent")


def test_every_reason_comes_in_one_message(tmp_path, monkeypatch):
    monkeypatch.setattr(liger, "has_device", lambda: False)
    tiny_model("bloom").config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="9 reasons") as refusal:
        Actor(
            tmp_path,
            load_in_4bit=True,
            param_dtype="fp16",
            ds_config={**ZERO3, "bf16": {"enabled": True}},
            device_map="cpu",
            use_liger_kernel=True,
            packing_samples=True,
            lora_rank=4,
            target_modules=["dense", "qeury"],
            experts_implementation="eager",
        )
    reasons = "CUDA,computes in bf16,cannot partition,drop device_map,agree,packed,no experts,not support Bloom,qeury"
    assert [reason for reason in reasons.split(",") if reason not in str(refusal.value)] == []


@pytest.mark.parametrize(
    ("options", "package"),
    [({"load_in_4bit": True}, "bitsandbytes"), ({"ds_config": ZERO3}, "deepspeed"), ({"use_liger_kernel": 1}, "liger")],
)
def test_a_missing_package_is_named(options, package, no_weights, monkeypatch):
    monkeypatch.setattr(conflicts, "find_spec", lambda name: None)
    monkeypatch.setattr(liger, "has_device", lambda: True)
    with pytest.raises(ImportError, match=f"pip install {package}"):
        Actor(no_weights, **options)


def test_optional_packages_are_imported_only_when_used(tmp_path):
    script = (
        "import sys, peft; theirs = set(sys.modules);"  # some versions of peft import bitsandbytes
        f"import openrlhf_actor; openrlhf_actor.Actor({str(saved(tmp_path, 'mixtral'))!r}, ds_config={{}});"
        "print({'deepspeed', 'bitsandbytes', 'liger_kernel'} & set(sys.modules) - theirs)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.bfloat16),
        ({"bf16": False}, torch.float16),
        ({"param_dtype": "fp32"}, torch.float32),
        ({"bf16": False, "param_dtype": "bf16"}, torch.bfloat16),
        ({"ds_config": {"train_batch_size": "auto"}}, torch.bfloat16),
        ({"ds_config": {"zero_optimization": {"stage": 2}}, "device_map": "cpu"}, torch.bfloat16),
    ],
)
def test_the_dtype_of_a_loaded_model(options, dtype, tmp_path):
    tiny_model().half().save_pretrained(tmp_path)
    assert {p.dtype for p in Actor(tmp_path, **options).parameters()} == {dtype}


def test_a_built_model_keeps_its_dtype_and_its_eager_attention():
    model = tiny_model("gemma2", attn_logit_softcapping=0.2)
    assert Actor(model).model is model
    assert (model.dtype, model.config._attn_implementation) == (torch.float32, "eager")


@pytest.mark.parametrize(
    "options",
    [
        {"load_in_4bit": True},
        {"device_map": "cpu"},
        {"ds_config": ZERO3},
        {"param_dtype": "bf16"},
        {"model_kwargs": {"revision": "main"}},
        {"freeze_visual_encoder": True},
        {"experts_implementation": "eager"},
        {"target_modules": ["q_proj", "v_porj"]},
        {"target_modules": ["q_proj", "input_layernorm"]},
    ],
)
def test_a_refusal_leaves_a_built_model_as_it_was(options):
    model = twin_models()[0]

    def state():
        modules = [(name, type(module), set(vars(module))) for name, module in model.named_modules()]
        return modules, [p.requires_grad for p in model.parameters()], copy.deepcopy(vars(model.config))

    before = state()
    with pytest.raises(ValueError, match=next(iter(options))):
        Actor(model, packing_samples=True, lora_rank=4, **options)
    assert state() == before


def test_an_adapter_is_not_added_twice_or_under_a_wrapper():
    with pytest.raises(ValueError, match="has one; pass lora_rank=0"):
        Actor(Actor(tiny_model(), lora_rank=4).model, lora_rank=4)
    with pytest.raises(ValueError, match="already wrapped"):
        Actor(torch.compile(tiny_model(), backend="eager"), lora_rank=4)


def test_a_missing_weight_is_not_made_up(tmp_path):
    weights = load_file(saved(tmp_path) / "model.safetensors")
    del weights["lm_head.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks 1 .*lm_head.weight"):
        Actor(tmp_path)


@pytest.mark.parametrize("form", ["transformers", "OpenRLHF", "adapter"])
def test_a_reward_model_is_not_taken_for_a_language_model(form, tmp_path):
    folder = saved(tmp_path / "base", tie_word_embeddings=True)
    model = AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1)
    if form == "adapter":
        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS"))
    model.save_pretrained(tmp_path / "reward")
    if form == "OpenRLHF":
        model.config.architectures = ["RewardModel"]
        model.config.save_pretrained(tmp_path / "reward")
    with pytest.raises(ValueError, match=r"holds a reward model.*pass the built model"):
        Actor(tmp_path / "reward")
    if form != "adapter":
        actor = Actor(AutoModelForCausalLM.from_pretrained(tmp_path / "reward"))
        actor.save_pretrained(tmp_path / "policy")
        assert_same_scores(Actor(tmp_path / "policy", bf16=False), stock(folder))


def test_loading_leaves_the_config_and_the_random_state_alone(tmp_path):
    saved(tmp_path, "mixtral")
    state = torch.get_rng_state()
    actor = Actor(tmp_path, bf16=False, packing_samples=True)
    assert torch.equal(torch.get_rng_state(), state)
    assert (actor.model.config.use_cache, actor.model.config.output_router_logits) == (True, False)
    assert not actor.is_vlm
    assert_same_scores(actor, stock(tmp_path))


@pytest.mark.parametrize("name", ["eager", "batched_mm", "grouped_mm"])
def test_experts_implementation_and_aux_loss(name, tmp_path):
    actor = Actor(saved(tmp_path, "qwen3_moe"), bf16=False, experts_implementation=name)
    assert actor.model.config._experts_implementation == name
    assert_matches(actor, stock(tmp_path))
    sequences = ragged_batch()[0]
    aux_loss = actor(sequences, return_logprobs=True, return_output=True)[1].aux_loss
    torch.testing.assert_close(aux_loss, stock(tmp_path)(sequences, output_router_logits=True).aux_loss)


def test_experts_implementation_changes_one_built_model_only():
    config = tiny_model("mixtral").config
    ours, other = (AutoModelForCausalLM.from_config(config, experts_implementation="eager") for _ in range(2))
    with pytest.raises(ValueError, match="experts_implementation"):
        Actor(ours, experts_implementation="quick")
    Actor(ours, experts_implementation="batched_mm")
    chosen = [model.model.layers[0].mlp.experts.config._experts_implementation for model in (ours, other)]
    assert chosen == ["batched_mm", "eager"]


def test_remote_code_runs_only_when_trusted_and_is_saved_along(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = saved(tmp_path / "remote")
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own'\n"
        "class Own(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    config = {**json.loads((folder / "config.json").read_text()), "model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        Actor(folder)
    Actor(folder, bf16=False, trust_remote_code=True).save_pretrained(tmp_path / "out")
    assert_same_scores(Actor(tmp_path / "out", bf16=False, trust_remote_code=True), tiny_model())
    Critic(folder, trust_remote_code=True, init_value_head=True).save_pretrained(tmp_path / "critic")
    assert type(Critic(tmp_path / "critic", trust_remote_code=True).config).__name__ == "OwnConfig"
