"""`inference_weights(names="checkpoint")` against the files that transformers writes."""

from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from openrlhf_actor import Actor
from openrlhf_actor.weights import gather, weights_of_one_dtype

from ..loading.helpers import saved, stir_adapter
from ..tiny import tiny_model
from .folders import assert_exports_what_it_saves, assert_holds, model_of, tensors_in, write_as_published

LORA = {"lora_rank": 4, "target_modules": "all-linear"}
# Each with a name in its checkpoint. hrm_text's joins several of the model's tensors.
FAMILIES = {
    "mixtral": "model.layers.0.block_sparse_moe.experts.3.w3.weight",
    "deepseek_v3": "model.layers.1.mlp.gate.e_score_correction_bias",
    "qwen3_vl_moe": "model.language_model.layers.0.mlp.experts.gate_up_proj",
    "gemma3": "language_model.model.embed_tokens.weight",
    "hrm_text": "model.H_module.layers.0.mlp.gate_up_proj.weight",
}


def exported(actor, dtype=None):
    return actor.inference_weights(dtype, names="checkpoint")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_built_model_and_a_loaded_one_with_an_adapter(family, tmp_path):
    model = write_as_published(model_of(family), tmp_path / "stock", old_prefix=False)
    assert FAMILIES[family] in tensors_in(tmp_path / "stock")
    assert_holds(tmp_path / "stock", exported(Actor(model), torch.float32))

    actor = stir_adapter(Actor(tmp_path / "stock", **LORA))
    actor.save_pretrained(tmp_path / "merged", merge=True)
    assert_holds(tmp_path / "merged", exported(actor))


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl_moe"])
def test_a_published_checkpoint_comes_back_in_its_own_form(family, tmp_path):
    write_as_published(model_of(family), tmp_path)
    assert_holds(tmp_path, exported(Actor(tmp_path, bf16=False), torch.float32))


def test_a_tied_weight_comes_once_until_an_adapter_unties_it(tmp_path):
    base = saved(tmp_path / "base", tie_word_embeddings=True)
    assert "lm_head.weight" not in tensors_in(base)
    assert_holds(base, exported(Actor(base, bf16=False), torch.float32))
    with pytest.warns(UserWarning):
        actor = stir_adapter(Actor(base, bf16=False, lora_rank=4, target_modules=["lm_head"]))
        assert_exports_what_it_saves(actor, tmp_path / "merged")
    assert "lm_head.weight" in tensors_in(tmp_path / "merged")


def test_four_bits(tmp_path):
    pytest.importorskip("bitsandbytes")
    actor = stir_adapter(Actor(saved(tmp_path / "base", "mixtral", hidden_size=64), load_in_4bit=True, **LORA))
    actor.save_pretrained(tmp_path / "merged", merge=True)
    assert_holds(tmp_path / "merged", exported(actor))


def test_buffers_keep_their_type_unless_one_is_given():
    actor = Actor(tiny_model("deepseek_v3"))
    assert dict(exported(actor))[FAMILIES["deepseek_v3"]].dtype == torch.float32
    assert dict(exported(actor))["lm_head.weight"].dtype == torch.bfloat16
    assert {tensor.dtype for _, tensor in exported(actor, torch.float16)} == {torch.float16}


def test_an_engine_of_one_type_keeps_its_own_fp32_buffers():
    actor = Actor(tiny_model("deepseek_v3"))
    want = dict(exported(actor, torch.bfloat16))
    del want[FAMILIES["deepseek_v3"]]
    torch.testing.assert_close(dict(weights_of_one_dtype(actor.model, torch.bfloat16)), want, atol=0, rtol=0)


@pytest.mark.parametrize("targets", [["q_proj"], ["q_proj", "mlp.gate"]], ids=["frozen", "adapted"])
def test_an_engine_of_one_type_keeps_its_own_fp32_weights_unless_they_are_trained(targets, tmp_path):
    actor = stir_adapter(Actor(saved(tmp_path, "ernie4_5_moe"), lora_rank=4, target_modules=targets))
    kept = [name for name, tensor in exported(actor) if tensor.dtype == torch.float32]
    assert sorted(kept) == [
        f"model.layers.1.mlp.{end}" for end in ("gate.weight", "moe_statics.e_score_correction_bias")
    ]
    want = dict(exported(actor, torch.bfloat16))
    for name in kept:
        if name.endswith("bias") or "mlp.gate" not in targets:
            del want[name]
    torch.testing.assert_close(dict(weights_of_one_dtype(actor.model, torch.bfloat16)), want, atol=0, rtol=0)


def test_an_engine_of_one_type_gets_a_joined_weight_of_which_one_part_is_trained():
    for part in "gate_proj", "up_proj":
        actor = stir_adapter(Actor(tiny_model("hrm_text"), lora_rank=4, target_modules=[f"mlp.{part}"]))
        name, sent = FAMILIES["hrm_text"], dict(weights_of_one_dtype(actor.model, torch.bfloat16))
        assert torch.equal(sent[name], dict(exported(actor))[name])


def test_multi_token_prediction_layers_come_too(tmp_path):
    base = saved(tmp_path / "base", "deepseek_v3", num_nextn_predict_layers=1)
    weights = {name: tensor.clone() for name, tensor in tensors_in(base).items()}
    save_file(weights | {"model.layers.2.enorm.weight": torch.randn(32)}, base / "model.safetensors", {"format": "pt"})
    assert_exports_what_it_saves(Actor(base, bf16=False), tmp_path / "out")
    assert "model.layers.2.enorm.weight" in tensors_in(tmp_path / "out")


def test_no_more_is_read_than_the_next_tensor_needs():
    actor, given = Actor(tiny_model("mixtral")), 0
    with mock.patch.object(gather, "_read", wraps=gather._read) as reads:
        for _, tensor in exported(actor, torch.float32):
            given += tensor.numel()
            read = [getattr(*call.args).numel() for call in reads.call_args_list]
            assert sum(read[:-1]) < given
    assert sum(read) == given == actor.model.num_parameters()


def test_unknown_names_are_refused_at_the_call():
    with pytest.raises(ValueError, match=r"names='vllm'.*\"checkpoint\""):
        Actor(tiny_model()).inference_weights(names="vllm")
