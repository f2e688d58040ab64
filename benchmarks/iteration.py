"""Times a whole GRPO iteration beside TRL's `GRPOTrainer` without vLLM: `python -m benchmarks.iteration`.

Both sample 8 responses of 256 tokens to each of 8 prompts of 512, reward them, and take one AdamW step on bf16 weights
with clipped gradients. Neither has a KL term, as is TRL's default. Ours trains on all rows at once, with
checkpointing. TRL takes four micro-batches, which spares it the recomputation.
"""

import argparse
import gc
import statistics
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast, TrainerCallback

from openrlhf_actor import Actor
from openrlhf_actor.layers import liger

from .continuous_batching import ATTENTION, builtin_flash_attention
from .measure import GIB, RESULTS, record
from .models import qwen_1_5b

Row = dict[str, Any]
PROMPTS, N, PROMPT, NEW = 8, 8, 512, 256
RANK, LR, CLIP = 16, 1e-6, 0.2


def now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def median_ms(spans: list[float]) -> float:
    """Without the first, in which kernels compile."""
    return round(1000 * statistics.median(spans[1:]), 1)


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """The share of even ids, which differs within a group."""
    return [sum(token % 2 == 0 for token in response) / len(response) for response in completion_ids]


def ours(model: Any, prompts: Tensor, lora: bool) -> Row:
    adapter = {"lora_rank": RANK, "target_modules": "all-linear"} if lora else {}
    actor = Actor(model, packing_samples=True, use_liger_kernel=model.device.type == "cuda", **adapter)
    actor.train().gradient_checkpointing_enable()
    weights = [parameter for parameter in actor.parameters() if parameter.requires_grad]
    optimizer, marks = torch.optim.AdamW(weights, lr=LR, fused=True), []
    for batch in prompts.split(PROMPTS):
        start = now()
        rollout = actor.generate(batch.to(model.device), max_new_tokens=NEW, n=N, eos_token_id=[])
        sampled = now()
        rewards = torch.tensor(reward(rollout.sequences[:, PROMPT:].tolist()), device=model.device).view(-1, N)
        advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1)
        log_probs, output = actor(**rollout._asdict(), return_output=True, return_entropy=True)
        ratio = (log_probs - log_probs.detach()).exp()  # one step for each rollout, so TRL too scores only once
        gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
        (-gain[rollout.action_mask].mean()).backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        output.entropy.mean().item()  # as TRL logs it
        marks.append((start, sampled, now()))
    spans = [end - start for start, _, end in marks]
    row = {"ms": median_ms(spans), "sample_ms": median_ms([sampled - start for start, sampled, _ in marks])}
    return row | {"first_ms": round(1000 * spans[0]), "tokens": int(rollout.action_mask.sum())}


def numbers_as_words(vocabulary: int) -> PreTrainedTokenizerFast:
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(vocabulary)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w0", padding_side="left")


class Clock(TrainerCallback):
    """Notes when each of the trainer's steps ends."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        gc.freeze()  # `generate_batch` ends with a full collection
        self.marks = [now()]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.marks.append(now())


def trl(model: Any, prompts: Tensor, lora: bool, batching: bool) -> Row:
    import pyarrow
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    on_gpu, clock, sampling, lengths = model.device.type == "cuda", Clock(), [], []
    if on_gpu:
        liger.apply(model)  # TRL's own switch would change transformers' classes for the cases that follow

    class Timed(GRPOTrainer):
        def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
            start, trained = now(), model.config._attn_implementation
            model.config._attn_implementation = ATTENTION if batching else trained
            with builtin_flash_attention() if batching else nullcontext():
                results = super()._generate_single_turn(*args, **kwargs)
            model.config._attn_implementation = trained
            sampling.append(now() - start)
            lengths.append(sum(map(len, results[0])))
            return results

    texts = [" ".join(f"w{token}" for token in prompt) for prompt in prompts.tolist()]
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            per_device_train_batch_size=PROMPTS * N // 4,
            gradient_accumulation_steps=4,
            num_generations=N,
            max_completion_length=NEW,
            max_steps=len(prompts) // PROMPTS,
            learning_rate=LR,
            epsilon=CLIP,
            bf16=True,
            use_cpu=not on_gpu,
            gradient_checkpointing=False,
            use_transformers_continuous_batching=batching,
            transformers_continuous_batching_config={"use_cuda_graph": on_gpu, "max_memory_percent": 0.3},
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        Timed(
            model,
            reward,
            config,
            Dataset(pyarrow.table({"prompt": texts}), fingerprint="prompts"),
            processing_class=numbers_as_words(model.config.vocab_size),
            callbacks=[clock],
            peft_config=LoraConfig(r=RANK, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None,
        ).train()
    gc.unfreeze()
    spans = [end - start for start, end in pairwise(clock.marks)]
    row = {"ms": median_ms(spans), "sample_ms": median_ms(sampling)}
    return row | {"first_ms": round(1000 * spans[0]), "tokens": lengths[-1]}


TRAINERS = {
    "ours": ours,
    "trl_generate_batch": lambda *args: trl(*args, batching=True),
    "trl_generate": lambda *args: trl(*args, batching=False),
}


def measure(args: argparse.Namespace) -> Iterator[Row]:
    for trainer in args.trainers:
        for weights in args.weights:
            try:
                model = qwen_1_5b()
                prompts = torch.randint(1, model.config.vocab_size, ((1 + args.rounds) * PROMPTS, PROMPT))
                torch.cuda.reset_peak_memory_stats()
                row = TRAINERS[trainer](model, prompts, weights == "lora")
                yield {
                    "trainer": trainer,
                    "weights": weights,
                    **row,
                    "gib": round(torch.cuda.max_memory_allocated() / GIB, 1),
                }
            except Exception:
                traceback.print_exc()
            model = None
            gc.collect()
            torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    parser.add_argument("--weights", nargs="+", choices=["full", "lora"], default=["full", "lora"])
    parser.add_argument("--rounds", type=int, default=2, help="timed iterations, after one that is not")
    parser.add_argument("--out", type=Path, default=RESULTS / "iteration.json")
    args, rows = parser.parse_args(), []
    for row in measure(args):
        rows.append(row)
        print(row, flush=True)
        record(args.out, rows, ["transformers", "peft", "liger-kernel", "trl"], rounds=args.rounds)
    if len(rows) < len(args.trainers) * len(args.weights):
        raise SystemExit("Some cases failed.")


if __name__ == "__main__":
    main()
