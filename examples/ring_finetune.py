"""Finetunes on long documents, packed and split over a ring, under DeepSpeed.

    torchrun --standalone --nproc-per-node 2 examples/ring_finetune.py

Each rank takes a GPU if there are any, and the CPU otherwise.
"""

import argparse
import itertools
import os
from pathlib import Path
from pydoc_data.topics import topics

import deepspeed
import torch
import torch.distributed as dist
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer

from openrlhf_actor import Actor, split_batch

ON_GPU = torch.cuda.is_available()


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", nargs="*", type=Path, help="UTF-8 documents (default: Python's language reference)")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", type=Path, default=Path("ring-finetuned"))
    parser.add_argument("--ring-size", type=int, help="ranks that share a batch (default: all)")
    parser.add_argument("--max-tokens", type=int, default=8192 if ON_GPU else 512, help="in one ring's batch")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--zero-stage", type=int, choices=[1, 2, 3], default=2)
    args = parser.parse_args()
    if "WORLD_SIZE" not in os.environ:
        parser.error("start this with torchrun")
    world = int(os.environ["WORLD_SIZE"])
    args.ring_size = world if args.ring_size is None else args.ring_size
    if args.ring_size < 1 or world % args.ring_size:
        parser.error(f"--ring-size {args.ring_size} must divide the {world} ranks")
    if args.max_tokens < 2:
        parser.error(f"--max-tokens {args.max_tokens} must be at least 2")
    args.texts = [] if args.files else list(topics.values())
    for path in args.files:
        try:
            args.texts.append(path.read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeDecodeError) as error:
            parser.error(f"cannot read {path} as UTF-8 text: {error}")
    return args


def main() -> None:
    args = parse()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    documents = [torch.tensor(ids) for ids in tokenizer(args.texts, verbose=False).input_ids]
    samples = [piece for document in documents for piece in document.split(args.max_tokens) if len(piece) > 1]
    if not samples:
        raise SystemExit("The files hold no text to train on.")
    sequences = pad_sequence(samples, batch_first=True, padding_value=-1)
    batches = split_batch(sequences, sequences >= 0, max_tokens=args.max_tokens)

    if ON_GPU:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    else:
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # spares compiling it
    deepspeed.init_distributed("nccl" if ON_GPU else "gloo")
    ring, rings = dist.new_subgroups(args.ring_size)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": ON_GPU},
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": args.zero_stage, "reduce_bucket_size": 20_000_000},
    }
    actor = Actor(args.model, param_dtype="bf16" if ON_GPU else "fp32", ds_config=config, packing_samples=True)
    actor.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW(actor.parameters(), lr=args.learning_rate)
    actor.model, *_ = deepspeed.initialize(model=actor.model, optimizer=optimizer, config=config)
    actor.train()

    # The ranks of a ring take the same batch; different rings take different ones.
    mine = itertools.islice(itertools.cycle(batches), dist.get_rank() // args.ring_size, None, len(rings))
    for step, rows in zip(range(1, args.steps + 1), mine, strict=False):
        batch = sequences[rows].to(actor.model.device)
        real = batch >= 0
        log_probs = actor(batch, attention_mask=real, return_logprobs=True, ring_attn_group=ring)
        loss = -log_probs.sum() / real[:, 1:].sum()
        actor.model.backward(loss)
        actor.model.step()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f} on {int(real.sum())} tokens", flush=True)

    actor.save_pretrained(args.output)
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(args.output)
        print(f"saved to {args.output}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
