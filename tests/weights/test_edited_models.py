"""A model that was edited after it was built reloads to the same scores, or is refused."""

import pytest
import torch
from peft import VBLoRAConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM

from openrlhf_actor import Actor

from ..loading.helpers import assert_same_scores, saved, stock
from ..tiny import VOCABULARY
from .test_reloading import BASE_CONFIG, assert_refused, assert_reloads, lora, trained

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def adapted(model):
    targets = {"gpt_neox": "query_key_value", "roberta": "query"}.get(model.config.model_type, "q_proj")
    return trained(get_peft_model(model, lora(target_modules=[targets])))


def test_an_added_pad_token_beside_another_config_edit(tmp_path):
    model = AutoModelForCausalLM.from_pretrained(saved(tmp_path / "base"), rms_norm_eps=0.1)
    model.resize_token_embeddings(VOCABULARY + 1, mean_resizing=False)
    model.config.pad_token_id = VOCABULARY
    assert_reloads(adapted(model), tmp_path / "out", [BASE_CONFIG], in_peft=False)


def test_a_pad_id_outside_the_vocabulary(tmp_path):
    model = stock(saved(tmp_path / "base"))
    model.config.pad_token_id = VOCABULARY
    with pytest.warns(UserWarning, match="outside the vocabulary.*resize_token_embeddings"):
        Actor(model).save_pretrained(tmp_path / "whole")
    assert_same_scores(Actor(tmp_path / "whole", bf16=False), model)
    assert_reloads(adapted(model), tmp_path / "out")


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("gpt_neox", "use_parallel_residual", False),
        ("smollm3", "no_rope_layers", [0, 0]),
        ("gemma2", "attn_logit_softcapping", None),
        ("llama", "mlp_bias", True),
        ("roberta", "pad_token_id", 2),
    ],
)
def test_a_late_edit_is_refused_or_left_out(family, name, value, tmp_path):
    model = stock(saved(tmp_path / "base", family))
    setattr(model.config, name, value)
    assert_refused(Actor(model), tmp_path / "out", "not the one that its config builds.*model_kwargs")
    assert_reloads(adapted(model), tmp_path / "out", in_peft=False)


def other_theta(model):
    for settings in model.config.rope_parameters.values():
        settings["rope_theta"] = 3.0


def test_a_late_edit_of_frequencies_by_layer_type(tmp_path):
    other_theta(model := stock(saved(tmp_path / "base", "gemma3_text")))
    assert_refused(Actor(model), tmp_path / "out", "inv_freq has other values")
    assert_reloads(adapted(model), tmp_path / "out")


EDITS = {
    "embed_scale has other values": lambda m: m.model.embed_tokens.embed_scale.fill_(1),
    "sliding_window is": lambda m: setattr(m.config, "sliding_window", 2),  # it reaches the mask, and not the layers
    "lm_head.bias to spare": lambda m: setattr(m.lm_head, "bias", nn.Parameter(torch.randn(VOCABULARY))),
    "model.norm is LayerNorm": lambda m: setattr(m.model, "norm", nn.LayerNorm(m.config.hidden_size, bias=False)),
    "act_fn is Identity": lambda m: setattr(m.model.layers[0].mlp, "act_fn", nn.Identity()),
    "model.extra.weight to spare": lambda m: setattr(m.model, "extra", nn.Linear(2, 2, bias=False)),
}


@pytest.mark.parametrize("message", EDITS)
def test_an_edit_that_no_config_describes(message, tmp_path):
    EDITS[message](model := stock(saved(tmp_path / "base", "gemma3_text")))
    assert_refused(Actor(model), tmp_path / "out", message)
    assert_refused(Actor(adapted(model)), tmp_path / "out", message)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"max_position_embeddings": 4, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
        ("rwkv", {}),
    ],
)
def test_what_a_forward_changes_is_no_edit(family, settings, tmp_path):
    actor = Actor(saved(tmp_path / "base", family, **settings))
    actor(torch.arange(3, 15)[None], return_logprobs=True)
    actor.save_pretrained(tmp_path / "out")


def test_an_adapter_whose_layers_share_a_parameter(tmp_path):
    config = VBLoRAConfig(vector_length=8, num_vectors=8, target_modules=["q_proj", "v_proj"])
    assert_reloads(trained(get_peft_model(stock(saved(tmp_path / "base")), config)), tmp_path / "out", in_peft=False)


def test_trainable_tokens_on_a_head_that_was_untied_by_hand_need_a_merge(tmp_path):
    model = Actor(saved(tmp_path / "base", tie_word_embeddings=True), bf16=False).model
    model.lm_head.weight = torch.nn.Parameter(1.5 * model.lm_head.weight)
    model = trained(get_peft_model(model, lora(trainable_token_indices=[5, 9])))
    with pytest.raises(ValueError, match=r"trainable_token_indices.*merge=True"):
        Actor(model).save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()
    Actor(model).save_pretrained(tmp_path / "out", merge=True)
    assert_same_scores(Actor(tmp_path / "out", bf16=False), model)


def test_an_adapter_keeps_a_pad_id_that_positions_count_from(tmp_path):
    base = saved(tmp_path / "base", "roberta")
    actor = Actor(base, bf16=False, lora_rank=2, model_kwargs={"pad_token_id": 2})
    with pytest.warns(UserWarning, match="pad_token_id"):
        actor.save_pretrained(tmp_path / "out")
    assert_same_scores(Actor(tmp_path / "out", bf16=False), actor.model)
