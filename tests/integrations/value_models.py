"""`value_models=True`: OpenRLHF's critic and reward workers and its `train_rm`, with its models and with ours."""

import runpy
import sys
from contextlib import contextmanager
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from openrlhf_actor import Critic, RewardModel
from openrlhf_actor.integrations import patch_openrlhf
from openrlhf_actor.integrations.__main__ import main as launch

from ..weights.folders import tensors_in
from .harness import our_actor
from .ring import EPSILON, RUNS, in_fp32
from .trainers import OURS, THEIRS, write_inputs
from .workers import dealt, fit_critic, ppo_arguments, ppo_worker, rollouts

MEAN, STD = 0.3, 1.7  # bf16 holds neither
LAYOUTS = {
    "theirs": [*RUNS["plain"].split(), *THEIRS],
    "plain": [*RUNS["plain"].split(), *OURS],
    "ring": [*RUNS["ring"].split(), *OURS],
}


def our_value_models(**options):
    return our_actor(partial(patch_openrlhf, value_models=True, **options))


def their_value_models():
    """In fp32, for which their loader has no name."""
    return mock.patch("openrlhf.utils.utils.convert_to_torch_dtype", return_value=torch.float32)


def write_reward_model(folder):
    write_inputs(folder)
    model = RewardModel(folder / "base", init_value_head=True, param_dtype="fp32")
    model.mean, model.std = MEAN, STD
    model.save_pretrained(folder / "start")
    if dist.get_rank() == 0:
        for file in (folder / "base").glob("tokenizer*"):
            (folder / "start" / file.name).write_bytes(file.read_bytes())
    dist.barrier()


def worker_arguments(folder, *argv):
    common = f"--train.batch_size 8 --train.max_epochs 1 --critic.adam.lr 1e-3 --critic.adam.eps {EPSILON}".split()
    common += ["--critic.lr_warmup_ratio=0", "--critic.save_value_network", "--reward.normalize_enable"]
    common += ["--actor.gradient_checkpointing_enable", "--vllm.num_engines=1", f"--ckpt.path={folder / 'checkpoints'}"]
    common += [f"--actor.model_name_or_path={folder / 'start'}", f"--critic.model_name_or_path={folder / 'start'}/"]
    return ppo_arguments([*common, *argv])  # the two paths differ, so the critic keeps the stored head


def fit(critic, seed):
    """One optimizer step on 8 samples."""
    fit_critic(critic, dealt(critic, rollouts(seed)))


def with_statistics(model):
    """OpenRLHF's two buffers load as uninitialised memory on transformers 5.27."""
    model.mean.fill_(model.config.mean)
    model.std.fill_(model.config.std)
    return model


def rewards_on_both_sides(path):
    from openrlhf.models import get_llm_for_sequence_regression

    options = {"normalize_reward": True, "attn_implementation": "sdpa", "param_dtype": "fp32"}
    with their_value_models():
        theirs = with_statistics(get_llm_for_sequence_regression(str(path), "reward", **options))
    assert not isinstance(theirs, RewardModel)
    sequences, _, mask = rollouts(9)
    ours = RewardModel(path, **options).eval()
    torch.testing.assert_close(ours(sequences, mask), theirs.eval()(sequences, mask), atol=1e-4, rtol=0)
    return ours


def assert_same_runs(folder, curves, suffix=""):
    start = tensors_in(folder / "start")
    for got, want in ("plain", "theirs"), ("ring", "plain"):
        assert len(curves[want]) == 2
        torch.testing.assert_close(curves[got], curves[want], atol=1e-5, rtol=1e-4)
        got, want = (tensors_in(folder / f"{name}{suffix}") for name in (got, want))
        torch.testing.assert_close(got, want, atol=1e-5, rtol=0)
        assert all((got[name] - start[name]).abs().max() > 1e-4 for name in start)


