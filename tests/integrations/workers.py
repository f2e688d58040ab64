"""OpenRLHF's PPO workers without Ray, and made-up rollouts for them."""

import os
import runpy
import sys
from contextlib import suppress
from unittest import mock

import torch
import torch.distributed as dist

from ..rollout.chat import WORDS


def ppo_options(folder):
    models = [f"--{role}.model_name_or_path={folder / 'base'}" for role in ("actor", "critic")]
    return [*models, "--vllm.num_engines=1", "--vllm.sync_backend=gloo"]


def _run_the_script():
    with mock.patch.object(sys.modules["ray"], "is_initialized", return_value=True):
        runpy.run_module("openrlhf.cli.train_ppo_ray", run_name="__main__")


def ppo_arguments(argv, run=_run_the_script):
    """As the PPO script parses and completes them, up to its first use of Ray."""
    stop = mock.patch("openrlhf.utils.get_strategy", side_effect=InterruptedError)
    with stop as get_strategy, mock.patch.object(sys, "argv", ["ppo", *argv]), suppress(InterruptedError):
        run()
    return get_strategy.call_args.args[0]


def ppo_worker(kind, args, role="actor", **options):
    from openrlhf.utils import get_strategy

    with mock.patch.dict(os.environ):
        worker = kind(dist.get_world_size(), dist.get_rank(), "127.0.0.1", 1)  # never dialled: the group exists
    worker.init_model_from_pretrained(get_strategy(args), getattr(args, role).model_name_or_path, **options)
    return worker


def responses(sequences, lengths):
    """The sequences, action mask and attention mask of rows of these `lengths`, with prompts of 8 tokens."""
    mask = (torch.arange(sequences.shape[1]) < lengths).long()
    return sequences, mask[:, 1:].bool() & (torch.arange(sequences.shape[1] - 1) >= 7), mask


def rollouts(seed):
    """8 responses to one prompt."""
    generator = torch.Generator().manual_seed(seed)
    sequences = torch.randint(2, len(WORDS), (8, 24), generator=generator)
    sequences[:, :8] = 3
    return responses(sequences, torch.randint(10, 25, (8, 1), generator=generator))


def dealt(worker, batch):
    """This rank's rows, as OpenRLHF deals them: the ranks of a ring get the same ones."""
    size = worker.strategy.ring_attn_size
    return [tensor[dist.get_rank() // size :: dist.get_world_size() // size] for tensor in batch]


def fit_policy(policy, reference, batch, advantages=None):
    sequences, actions, _ = batch
    scores = {"action_log_probs": policy.forward(*batch), "base_action_log_probs": reference.forward(*batch)}
    # The loss stays near 1. At 6, OpenRLHF's own Actor differs by 0.03 between sdpa and eager attention.
    advantages = torch.where(sequences[:, 1:] < 5, 0.5, -0.5) if advantages is None else advantages
    _append(policy, batch, advantages=advantages * actions, **scores)
    policy.fit(kl_ctl=0.05)  # calls training_step


def fit_critic(critic, batch, returns=None):
    sequences, actions, _ = batch
    returns = torch.where(sequences[:, :-1] < 5, 0.5, -0.5) if returns is None else returns
    _append(critic, batch, values=critic.forward(*batch), returns=returns * actions)
    critic.fit()  # calls training_step


def _append(worker, batch, **fields):
    from openrlhf.trainer.ppo_utils.experience import Experience

    sequences, actions, mask = batch
    worker.append(Experience(sequences=sequences, attention_mask=mask, action_mask=actions, **fields))
