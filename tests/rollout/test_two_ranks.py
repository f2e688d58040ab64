"""Sharded weights, with ranks that finish at different lengths; and the PPO example."""

import json
import runpy
from contextlib import nullcontext
from functools import partial
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounterWithBackend
from transformers import CONFIG_MAPPING, AutoTokenizer

from openrlhf_actor import Actor, Critic
from openrlhf_actor.rollout import whole

from ..distributed.engines import ds_config, wrap
from ..distributed.training import Recipe, shared_checkpoint
from ..loading.helpers import stock
from ..oracle import one_at_a_time
from ..ranks import ON_THE_CPU, run_in_folders, selected
from ..slow import slow_for
from ..tiny import twin_models
from ..value_models import two_ranks as value_models
from .chat import save_chat_model
from .oracle import assert_follows, assert_greedy, assert_log_probs, greedy, ragged_prompts, served_by

pytest.importorskip("deepspeed")

SCRIPT = str(Path(__file__).parents[2] / "examples" / "ppo.py")


def check_generate(engine, recipe, folder, device="cpu", path="engine"):
    base, adapter = shared_checkpoint(folder, recipe)
    actor = Actor(adapter or base, bf16=False, ds_config=ds_config(engine), **recipe.options).train()
    actor.gradient_checkpointing_enable()
    take_step, model, rank = wrap(actor, engine, device), stock(base, adapter).to(device), dist.get_rank()
    ids, mask = ragged_prompts(device)

    first = (ids[:1], mask[:1])
    eos = greedy(model, ids[0, 4:], 1)
    with served_by(path):
        rollout = assert_greedy(actor, model, (ids, mask) if rank else first, eos=eos)
    assert_log_probs(rollout, model)
    assert_greedy(actor, model, limit=1 if rank else 5, n=1 + rank)
    with pytest.raises(ValueError if rank else RuntimeError, match="top_p=2" if rank else "another rank"):
        actor.generate(ids, mask, max_new_tokens=3, top_p=1 + rank)

    log_probs = actor(**rollout._asdict())
    want = one_at_a_time(model, rollout.sequences, rollout.attention_mask)[0, :, -log_probs.shape[1] :]
    torch.testing.assert_close(log_probs.double(), want, atol=1e-4, rtol=0)
    take_step((-50 if adapter else -5) * log_probs[0, 0])
    actor.save_pretrained(folder / "out")
    trained = (stock(base, folder / "out") if adapter else stock(folder / "out")).to(device)
    drawn = actor.generate(*first, max_new_tokens=1 + rank, n=2000).sequences[:, ids.shape[1]]
    after, before = (m(input_ids=ids[:1, 4:]).logits[0, -1].detach().softmax(0) for m in (trained, model))
    assert_follows(drawn, after)
    with pytest.raises(AssertionError):  # so stale weights would show
        assert_follows(drawn, before)
    assert rollout.action_mask.shape[1] == (7 if rank else 1)


def check_step_by_step(engine, recipe, folder):
    """One rank has no room for the gathered weights, so neither gathers them."""
    with mock.patch.object(whole, "gathered_bytes", lambda *_: 0 if dist.get_rank() else 1 << 50):
        check_generate(engine, recipe, folder, path="loop")


def check_gathered_in_bf16(engine, folder):
    """The copies have the type that the engine computes in, and the trainer's weights stay as they are."""
    base, _ = shared_checkpoint(folder, Recipe())
    actor = Actor(base, bf16=False, packing_samples=True)
    wrap(actor, engine, "cpu")
    before = [(p, p.to_local().clone()) for p in actor.parameters()]
    with served_by("engine"):
        rollout = actor.generate(*ragged_prompts(), max_new_tokens=5, n=4)
    assert all(
        p is q and torch.equal(p.to_local(), value) for p, (q, value) in zip(actor.parameters(), before, strict=True)
    )
    with torch.no_grad():
        gap = (actor(**rollout._asdict()) - rollout.log_probs).abs().mean()
    in_fp32 = one_at_a_time(stock(base), rollout.sequences, rollout.attention_mask)[0, :, -5:]
    assert gap < 0.2 * (in_fp32 - rollout.log_probs).abs().mean()


