"""Sampled tokens against the distribution that `forward` scores."""

import pytest
import torch

from openrlhf_actor import Actor

from ..tiny import tiny_model, twin_models
from .oracle import assert_follows, ragged_prompts

DRAWS = 6000
WARPERS = {
    "do_sample": True,
    "temperature": 0.3,
    "top_k": 3,
    "top_p": 0.5,
    "min_p": 0.3,
    "typical_p": 0.5,
    "repetition_penalty": 3.0,
    "no_repeat_ngram_size": 1,
    "suppress_tokens": [4, 5],
    "forced_eos_token_id": 1,
    "min_new_tokens": 2,
    "num_beams": 2,
    "num_return_sequences": 2,
    "max_length": 3,
}


@torch.no_grad()
def scored(actor, prompt, responses):
    """The probability that `forward` gives each of `responses` (K, A)."""
    sequences = torch.cat([prompt.expand(len(responses), -1), responses], 1)
    return actor(sequences, torch.ones_like(responses)).sum(1).exp()


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_pairs_of_tokens_follow_forward_whatever_the_checkpoint_asks(family, device):
    model, _ = twin_models(family, device, vocab_size=12)
    vars(model.generation_config).update(WARPERS)
    actor = Actor(model, temperature=1.4, packing_samples=True).train()
    ids, mask = torch.tensor([[[3, 4, 0, 0], [5, 6, 7, 8]], [[1, 1, 0, 0], [1, 1, 1, 1]]], device=device)
    rollout = actor.generate(ids, mask, max_new_tokens=2, n=DRAWS, eos_token_id=[])
    pairs = torch.cartesian_prod(*[torch.arange(12, device=device)] * 2)
    for prompt, real, drawn in zip(ids, mask.bool(), rollout.sequences[:, -2:].split(DRAWS), strict=True):
        assert_follows(drawn[:, 0] * 12 + drawn[:, 1], scored(actor, prompt[real], pairs))


@pytest.mark.parametrize("options", [{}, {"top_k": 5}, {"top_p": 0.6}, {"top_k": 20, "top_p": 0.7, "temperature": 0.8}])
def test_cut_offs_apply_after_the_temperature_and_only_when_asked(options, device):
    model, stock = twin_models(device=device)
    prompt = torch.tensor([[3, 4, 5]], device=device)
    drawn = Actor(model, temperature=2.0).generate(prompt, max_new_tokens=1, n=DRAWS, **options).sequences[:, -1]
    want, order = (stock(prompt).logits[0, -1].detach() / options.get("temperature", 2.0)).softmax(0).sort(0, True)
    want[options.get("top_k", len(want)) :] = 0
    want[(want.cumsum(0) - want) / want.sum() >= options.get("top_p", 2)] = 0
    assert_follows(drawn, (want / want.sum())[order.argsort()])


def test_large_bf16_logits_are_not_rounded_before_sampling(device):
    """Around -100, as GPT-2's are, bf16 has steps of 0.5."""
    model = tiny_model("phi").to(device, torch.bfloat16)
    model.lm_head.bias.data.fill_(-100)
    actor, prompt = Actor(model, temperature=0.7), torch.tensor([[3, 4, 5]], device=device)
    drawn = actor.generate(prompt, max_new_tokens=1, n=4 * DRAWS).sequences[:, -1]
    assert_follows(drawn, scored(actor, prompt, torch.arange(131, device=device)[:, None]))
    with pytest.raises(AssertionError):
        assert_follows(drawn, (model(prompt).logits[0, -1].detach().float() / 0.7).softmax(0))


def test_a_seed_gives_one_rollout_on_the_first_call_and_later(device):
    actor, runs = Actor(twin_models(device=device)[0]), []
    for seed in 1, 1, 2:
        torch.manual_seed(seed)
        runs.append(actor.generate(*ragged_prompts(device), max_new_tokens=5, n=2).sequences.tolist())
    assert runs[0] == runs[1] != runs[2]


def test_a_vanishing_temperature_is_greedy(device):
    actor, prompts = Actor(twin_models(device=device)[0]), ragged_prompts(device)
    cold = actor.generate(*prompts, max_new_tokens=4, temperature=1e-44)
    assert torch.equal(cold.sequences, actor.generate(*prompts, max_new_tokens=4, do_sample=False).sequences)


@pytest.mark.parametrize("do_sample", [True, False])
def test_nan_logits_raise(do_sample, device):
    actor, prompts = Actor(twin_models(device=device)[0]), ragged_prompts(device)
    actor.generate(*prompts, max_new_tokens=1)
    actor.model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        actor.generate(*prompts, max_new_tokens=3, do_sample=do_sample, top_p=0.9)
