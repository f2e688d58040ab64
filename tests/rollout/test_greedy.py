"""Greedy rollouts against the stock model, their masks, and what `generate` leaves behind."""

import copy
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from openrlhf_actor import Actor, Rollout
from openrlhf_actor.rollout import merged

from ..loading.helpers import saved, stir_adapter, with_same_adapter
from ..oracle import one_at_a_time
from ..tiny import tiny_model, twin_models
from .oracle import assert_greedy, assert_log_probs, greedy, on_path, ragged_prompts, served_by

PACKABLE = ["llama", "gpt2", "mistral", "gemma2", "gpt_oss", "qwen3_moe", "deepseek_v3"]
UNPACKABLE = ["bloom", "falcon", "mamba", "llama4_text"]


@pytest.mark.parametrize(
    ("family", "packing"),
    [*((name, True) for name in PACKABLE), *((name, False) for name in ["llama", "mistral", *UNPACKABLE])],
)
@pytest.mark.filterwarnings("error:.*left padding")
def test_each_prompt_is_continued_as_if_alone(family, packing, device):
    model, stock = twin_models(family, "cpu" if family in UNPACKABLE else device)
    # Falcon has the attention interface only in newer transformers.
    is_served = model._can_set_attn_implementation() if family == "falcon" else family not in UNPACKABLE
    with served_by("engine" if is_served else "loop"):
        assert_log_probs(assert_greedy(Actor(model, packing_samples=packing, temperature=0.7), stock, n=2), stock, 0.7)


def test_a_model_that_counts_padding_gets_none():
    model, stock = twin_models("bart")
    with pytest.warns(UserWarning, match="affected by left padding"):
        assert_greedy(Actor(model), stock, n=2)


def test_a_prompt_of_one_token_does_not_continue_an_earlier_call():
    model, stock = twin_models("recurrent_gemma", layers=3)  # it keeps its state on its modules
    actor = Actor(model)
    for length in 5, 1:
        assert_log_probs(actor.generate(torch.randint(3, 99, (2, length)), max_new_tokens=4, eos_token_id=[]), stock)


def test_a_model_that_decodes_differently_is_refused():
    with pytest.raises(ValueError, match=r"Roberta.* other logits than its own forward"):
        Actor(tiny_model("roberta")).generate(*ragged_prompts(), max_new_tokens=2)


@pytest.mark.parametrize("path", ["engine", "loop"])
def test_several_eos_ids_with_pad_among_them(path, device):
    model, stock = twin_models(device=device)
    ids, mask = ragged_prompts(device)
    eos = [greedy(stock, ids[0, 4:], 1)[-1], greedy(stock, ids[3, 1:], 4)[-1]]
    ids[1, 2] = eos[0]  # in a prompt it ends nothing
    actor = on_path(Actor(model, packing_samples=True, temperature=0.7), path)
    with served_by(path):
        rollout = assert_greedy(actor, stock, (ids, mask), eos=eos, pad=eos[0])
    assert_log_probs(rollout, stock, 0.7)
    assert {1, 7} < set(rollout.action_mask.sum(1).tolist())

    want = one_at_a_time(stock, rollout.sequences, rollout.attention_mask, 0.7)[0, :, -7:]
    torch.testing.assert_close(actor(**rollout._asdict()).double(), want, atol=1e-4, rtol=0)
    for positions, real in zip(rollout.position_ids, rollout.attention_mask.bool(), strict=True):
        assert positions[real].tolist() == list(range(int(real.sum())))
    with pytest.raises(ValueError, match="attention_mask has shape"):  # forward's masks come in the other order
        actor(*rollout)


def test_a_sampled_padding_id_is_an_action():
    model, stock = twin_models()
    ids, _ = ragged_prompts()
    assert assert_greedy(Actor(model), stock, pad=greedy(stock, ids[0, 4:], 2)[-1]).action_mask.all()