def check_workers(folder):
    from openrlhf.trainer.ray.launcher import RewardModelActor
    from openrlhf.trainer.ray.ppo_critic import CriticModelActor

    write_reward_model(folder)
    curves, rewards = {}, {}
    for name, layout in LAYOUTS.items():
        ours = name != "theirs"
        with in_fp32(name == "ring") as curves[name], our_value_models() if ours else their_value_models():
            args = worker_arguments(folder, "--ds.zero_stage=3", *layout, f"--ckpt.output_dir={folder / name}")
            critic, reward = ppo_worker(CriticModelActor, args, max_steps=100), ppo_worker(RewardModelActor, args)
            assert (critic.strategy.ring_attn_group is not None) == (name == "ring")
            for model, kind in (critic.critic, Critic), (reward.model, RewardModel):
                assert isinstance(model, kind) == ours
                assert all(hasattr(p, "ds_id") for p in model.parameters())
                if not ours:
                    with_statistics(model.module)
            sequences, _, mask = rollouts(9)
            rewards[name] = reward.forward(sequences, mask)
            fit(critic, 0)
            fit(critic, 1)
            critic.save_model()
    torch.testing.assert_close(rewards["plain"], rewards["theirs"], atol=1e-5, rtol=0)
    torch.testing.assert_close(rewards["ring"], rewards["plain"], atol=1e-5, rtol=0)
    assert_same_runs(folder, curves, "_critic")
    for name in "theirs", "ring":
        config = rewards_on_both_sides(folder / f"{name}_critic").config
        assert (config.mean, config.std) == (MEAN, STD)


def check_resuming(folder):
    """In bf16. A resumed critic takes the same next step, and the adapter that it saves loads back."""
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Optimizer
    from openrlhf.trainer.ray.ppo_critic import CriticModelActor

    write_reward_model(folder)
    argv = [*LAYOUTS["plain"], "--ds.zero_stage=3", "--ds.lora.rank=4", "--ckpt.load_enable"]
    argv += ["--ds.lora.target_modules=v_proj"]
    batch = rollouts(9)
    with our_value_models():
        args = worker_arguments(folder, *argv, f"--ckpt.output_dir={folder / 'lora'}")
        first = ppo_worker(CriticModelActor, args, max_steps=100)
        fit(first, 0)
        first.save_checkpoint("step1")
        before, resumed = first.forward(*batch), ppo_worker(CriticModelActor, args, max_steps=100)
        torch.testing.assert_close(resumed.forward(*batch), before, atol=0, rtol=0)
        for critic in first, resumed:
            torch.manual_seed(0)  # the trainer shuffles the samples, and their order decides how a gradient is rounded
            fit(critic, 1)
        after = resumed.forward(*batch)
        torch.testing.assert_close(after, first.forward(*batch), atol=0, rtol=0)
        assert (after - before).abs().max() > 0.01

        # The states are on the CPU already, so this checks only that the calls reach the optimizer.
        with mock.patch.multiple(Optimizer, offload_states=mock.DEFAULT, reload_states=mock.DEFAULT) as moves:
            resumed.offload_states()
            resumed.reload_states()
        assert [move.call_count for move in moves.values()] == [1, 1]

        resumed.critic.mean[0] = 0.5
        resumed.save_model()
        want = resumed.forward(*batch)
    loaded = Critic(folder / "lora_critic", normalize_reward=True, packing_samples=True)
    assert (loaded.config.mean, loaded.config.std) == (0.5, STD)
    torch.testing.assert_close(loaded.eval()(*batch), want, atol=1e-5, rtol=0)


def check_offloaded_rewards(folder):
    """In bf16. The rewards are the same when the weights rest on the host, also once ZeRO-3 prefetches them."""
    from openrlhf.trainer.ray.launcher import RewardModelActor

    write_reward_model(folder)
    rewards = []
    for extra in [], ["--reward.offload"]:
        with our_value_models():
            worker = ppo_worker(RewardModelActor, worker_arguments(folder, *OURS, "--ds.zero_stage=3", *extra))
            rewards.append([worker.forward(sequences, mask) for sequences, _, mask in map(rollouts, range(3))])
    assert {p.ds_tensor.device.type for p in worker.model.parameters()} == {"cpu"}
    torch.testing.assert_close(*rewards, atol=0, rtol=0)


@contextmanager
def same_new_head():
    """The two sides draw a new head at different points of the random stream."""
    from openrlhf.utils.deepspeed import DeepspeedStrategy

    prepare = DeepspeedStrategy.prepare

    def with_head(self, pair):
        [head] = [p for name, p in pair[0].named_parameters() if name.endswith("score.weight")]
        head.data.normal_(std=0.02, generator=torch.Generator().manual_seed(0))
        return prepare(self, pair)

    with mock.patch.object(DeepspeedStrategy, "prepare", with_head):
        yield


