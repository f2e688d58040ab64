"""Values, rewards and their gradients."""

import copy
import pickle

import pytest
import torch
from transformers import AutoModelForCausalLM

from openrlhf_actor import Critic, RewardModel

from ..loading.helpers import saved
from ..oracle import MODES
from .oracle import assert_matches, batch, classifier, expected, saved_classifier, values_of

KINDS = pytest.mark.parametrize("kind", [Critic, RewardModel])


@KINDS
@pytest.mark.parametrize("mode", MODES)
def test_values_and_gradients(kind, mode, trained):
    assert_matches(kind(trained, bf16=False, **MODES[mode]), classifier(trained, dtype=torch.float64))


@pytest.mark.parametrize("family", ["gpt2", "gemma2", "qwen3_moe"])
def test_other_families_with_checkpointing(family, tmp_path):
    critic = Critic(saved_classifier(tmp_path, family), bf16=False, **MODES["shared"])
    critic.gradient_checkpointing_enable()
    assert_matches(critic, classifier(tmp_path))


def test_a_shared_prefix_is_computed_once(trained):
    model, widths = RewardModel(trained, bf16=False, **MODES["shared"]), []
    model.model.model.embed_tokens.register_forward_pre_hook(lambda _, args: widths.append(args[0].numel()))
    model(*batch())
    samples = [ids[real > 0].tolist() for ids, real in zip(*batch(), strict=True)]
    assert widths[-1] == len({tuple(ids[: n + 1]) for ids in samples for n in range(len(ids))})


def test_a_critic_values_the_actions_alone(trained):
    critic, (sequences, mask) = Critic(trained, bf16=False), batch()
    actions = torch.rand(len(mask), 9) < 0.6
    want = expected(Critic, classifier(trained), sequences, mask).float()
    values, output = critic(sequences, actions, mask, True)
    torch.testing.assert_close(values, want[:, -9:] * actions, atol=1e-4, rtol=0)
    assert output == {}
    torch.testing.assert_close(critic(sequences, None, mask, True)["values"], want, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="pass action_mask"):
        critic(sequences)


@pytest.mark.parametrize("mode", MODES)
def test_rewards_of_single_tokens_padding_and_samples_inside_a_row(mode, trained):
    model, stock = RewardModel(trained, bf16=False, **MODES[mode]), classifier(trained)
    ids = torch.tensor([[5, 6, 7, 5, 9, 8]])
    want = torch.cat([stock(token).logits[0] for token in ids.split(1, 1)])
    torch.testing.assert_close(model(ids.T), want, atol=1e-4, rtol=0)
    nothing = model(ids, torch.zeros_like(ids))
    assert nothing.tolist() == [0] and nothing.requires_grad
    want = torch.cat([stock(part).logits[0] for part in ids.split([3, 1, 2], 1)])
    for samples in {"packed_seq_lens": [3, 1, 2]}, {"position_ids": torch.tensor([[0, 1, 2, 0, 0, 1]])}:
        torch.testing.assert_close(model(ids, pad_sequence=True, **samples), want, atol=1e-4, rtol=0)


@pytest.mark.parametrize("how", ["bf16", "lora", "autocast"])
def test_values_are_not_rounded_to_16_bits(how, trained):
    critic, seen = Critic(trained, bf16=how != "autocast", lora_rank=2 * (how == "lora")), []
    critic.model.get_decoder().norm.register_forward_hook(lambda _, args, out: seen.append(out))
    ids = torch.arange(3, 19)[None]
    with torch.autocast("cpu", enabled=how == "autocast"):
        values = values_of(critic, ids, torch.ones_like(ids))
    want = seen[-1][:, :-1].double() @ critic.model.score.weight[0].double()
    torch.testing.assert_close(values.double(), want, atol=1e-6, rtol=0)


def test_a_wrapper_that_rounds_the_values_is_refused(trained):
    model = RewardModel(trained, bf16=False)
    model.model.register_forward_hook(lambda _, args, out: type(out)(logits=out.logits.bfloat16()))
    with pytest.raises(TypeError, match="which rounds them"):
        model(*batch())


@KINDS
def test_normalisation(kind, trained):
    model = kind(trained, bf16=False, normalize_reward=True)
    raw = values_of(model, *batch())
    model.config.mean = 0.5
    model.std[0] = 4
    assert (model.mean.tolist(), model.config.std) == ([0.5], 4)
    normalised = torch.where(raw == 0, 0, (raw - 0.5) / 4)
    torch.testing.assert_close(values_of(model, *batch()), normalised)
    torch.testing.assert_close(values_of(model.train(), *batch()), normalised if kind is Critic else raw)
    model.std = 0
    with pytest.raises(ValueError, match=r"std=0\.0"):
        values_of(model.eval(), *batch())


@pytest.mark.parametrize("mode", ["padded", "shared"])
def test_aux_loss_is_the_language_models(mode, tmp_path):
    model = RewardModel(saved(tmp_path, "mixtral"), bf16=False, init_value_head=True, **MODES[mode])
    sequences, mask = (tensor[[1, 3, 6, 7]] for tensor in batch())
    want = AutoModelForCausalLM.from_pretrained(tmp_path)(sequences, mask, output_router_logits=True).aux_loss
    got = model(sequences, mask, return_output=True)[1].aux_loss
    torch.testing.assert_close(got, want)
    assert got.requires_grad


@pytest.mark.parametrize(
    ("leak", "packing", "message"),
    [
        (lambda hidden: hidden + hidden.flip(1), False, "lets a token see later ones"),
        (lambda hidden: hidden.cumsum(1), True, "mixes tokens outside attention"),
    ],
    ids=["from later tokens", "between samples"],
)
def test_a_leaking_model_is_refused(leak, packing, message, trained):
    critic = Critic(trained, bf16=False, packing_samples=packing)
    critic.model.model.layers[0].mlp.register_forward_hook(lambda _, args, out: leak(out))
    with pytest.raises(ValueError, match=message):
        values_of(critic, *batch())


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_copies_and_pickles(lora_rank, trained):
    critic = Critic(trained, bf16=False, packing_samples=True, lora_rank=lora_rank)
    want = values_of(critic, *batch())
    for twin in copy.deepcopy(critic), pickle.loads(pickle.dumps(critic)), Critic(critic.model, packing_samples=True):
        assert torch.equal(values_of(twin, *batch()), want)
