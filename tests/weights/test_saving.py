"""What is saved, or handed to an inference engine, is the policy."""

import copy
import json

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from openrlhf_actor import Actor

from ..loading.helpers import assert_same_scores, saved, stir_adapter, stock
from ..oracle import ragged_batch, scores
from ..tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TIED = {"tie_word_embeddings": True}
ADAPTERS = {
    "linear": ("llama", TIED, {"target_modules": "all-linear"}),
    "tied head": ("llama", TIED, {"target_modules": ["q_proj", "lm_head"]}),
    "tied embedding": ("llama", TIED, {"target_modules": ["embed_tokens"]}),
    "trained head": ("llama", TIED, {"modules_to_save": ["lm_head", "norm"]}),
    "dora": ("llama", {}, {"use_dora": True, "use_rslora": True}),
    "biases": ("qwen2", {}, {"bias": "all"}),
    "transposed": ("gpt2", {}, {}),
    "experts": ("qwen3_moe", {}, {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
}


def adapted(case, folder):
    family, overrides, settings = ADAPTERS[case]
    model = stir_adapter(get_peft_model(stock(saved(folder, family, **overrides)), LoraConfig(r=4, **settings)))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.01 * parameter.requires_grad)
    return Actor(model.eval())


def unchanged(actor, before):
    torch.testing.assert_close(actor.state_dict(), before, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "deepseek_v3"])
def test_a_whole_model_is_written_as_transformers_writes_it(family, tmp_path):
    actor = Actor(saved(tmp_path / "base", family), bf16=False, packing_samples=True)
    scores(actor, *ragged_batch())
    actor.save_pretrained(tmp_path / "out")
    got, want = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "base"))
    torch.testing.assert_close(got, want, atol=0, rtol=0)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {path.name for path in (tmp_path / "base").iterdir()}
    assert_same_scores(actor, stock(tmp_path / "out"))


def test_the_saved_config_keeps_nothing_of_training(tmp_path):
    model = tiny_model("mixtral", use_cache=False, output_router_logits=True)
    model.generation_config.temperature = 0.6  # without do_sample, as some checkpoints have it
    actor = Actor(model, packing_samples=True)
    actor.save_pretrained(tmp_path)
    assert "openrlhf_actor" not in (tmp_path / "config.json").read_text()
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert (loaded.config.use_cache, loaded.config.output_router_logits) == (True, False)
    assert (loaded.generation_config.use_cache, loaded.generation_config.temperature) == (True, 0.6)
    assert (model.config.use_cache, model.config.output_router_logits) == (False, True)


@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_loads_in_peft_and_merged_in_transformers(case, tmp_path):
    actor = adapted(case, tmp_path / "base")
    before = copy.deepcopy(actor.state_dict())
    actor.save_pretrained(tmp_path / "adapter")
    actor.save_pretrained(tmp_path / "merged", merge=True)
    unchanged(actor, before)
    assert_same_scores(actor, stock(tmp_path / "base", tmp_path / "adapter"))
    assert_same_scores(actor, stock(tmp_path / "merged"))
    assert_same_scores(Actor(tmp_path / "adapter", bf16=False), actor.model)
    tied = json.loads((tmp_path / "merged" / "config.json").read_text())["tie_word_embeddings"]
    assert tied == (case in ("linear", "transposed"))


@pytest.mark.parametrize("case", ADAPTERS)
def test_inference_weights_are_the_merged_policy(case, tmp_path, recwarn):
    actor = adapted(case, tmp_path)
    before = copy.deepcopy(actor.state_dict())
    exact, rounded = dict(actor.inference_weights(torch.float32)), dict(actor.inference_weights())
    untied = case in ("tied head", "tied embedding", "trained head")
    assert any("ignores the head" in str(warning.message) for warning in recwarn) == untied

    family, overrides, _ = ADAPTERS[case]
    engine = tiny_model(family, **({} if untied else overrides))
    assert list(exact) == [name for name, _ in engine.named_parameters()]
    engine.load_state_dict(exact, strict=False)
    assert_same_scores(actor, engine)
    torch.testing.assert_close(rounded, {name: tensor.bfloat16() for name, tensor in exact.items()}, atol=0, rtol=0)
    for tensor in exact.values():
        assert not tensor.requires_grad
        tensor.zero_()
    unchanged(actor, before)