def check_between_the_parts_of_a_step(engine, folder):
    """Sampling in inference mode, before and after each forward and backward, does not change what is learnt."""
    base, _ = shared_checkpoint(folder, Recipe())
    ids, results = torch.arange(3, 15)[None] + dist.get_rank(), []

    @torch.inference_mode()
    def sample(actor, wanted):
        if wanted:
            actor.generate(*ragged_prompts(), max_new_tokens=2)

    for samples in False, True:
        actor = Actor(base, bf16=False, ds_config=ds_config(engine)).train()
        take_step = wrap(actor, engine, "cpu")
        for finish in take_step, getattr(actor.model, "backward", torch.Tensor.backward), take_step:
            sample(actor, samples)
            loss = actor(ids, return_logprobs=True).sum()
            sample(actor, samples)
            finish(loss)
        with torch.no_grad():
            results.append(actor(ids, return_logprobs=True))
    torch.testing.assert_close(*results)


def check_compiled(engine, folder):
    """One graph serves all layers, under FSDP or inside the forward of a module that DDP wraps."""
    model, oracle = twin_models()
    actor, counter = Actor(model), CompileCounterWithBackend("eager")
    wrap(actor, engine, "cpu")
    actor.compile_layers, inside = True, nullcontext()
    if engine == "ddp":
        actor.model.bucket_bytes_cap, inside = 1 << 10, actor.model._inside_ddp_forward()
    torch.compiler.reset()
    with (
        inside,
        mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1 << 10),
        mock.patch("torch._TorchCompileInductorWrapper.__call__", lambda _, *args, **__: counter(*args)),
    ):
        assert_greedy(actor, oracle, limit=3)
    assert counter.frame_count == 1, counter.frame_count


def check_one_rank_alone(engine, folder):
    base, _ = shared_checkpoint(folder, Recipe())
    actor = Actor(base, bf16=False)
    wrap(actor, engine, "cpu")
    if dist.get_rank() == 0:
        assert_greedy(actor, stock(base))
    dist.barrier()


def run_ppo(folder, output, *options):
    """Returns the history."""
    ds_config("zero2")  # sets DeepSpeed up for a quick start
    if dist.get_rank() == 0 and not (folder / "base").exists():
        save_chat_model(folder / "base")
    dist.barrier()
    example = runpy.run_path(SCRIPT)
    task = "--largest 2 --max-new-tokens 3 --responses 32 --lr 3e-3 --entropy 0.02 --kl 0.005"
    args = example["parse"]([f"--model={folder / 'base'}", f"--output={folder / output}", *task.split(), *options])
    dist.barrier()
    example["train"](args)
    dist.barrier()
    return json.loads((folder / output / "history.json").read_text())


def expected_reward(folder):
    """The mean reward of a saved model and its tokenizer, on the sums that `run_ppo` sets."""
    actor, tokenizer = Actor(folder, bf16=False), AutoTokenizer.from_pretrained(folder)
    reward, rewards = runpy.run_path(SCRIPT)["reward"], []
    for a, b in product((1, 2), repeat=2):
        prompt = tokenizer(f"What is {a} + {b}?", return_tensors="pt").input_ids
        rollout = actor.generate(prompt, max_new_tokens=3, n=256, eos_token_id=tokenizer.eos_token_id)
        for tokens, real in zip(rollout.sequences[:, prompt.shape[1] :], rollout.action_mask, strict=True):
            response = tokens[real].tolist()
            text = tokenizer.decode(response, skip_special_tokens=True)
            rewards.append(reward(text, response[-1] == tokenizer.eos_token_id, a + b))
    return sum(rewards) / len(rewards)


def check_ppo_learns(options, folder):
    rewards = [stats["reward"] for stats in run_ppo(folder, "run", "--iterations=25", "--save-every=99", *options)]
    assert sum(rewards[:3]) / 3 < 0.1 and sum(rewards[-5:]) / 5 > 0.35, rewards
    assert (folder / "run" / "reward.png").read_bytes().startswith(b"\x89PNG")
    before, after = (expected_reward(path) for path in (folder / "base", folder / "run" / "model"))
    assert before < 0.1 and after > 0.35, (before, after)  # so the saved model is the trained one


def check_ppo_learns_with_a_critic(folder):
    task = "--largest=1 --prompts=1 --responses=24 --max-new-tokens=2 --iterations=14 --save-every=99 --lr=1e-2"
    rewards = [stats["reward"] for stats in run_ppo(folder, "run", "--critic", *task.split())]
    first, last = sum(rewards[:3]) / 3, sum(rewards[-3:]) / 3
    assert first < 0.15 and last > 0.5, rewards
    critic, tokenizer = Critic(folder / "run" / "critic", bf16=False), AutoTokenizer.from_pretrained(folder / "base")
    value = critic(tokenizer("What is 1 + 1? 2", return_tensors="pt").input_ids, torch.ones(1, 1)).item()
    assert abs(value - last) < 0.25, (value, rewards)  # a new head gives about 0


