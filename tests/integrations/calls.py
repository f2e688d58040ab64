"""Each kind of call that OpenRLHF's trainers make, on its Actor and on ours; and what the patch changes."""

import sys
from unittest import mock

import pytest
import torch

from openrlhf_actor import Actor
from openrlhf_actor.integrations import patch_openrlhf

from ..distributed.training import Recipe, shared_checkpoint
from ..loading.helpers import stir_adapter
from ..oracle import gradient_error, gradients, ragged_batch
from .harness import our_actor, their_actor


def batch(left):
    """SFT and DPO pad on the right. PPO does too, and did on both sides in June 2025."""
    sequences, _ = ragged_batch()
    spans = [(3, 18), (0, 13), (1, 11), (0, 18)] if left else [(0, 15), (0, 13), (0, 10), (0, 18)]
    mask = torch.tensor([[int(start <= i < end) for i in range(18)] for start, end in spans])
    sequences[:2, :9] = sequences[3, :9]  # a prompt to share
    return sequences[:4], mask


def ppo_experience(actor):
    sequences, mask = batch(left=True)
    return actor(sequences, mask[:, -9:].bool(), mask, ring_attn_group=None, packed_seq_lens=None)


def ppo_training(actor):
    sequences, mask = batch(left=False)
    actions = mask[:, 1:].bool() & (torch.arange(17) >= 8) & (torch.arange(17) != 11)  # a tool's turn in between
    options = {"ring_attn_group": None, "packed_seq_lens": None, "return_entropy": True}
    log_probs, output = actor(sequences, actions, attention_mask=mask, return_output=True, **options)
    return with_aux_loss(output, log_probs, output.entropy[:, -actions.shape[1] :] * actions)


def sft_or_dpo(actor):
    sequences, mask = batch(left=False)
    options = {"return_output": True, "return_logprobs": True, "ring_attn_group": None}
    log_probs, output = actor(sequences, attention_mask=mask, **options)
    return with_aux_loss(output, log_probs * mask[:, 1:])


def sft_evaluation(actor):
    sequences, mask = batch(left=False)
    return actor(sequences, attention_mask=mask, return_logprobs=True, ring_attn_group=None) * mask[:, 1:]


def logits(actor):
    sequences, mask = batch(left=True)
    output = actor(sequences, attention_mask=mask, return_output=True, allgather_logits=True)
    return output["logits"][mask.bool()] / (actor.temperature if isinstance(actor, Actor) else 1)  # theirs are tempered


def with_aux_loss(output, *values):
    return torch.cat([value.flatten() for value in (*values, *([output.aux_loss] if "aux_loss" in output else []))])


def check_calls(family, options, folder):
    """In fp32, so that rounding hides nothing. Their packing needs a GPU kernel, so ours is held to their padding."""
    from openrlhf.models import Actor as Theirs

    base = str(shared_checkpoint(folder, Recipe(family))[0])
    options = {"attn_implementation": "sdpa", "param_dtype": "bf16", "temperature": 0.7, **options}
    with their_actor():
        theirs = stir_adapter(Theirs(base, **options).float()).train()
    for packing in False, True:
        ours = stir_adapter(Actor(base, packing_samples=packing, **options).float()).train()
        assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]
        for call in ppo_experience, ppo_training, sft_or_dpo, sft_evaluation, logits:
            got, want = call(ours), call(theirs)
            torch.testing.assert_close(got, want, atol=1e-4, rtol=0, msg=lambda text, c=call: f"{c.__name__}: {text}")
            assert gradient_error(gradients(ours, got), gradients(theirs, want)) < 1e-4, call.__name__


def check_patch(folder):
    import openrlhf.models
    from openrlhf.cli import train_dpo, train_sft
    from openrlhf.trainer.ray import launcher, ppo_actor
    from openrlhf.utils.deepspeed import deepspeed

    base = str(shared_checkpoint(folder, Recipe())[0])
    sequences, mask = batch(left=False)

    def values():
        for kind in "critic", "reward":
            torch.manual_seed(0)
            load = openrlhf.models.get_llm_for_sequence_regression
            model = load(base, kind, attn_implementation="sdpa", init_value_head=True)
            assert not isinstance(model, deepspeed.Actor)
            yield model(sequences, attention_mask=mask, **({"action_mask": mask[:, 1:]} if kind == "critic" else {}))

    before, earlier = list(values()), openrlhf.models.Actor(base, attn_implementation="sdpa")
    with our_actor():
        patch_openrlhf()
        with pytest.raises(ValueError, match="already patched"):
            patch_openrlhf(trust_remote_code=True)
        with pytest.warns(UserWarning, match="flash-attn 2 does not import"):
            built = openrlhf.models.Actor(base, attn_implementation="flash_attention_2", packing_samples=True)
        assert isinstance(built, Actor)
        for module in openrlhf.models, openrlhf.models.actor, train_sft, train_dpo, launcher, ppo_actor, deepspeed:
            assert module.Actor is type(built)
            assert all(isinstance(actor, module.Actor) for actor in (built, Actor(base), earlier))
        assert not isinstance(built, type("Subclass", (type(built),), {}))
        ppo_training(built)
        torch.testing.assert_close(list(values()), before, atol=0, rtol=0)

    for trusted in False, True:
        with our_actor(lambda trusted=trusted: patch_openrlhf(trust_remote_code=trusted)):
            with mock.patch.object(Actor, "__init__", return_value=None) as init:
                openrlhf.models.Actor(base)
            assert init.call_args.kwargs == {"trust_remote_code": trusted}
    running = mock.patch.object(sys.modules["ray"], "is_initialized", return_value=True)
    with running, pytest.raises(RuntimeError, match=r"before ray\.init"):
        patch_openrlhf()
    assert openrlhf.models.Actor is type(earlier)
