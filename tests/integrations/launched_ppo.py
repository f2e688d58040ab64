"""PPO's four workers together, as the launcher's `--value-models` sets them up, with and without a ring."""

import torch

from openrlhf_actor import Actor, Critic, RewardModel
from openrlhf_actor.integrations.__main__ import main as launch

from ..weights.folders import tensors_in
from .harness import our_actor
from .ring import COMMON, EPSILON, RUNS, in_fp32
from .value_models import write_reward_model
from .workers import dealt, fit_critic, fit_policy, ppo_arguments, ppo_worker, rollouts


def train(argv):
    from openrlhf.trainer.ray.launcher import ReferenceModelActor, RewardModelActor
    from openrlhf.trainer.ray.ppo_actor import PolicyModelActor
    from openrlhf.trainer.ray.ppo_critic import CriticModelActor

    args = ppo_arguments(["--value-models", "openrlhf.cli.train_ppo_ray", *argv], launch)
    policy, reference = ppo_worker(PolicyModelActor, args, max_steps=100), ppo_worker(ReferenceModelActor, args)
    critic = ppo_worker(CriticModelActor, args, "critic", max_steps=100)
    reward = ppo_worker(RewardModelActor, args, "critic")
    assert isinstance(policy.actor, Actor) and isinstance(reference.model, Actor)
    assert isinstance(critic.critic, Critic) and isinstance(reward.model, RewardModel)
    assert {worker.strategy.ring_attn_size for worker in (policy, critic, reward)} == {args.ds.ring_attn_size}
    for seed in range(2):
        batch = sequences, _, mask = dealt(policy, rollouts(seed))
        returns = reward.forward(sequences, mask)[:, None]
        fit_policy(policy, reference, batch, advantages=returns - critic.forward(*batch))
        fit_critic(critic, batch, returns)
    policy.save_model()
    critic.save_model()


def check_launched_ppo(folder):
    write_reward_model(folder)
    argv = [*COMMON.split(), "--ds.zero_stage=3", "--vllm.num_engines=1", "--vllm.sync_backend=gloo"]
    argv += ["--algo.kl.use_loss", "--algo.kl.estimator=k3", "--critic.save_value_network"]
    for role, start in ("actor", "base"), ("critic", "start"):
        argv += [f"--{role}.model_name_or_path={folder / start}", f"--{role}.lr_warmup_ratio=0"]
        argv += [f"--{role}.adam.lr=1e-3", f"--{role}.adam.eps={EPSILON}"]
    curves = {}
    for name, own in RUNS.items():
        with in_fp32(name == "ring") as curves[name], our_actor(patch=lambda: None):  # the launcher patches
            train([*argv, *own.split(), f"--ckpt.output_dir={folder / name}"])
    assert len(curves["plain"]) == 4
    torch.testing.assert_close(curves["ring"], curves["plain"], atol=1e-5, rtol=1e-4)
    for suffix, first in ("", "base"), ("_critic", "start"):
        ring, plain, start = (tensors_in(folder / name) for name in (f"ring{suffix}", f"plain{suffix}", first))
        torch.testing.assert_close(ring, plain, atol=1e-5, rtol=0)
        assert all((plain[name] - start[name]).abs().max() > 1e-4 for name in start)