def check_ppo_resumes_with_a_critic(folder):
    options = "--critic", "--largest=1", "--prompts=1", "--responses=16"
    straight = run_ppo(folder, "run", "--iterations=2", "--save-every=1", *options)
    (folder / "run" / "checkpoints" / "latest").write_text("iteration1")
    dist.barrier()
    assert run_ppo(folder, "run", "--iterations=2", "--resume", *options) == [pytest.approx(s) for s in straight]


def check_ppo_resumes(options, folder):
    straight = run_ppo(folder, "whole", "--iterations=4", *options)
    run_ppo(folder, "halves", "--iterations=2", *options)
    assert run_ppo(folder, "halves", "--iterations=4", "--resume", *options) == [pytest.approx(s) for s in straight]
    assert straight[-1]["kl"] > 1e-4
    with pytest.raises(ValueError, match="pass the same options"):
        run_ppo(folder, "halves", "--resume", *options, "--lr=1")
    with pytest.raises(SystemExit):  # it would overwrite the run
        run_ppo(folder, "halves", *options)


PACKED = {"packing_samples": True}
RECIPES = {
    "tied": Recipe(tied=True, options=PACKED),
    "lora": Recipe(lora=["q_proj", "down_proj"]),
    "experts": Recipe("qwen3_moe", options=PACKED),
}
ENGINES = {"zero3": RECIPES, "fsdp2": RECIPES, "fsdp1": ["tied"], "fsdp1 flat": ["lora"]}
CASES = {
    **{f"{e}, {name}": partial(check_generate, e, RECIPES[name]) for e, names in ENGINES.items() for name in names},
    **{f"{e}, step by step": partial(check_step_by_step, e, RECIPES["tied"]) for e in ("zero3", "fsdp1", "fsdp2")},
    "fsdp2, bf16": partial(check_gathered_in_bf16, "fsdp2 bf16"),
    **{f"{engine}, one rank": partial(check_one_rank_alone, engine) for engine in ("zero2", "ddp")},
    "ppo learns": partial(check_ppo_learns, ["--zero-stage=3"]),
    "ppo resumes, zero2": partial(check_ppo_resumes, ["--zero-stage=2"]),
    "ppo resumes, zero3, lora": partial(check_ppo_resumes, ["--zero-stage=3", "--lora-rank=4"]),
    "ppo learns, critic": check_ppo_learns_with_a_critic,
    "ppo resumes, critic": check_ppo_resumes_with_a_critic,
    **value_models.CASES,
}
SLOW = {f"{e}, within a step": partial(check_between_the_parts_of_a_step, e) for e in ("tight zero3", "fsdp1", "fsdp2")}
SLOW |= {f"{engine}, compiled": partial(check_compiled, engine) for engine in ("ddp", "fsdp1 flat")}
SLOW |= value_models.IN_BF16
HYBRIDS = {
    "zero3": Recipe("qwen3_5_text"),
    "fsdp2": Recipe("qwen3_next", options=PACKED),
    "fsdp1": Recipe("qwen3_5_text", options=PACKED),
    "fsdp1 flat": Recipe("qwen3_5_text", lora=["in_proj_qkv", "out_proj"]),
}
if "qwen4_text" in CONFIG_MAPPING:
    SLOW["zero3, indexed attention"] = partial(check_generate, "zero3", Recipe("qwen4_text", options=PACKED))
SLOW |= {f"{engine}, hybrid": partial(check_generate, engine, recipe) for engine, recipe in HYBRIDS.items()}
COSTLY = "ppo learns", "ppo resumes, zero2", "ppo resumes, zero3, lora", "fsdp2, experts"


@pytest.fixture(scope="module")
def reports(request, tmp_path_factory):
    return run_in_folders(selected(CASES | SLOW, request), 2, tmp_path_factory, **ON_THE_CPU)


@pytest.mark.xdist_group("rollout")
@pytest.mark.parametrize("case", slow_for(CASES | SLOW, *SLOW, *COSTLY))
def test_on_two_ranks(case, reports):
    assert reports[case] is None, reports[case]
