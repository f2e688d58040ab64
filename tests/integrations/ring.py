"""OpenRLHF's training steps on a ring of two ranks, against the same steps on two data-parallel ranks."""

import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from openrlhf_actor import Actor
from openrlhf_actor.integrations.__main__ import main as launch

from ..weights.folders import tensors_in
from .harness import our_actor
from .trainers import SCRIPTS, write_inputs
from .workers import dealt, fit_policy, ppo_arguments, ppo_options, ppo_worker, rollouts

# Each optimizer step takes the same 8 samples, in two micro-batches on every rank.
COMMON = "--train.batch_size 8 --ds.packing_samples --train.max_epochs 1"
RUNS = {"plain": "--train.micro_batch_size 2", "ring": "--train.micro_batch_size 4 --ds.ring_attn_size 2"}
# Adam with its usual epsilon would take a full step on a gradient that is only rounding.
EPSILON = "1e-4"


@contextmanager
def in_fp32(on_a_ring):
    """Trains in fp32, which the scripts do not offer. Yields a list of each optimizer step's loss and gradient norm."""
    from openrlhf.utils.deepspeed import DeepspeedStrategy as Strategy

    init, backward, step, forward = Strategy.__init__, Strategy.backward, Strategy.optimizer_step, Actor.forward
    curve, losses = [], []

    def build(self, *, args, **options):
        args.ds.param_dtype = "fp32"
        init(self, args=args, **options)

    def note_loss(self, loss, *args):
        losses.append(loss.detach().clone())
        backward(self, loss, *args)

    def note_step(self, optimizer, model, *args, **options):
        step(self, optimizer, model, *args, **options)
        if len(losses) == self.accumulated_gradient:
            curve.append([self.all_reduce(float(sum(losses)) / len(losses)), self.get_grad_norm(model)])
            losses.clear()

    def score(self, *args, ring_attn_group, **options):
        assert (ring_attn_group is not None) == on_a_ring
        return forward(self, *args, ring_attn_group=ring_attn_group, **options)

    with (
        mock.patch.multiple(Strategy, __init__=build, backward=note_loss, optimizer_step=note_step),
        mock.patch.object(Actor, "forward", score),
        ring_flash_attn(None),
    ):
        yield curve


def assert_a_ring_changes_nothing(folder, train, write=write_inputs):
    """`train` takes a run's own arguments. Returns each optimizer step's loss and gradient norm."""
    write(folder)
    curves = {}
    for name, argv in RUNS.items():
        with in_fp32(name == "ring") as curves[name]:
            train([*COMMON.split(), *argv.split(), f"--ckpt.output_dir={folder / name}"])
    assert len(curves["plain"]) >= 2
    torch.testing.assert_close(curves["ring"], curves["plain"], atol=1e-5, rtol=1e-4)
    assert_trained_alike(folder, "ring", "plain", "base")
    return curves["plain"]


def assert_trained_alike(folder, *names):
    ring, plain, start = (tensors_in(folder / name) for name in names)
    torch.testing.assert_close(ring, plain, atol=1e-5, rtol=0)
    assert all((plain[name] - start[name]).abs().max() > 5e-4 for name in start)


def check_script_on_a_ring(script, extra, folder):
    argv = f"openrlhf.cli.train_{script} {SCRIPTS[script]} {extra} --adam.eps {EPSILON} --lr_warmup_ratio 0".split()
    argv += [f"--model.model_name_or_path={folder / 'base'}", f"--data.dataset={folder / 'data.jsonl'}"]
    argv += ["--data.input_template={} ", f"--ckpt.path={folder / 'checkpoints'}"]
    argv += ["--model.gradient_checkpointing_enable"]

    def train(own):
        with mock.patch.object(sys, "argv", ["launcher", "--local_rank=0", *argv, *own]), our_actor(launch):
            pass

    assert_a_ring_changes_nothing(folder, train)


def check_ppo_on_a_ring(folder):
    from openrlhf.trainer.ray.launcher import ReferenceModelActor
    from openrlhf.trainer.ray.ppo_actor import PolicyModelActor

    argv = f"--ds.zero_stage 3 --actor.adam.lr 1e-3 --actor.adam.eps {EPSILON} --rollout.temperature 0.8".split()
    argv += ["--actor.entropy_coef=0.01", "--algo.kl.use_loss", "--algo.kl.estimator=k3", *ppo_options(folder)]
    argv += ["--actor.lr_warmup_ratio=0"]

    def train(own):
        with our_actor():
            args = ppo_arguments([*argv, *own])
            policy, reference = ppo_worker(PolicyModelActor, args, max_steps=100), ppo_worker(ReferenceModelActor, args)
            for seed in range(2):
                fit_policy(policy, reference, dealt(policy, rollouts(seed)))
            policy.save_model()

    assert_a_ring_changes_nothing(folder, train)


@contextmanager
def ring_flash_attn(module):
    """Makes that package import as `module`, or with None not at all."""
    earlier = sys.modules.pop("ring_flash_attn", None)
    sys.modules["ring_flash_attn"] = module
    try:
        yield module
    finally:
        del sys.modules["ring_flash_attn"]
        sys.modules.update({"ring_flash_attn": earlier} if earlier else {})


def check_their_value_models(folder):
    """They raise without `ring_flash_attn`. With a stand-in for it, they get the calls that they get unpatched."""
    from openrlhf.models import get_llm_for_sequence_regression, ring_attn_utils
    from openrlhf.utils import get_strategy

    write_inputs(folder)
    args = ppo_arguments([*ppo_options(folder), "--ds.ring_attn_size=2", "--ds.ring_attn_head_stride=3"])

    def build(kind):
        options = {"attn_implementation": "sdpa", "init_value_head": True, "packing_samples": True}
        get_llm_for_sequence_regression(str(folder / "base"), kind, **options)

    def run(_):
        ring_attn_utils.update_ring_attn_params("bounds")  # as each of their forwards on a ring does first

    with our_actor():
        for use, kind in (build, "critic"), (build, "reward"), (run, None):
            strategy = get_strategy(args)
            with ring_flash_attn(None):
                strategy.setup_distributed()
                assert strategy.ring_attn_rank == dist.get_rank()
                for _ in range(2):
                    with pytest.raises(
                        ImportError, match=r"ring_attn_size 2.*--value-models.*pip install ring_flash_attn"
                    ):
                        use(kind)
            with ring_flash_attn(mock.Mock()) as package:
                use(kind)
                run(None)
            assert package.mock_calls[0] == mock.call.substitute_hf_flash_attn(strategy.ring_attn_group, 3)
            package.substitute_hf_flash_attn.assert_called_once()
            package.update_ring_flash_attn_params.assert_called_with("bounds", strategy.ring_attn_group)
