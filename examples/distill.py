"""On-policy distillation: the student samples, and learns the teacher's whole distribution at each of its tokens.

    python examples/distill.py --output student
    python examples/distill.py --output student --prompts mine.txt \\
        --student Qwen/Qwen3-0.6B --teacher Qwen/Qwen3-8B --max-new-tokens 256

The two models must share a tokenizer. The file holds one prompt on each line; a chat model gets it as the user's turn.
It runs on a GPU, or on the CPU for small models.
"""

import argparse
import random
import sys
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm
from transformers import AutoTokenizer

from openrlhf_actor import Actor, Rollout

OPENINGS = ["The history of {} began", "What most people get wrong about {} is", "A new report on {} says"]
TOPICS = [
    *("farming", "chess", "railways", "jazz", "medicine", "the ocean", "cooking", "astronomy"),
    *("football", "banking", "photography", "schools", "aviation", "poetry", "computers", "forests"),
]


def read_prompts(path: Path | None) -> list[str]:
    if path is None:
        return [opening.format(topic) for opening in OPENINGS for topic in TOPICS]
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise ValueError(f"--prompts {path} is not UTF-8 text; save it as UTF-8.") from None
    prompts = list(dict.fromkeys(filter(None, map(str.strip, lines))))  # a repeat could be both trained on and held out
    if len(prompts) < 2:
        raise ValueError(f"--prompts {path} holds {len(prompts)} prompts; give one to train on and one to hold out.")
    return prompts


def sample(actor: Actor, tokenizer: Any, prompts: list[str], args: argparse.Namespace) -> Rollout:
    if is_chat := tokenizer.chat_template is not None:
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    batch = tokenizer(prompts, add_special_tokens=not is_chat, padding=True, return_tensors="pt").to(args.device)
    return actor.generate(batch.input_ids, batch.attention_mask, max_new_tokens=args.max_new_tokens, n=args.samples)


def summed_divergence(student: Actor, teacher: Actor, rollout: Rollout, beta: float) -> torch.Tensor:
    _, output = student(**rollout._asdict(), return_output=True, teacher=teacher, divergence_beta=beta)
    return output.divergence.sum()


@torch.no_grad()
def mean_divergence(student: Actor, teacher: Actor, rollouts: list[Rollout], beta: float) -> float:
    total = sum(summed_divergence(student, teacher, rollout, beta).item() for rollout in rollouts)
    return total / sum(rollout.action_mask.sum().item() for rollout in rollouts)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, help="folder for the student, with its adapter merged in")
    parser.add_argument("--prompts", type=Path, help="by default, 48 built-in openings")
    parser.add_argument("--student", default="distilbert/distilgpt2")
    parser.add_argument("--teacher", default="openai-community/gpt2")
    parser.add_argument("--beta", type=float, default=1.0, help="1: reverse KL; 0: forward KL; between: JSD")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=4, help="prompts in a step")
    parser.add_argument("--samples", type=int, default=2, help="responses to each prompt")
    parser.add_argument("--max-new-tokens", type=int, default=24)
    parser.add_argument("--held-out", type=int, default=8, help="prompts; at most half of them")
    parser.add_argument("--lora-rank", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    for name in "steps", "batch_size", "samples", "max_new_tokens", "held_out", "lora_rank", "learning_rate":
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    if not 0 <= args.beta <= 1:
        parser.error("--beta must be from 0 to 1")
    return args


def distill(args: argparse.Namespace) -> None:
    random.seed(0)
    torch.manual_seed(0)
    prompts = read_prompts(args.prompts)
    random.shuffle(prompts)
    split = min(args.held_out, len(prompts) // 2)
    held_out = [prompts[at : min(at + args.batch_size, split)] for at in range(0, split, args.batch_size)]
    training = prompts[split:]
    if args.output is not None:
        args.output.mkdir(parents=True, exist_ok=True)  # a bad path fails now, not after training

    tokenizer, teachers = AutoTokenizer.from_pretrained(args.student), AutoTokenizer.from_pretrained(args.teacher)
    ids = teachers.get_vocab()
    if any(ids.get(token) != number for token, number in tokenizer.get_vocab().items()):
        raise ValueError(f"{args.student} and {args.teacher} have different tokenizers; pass models of one family.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    # Both stay in evaluation mode: with dropout, the student would not be the policy that sampled.
    options = {"param_dtype": "fp32" if args.device == "cpu" else "bf16", "device_map": args.device}
    student = Actor(
        args.student, lora_rank=args.lora_rank, target_modules="all-linear", packing_samples=True, **options
    )
    teacher = Actor(args.teacher, packing_samples=True, **options)
    trained = [parameter for parameter in student.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=args.learning_rate)

    # The student could lower the divergence just by writing easier text, so these samples are scored again at the end.
    fixed = [sample(student, tokenizer, batch, args) for batch in held_out]
    before = mean_divergence(student, teacher, fixed, args.beta)

    for _ in (progress := tqdm(range(args.steps), desc="distilling", unit="step")):
        rollout = sample(student, tokenizer, random.sample(training, min(args.batch_size, len(training))), args)
        loss = summed_divergence(student, teacher, rollout, args.beta) / rollout.action_mask.sum()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(divergence=f"{loss.item():.3f}")

    fresh = [sample(student, tokenizer, batch, args) for batch in held_out]
    for name, rollouts in ("new samples", fresh), ("the first samples", fixed):
        after = mean_divergence(student, teacher, rollouts, args.beta)
        print(f"held-out divergence, nats a token, on {name}: {before:.3f} -> {after:.3f}")
    if args.output is not None:
        student.save_pretrained(args.output, merge=True)
        tokenizer.save_pretrained(args.output)
        print(f"student saved to {args.output}")


if __name__ == "__main__":
    try:
        distill(parse_arguments())
    except (OSError, ValueError, ImportError) as error:
        sys.exit(f"error: {error}")
