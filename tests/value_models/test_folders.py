"""Which folders load, and that every save loads back to the same values."""

import inspect
import warnings
from dataclasses import fields
from importlib.metadata import version
from unittest import mock

import pytest
import torch
from packaging.version import Version
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForTokenClassification, BitsAndBytesConfig

from openrlhf_actor import Actor, Critic, RewardModel
from openrlhf_actor.loading import LoadOptions, checkpoint

from ..loading.helpers import stir_adapter, stock
from ..oracle import weighted_sum
from ..tiny import tiny_config
from ..vision.helpers import vision_model
from .oracle import assert_matches, batch, classifier, saved_classifier, values_of


def take_step(model):
    steps = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.02)
    weighted_sum(values_of(model, *batch())).backward()
    steps.step()


def assert_reloads(model, folder, merge=False, **options):
    model.save_pretrained(folder, merge)
    loaded = type(model)(folder, **{"bf16": False, "normalize_reward": model.normalize_reward, **options})
    torch.testing.assert_close(values_of(loaded, *batch()), values_of(model, *batch()), atol=1e-5 * merge, rtol=0)
    return loaded


def test_the_options_and_their_defaults_are_the_actors():
    actors = inspect.signature(Actor).parameters
    ours = {field.name: field.default for field in fields(LoadOptions) if field.name != "value_head"}
    assert ours == {name: actors[name].default for name in ours}


def test_a_language_model_gets_a_small_new_head(language_model):
    critic = Critic(language_model, bf16=False, init_value_head=True)
    weights = critic.model.state_dict()
    assert 0.5 / 33 < weights.pop("score.weight").std() < 1.5 / 33
    torch.testing.assert_close(weights, stock(language_model).model.state_dict(prefix="model."), atol=0, rtol=0)


def test_a_checkpoint_whose_renamings_belong_to_its_language_models_class(tmp_path):
    model, ids = vision_model("qwen2_5_vl"), torch.arange(3, 9)[None]
    model.save_pretrained(tmp_path / "base")
    critic = Critic(tmp_path / "base", bf16=False, init_value_head=True)
    want = model.model(ids)[0][:, :-1] @ critic.model.score.weight[0]
    critic.save_pretrained(tmp_path / "out")
    for loaded in critic, Critic(tmp_path / "out", bf16=False, packing_samples=True):
        torch.testing.assert_close(values_of(loaded, ids, torch.ones_like(ids)), want)


def test_a_whole_model_reloads_here_and_in_transformers(language_model, tmp_path):
    model = RewardModel(language_model, bf16=False, init_value_head=True, packing_samples=True)
    take_step(model)
    model.model.resize_token_embeddings(140, mean_resizing=False)
    assert_reloads(model, tmp_path, packing_samples=True)
    assert_matches(model, classifier(tmp_path))
    with pytest.raises(ValueError, match="not a language model"):
        Actor(tmp_path)


@pytest.mark.parametrize("prefix", ["score", "value_head"])
def test_a_trained_head_is_saved_with_its_adapter(prefix, language_model, tmp_path):
    lora = {"lora_rank": 2, "target_modules": "all-linear"}
    critic = Critic(language_model, bf16=False, init_value_head=True, value_head_prefix=prefix, **lora)
    head = getattr(critic.model, prefix).weight
    first = head.clone()
    take_step(critic)
    assert not torch.equal(head, first)
    if prefix == "score":
        critic.save_pretrained(tmp_path / "plain")
        assert_matches(critic, classifier(language_model, tmp_path / "plain", num_labels=1))
        if Version(version("transformers")) >= Version("5.27"):  # 5.17 drops the head of peft's own adapters too
            assert_matches(critic, classifier(tmp_path / "plain", num_labels=1), backward=False)

    critic.normalize_reward, critic.mean, critic.std = True, 0.3, torch.tensor([1.7])
    loaded = assert_reloads(critic, tmp_path / "adapter", **lora)
    assert {path.name for path in (tmp_path / "adapter").iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
        "adapter_value_head.json",
    }
    assert getattr(loaded.model, prefix).weight.requires_grad
    take_step(loaded)
    assert_reloads(loaded, tmp_path / "adapter")
    assert_reloads(loaded, tmp_path / "merged", merge=True)
    assert f"{prefix}.weight" in load_file(tmp_path / "merged" / "model.safetensors")


def test_a_changed_base_model_is_saved_with_the_adapter(trained, tmp_path):
    critic = Critic(trained, bf16=False, lora_rank=2)
    critic.model.get_decoder().norm.weight.mul_(2)
    with pytest.warns(UserWarning, match="base model is saved with it"):
        assert_reloads(critic, tmp_path)


