"""Finetunes a chat model with QLoRA and saves the adapter. Runs on a GPU, or on the CPU for a small model.

    python examples/qlora_finetune.py --output adapter
    python examples/qlora_finetune.py --output adapter --data mine.jsonl --model Qwen/Qwen2.5-1.5B-Instruct

Each line of the data is {"prompt": "...", "response": "..."}, or {"messages": [...]} ending with the assistant's
turn. Only that last answer is trained on. The built-in data, home_commands.jsonl, was written by a language model.
"""

import argparse
import codecs
import json
import random
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm
from transformers import AutoTokenizer

from openrlhf_actor import Actor

Chat = list[dict[str, str]]
ROLES = "system", "developer", "user", "assistant", "tool", "ipython"


class Sample(NamedTuple):
    prompt: list[int]
    answer: list[int]


def read_chats(path: Path) -> dict[int, Chat]:
    """The file's conversations, by line number."""
    raw = path.read_bytes()
    encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        number = raw.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {number}: this is not {encoding} text; save the file as UTF-8.") from None
    chats = {}
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):  # splitlines() also cuts inside strings
        if line := line.lstrip("\ufeff").strip():
            try:
                chats[number] = as_chat(json.loads(line))
            except json.JSONDecodeError as error:
                problem = f"{error.msg} at column {error.colno}; write one JSON object on each line."
                raise ValueError(f"{path}, line {number}: {problem}") from None
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
    if len(chats) < 2:
        raise ValueError(f"{path} holds {len(chats)} examples; give at least one to train on and one to hold out.")
    return chats


def as_chat(record: Any) -> Chat:
    if not isinstance(record, dict) or not ("messages" in record or {"prompt", "response"} <= record.keys()):
        found = f"the keys {list(record)}" if isinstance(record, dict) else f"a {type(record).__name__}"
        raise ValueError(f'found {found}; write an object with "prompt" and "response", or with "messages".')
    chat = record.get("messages")
    if chat is None:
        turns = ("user", "prompt"), ("assistant", "response")
        chat = [{"role": role, "content": record.get(key)} for role, key in turns]
    if not isinstance(chat, list) or len(chat) < 2:
        raise ValueError('"messages" must be a list that holds at least a question and an answer.')
    for turn in chat:
        if not isinstance(turn, dict) or not all(isinstance(turn.get(key), str) for key in ("role", "content")):
            raise ValueError(f"the turn {turn!r} needs a role and a content that are both strings.")
        if turn["role"] not in ROLES:  # a chat template would drop the turn, or print the word as it is
            raise ValueError(f"the role {turn['role']!r} is unknown; write one of {', '.join(ROLES)}.")
    if not any(turn["content"].strip() for turn in chat[:-1]):
        raise ValueError("the prompt is empty; fill it in or remove the line.")
    if chat[-1]["role"] != "assistant" or not chat[-1]["content"].strip():
        raise ValueError("there is no answer to train on; end with the assistant's text.")
    return chat


def tokenize(tokenizer: Any, chat: Chat, limit: int, where: str) -> Sample:
    prompt = tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True, tokenize=False)
    whole = tokenizer.apply_chat_template(chat, tokenize=False)
    if not whole.startswith(prompt):
        raise ValueError(f"{where}: the model's chat template rewrites the prompt once it is answered; use another.")
    sample = Sample(*tokenizer([prompt, whole[len(prompt) :]], add_special_tokens=False).input_ids)
    if (length := len(sample.prompt) + len(sample.answer)) > limit:
        raise ValueError(f"{where}: {length} tokens are more than --max-tokens {limit}; shorten it or raise that.")
    return sample


def answer_loss(actor: Actor, samples: list[Sample], device: str) -> torch.Tensor:
    """The summed negative log-probability of the answers' tokens."""
    width = max(len(prompt) + len(answer) for prompt, answer in samples)
    sequences, attention_mask, is_answer = torch.zeros(3, len(samples), width, dtype=torch.long)
    for row, (prompt, answer) in enumerate(samples):
        end = len(prompt) + len(answer)
        sequences[row, :end] = torch.tensor(prompt + answer)
        attention_mask[row, :end] = 1
        is_answer[row, len(prompt) : end] = 1
    return -actor(sequences.to(device), is_answer[:, 1:].to(device), attention_mask.to(device)).sum()


def answer_tokens(samples: list[Sample]) -> int:
    return sum(len(sample.answer) for sample in samples)


@torch.no_grad()
def held_out_loss(actor: Actor, samples: list[Sample], size: int, device: str) -> float:
    actor.eval()
    total = sum(answer_loss(actor, samples[i : i + size], device).item() for i in range(0, len(samples), size))
    return total / answer_tokens(samples)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True, help="folder for the adapter")
    parser.add_argument("--data", type=Path, default=Path(__file__).with_name("home_commands.jsonl"))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--max-tokens", type=int, default=2048, help="longest example")
    parser.add_argument("--lora-rank", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    args = parser.parse_args()
    for name in "steps", "batch_size", "max_tokens", "lora_rank", "learning_rate":
        if not getattr(args, name) > 0:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    return args


def finetune(args: argparse.Namespace) -> None:
    chats = read_chats(args.data)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    samples = [tokenize(tokenizer, chat, args.max_tokens, f"{args.data}, line {n}") for n, chat in chats.items()]
    random.seed(0)
    torch.manual_seed(0)
    random.shuffle(samples)
    split = min(200, max(1, len(samples) // 10))
    held_out, training = samples[:split], samples[split:]
    args.output.mkdir(parents=True, exist_ok=True)  # a bad path fails now, not after training
    if (args.output / "config.json").exists():
        raise ValueError(f"--output {args.output} holds a whole model; pass another folder for the adapter.")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    actor = Actor(
        args.model,
        load_in_4bit=True,
        lora_rank=args.lora_rank,
        target_modules="all-linear",
        packing_samples=True,
        device_map=device,
    )
    actor.print_trainable_parameters()
    trained = [parameter for parameter in actor.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=args.learning_rate)
    before = held_out_loss(actor, held_out, args.batch_size, device)

    actor.train()
    queue: list[Sample] = []
    for _ in (progress := tqdm(range(args.steps), desc="training", unit="step")):
        queue = queue or random.sample(training, len(training))
        batch, queue = queue[: args.batch_size], queue[args.batch_size :]
        loss = answer_loss(actor, batch, device) / answer_tokens(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.3f}")

    actor.save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)
    print(f"held-out loss: {before:.3f} -> {held_out_loss(actor, held_out, args.batch_size, device):.3f}")
    print(f"adapter saved to {args.output}")


if __name__ == "__main__":
    try:
        finetune(parse_arguments())
    except (OSError, ValueError, ImportError) as error:
        sys.exit(f"error: {error}")
