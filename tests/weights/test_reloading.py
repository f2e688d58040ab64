"""A save that succeeds reloads to the same scores. The oracle is the saved model, as transformers runs it."""

import json
import shutil
from unittest import mock

import pytest
import torch
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, get_peft_model, inject_adapter_in_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from openrlhf_actor import Actor
from openrlhf_actor.hf.origin import checksum
from openrlhf_actor.hf.stored import StoredWeights

from ..loading.helpers import assert_same_scores, saved, stir_adapter, stock
from ..oracle import ragged_batch, scores
from ..tiny import VOCABULARY, tiny_config, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PEFT_FILES = {"adapter_config.json", "adapter_model.safetensors"}
BASE_FOLDER, BASE_CONFIG = "adapter_base_model", "adapter_base_config.json"


def lora(**settings):
    return LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM", **settings})


def trained(model):
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model.eval()


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def assert_reloads(model, folder, extra=(), in_peft=True):
    """Saves the adapter, whose folder then has `extra` beside peft's files."""
    Actor(model).save_pretrained(folder)
    assert names_in(folder) == PEFT_FILES | set(extra)
    assert_same_scores(Actor(folder, bf16=False), model)
    if in_peft:
        assert_same_scores(Actor(model), AutoPeftModelForCausalLM.from_pretrained(folder).eval())


def assert_refused(actor, folder, message, merge=False):
    with pytest.raises(ValueError, match=message):
        actor.save_pretrained(folder, merge)
    assert not folder.exists()


@pytest.fixture
def base(tmp_path):
    return saved(tmp_path / "base")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_a_named_adapter_replaces_the_earlier_checkpoint(base, out):
    assert_reloads(trained(get_peft_model(stock(base), lora())), out)
    model = trained(get_peft_model(stock(base), lora(), "policy"))
    assert_reloads(model, out, ["policy"])
    assert_same_scores(Actor(out / "policy", bf16=False), model)


def test_of_several_adapters_the_active_one_is_on_top(base, out):
    model = get_peft_model(stock(base), lora())
    model.add_adapter("policy", lora(r=2, target_modules=["v_proj", "up_proj"]))
    stir_adapter(model).set_adapter("policy")
    assert_reloads(model.eval(), out, ["default", "policy"])
    model.set_adapter("default")
    assert_same_scores(Actor(out / "default", bf16=False), model)

    model.base_model.set_adapter(["default", "policy"])
    assert_refused(Actor(model), out / "both", r"\['default', 'policy'\] are active.*merge=True")
    Actor(model).save_pretrained(out / "both", merge=True)
    assert_same_scores(Actor(model), stock(out / "both"))


@pytest.mark.parametrize("inject", [lambda m: inject_adapter_in_model(lora(), m), lambda m: m.add_adapter(lora())])
def test_an_injected_adapter(inject, base, out):
    inject(model := stock(base))
    assert_reloads(trained(model), out)


def test_an_adapter_of_another_kind(base, out):
    assert_reloads(trained(get_peft_model(stock(base), IA3Config(task_type="CAUSAL_LM"))), out)


@pytest.mark.parametrize("family", ["roberta", "bamba", "laguna"])  # a tied bias, infinity in the config, renamed keys
def test_families_with_unusual_checkpoints(family, tmp_path, out):
    base = saved(tmp_path / "base", family, **({"attn_layer_indices": [1]} if family == "bamba" else {}))
    targets = ["query"] if family == "roberta" else r".*(q_proj|shared_experts\.up_proj)"
    assert_reloads(trained(get_peft_model(stock(base), lora(target_modules=targets))), out, in_peft=False)


def one_element(model):
    model.model.layers[1].mlp.up_proj.weight.data[7, 5] += 1