def test_a_renamed_head_is_refused_before_writing(trained, tmp_path):
    for lora_rank in 0, 2:
        critic = Critic(trained, lora_rank=lora_rank)
        critic.config.value_head_prefix = "other"
        with pytest.raises(ValueError, match=r"config\.value_head_prefix='other'"):
            critic.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_replacing_a_stored_head_warns(language_model, trained, tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "init_value_head")
        Critic(language_model, init_value_head=True, lora_rank=2).save_pretrained(tmp_path)
        Critic(tmp_path)
    for folder in trained, tmp_path:
        with pytest.warns(UserWarning, match="replaces the score.weight.*leave it out to resume"):
            Critic(folder, init_value_head=True)


def test_a_policys_adapter_leaves_no_statistics_of_the_critic_that_it_replaces(language_model, tmp_path):
    critic = Critic(language_model, init_value_head=True, lora_rank=2)
    critic.mean = 3
    critic.save_pretrained(tmp_path)
    Actor(language_model, lora_rank=2).save_pretrained(tmp_path)
    assert Critic(tmp_path, init_value_head=True).mean == 0


@pytest.mark.parametrize(
    "reach",
    [{}, {"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["embed_tokens", "lm_head"]}],
    ids=["layers", "lora on the head", "whole head"],
)
def test_a_policys_adapter_starts_a_critic(reach, language_model, tmp_path):
    policy = stir_adapter(get_peft_model(stock(language_model), LoraConfig(task_type="CAUSAL_LM", r=2, **reach)))
    policy.save_pretrained(tmp_path / "policy")
    with pytest.raises(ValueError, match="init_value_head=True"):
        Critic(tmp_path / "policy")
    critic, ids = Critic(tmp_path / "policy", bf16=False, init_value_head=True), torch.arange(3, 9)[None]
    want = policy.get_decoder()(ids)[0][:, :-1] @ critic.model.score.weight[0]
    torch.testing.assert_close(values_of(critic, ids, torch.ones_like(ids)), want)
    take_step(critic)
    assert_reloads(critic, tmp_path / "critic")


@pytest.mark.parametrize("kind", [Critic, RewardModel])
def test_4_bit_weights_with_an_adapter(kind, tmp_path):
    pytest.importorskip("bitsandbytes")
    base = saved_classifier(tmp_path / "base", hidden_size=64, intermediate_size=64, head_dim=16)
    options = {"load_in_4bit": True, "bf16": True, "packing_samples": True, "device_map": "cpu"}
    model = kind(base, lora_rank=2, **options)
    assert model.model.get_decoder().layers[0].mlp.up_proj.weight.dtype == torch.uint8
    assert model.model.score.weight.dtype == torch.float32

    nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": torch.bfloat16}
    config = BitsAndBytesConfig(load_in_4bit=True, **nf4)
    twin = classifier(base, dtype=torch.bfloat16, quantization_config=config, device_map="cpu")
    for module in twin.modules():
        module.support_avx512bf16_for_cpu = False  # or bitsandbytes takes another kernel without gradients
    ids, eager = (
        torch.arange(3, 9)[None],
        kind(base, load_in_4bit=True, attn_implementation="eager", device_map="cpu"),
    )
    want = twin.model(ids)[0].float() @ twin.score.weight[0].float()
    torch.testing.assert_close(
        values_of(eager, ids, torch.ones_like(ids)), want[:, :-1] if kind is Critic else want[:, -1]
    )

    take_step(model)
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
    assert_reloads(model, tmp_path / "adapter", **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, "no value head score.weight.*init_value_head=True"),
        ({"value_head_prefix": "a.b"}, ValueError, "value_head_prefix='a.b'"),
        ({"value_head_prefix": "model"}, ValueError, "value_head_prefix='model'"),
        ({"init_value_head": "yes"}, TypeError, "init_value_head='yes'"),
        ({"normalize_reward": "yes"}, TypeError, "normalize_reward='yes'"),
        ({"temperature": 2}, TypeError, r"unexpected keywords \['temperature'\]"),
        ({"share_prefixes": True}, ValueError, "packing_samples=True"),
    ],
)
def test_bad_options_are_refused_before_weights_load(options, error, message, language_model):
    with mock.patch.object(checkpoint, "read", side_effect=AssertionError), pytest.raises(error, match=message):
        Critic(language_model, **options)


def test_other_heads_and_built_models_are_refused(trained, tmp_path):
    with pytest.raises(ValueError, match=r"value_head_prefix of the head among \['score.weight'\]"):
        Critic(trained, value_head_prefix="value_head")
    with pytest.raises(ValueError, match="has 2 outputs"):
        Critic(saved_classifier(tmp_path / "two", num_labels=2))
    AutoModelForTokenClassification.from_config(tiny_config("llama", num_labels=1)).save_pretrained(tmp_path / "bias")
    with pytest.raises(ValueError, match=r"has score\.bias"):
        Critic(tmp_path / "bias")
    with pytest.raises(ValueError, match="pass its name or folder"):
        Critic(classifier(trained))
    with pytest.raises(ValueError, match="pass it to Critic"):
        Actor(Critic(trained).model)