def test_inference_weights_keep_fp16_and_leave_no_context_open():
    weights = Actor(tiny_model().half(), lora_rank=4).inference_weights()
    assert {(tensor.dtype, torch.is_grad_enabled()) for _, tensor in weights} == {(torch.float16, True)}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_4_bit_model_merges_into_16_bits(device, tmp_path):
    from ..loading.test_quantized import SIZES, dequantized, qlora, with_same_adapter

    actor = qlora(saved(tmp_path / "base", **SIZES), device)
    before = copy.deepcopy(actor.state_dict())
    oracle = with_same_adapter(dequantized(tmp_path / "base", actor, device), actor).merge_and_unload()
    want = {name: parameter.detach().bfloat16() for name, parameter in oracle.named_parameters()}
    torch.testing.assert_close(dict(actor.inference_weights()), want, atol=0, rtol=0)
    actor.save_pretrained(tmp_path / "merged", merge=True)
    torch.testing.assert_close(stock(tmp_path / "merged", dtype="auto").to(device).state_dict(), want, atol=0, rtol=0)
    actor.save_pretrained(tmp_path / "adapter")
    resumed = Actor(tmp_path / "adapter", load_in_4bit=True, device_map=device)
    assert torch.equal(scores(resumed, *ragged_batch(device)), scores(actor, *ragged_batch(device)))
    unchanged(actor, before)


def test_a_4_bit_model_without_an_adapter_stays_quantized_unless_merged(tmp_path):
    from ..loading.test_quantized import SIZES

    actor = Actor(saved(tmp_path / "base", **SIZES), load_in_4bit=True, device_map="cpu")
    actor.save_pretrained(tmp_path / "out")
    again = Actor(tmp_path / "out", device_map="cpu")
    assert again.model.is_loaded_in_4bit
    assert torch.equal(scores(again, *ragged_batch()), scores(actor, *ragged_batch()))
    again.save_pretrained(tmp_path / "merged", merge=True)
    got = stock(tmp_path / "merged", dtype="auto").state_dict()
    torch.testing.assert_close(got, dict(actor.inference_weights()), atol=0, rtol=0)


def test_offloaded_and_compiled_models_are_read_whole(tmp_path):
    placement = {"model": "cpu", "lm_head": "disk"}
    settings = {"offload_folder": tmp_path / "disk"}
    actor = Actor(saved(tmp_path / "base"), bf16=False, device_map=placement, model_kwargs=settings)
    actor.model.model.layers[0] = torch.compile(actor.model.model.layers[0], backend="eager")
    actor.model = torch.compile(actor.model, backend="eager")
    actor.save_pretrained(tmp_path / "out")
    torch.testing.assert_close(stock(tmp_path / "out").state_dict(), tiny_model().state_dict(), atol=0, rtol=0)


def test_nothing_that_was_trained_is_dropped(tmp_path):
    actor = Actor(tiny_model(), lora_rank=4)
    actor.model.get_base_model().model.norm.requires_grad_(True)
    with pytest.raises(ValueError, match=r"model.norm.weight is trained.*merge=True"):
        actor.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def test_bad_calls_are_refused(tmp_path):
    actor = Actor(tiny_model(), lora_rank=4)
    with pytest.raises(TypeError, match="folder=None"):
        actor.save_pretrained(None)
    with pytest.raises(TypeError, match="merge='no'"):
        actor.save_pretrained(tmp_path, "no")
    with pytest.raises(TypeError, match="dtype='bf16'"):
        actor.inference_weights("bf16")
    with pytest.raises(RuntimeError, match=r"outside actor\.reference"), actor.reference():
        actor.inference_weights()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_an_adapter_that_transformers_loaded_merges_under_plain_names(family, tmp_path):
    first = Actor(saved(tmp_path / "base", family), bf16=False, lora_rank=4, target_modules=["q_proj"])
    stir_adapter(first.model)
    first.save_pretrained(tmp_path / "adapter")
    Actor(AutoModelForCausalLM.from_pretrained(tmp_path / "adapter")).save_pretrained(tmp_path / "merged", merge=True)
    assert_same_scores(first, stock(tmp_path / "merged"))


def test_a_merge_does_not_replace_the_adapters_own_base(tmp_path):
    with pytest.raises(ValueError, match="holds the base model"):
        Actor(saved(tmp_path), lora_rank=4).save_pretrained(tmp_path, merge=True)


def test_transposed_4_bit_weights_are_not_exported(tmp_path):
    pytest.importorskip("bitsandbytes")
    actor = Actor(saved(tmp_path / "base", "gpt2", n_embd=64), load_in_4bit=True, lora_rank=4, device_map="cpu")
    for export in actor.inference_weights, lambda: actor.save_pretrained(tmp_path / "merged", merge=True):
        with pytest.raises(ValueError, match="without load_in_4bit"):
            export()


@pytest.mark.parametrize("case", ["linear", "trained head"])
def test_the_trained_adapter_can_be_saved_inside_reference(case, tmp_path):
    actor = adapted(case, tmp_path / "base")
    with actor.reference():
        actor.save_pretrained(tmp_path / "out")
    assert_same_scores(actor, stock(tmp_path / "base", tmp_path / "out"))
