"""PPO on DeepSpeed: teaches a chat model to answer a sum correctly, and then stop. Runs on GPUs or on the CPU.

    python examples/ppo.py --output run
    torchrun --nproc-per-node 2 examples/ppo.py --output run --zero-stage 3 --lora-rank 16

A response's advantage is its reward against the other responses to the same prompt. With --critic, each token has its
own: the generalized advantage estimate (GAE) from a value model that is trained beside the policy.
"""

import argparse
import json
import os
import random
import re
from pathlib import Path
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import pad
from tqdm import tqdm
from transformers import AutoTokenizer

from openrlhf_actor import Actor, Critic

Stats = dict[str, float]


class Experience(NamedTuple):
    sequences: Tensor  # (B, S)
    attention_mask: Tensor  # (B, S)
    action_mask: Tensor  # (B, A)
    old: Tensor  # (B, A) log-probabilities under the policy that sampled
    reference: Tensor  # (B, A) and under the model before training
    advantages: Tensor  # (B, A)
    returns: Tensor  # (B, A): what a critic learns to predict. Without one, the rewards (B, 1).


def make_problem(rng: random.Random, largest: int) -> tuple[list[dict[str, str]], int]:
    """A conversation and its answer. For another task, replace this function and the next."""
    a, b = rng.randint(1, largest), rng.randint(1, largest)
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {a} + {b}?"}], a + b


def reward(response: str, stopped: bool, answer: int) -> float:
    """1 for a finished response whose last number is the answer."""
    return float(stopped and re.findall(r"\d+", response)[-1:] == [str(answer)])