CHANGES = {
    "finetuned": trained,
    "merged": lambda model: trained(get_peft_model(model, lora())).merge_and_unload(),
    "one element": one_element,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_base_is_saved_along(change, base, out):
    CHANGES[change](model := stock(base))
    with pytest.warns(UserWarning, match="base model is saved with it.*differs"):
        assert_reloads(trained(get_peft_model(model, lora())), out, [BASE_FOLDER])


def test_a_base_that_changes_after_loading_or_on_disk(base, out):
    actor = Actor(base, bf16=False, lora_rank=4)
    trained(actor.model)
    assert_reloads(actor.model, out)
    trained(stock(base)).save_pretrained(base.with_name("other"))
    base.with_name("other").joinpath("model.safetensors").replace(base / "model.safetensors")
    assert_reloads(actor.model, out, [BASE_FOLDER])

    actor = Actor(base, bf16=False, lora_rank=4)
    one_element(actor.model.get_base_model())
    assert_reloads(actor.model, out, [BASE_FOLDER])


def test_a_base_without_a_folder_travels_with_its_adapter(tmp_path, out):
    model = trained(get_peft_model(tiny_model(), lora()))
    assert_reloads(model, out, [BASE_FOLDER])
    resumed = Actor(out.rename(tmp_path / "moved"), bf16=False)
    assert_same_scores(resumed, model)
    assert_reloads(trained(resumed.model), tmp_path / "moved", [BASE_FOLDER])
    resumed.save_pretrained(out)
    actor = Actor(out, bf16=False)
    shutil.rmtree(tmp_path / "moved")  # as a trainer drops old checkpoints
    assert_same_scores(Actor(out, bf16=False), actor.model)
    assert_same_scores(actor, resumed.model)


def test_a_later_save_removes_what_it_does_not_need(base, out):
    assert_reloads(trained(get_peft_model(tiny_model(), lora())), out, [BASE_FOLDER])
    Actor(base, lora_rank=4, model_kwargs={"rms_norm_eps": 0.1}).save_pretrained(out)
    assert names_in(out) == PEFT_FILES | {BASE_CONFIG}
    assert_reloads(trained(get_peft_model(stock(base), lora())), out)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"trainable_token_indices": [5, VOCABULARY + 1]},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
    ],
)
def test_added_tokens_are_in_the_adapters_file(settings, tied, tmp_path, out):
    model = stock(saved(tmp_path / "base", tie_word_embeddings=tied))
    model.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
    model = trained(get_peft_model(model, lora(**settings)))
    assert_reloads(model, out, in_peft=False)
    resized = stock(tmp_path / "base")
    resized.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
    ids = torch.tensor([[5, VOCABULARY + 1, VOCABULARY + 2, 7]])
    for loaded in type(model).from_pretrained(resized, out), Actor(out, bf16=False).model:
        torch.testing.assert_close(loaded(input_ids=ids).logits, model(input_ids=ids).logits, atol=1e-5, rtol=0)


def test_config_overrides_are_saved_without_the_weights(base, out):
    actor = Actor(base, bf16=False, lora_rank=4, model_kwargs={"rms_norm_eps": 0.1})
    with pytest.warns(UserWarning, match=r"\['rms_norm_eps'\] differ"):
        assert_reloads(trained(actor.model), out, [BASE_CONFIG], in_peft=False)
    assert Actor(out, model_kwargs={"attention_dropout": 0.25}).model.config.attention_dropout == 0.25
    assert_reloads(Actor(out, bf16=False).model, out, [BASE_CONFIG], in_peft=False)


@pytest.mark.parametrize(
    ("name", "value"),
    [("rms_norm_eps", 0.1), ("hidden_act", "relu"), ("rope_parameters", {"rope_type": "default", "rope_theta": 9.0})],
)
def test_a_config_edit_that_never_reached_the_layers(name, value, base, out):
    model = stock(base)
    setattr(model.config, name, value)
    assert_refused(Actor(model), out, "not the one that its config builds.*model_kwargs")
    assert_reloads(trained(get_peft_model(model, lora())), out)
    actor = Actor(base, bf16=False, model_kwargs={name: value})
    actor.save_pretrained(out / "whole")
    assert_same_scores(actor, stock(out / "whole"))


def test_a_model_that_lost_a_layer(base, out):
    model = stock(base)
    del model.model.layers[1]
    assert_refused(Actor(model), out, "has no model.layers.1.*config describe")
    model.config.num_hidden_layers = 1
    assert_reloads(trained(get_peft_model(model, lora())), out, [BASE_FOLDER])