def check_train_rm(folder):
    write_reward_model(folder)
    module, data = "openrlhf.cli.train_rm", folder / "data.jsonl"
    argv = f"--ds.zero_stage 2 --train.batch_size 8 --train.max_epochs 1 --adam.lr 1e-3 --adam.eps {EPSILON}".split()
    argv += ["--lr_warmup_ratio=0", "--data.prompt_key=prompt", "--data.input_template={} ", "--ckpt.save_steps=2"]
    argv += [f"--model.model_name_or_path={folder / 'base'}", f"--data.dataset={data}", f"--eval.dataset={data}"]
    curves = {}
    for name, layout in LAYOUTS.items():
        own = [*argv, *layout, f"--ckpt.output_dir={folder / name}", f"--ckpt.path={folder / name}_checkpoints"]
        start = [module] if name == "theirs" else ["launcher", "--local_rank=0", "--value-models", module]
        with in_fp32(name == "ring") as curves[name], same_new_head(), mock.patch.object(sys, "argv", [*start, *own]):
            if name == "theirs":
                with their_value_models():
                    runpy.run_module(module, run_name="__main__")
            else:
                with our_actor(launch):
                    pass
        assert (folder / f"{name}_checkpoints" / "global_step2").is_dir()
    assert_same_runs(folder, curves)
    theirs, plain, ring = (rewards_on_both_sides(folder / name).config for name in LAYOUTS)
    assert theirs.std != 1
    torch.testing.assert_close(
        [plain.mean, plain.std, ring.mean], [theirs.mean, theirs.std, theirs.mean], atol=1e-5, rtol=0
    )
    # OpenRLHF gathers the 32 rewards from both ranks of a ring, which changes Bessel's correction.
    assert ring.std == pytest.approx(theirs.std * (62 / 63) ** 0.5, abs=1e-5)


def check_option(folder):
    import openrlhf.models
    from openrlhf.cli import train_rm
    from openrlhf.trainer.ray import launcher, ppo_critic
    from openrlhf.utils import get_strategy

    write_reward_model(folder)
    start = str(folder / "start")
    with our_actor(), pytest.raises(ValueError, match=r"value_models=True.*already patched with False"):
        patch_openrlhf(value_models=True)
    with pytest.raises(TypeError, match="value_models"):
        patch_openrlhf(value_models="yes")
    with our_value_models():
        patch_openrlhf(value_models=True)
        with pytest.raises(ValueError, match=r"value_models=False.*already patched with True"):
            patch_openrlhf()
        build = openrlhf.models.get_llm_for_sequence_regression
        for module in openrlhf.models.model, train_rm, launcher, ppo_critic:
            assert module.get_llm_for_sequence_regression is build
        with pytest.raises(ValueError, match="model_type='actor'"):
            build(start, "actor")
        with pytest.warns(UserWarning, match="flash-attn 2 does not import.*RewardModel"):
            model = build(start, "reward", attn_implementation="flash_attention_2", value_head_prefix="other")
        assert model.device == torch.device("cpu")

        strategy = get_strategy(worker_arguments(folder, "--ds.zero_stage=2"))
        model.config.value_head_prefix = "other"  # as train_rm does
        with pytest.warns(UserWarning, match="'score', is saved"):
            strategy.save_model(model, mock.Mock(), str(folder / "renamed"))
        assert RewardModel(folder / "renamed").value_head_prefix == "score"

        strategy.ds_tensor_parallel_size = 2
        for config in strategy.get_ds_train_config(), strategy.get_ds_eval_config():
            with pytest.raises(ValueError, match="tensor_parallel_size 2"):
                build(start, "critic", ds_config=config)
    for trusted in False, True:
        with (
            our_value_models(trust_remote_code=trusted),
            mock.patch.object(Critic, "__init__", return_value=None) as init,
        ):
            openrlhf.models.get_llm_for_sequence_regression(start, "critic")
        assert init.call_args.kwargs == {"trust_remote_code": trusted}