def gae(values: Tensor, rewards: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Advantages (B, A) from `values` (B, A), which are 0 after a response, and the `rewards` (B, 1) for its end."""
    last = mask & ~pad(mask[:, 1:], (0, 1))
    advantages = rewards * last + gamma * pad(values[:, 1:], (0, 1)) - values
    for column in reversed(range(mask.shape[1] - 1)):
        advantages[:, column] += gamma * lam * advantages[:, column + 1]
    return advantages


def whitened(values: Tensor, mask: Tensor) -> Tensor:
    """With mean 0 and variance 1 over the actions of all ranks."""
    sums = torch.stack([mask.sum(), values[mask].sum(), values[mask].square().sum()]).double()
    dist.all_reduce(sums)
    mean, square = (sums[1:] / sums[0]).tolist()
    return (values - mean) / (max(square - mean**2, 0) ** 0.5 + 1e-6) * mask


@torch.no_grad()
def collect(
    actor: Actor,
    reference: Actor | None,
    critic: Critic | None,
    tokenizer: Any,
    args: argparse.Namespace,
    rng: random.Random,
) -> tuple[Experience, Stats]:
    chats, answers = zip(*(make_problem(rng, args.largest) for _ in range(args.prompts)), strict=True)
    prompts = tokenizer.apply_chat_template(
        list(chats), add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    ).to(actor.model.device)
    rollout = actor.generate(
        prompts["input_ids"],
        prompts["attention_mask"],
        max_new_tokens=args.max_new_tokens,
        n=args.responses,
        eos_token_id=tokenizer.eos_token_id,
    )
    old = actor(**rollout._asdict())
    # Sampling runs other kernels than scoring. A truncated importance weight makes up for their rounding.
    weights = (old - rollout.log_probs).exp().clamp(max=2)
    if reference is None:
        with actor.reference():
            before = actor(**rollout._asdict())
    else:
        before = reference(**rollout._asdict())

    scores = []
    for row, (tokens, real) in enumerate(zip(rollout.sequences, rollout.action_mask, strict=True)):
        response = tokens[-len(real) :][real].tolist()
        text = tokenizer.decode(response, skip_special_tokens=True)
        scores.append(reward(text, response[-1] == tokenizer.eos_token_id, answers[row // args.responses]))
    rewards = torch.tensor(scores, device=old.device).view(args.prompts, args.responses)
    stats = {"reward": float(rewards.mean()), "length": float(rollout.action_mask.sum(1).float().mean())}
    if critic is None:
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
        return Experience(*rollout, old, before, weights * advantages.view(-1, 1), rewards.view(-1, 1)), stats
    values = critic(**rollout._asdict())
    advantages = gae(values, rewards.view(-1, 1), rollout.action_mask, args.gamma, args.lam)
    weighted = weights * whitened(advantages, rollout.action_mask)
    return Experience(*rollout, old, before, weighted, values + advantages), stats


def token_means(mask: Tensor, *tensors: Tensor) -> list[Tensor]:
    """This rank's terms of each tensor's mean over the actions."""
    tokens = mask.sum().float()
    dist.all_reduce(tokens)  # so that every token counts the same, whichever rank holds it
    return [(values * mask).sum() * dist.get_world_size() / tokens for values in tensors]


def ppo_loss(actor: Actor, batch: Experience, args: argparse.Namespace) -> tuple[Tensor, Stats]:
    mask = batch.action_mask
    log_probs, output = actor(batch.sequences, mask, batch.attention_mask, return_output=True, return_entropy=True)
    ratio = (log_probs - batch.old).exp()
    gain = torch.minimum(ratio * batch.advantages, ratio.clamp(1 - args.clip, 1 + args.clip) * batch.advantages)
    drift = (batch.reference - log_probs).clamp(max=10)
    kl = drift.exp() - 1 - drift  # an estimate of KL(policy || reference) that is never negative
    entropy = output.entropy[:, -mask.shape[1] :]
    gain, kl, entropy = token_means(mask, gain, kl, entropy)
    return -gain + args.kl * kl - args.entropy * entropy, {"kl": kl.item(), "entropy": entropy.item()}


def value_loss(critic: Critic, batch: Experience) -> Tensor:
    values = critic(batch.sequences, batch.action_mask, batch.attention_mask)
    return token_means(batch.action_mask, (values - batch.returns).square() / 2)[0]


def optimise(actor: Actor, critic: Critic | None, experience: Experience, args: argparse.Namespace) -> Stats:
    """A prompt's responses stay in one minibatch, where the Actor computes the prompt once."""
    steps = []
    for _ in range(args.epochs):
        for part in zip(*(tensor.tensor_split(args.minibatches) for tensor in experience), strict=True):
            loss, stats = ppo_loss(actor, Experience(*part), args)
            actor.model.backward(loss)
            actor.model.step()
            if critic is not None:
                loss = value_loss(critic, Experience(*part))
                critic.model.backward(loss)
                critic.model.step()
                stats["value_loss"] = loss.item()
            steps.append(stats)
    return {name: sum(stats[name] for stats in steps) / len(steps) for name in steps[0]}


def load(kind: type, args: argparse.Namespace, lr: float | None, **options: Any) -> Any:
    """An Actor or a Critic on DeepSpeed. Without `lr` it is not trained."""
    on_gpu, trained = torch.cuda.is_available(), lr is not None
    config = {
        "train_micro_batch_size_per_gpu": 1,  # DeepSpeed wants one, and without accumulation does not use it
        "gradient_clipping": 1.0,
        "bf16": {"enabled": on_gpu},
        "zero_optimization": {"stage": args.zero_stage if trained or args.zero_stage == 3 else 0},
    }
    config["zero_optimization"] |= {"reduce_bucket_size": 10**7, "allgather_bucket_size": 10**7}
    loaded = kind(
        args.model,
        param_dtype="bf16" if on_gpu else "fp32",
        lora_rank=args.lora_rank,
        lora_alpha=2 * args.lora_rank,
        target_modules="all-linear",
        ds_config=config,
        packing_samples=True,
        **options,
    )
    weights = [p for p in loaded.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=lr, weight_decay=0.0, fused=True) if trained else None
    loaded.model, *_ = deepspeed.initialize(model=loaded.model, optimizer=optimizer, config=config)
    return loaded.eval()  # dropout would make the ratio differ from 1 before any step


def averaged(stats: Stats, device: torch.device) -> Stats:
    values = torch.tensor(list(stats.values()), device=device)
    dist.all_reduce(values)
    return dict(zip(stats, (values / dist.get_world_size()).tolist(), strict=True))


def save_curve(history: list[Stats], folder: Path) -> None:
    (folder / "history.json").write_text(json.dumps(history, indent=1), encoding="utf-8")
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "Iteration", "ylabel": "Mean reward"})
    axes.plot(range(1, len(history) + 1), [stats["reward"] for stats in history], marker=".")
    axes.grid(alpha=0.3)
    figure.savefig(folder / "reward.png", dpi=120)