@pytest.mark.parametrize("tied", [False, True])
def test_a_head_that_was_tied_or_untied_by_hand(tied, tmp_path, out):
    model = stock(saved(tmp_path / "base", tie_word_embeddings=tied))
    table = model.get_input_embeddings().weight
    model.lm_head.weight = torch.nn.Parameter(table.detach() * 2) if tied else table
    Actor(model).save_pretrained(tmp_path / "whole")
    assert not AutoConfig.from_pretrained(tmp_path / "whole").tie_word_embeddings
    assert_same_scores(Actor(model), stock(tmp_path / "whole"))
    assert_reloads(trained(get_peft_model(model, lora())), out, [BASE_FOLDER])


def test_an_adapter_that_is_merged_in_place_or_rescaled(base, out):
    model = trained(get_peft_model(stock(base), lora()))
    model.merge_adapter()
    assert_reloads(model, out)
    model.unmerge_adapter()
    assert_reloads(model, out)
    model.get_decoder().layers[0].self_attn.q_proj.scale_layer(3)
    assert_refused(Actor(model), out / "scaled", "q_proj.scaling is 6.*merge=True")
    Actor(model).save_pretrained(out / "scaled", merge=True)
    assert_same_scores(Actor(model), stock(out / "scaled"))


@pytest.mark.parametrize(("init", "extra"), [("pissa", []), ("olora", []), ("pissa_niter_1", [BASE_FOLDER])])
def test_an_adapter_that_changes_its_base_as_it_starts(init, extra, base, out):
    assert_reloads(trained(get_peft_model(stock(base), lora(init_lora_weights=init))), out, extra)


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt2"])
@pytest.mark.parametrize("form", ["bf16", "bf16, then fp32", "shards", "pickle"])
def test_an_unchanged_base_is_named_and_read_once(form, family, tmp_path, out):
    base = tmp_path / "base"
    tiny_model(family).save_pretrained(base, max_shard_size="30KB" if form == "shards" else "1GB")
    if form == "pickle":
        torch.save(load_file(base / "model.safetensors"), base / "pytorch_model.bin")
        (base / "model.safetensors").unlink()
    model = stock(base, dtype=torch.bfloat16 if "bf16" in form else torch.float32)
    model.config.pad_token_id, model.config.use_cache = 2, False
    targets = ["c_attn" if family == "gpt2" else "q_proj"]
    actor = Actor(model.float() if "fp32" in form else model, lora_rank=4, target_modules=targets)
    actor.save_pretrained(out)
    assert names_in(out) == PEFT_FILES
    for actor_ in actor, Actor(out):
        with mock.patch.object(StoredWeights, "raw", autospec=True, side_effect=StoredWeights.raw) as read:
            actor_.save_pretrained(out)
        assert read.call_count <= (family == "gpt2")  # whether the head is tied


@pytest.mark.parametrize("stored_in_4_bits", [False, True])
def test_a_built_4_bit_base(stored_in_4_bits, tmp_path, out):
    from ..loading.test_quantized import SIZES

    model = Actor(saved(tmp_path / "base", **SIZES), load_in_4bit=True, device_map="cpu").model
    if stored_in_4_bits:
        Actor(model).save_pretrained(tmp_path / "small")
        model = Actor(tmp_path / "small", device_map="cpu").model
    actor = Actor(trained(get_peft_model(model, lora())))
    actor.save_pretrained(out)
    assert names_in(out) == PEFT_FILES
    resumed = Actor(out, load_in_4bit=not stored_in_4_bits, device_map="cpu")
    assert torch.equal(scores(resumed, *ragged_batch()), scores(actor, *ragged_batch()))
    model.model.layers[0].mlp.up_proj.weight.data[3] ^= 0xFF
    assert_refused(actor, out / "changed", "up_proj.weight differs.*merge=True")
    actor.save_pretrained(out / "changed", merge=True)
    assert_equal(stock(out / "changed", dtype="auto").state_dict(), dict(actor.inference_weights()))


def assert_equal(got, want):
    torch.testing.assert_close(got, want, atol=0, rtol=0)