def test_the_checkpoints_ids_are_the_defaults_and_the_width_can_be_fixed():
    model, stock = twin_models()
    prompt = torch.tensor([[5, 6, 7]], dtype=torch.int32)
    response = greedy(stock, prompt[0].long(), 1)
    model.generation_config.update(eos_token_id=[130, response[-1]], pad_token_id=9)
    actor = Actor(model)
    short = actor.generate(prompt, max_new_tokens=4, do_sample=False)
    assert isinstance(short, Rollout)
    assert [t.dtype for t in short] == [torch.int64, torch.int64, torch.bool]
    assert short.sequences.tolist() == [[5, 6, 7, *response]]
    fixed = actor.generate(prompt, max_new_tokens=4, do_sample=False, pad_to_max=True)
    assert fixed.sequences.tolist() == [[5, 6, 7, *response, 9, 9, 9]]
    assert fixed.action_mask.tolist() == [[True, False, False, False]]
    beyond = actor.generate(prompt.repeat(2, 1), max_new_tokens=4, do_sample=False, pad_token_id=10**6, pad_to_max=True)
    assert torch.equal(actor(**beyond._asdict()) != 0, beyond.action_mask)


def test_training_mode_adds_no_noise_keeps_the_cache_and_comes_back(device):
    model, stock = twin_models("gpt2", device, use_cache=False)
    actor = Actor(model, lora_rank=4, lora_dropout=0.5, target_modules=["c_attn"], packing_samples=True)
    adapted = with_same_adapter(copy.deepcopy(stock), stir_adapter(actor))
    actor.gradient_checkpointing_enable()
    actor.train()
    model.transformer.h[0].eval()

    def state():
        return [m.training for m in actor.modules()], model.config.to_dict(), model.generation_config.to_dict()

    before, widths = state(), []
    assert_greedy(actor, adapted)
    with model.transformer.wte.register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1])):
        assert_greedy(actor, adapted, limit=3)
    assert widths[-3:] == [8, 1, 1]
    with actor.reference():
        assert_greedy(actor, stock)
    with mock.patch.object(model.transformer, "forward", side_effect=MemoryError), pytest.raises(MemoryError):
        actor.generate(*ragged_prompts(device), max_new_tokens=2)
    assert state() == before
    assert model.lm_head.bfloat16()(model.lm_head.weight).dtype == torch.bfloat16  # no longer widened


def test_router_logits_left_on_and_a_compiled_wrapper():
    model, stock = twin_models("mixtral", output_router_logits=True)
    actor = Actor(model)
    actor.model = torch.compile(actor.model, backend="eager")
    assert_greedy(actor, stock)


def test_4_bit_with_an_adapter(tmp_path, device):
    pytest.importorskip("bitsandbytes")
    folder = saved(tmp_path, hidden_size=64, intermediate_size=64, head_dim=16)
    actor = stir_adapter(Actor(folder, load_in_4bit=True, lora_rank=4, device_map=device, packing_samples=True))
    rollout = actor.generate(*ragged_prompts(device), max_new_tokens=6, do_sample=False, eos_token_id=[])
    with torch.no_grad():
        logits = actor(rollout.sequences, None, rollout.attention_mask, True, allgather_logits=True).logits[:, -7:-1]
    chosen = logits.gather(2, rollout.sequences[:, -6:, None])[..., 0]
    assert (logits.amax(2) - chosen).max() < 0.1 * logits.std()  # bf16 may turn a near tie