def train(args: argparse.Namespace) -> None:
    rank, checkpoints = dist.get_rank(), args.output / "checkpoints"
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    if tokenizer.chat_template is None:
        raise ValueError(f"--model {args.model} has no chat template; pass an instruction-tuned model.")
    torch.manual_seed(args.seed)
    actor = load(Actor, args, args.lr, temperature=args.temperature)
    reference = None if args.lora_rank else load(Actor, args, None, temperature=args.temperature)
    critic = load(Critic, args, args.critic_lr, init_value_head=True) if args.critic else None

    history: list[Stats] = []
    setup = {"model": args.model, "zero_stage": args.zero_stage, "lora_rank": args.lora_rank, "lr": args.lr}
    setup |= {"critic_lr": args.critic_lr} if args.critic else {}
    if args.resume:
        if (saved := json.loads((args.output / "setup.json").read_text(encoding="utf-8"))) != setup:
            raise ValueError(f"--resume found a run with {saved}, not {setup}; pass the same options again.")
        history = actor.model.load_checkpoint(str(checkpoints))[1]["history"]
        if critic is not None:
            critic.model.load_checkpoint(str(checkpoints / "critic"), f"iteration{len(history)}")
    elif rank == 0:
        args.output.mkdir(parents=True, exist_ok=True)
        (args.output / "setup.json").write_text(json.dumps(setup), encoding="utf-8")

    left = range(len(history), args.iterations)
    progress = tqdm(left, initial=len(history), total=args.iterations, disable=rank > 0)
    for iteration in progress:
        rng = random.Random(f"{args.seed} {iteration} {rank}")  # so that a resumed run goes on as it would have
        torch.manual_seed(rng.getrandbits(63))
        experience, stats = collect(actor, reference, critic, tokenizer, args, rng)
        history.append(averaged(stats | optimise(actor, critic, experience, args), actor.model.device))
        progress.set_postfix(history[-1])
        if rank == 0:
            save_curve(history, args.output)
        if len(history) % args.save_every == 0 or len(history) == args.iterations:
            if critic is not None:  # first, so that the policy's latest checkpoint always has its critic
                critic.model.save_checkpoint(str(checkpoints / "critic"), f"iteration{len(history)}")
            actor.model.save_checkpoint(str(checkpoints), f"iteration{len(history)}", {"history": history})

    actor.save_pretrained(args.output / "model")
    if critic is not None:
        critic.save_pretrained(args.output / "critic")
    if rank == 0:
        tokenizer.save_pretrained(args.output / "model")


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is out of range; pass at least 1")
    return int(text)


def fraction(text: str) -> float:
    if not 0 <= float(text) <= 1:
        raise argparse.ArgumentTypeError(f"{text} is out of range; pass a number from 0 to 1")
    return float(text)


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--output", type=Path, required=True, help="folder for the curve, the checkpoints and the trained model")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--resume", action="store_true", help="go on from the last checkpoint in --output")
    add("--zero-stage", type=int, choices=range(4), default=2)
    add("--lora-rank", type=int, default=0, help="0 trains every weight")
    add("--lr", type=float, help="1e-5, or 2e-4 with LoRA")
    add("--critic", action="store_true", help="train a value model, and take advantages from it by GAE")
    add("--critic-lr", type=float, help="by default --lr")
    add("--gamma", type=fraction, default=1.0, help="GAE's discount")
    add("--lam", type=fraction, default=0.95, help="GAE's lambda")
    add("--iterations", type=count, default=20)
    add("--prompts", type=count, default=4, help="on each rank, in each iteration")
    add("--responses", type=count, default=8, help="to each prompt")
    add("--max-new-tokens", type=count, default=12)
    add("--temperature", type=float, default=1.0)
    add("--epochs", type=count, default=1, help="passes over each rollout")
    add("--minibatches", type=count, default=2, help="optimizer steps in each pass")
    add("--clip", type=float, default=0.2)
    add("--kl", type=float, default=0.02, help="weight of the KL term")
    add("--entropy", type=float, default=0.001, help="weight of the entropy bonus")
    add("--largest", type=count, default=9, help="largest number in a sum")
    add("--save-every", type=count, default=10, help="iterations between checkpoints")
    add("--seed", type=int, default=0)
    add("--local_rank", help=argparse.SUPPRESS)  # the deepspeed launcher passes it
    args = parser.parse_args(argv)
    if args.lr is None:
        args.lr = 2e-4 if args.lora_rank else 1e-5
    if args.critic_lr is None:
        args.critic_lr = args.lr
    elif not args.critic:
        parser.error(f"--critic-lr {args.critic_lr} has no critic to train; pass --critic too")
    if args.responses < 2 and not args.critic:
        parser.error("--responses 1 leaves nothing to compare a response with; pass at least 2, or --critic")
    if args.minibatches > args.prompts * args.responses:
        parser.error(f"--minibatches {args.minibatches} exceeds --prompts times --responses; pass fewer")
    found = (args.output / "checkpoints" / "latest").exists()
    if args.resume and not found:
        parser.error(f"--resume found no checkpoint in {args.output}; leave it out to start")
    if found and not args.resume:
        parser.error(f"{args.output} holds a run; pass --resume, or another --output")
    return args


def main() -> None:
    args = parse()
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # optional on the CPU, and slow to compile
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    if backend == "nccl":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if "RANK" not in os.environ:  # started without a launcher
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    deepspeed.init_distributed(backend)
    train(args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
