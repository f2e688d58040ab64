"""Sampled tokens against the distribution that `forward` scores."""

import pytest
import torch

from openrlhf_actor import Actor

from ..loading.helpers import stir_adapter
from ..tiny import tiny_model, twin_models
from .oracle import assert_follows, assert_log_probs, on_path, ragged_prompts, served_by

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


@pytest.mark.parametrize(
    ("family", "path", "rank"),
    [
        ("llama", "loop", 0),
        ("llama", "engine", 4),
        *((name, "engine", 0) for name in ["mistral", "gemma2", "qwen3_moe"]),
    ],
)
def test_pairs_of_tokens_follow_forward_whatever_the_checkpoint_asks(family, path, rank, device):
    model, _ = twin_models(family, device, vocab_size=12, **({"sliding_window": 3} if family == "mistral" else {}))
    vars(model.generation_config).update(WARPERS)
    actor = on_path(stir_adapter(Actor(model, temperature=1.4, lora_rank=rank, packing_samples=True).train()), path)
    ids, mask = torch.tensor([[[3, 4, 0, 0], [5, 6, 7, 8]], [[1, 1, 0, 0], [1, 1, 1, 1]]], device=device)
    with served_by(path):
        rollout = actor.generate(ids, mask, max_new_tokens=2, n=DRAWS, eos_token_id=[])
    pairs = torch.cartesian_prod(*[torch.arange(12, device=device)] * 2)
    for prompt, real, drawn in zip(ids, mask.bool(), rollout.sequences[:, -2:].split(DRAWS), strict=True):
        assert_follows(drawn[:, 0] * 12 + drawn[:, 1], scored(actor, prompt[real], pairs))


def filtered(logits, temperature, top_k=None, top_p=2, min_p=0, suppress_tokens=()):
    """The distribution (V,) that `generate` documents, in float64."""
    logits = logits.detach().double() / temperature
    logits[list(suppress_tokens)] = -torch.inf
    want, order = logits.softmax(0).sort(0, True)
    want[top_k or len(want) :] = 0
    want[(want.cumsum(0) - want) / want.sum() >= top_p] = 0
    want[want < min_p * want[0]] = 0
    return (want / want.sum())[order.argsort()]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 5},
        {"top_k": 5000},
        {"top_p": 0.6},
        {"min_p": 0.3},
        {"suppress_tokens": range(1, 1100, 2)},
        {"top_k": 20, "top_p": 0.7, "min_p": 0.5, "suppress_tokens": range(500), "temperature": 0.8},
    ],
    ids=str,
)
def test_cut_offs_apply_after_the_temperature_and_only_when_asked(options, device):
    model, stock = twin_models(device=device, vocab_size=1100)  # two whole blocks of the sampler's, and a part
    prompt = torch.tensor([[3, 4, 5]], device=device)
    rollout = Actor(model, temperature=0.5).generate(prompt, max_new_tokens=1, n=DRAWS, **options)
    drawn, want = rollout.sequences[:, -1], filtered(stock(prompt).logits[0, -1], **{"temperature": 0.5, **options})
    assert_follows(drawn, want)
    torch.testing.assert_close(rollout.log_probs[:, 0].double(), want[drawn].log(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("path", ["engine", "loop"])
def test_the_support_is_what_each_token_was_drawn_from(path, device):
    model, stock = twin_models(device=device)
    options = {"top_k": 9, "top_p": 0.8, "suppress_tokens": range(60, 100)}
    actor, (ids, mask) = on_path(Actor(model, temperature=0.6), path), ragged_prompts(device)
    rollout = actor.generate(ids, mask, max_new_tokens=9, eos_token_id=range(20), return_support=True, **options)
    assert rollout.support_ids.shape == (*rollout.action_mask.shape, 9) and not rollout.action_mask.all()
    assert (rollout.support_ids[~rollout.action_mask] == -1).all() and not rollout.log_probs[~rollout.action_mask].any()
    for row, column in rollout.action_mask.nonzero().tolist():
        at = ids.shape[1] + column
        before = rollout.sequences[row, :at][rollout.attention_mask[row, :at].bool()]
        want = filtered(stock(before[None]).logits[0, -1], 0.6, **options)
        assert set(rollout.support_ids[row, column].tolist()) - {-1} == set(want.nonzero()[:, 0].tolist())
        assert rollout.log_probs[row, column].item() == pytest.approx(
            want[rollout.sequences[row, at]].log().item(), abs=1e-4
        )
    again = actor(**rollout._asdict(), support_ids=rollout.support_ids)
    torch.testing.assert_close(again, rollout.log_probs, atol=1e-4, rtol=0)
    assert actor.generate(ids, mask, max_new_tokens=1).support_ids is None


def test_greedy_avoids_suppressed_tokens_and_reports_the_actors_policy(device):
    model, stock = twin_models(device=device)
    prompt = torch.tensor([[3, 4, 5]], device=device)
    first, second = stock(prompt).logits[0, -1].topk(2).indices.tolist()
    options = {"do_sample": False, "temperature": 3.0, "suppress_tokens": [first], "top_k": 2, "return_support": True}
    rollout = Actor(model, temperature=0.5).generate(prompt, max_new_tokens=3, **options)
    assert rollout.sequences[0, 3] == second and (rollout.support_ids == -1).all()
    assert_log_probs(rollout, stock, 0.5)


def test_a_generator_is_the_only_source_of_chance_and_both_paths_draw_alike(device):
    prompts, runs = ragged_prompts(device), []
    for path, seed in ("engine", 1), ("loop", 1), ("engine", 2):
        actor = on_path(Actor(twin_models(device=device)[0]), path)
        state = torch.get_rng_state()
        runs.append(actor.generate(*prompts, max_new_tokens=9, generator=torch.Generator().manual_seed(seed)))
        assert torch.equal(torch.get_rng_state(), state)
        torch.rand(1, device=device)
    assert runs[0].sequences.tolist() == runs[1].sequences.tolist() != runs[2].sequences.tolist()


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
