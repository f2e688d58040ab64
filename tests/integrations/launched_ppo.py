"""PPO's four workers together, as the launcher's `--value-models` sets them up, with and without a ring."""

from openrlhf_actor import Actor, Critic, RewardModel
from openrlhf_actor.integrations.__main__ import main as launch

from .harness import our_actor
from .ring import EPSILON, assert_a_ring_changes_nothing, assert_trained_alike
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
    argv = ["--ds.zero_stage=3", "--vllm.num_engines=1", "--vllm.sync_backend=gloo"]
    argv += ["--algo.kl.use_loss", "--algo.kl.estimator=k3", "--critic.save_value_network"]
    for role, start in ("actor", "base"), ("critic", "start"):
        argv += [f"--{role}.model_name_or_path={folder / start}", f"--{role}.lr_warmup_ratio=0"]
        argv += [f"--{role}.adam.lr=1e-3", f"--{role}.adam.eps={EPSILON}"]

    def launched(own):
        with our_actor(patch=lambda: None):  # the launcher patches
            train([*argv, *own])

    assert len(assert_a_ring_changes_nothing(folder, launched, write_reward_model)) == 4
    assert_trained_alike(folder, "ring_critic", "plain_critic", "start")