def test_a_base_in_the_hubs_cache(base, tmp_path, out):
    repository, commit = tmp_path / "cache" / "models--someone--tiny", "a" * 40
    shutil.copytree(base, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    keywords = {"cache_dir": tmp_path / "cache", "local_files_only": True}
    actor = Actor("someone/tiny", bf16=False, lora_rank=4, model_kwargs=keywords)
    trained(actor.model)
    actor.save_pretrained(out)
    assert names_in(out) == PEFT_FILES
    assert json.loads((out / "adapter_config.json").read_text())["base_model_name_or_path"] == "someone/tiny"
    assert_same_scores(Actor(out, bf16=False, model_kwargs=keywords), actor.model)
    one_element(actor.model.get_base_model())
    actor.save_pretrained(out)
    assert_same_scores(Actor(out, bf16=False), actor.model)


@pytest.mark.parametrize("overrides", [{}, {"rms_norm_eps": 0.1}])
def test_an_adapter_on_the_text_class_of_a_vision_model(overrides, tmp_path, out):
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    text = tiny_config("qwen3_5_text").to_dict()
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=vision)
    trained(AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path / "base")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "base", config=tiny_config("qwen3_5_text", **overrides))
    Actor(model).save_pretrained(tmp_path / "whole")
    assert_same_scores(Actor(tmp_path / "whole", bf16=False), model)
    model = trained(get_peft_model(model, lora()))
    assert_reloads(model, out, [BASE_CONFIG] if overrides else [], in_peft=False)
    assert not Actor(out).is_vlm
    assert_reloads(
        trained(Actor(tmp_path / "base", lora_rank=4, bf16=False, target_modules=["q_proj"]).model), out, in_peft=False
    )


@pytest.mark.parametrize(
    ("family", "count", "key"),
    [
        ("qwen3_5_text", "mtp_num_hidden_layers", "mtp.fc.weight"),
        ("deepseek_v3", "num_nextn_predict_layers", "model.layers.2.mlp.experts.0.up_proj.weight"),
    ],
)
def test_draft_layers_are_kept_or_no_longer_declared(family, count, key, tmp_path, out):
    base = saved(tmp_path / "base", family, **{count: 1})
    want = load_file(base / "model.safetensors") | {key: torch.randn(4, 4)}
    save_file(want, base / "model.safetensors", {"format": "pt"})
    actor = Actor(base, bf16=False)
    actor.save_pretrained(out)
    index = json.loads((out / "model.safetensors.index.json").read_text())["weight_map"]
    assert_equal({name: load_file(out / file)[name] for name, file in index.items()}, want)
    assert getattr(AutoConfig.from_pretrained(out), count) == 1
    assert_same_scores(Actor(out, bf16=False), actor.model)

    shutil.rmtree(base)
    actor.save_pretrained(out)
    assert names_in(out) == {"config.json", "generation_config.json", "model.safetensors"}
    assert getattr(AutoConfig.from_pretrained(out), count) == 0


@pytest.mark.parametrize("bf16", [False, True])
def test_inference_weights_keep_what_transformers_keeps_in_fp32(bf16, tmp_path):
    actor = Actor(saved(tmp_path, "glm4_moe"), bf16=bf16)
    assert_equal(dict(actor.inference_weights()), dict(stock(tmp_path, dtype=torch.bfloat16).named_parameters()))
    assert {tensor.dtype for _, tensor in actor.inference_weights(torch.bfloat16)} == {torch.bfloat16}
    if bf16:
        actor.model.model.norm.float()
        assert dict(actor.inference_weights())["model.norm.weight"].dtype == torch.float32


def test_a_checksum_tells_small_changes_and_swaps():
    weight = torch.randn(300, 101).bfloat16()
    changed = [weight[[1, 0, *range(2, 300)]], -weight, weight.view(101, 300), weight.clone(), weight.clone()]
    changed[-2].view(torch.int16)[17, 3] ^= 1
    changed[-1].view(torch.int16)[-1, -1] ^= 1
    assert len({checksum(tensor) for tensor in (weight, *changed)}) == 6
    assert checksum(torch.cat([weight[0, :1], weight.flatten()])[1:].view(300, 101)) == checksum(weight)