@pytest.mark.parametrize("unpacked", [True, False])
def test_4_bit_in_fp32_equals_the_stock_model_with_those_values(unpacked, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    folder = saved(tmp_path, hidden_size=64, intermediate_size=64, head_dim=16)
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    settings = {"quantization_config": config, "dtype": torch.float32, "device_map": "cpu"}
    model, twin = (AutoModelForCausalLM.from_pretrained(folder, **settings) for _ in range(2))
    actor = stir_adapter(Actor(model, lora_rank=4, packing_samples=True))
    stock = with_same_adapter(twin.dequantize(), actor)
    if not unpacked:
        monkeypatch.setattr(merged.Merge, "bytes", 1 << 50)
    with served_by("engine") as log:
        assert_log_probs(assert_greedy(actor, stock, n=2), stock)
    assert any("Decoding: on merged" in line for line in log) == unpacked


def test_the_last_position_can_be_used_whatever_the_padding(device):
    model, stock = twin_models("gpt2", device, n_positions=20)
    ids, mask = (torch.nn.functional.pad(tensor, (30, 0)) for tensor in ragged_prompts(device))
    actor = Actor(model)
    assert actor(**assert_greedy(actor, stock, (ids, mask), limit=12)._asdict()).isfinite().all()
    with pytest.raises(ValueError, match="max_new_tokens=13 make 21, but the model has 20 positions"):
        actor.generate(ids, mask, max_new_tokens=13)


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_frequencies_that_would_change_on_the_way_are_refused(kind):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 2.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 20}
    model, stock = twin_models(rope_parameters=rope, max_position_embeddings=20 if kind == "dynamic" else 40)
    actor = Actor(model)
    assert_greedy(actor, stock, limit=12)
    with pytest.raises(ValueError, match=f"past 20 tokens .* {kind}"):
        actor.generate(*ragged_prompts(), max_new_tokens=13)
    if kind == "longrope":  # every prompt is already past the switch
        assert_greedy(actor, stock, (torch.randint(3, 99, (2, 21)), torch.ones(2, 21)))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_new_tokens": 0}, ValueError, "max_new_tokens=0"),
        ({"n": 1.5}, TypeError, "n=1.5"),
        ({"temperature": 0}, ValueError, "do_sample=False"),
        ({"temperature": float("nan")}, ValueError, "temperature=nan"),
        ({"top_k": -1}, ValueError, "top_k=-1.*None"),
        ({"top_p": 1.5}, ValueError, "top_p=1.5"),
        ({"do_sample": "no"}, TypeError, "do_sample='no'"),
        ({"eos_token_id": [1, 131]}, ValueError, "eos_token_id.* vocabulary of 131"),
        ({"eos_token_id": "</s>"}, TypeError, "eos_token_id='</s>'"),
        ({"pad_token_id": -1}, ValueError, "pad_token_id=-1"),
        ({"min_p": 1.5}, ValueError, "min_p=1.5"),
        ({"min_p": "0.1"}, TypeError, "min_p='0.1'"),
        ({"suppress_tokens": [131]}, ValueError, "suppress_tokens holds 131"),
        ({"suppress_tokens": [-1]}, ValueError, "suppress_tokens=-1"),
        ({"suppress_tokens": range(131)}, ValueError, "whole vocabulary"),
        ({"stop_strings": "?"}, ValueError, "tokenizer"),
        ({"stop_strings": ["?", ""]}, ValueError, "stop_strings=.*not empty"),
        ({"generator": 1}, TypeError, "generator=1"),
        ({"return_support": True}, ValueError, "pass top_k"),
        ({"progress": "yes"}, TypeError, "progress='yes'"),
        ({"repetition_penalty": 1.2}, TypeError, "repetition_penalty"),
        ({"input_ids": [[1, 2]]}, TypeError, "input_ids has type list"),
        ({"input_ids": torch.ones(2, 2)}, TypeError, "input_ids has dtype"),
        ({"input_ids": torch.tensor([1, 2])}, ValueError, "input_ids has shape"),
        ({"input_ids": torch.tensor([[131, 2]])}, ValueError, "input_ids holds token id 131"),
        ({"attention_mask": torch.tensor([[1, 1], [0, 0]])}, ValueError, "row 1 with no token"),
        ({"attention_mask": torch.tensor([[1, 2], [1, 1]])}, ValueError, "only 0 and 1.$"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        Actor(tiny_model()).generate(**{"input_ids": torch.tensor([[3, 4], [5, 6]]), "max_new_tokens": 2, **options})
