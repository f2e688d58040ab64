"""What packing and sharing must leave unchanged, and what they must refuse."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from openrlhf_actor import Actor

from ..oracle import MODES, assert_matches, gradient_error, gradients, ragged_batch, scores
from ..tiny import VOCABULARY, tiny_config, tiny_model, twin_models


def test_importing_changes_nothing_global():
    script = """
import os, sys, torch, transformers, peft
def state():
    tables = transformers.AttentionInterface(), transformers.AttentionMaskInterface()
    tables += os.environ, {"cuda": torch.cuda.is_initialized()}  # peft may have started it, through bitsandbytes
    return [*map(dict, tables), torch.get_rng_state().tolist(), torch.get_float32_matmul_precision()]
before, modules = state(), set(sys.modules)
import openrlhf_actor
assert state() == before
assert not {"deepspeed", "bitsandbytes", "flash_attn", "liger_kernel"} & (set(sys.modules) - modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_model_that_shares_the_config_is_untouched():
    config = tiny_config("llama")
    packed, other = (AutoModelForCausalLM.from_config(config) for _ in range(2))
    before = packed.config.to_dict()
    scores(Actor(packed, packing_samples=True), *ragged_batch())
    assert other.config._attn_implementation == "sdpa"
    assert packed.config.to_dict() == before


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_padded_calls_and_generate_still_work_on_a_packing_model(family, device):
    ours, stock = twin_models(family, device, **({"attn_logit_softcapping": 0.2} if family == "gemma2" else {}))
    scores(Actor(ours, packing_samples=True), *ragged_batch(device))
    sequences, mask = (t[[0, 3]] for t in ragged_batch(device))
    for given in mask, None:
        got, want = (model(sequences, attention_mask=given).logits[mask == 1] for model in (ours, stock))
        torch.testing.assert_close(got, want, atol=1e-4, rtol=0)
    settings = {"attention_mask": mask, "max_new_tokens": 6, "do_sample": False}
    assert torch.equal(ours.generate(sequences, **settings), stock.generate(sequences, **settings))


@pytest.mark.parametrize("asked", [None, "sdpa"])
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_a_loaded_model_with_a_softcap_or_sinks_is_not_eager(family, asked, tmp_path):
    stock = tiny_model(family)
    stock.save_pretrained(tmp_path)
    actor = Actor(tmp_path, bf16=False, attn_implementation=asked)
    assert actor.model.config._attn_implementation != "eager"
    assert_matches(actor, stock)


@pytest.mark.parametrize("options", MODES.values(), ids=MODES)
@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "gpt_oss"])
def test_aux_loss_counts_every_real_token_once(family, options):
    ours, stock = twin_models(family, sliding_window=64)
    sequences, mask = (t[:4] for t in ragged_batch())
    _, output = Actor(ours, **options)(sequences, mask[:, 1:], mask, return_output=True)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    want = stock(sequences, attention_mask=mask, position_ids=positions, output_router_logits=True).aux_loss
    assert "aux_loss" in output
    torch.testing.assert_close(output.aux_loss, want)
    assert gradient_error(gradients(ours, output.aux_loss), gradients(stock, want)) < 1e-4
    assert not ours.config.output_router_logits


@pytest.mark.parametrize("keep", [0, 1])
def test_aux_loss_warns_under_reentrant_checkpointing(keep):
    actor = Actor(tiny_model("mixtral"), packing_samples=True).train()
    actor.gradient_checkpointing_enable({"use_reentrant": True}, keep_layers=keep)
    with pytest.warns(UserWarning, match="aux_loss has no gradient"):
        scores(actor, *ragged_batch())


@pytest.mark.parametrize("packing", [False, True])
def test_a_batch_of_padding_has_no_aux_loss(packing):
    actor, (sequences, mask) = Actor(tiny_model("mixtral"), packing_samples=packing), ragged_batch()
    _, output = actor(sequences, mask[:, 1:] * 0, mask * 0, return_output=True)
    assert output.aux_loss == 0
    assert not any(grad is not None and grad.any() for grad in gradients(actor, output.aux_loss).values())


@pytest.mark.parametrize("through", ["the model", "a critic on its config"])
def test_samples_stay_apart_after_the_attention_is_switched(through):
    ours, stock = twin_models()
    actor = Actor(ours, packing_samples=True)
    scores(actor, *ragged_batch())
    if through == "the model":
        ours.set_attn_implementation("sdpa")
    else:
        AutoModelForCausalLM.from_config(ours.config, attn_implementation="sdpa")
    assert_matches(actor, stock)


@pytest.mark.parametrize("family", ["gemma3n_text", "gemma4_text"])
def test_layers_that_share_keys(family):
    ours, stock = twin_models(family, layers=4, num_kv_shared_layers=2)
    actor = Actor(ours, packing_samples=True).train()
    with pytest.raises(ValueError, match=r"use_reentrant=True loses.*keys"):
        actor.gradient_checkpointing_enable({"use_reentrant": True})
    actor.gradient_checkpointing_enable()
    assert_matches(actor, stock, tolerance=1e-3)


