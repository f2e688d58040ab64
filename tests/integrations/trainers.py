"""OpenRLHF's SFT and DPO scripts and its PPO workers under ZeRO-3, once with its Actor and once with ours."""

import json
import random
import runpy
import sys
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist

from openrlhf_actor import Actor
from openrlhf_actor.integrations.__main__ import main as launch

from ..loading.helpers import stock
from ..oracle import one_at_a_time
from ..rollout.chat import WORDS, save_chat_model
from .harness import our_actor, their_actor
from .workers import fit_policy, ppo_arguments, ppo_options, ppo_worker, responses

COMMON = "--ds.zero_stage 3 --train.micro_batch_size 2 --train.batch_size 4"
THEIRS, OURS = ["--ds.attn_implementation=sdpa"], ["--ds.packing_samples"]  # ours keeps their default attention
SCRIPTS = {
    "sft": "--data.input_key prompt --data.output_key chosen --adam.lr 3e-3",
    "dpo": "--data.prompt_key prompt --model.beta 0.5 --model.nll_loss_coef 0.1 --adam.lr 1e-3",
}


def write_inputs(folder, **overrides):
    """A model, and answers that follow a rule which it can learn."""
    if dist.get_rank() == 0:
        sizes = {"hidden_size": 64, "head_dim": 16, "initializer_range": 0.1, "vocab_size": 64}
        save_chat_model(folder / "base", "llama", **sizes, **overrides)
        rng = random.Random(0)

        def text(words):
            return " ".join(rng.choices(words, k=rng.randint(3, 12)))

        rows = [{"prompt": text(WORDS[2:]), "chosen": text("12"), "rejected": text("34")} for _ in range(16)]
        (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))
    dist.barrier()


@contextmanager
def recording(ours):
    """Yields a list that gets the loss and the gradient norm of each call to the strategy's `optimizer_step`."""
    from openrlhf.utils.deepspeed import DeepspeedStrategy

    curve, backward, step = [], DeepspeedStrategy.backward, DeepspeedStrategy.optimizer_step

    def note_loss(self, loss, model, *args):
        assert isinstance(model, Actor) == ours
        assert all(hasattr(p, "ds_id") for p in model.parameters())
        curve.append([loss.item()])
        backward(self, loss, model, *args)

    def note_norm(self, optimizer, model, *args, **options):
        step(self, optimizer, model, *args, **options)
        curve[-1].append(self.get_grad_norm(model))

    with mock.patch.multiple(DeepspeedStrategy, backward=note_loss, optimizer_step=note_norm):
        yield curve


def assert_same_training(folder, got, want, adapter=False):
    """Tolerances are a few units of bf16's 2**-8, against changes that are tens of times larger."""
    (got_loss, got_norm), (loss, norm) = (torch.tensor(curve).T for curve in (got, want))
    print(f"losses: ours {got_loss.tolist()}, theirs {loss.tolist()}")
    assert len(loss) >= 8 and loss[-2:].mean() < loss[:2].mean() - 0.15, loss
    torch.testing.assert_close(got_loss, loss, atol=0.02, rtol=0)
    torch.testing.assert_close(got_norm, norm, atol=0, rtol=0.05)

    base = folder / "base"
    sequences = torch.randint(2, len(WORDS), (8, 12), generator=torch.Generator().manual_seed(0))
    models = [stock(base, folder / name) if adapter else stock(folder / name) for name in ("ours", "theirs")]
    ours, theirs, start = (one_at_a_time(m, sequences, torch.ones_like(sequences))[0] for m in (*models, stock(base)))
    print(f"saved models differ by {(ours - theirs).norm():.3g}, after moving {(theirs - start).norm():.3g}")
    assert (ours - theirs).norm() < 0.05 * (theirs - start).norm()
    reloaded = Actor(folder / "ours", param_dtype="fp32")(sequences, return_logprobs=True)
    torch.testing.assert_close(reloaded.double(), ours, atol=1e-4, rtol=0)

    before, after = (json.loads((path / "config.json").read_text()) for path in (base, folder / "ours"))
    changed = {key for key in before | after if before.get(key) != after.get(key)}
    assert changed <= {"dtype", "pad_token_id"}, changed  # OpenRLHF's tokenizer loader sets the second


def check_script(script, extra, folder, **overrides):
    write_inputs(folder, **overrides)
    module = f"openrlhf.cli.train_{script}"
    argv = f"{COMMON} {SCRIPTS[script]} {extra} --train.max_epochs 2 --model.gradient_checkpointing_enable".split()
    argv += [f"--model.model_name_or_path={folder / 'base'}", f"--data.dataset={folder / 'data.jsonl'}"]
    argv += ["--data.input_template={} ", f"--ckpt.path={folder / 'checkpoints'}"]

    theirs = [module, *argv, *THEIRS, f"--ckpt.output_dir={folder / 'theirs'}"]
    with their_actor(), recording(ours=False) as want, mock.patch.object(sys, "argv", theirs):
        runpy.run_module(module, run_name="__main__")
    ours = ["launcher", "--local_rank=0", module, *argv, *OURS, f"--ckpt.output_dir={folder / 'ours'}"]
    with recording(ours=True) as got, mock.patch.object(sys, "argv", ours), our_actor(launch):
        assert_same_training(folder, got, want, adapter="lora" in extra)


def run_ppo(argv):
    """Two rounds of what the PPO trainer asks of its policy and reference workers, on made-up rollouts."""
    from openrlhf.trainer.ray.launcher import ReferenceModelActor
    from openrlhf.trainer.ray.ppo_actor import PolicyModelActor

    args = ppo_arguments(argv)
    policy, reference = ppo_worker(PolicyModelActor, args, max_steps=100), ppo_worker(ReferenceModelActor, args)
    generator = torch.Generator().manual_seed(dist.get_rank())
    for _ in range(2):
        sequences = torch.randint(2, len(WORDS), (4, 24), generator=generator)
        sequences[:, :8] = sequences[0, :8]
        fit_policy(policy, reference, responses(sequences, torch.tensor([[24], [19], [14], [22]])))
    policy.save_model()


def check_ppo(extra, folder):
    write_inputs(folder)
    argv = f"{COMMON} {extra} --actor.adam.lr 1e-3 --train.max_epochs 3 --rollout.temperature 0.8".split()
    argv += ["--actor.entropy_coef=0.01", "--algo.kl.use_loss", "--algo.kl.estimator=k3", "--actor.eps_clip=10"]
    argv += ["--actor.gradient_checkpointing_enable", *ppo_options(folder)]
    with their_actor(), recording(ours=False) as want:
        run_ppo([*argv, *THEIRS, f"--ckpt.output_dir={folder / 'theirs'}"])
    with our_actor(), recording(ours=True) as got:
        run_ppo([*argv, *OURS, f"--ckpt.output_dir={folder / 'ours'}"])
    assert_same_training(folder, got, want)