@pytest.mark.parametrize("packing", [False, True])
def test_dynamic_rope_forgets_earlier_calls_and_warns_of_mixed_lengths(packing):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    ours, stock = twin_models(rope_parameters=rope, max_position_embeddings=30)
    actor, sequences = Actor(ours, packing_samples=packing), torch.randint(VOCABULARY, (2, 100))
    mask = torch.arange(100) < torch.tensor([[100], [20]])
    with pytest.warns(UserWarning, match="passes 30 tokens"):
        scores(actor, sequences, mask)
    assert_matches(actor, stock, (sequences[:, :40], torch.ones(2, 40)))


def computed_tokens(actor, sequences, **options):
    counts = []
    with actor.model.get_input_embeddings().register_forward_hook(lambda m, args, out: counts.append(args[0].numel())):
        actor(sequences, return_logprobs=True, **options)
    return counts[-1]


def grouped(prompt):
    """Four responses of 10 tokens to one prompt."""
    responses = torch.randint(VOCABULARY, (4, 10))
    responses[:, 0] = torch.arange(4)
    return torch.cat([torch.randint(VOCABULARY, (1, prompt)).expand(4, -1), responses], 1)


@pytest.mark.parametrize(
    ("share", "prompt", "tokens"), [(None, 100, 140), (None, 5, 60), (True, 5, 45), (False, 100, 440)]
)
def test_the_default_shares_when_it_pays(share, prompt, tokens):
    assert computed_tokens(Actor(tiny_model(), packing_samples=True, share_prefixes=share), grouped(prompt)) == tokens


@pytest.mark.parametrize(
    ("family", "noise"),
    [("gpt2", {}), ("llama", {"attention_dropout": 0.1}), ("mixtral", {"router_jitter_noise": 0.1})],
)
def test_the_default_does_not_share_under_dropout(family, noise):
    actor = Actor(tiny_model(family, **noise), packing_samples=True)
    assert computed_tokens(actor.eval(), grouped(100)) == 140
    assert computed_tokens(actor.train(), grouped(100)) == 440


def test_dropout_that_was_switched_off_does_not_stop_sharing():
    actor = Actor(tiny_model("gpt2", attn_pdrop=0.0, resid_pdrop=0.0, embd_pdrop=0.0), packing_samples=True)
    assert computed_tokens(actor.train(), grouped(100)) == 140


def test_an_aux_loss_of_unknown_form_is_never_computed_from_shared_tokens():
    model = tiny_model("mixtral")
    model.register_forward_hook(lambda module, args, out: out.__setitem__("aux_loss", out.logits.new_tensor(0.123)))
    assert computed_tokens(Actor(model, packing_samples=True), grouped(100), return_output=True) == 440
    with pytest.raises(ValueError, match=r"aux_loss.*share_prefixes"):
        computed_tokens(Actor(model, packing_samples=True, share_prefixes=True), grouped(100), return_output=True)


@pytest.mark.parametrize(("flag", "tokens"), [(0, 240), (np.False_, 240), (1, 60), (np.True_, 60)])
def test_sharing_can_be_switched_between_calls(flag, tokens):
    actor, copies = Actor(tiny_model(), packing_samples=True), torch.randint(VOCABULARY, (1, 60)).repeat(4, 1)
    actor.share_prefixes = flag
    assert computed_tokens(actor, copies) == tokens
    actor.share_prefixes = "no"
    with pytest.raises(TypeError, match="share_prefixes='no'"):
        computed_tokens(actor, copies)


def test_dropout_in_an_adapter_that_is_added_later_stops_the_sharing():
    actor, copies = Actor(tiny_model(), packing_samples=True).train(), torch.randint(VOCABULARY, (1, 60)).repeat(4, 1)
    assert computed_tokens(actor, copies) == 60
    actor.model.add_adapter(LoraConfig(target_modules=["q_proj"], lora_dropout=0.5))
    assert computed_tokens(actor.train(), copies) == 240


def test_a_pickled_actor_works_in_a_new_process(tmp_path):
    actor = Actor(tiny_model(), packing_samples=True)
    prompt = torch.tensor([[5, 6, 7]])
    want = actor.generate(prompt, max_new_tokens=4, do_sample=False).sequences, scores(actor, *ragged_batch()).detach()
    torch.save((actor, prompt, ragged_batch(), want), tmp_path / "state")
    script = """
import sys, torch
actor, prompt, (sequences, mask), want = torch.load(sys.argv[1], weights_only=False)
assert torch.equal(actor.generate(prompt, max_new_tokens=4, do_sample=False).sequences, want[0])
torch.testing.assert_close(actor(sequences, attention_mask=mask, return_logprobs=True), want[1][0])
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "state"], check=True)
