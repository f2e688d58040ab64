"""Times `generate`, prefill included, beside transformers' `generate_batch`: `python -m benchmarks.rollout`."""

import argparse
import gc
import logging
import os
import statistics
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from openrlhf_actor import Actor, Rollout

from .continuous_batching import GenerateBatch
from .measure import GIB, RESULTS, record
from .models import llama_8b, qwen_1_5b

Row = dict[str, Any]
DEVICE = "cuda"
N = 8
OPTIONS = {"packing_samples": True, "use_liger_kernel": True}
LORA = {"lora_rank": 16, "target_modules": "all-linear", **OPTIONS}
SMALL_CARD = 24 * GIB


class Load(NamedTuple):
    rows: int
    prompt: int = 512
    new: int = 256
    stop_chance: float = 0.0  # of each token; random weights give nearly even probabilities

    def prompts(self, vocabulary: int) -> Tensor:
        return torch.randint(vocabulary, (self.rows // N, self.prompt), device=DEVICE)

    def eos(self, vocabulary: int) -> list[int]:
        return list(range(int(vocabulary * self.stop_chance)))


LOADS = {"64 rows": Load(64), "256 rows": Load(256), "mixed lengths": Load(256, new=512, stop_chance=1 / 128)}


def timed(call: Callable[[], Any]) -> tuple[float, Any]:
    """Milliseconds by the wall clock, and the result."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = call()
    torch.cuda.synchronize()
    return round(1000 * (time.perf_counter() - start), 1), result


def read_gib(config: Any, load: Load, rollout: Rollout) -> int:
    """What decoding must read: bf16 weights, and each live prompt's and response's cache, in every step."""
    width, kv_width = config.hidden_size, config.hidden_size // config.num_attention_heads * config.num_key_value_heads
    layer = width * (2 * width + 2 * kv_width + 3 * config.intermediate_size)
    weights = config.num_hidden_layers * layer + config.vocab_size * width
    live = rollout.action_mask[:, 1:]
    slots = live.unflatten(0, (-1, N)).any(1).sum() * load.prompt + (live * live.cumsum(1)).sum()
    elements = live.shape[1] * weights + int(slots) * 2 * config.num_hidden_layers * kv_width
    return round(2 * elements / GIB)


def sample(actor: Actor, config: Any, load: Load, **options: Any) -> Rollout:
    prompts, eos = load.prompts(config.vocab_size), load.eos(config.vocab_size)
    return actor.generate(prompts, max_new_tokens=load.new, n=N, eos_token_id=eos, **options)


@torch.no_grad()
def gap(actor: Actor, rollout: Rollout) -> Row:
    """How far the first 16 responses' `log_probs` are from `forward`'s, in nats."""
    part = Rollout(*(tensor[:16] for tensor in rollout))
    with torch.compiler.set_stance("force_eager"):  # compiling the training graph would take longer than the case
        gaps = (actor(**part._asdict()) - rollout.log_probs[:16])[part.action_mask]
    sizes = {"gap_mean": gaps.abs().mean(), "gap_max": gaps.abs().max(), "gap_bias": gaps.mean()}
    return {name: round(float(size), 5) for name, size in sizes.items()}


def ours(actor: Actor, config: Any, loads: list[Load], **options: Any) -> Row:
    """A first call at the first of `loads`, then the median over the others."""
    first, _ = timed(partial(sample, actor, config, loads[0], **options))
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    times, rollouts = zip(*(timed(partial(sample, actor, config, load, **options)) for load in loads[1:]), strict=True)
    row = {"ms": round(statistics.median(times), 1), "first_ms": first}
    row["tokens"] = round(statistics.mean(int(rollout.action_mask.sum()) for rollout in rollouts))
    row["gib"] = round((torch.cuda.max_memory_allocated() - held) / GIB, 2)
    row["read_gib"] = read_gib(config, loads[-1], rollouts[-1])
    return row if options else row | gap(actor, rollouts[-1])


def profile(actor: Actor, config: Any, load: Load) -> None:
    """Prints the kernels of a decode step: what 32 more tokens add to a call."""
    totals = []
    for new in 32, 64:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
            sample(actor, config, load._replace(new=new, stop_chance=0))
        totals.append({kernel.key: (kernel.self_device_time_total, kernel.count) for kernel in profiler.key_averages()})
    step = {
        name: [(more - less) / 32 for more, less in zip(total, totals[0].get(name, (0, 0)), strict=True)]
        for name, total in totals[1].items()
    }
    print(f"  A step of {load.rows} rows keeps the GPU busy for {sum(us for us, _ in step.values()):.0f} us")
    for name, (us, launches) in sorted(step.items(), key=lambda item: -item[1][0])[:18]:
        print(f"  {us:7.1f} us {launches:4.0f} x {name[:110]}", flush=True)


def with_adapter(actor: Actor) -> Actor:
    """Gives the adapter the small weights of early training, which rounding a merge to nearest would lose."""
    for name, parameter in actor.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=1e-3)
    return actor


def on_zero3(actor: Actor) -> Actor:
    import deepspeed

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}
    optimizer = torch.optim.AdamW(actor.parameters())
    actor.model, *_ = deepspeed.initialize(model=actor.model, optimizer=optimizer, config=config)
    return actor


class Cases:
    """Each method but `measure` is a case, and yields its rows."""

    def __init__(self, rounds: int, profiles: bool) -> None:
        self.rounds, self.profiles = rounds, profiles

    def measure(self, actor: Actor, config: Any, load: str, **options: Any) -> Row:
        row = {"load": load, **ours(actor, config, [LOADS[load]] * (1 + self.rounds), **options)}
        if self.profiles and not options and not LOADS[load].stop_chance:
            profile(actor, config, LOADS[load])
        return row

    def plain(self) -> Iterator[Row]:
        model = qwen_1_5b()
        actor, load = Actor(model, **OPTIONS), LOADS["64 rows"]
        for name in LOADS:
            yield self.measure(actor, model.config, name)
        unseen = [
            load._replace(prompt=load.prompt - i, new=load.new + i % 2 * 2 - 1) for i in range(1, self.rounds + 1)
        ]
        yield {"load": "64 rows, new lengths", **ours(actor, model.config, [load, *unseen])}
        yield self.measure(actor, model.config, "64 rows", top_p=0.95) | {"load": "64 rows, top_p=0.95"}

    def generate_batch(self) -> Iterator[Row]:
        for names in ["64 rows"], ["256 rows", "mixed lengths"]:  # its buffers are sized by the first call
            with closing(GenerateBatch(qwen_1_5b())) as peer:
                vocabulary = peer.model.config.vocab_size
                for name in names:
                    load = LOADS[name]
                    calls = [(load.prompts(vocabulary), N, load.new, load.eos(vocabulary)) for _ in range(2)]
                    (first, _), (ms, tokens) = (timed(partial(peer, *call)) for call in calls)
                    yield {"load": name, "ms": ms, "first_ms": first, "tokens": tokens}

    def lora(self) -> Iterator[Row]:
        model = qwen_1_5b()
        actor = with_adapter(Actor(model, **LORA))
        for name in "64 rows", "256 rows":
            yield self.measure(actor, model.config, name)

    def zero3(self) -> Iterator[Row]:
        model = qwen_1_5b()
        yield self.measure(on_zero3(Actor(model, **OPTIONS)), model.config, "64 rows")
        dist.destroy_process_group()

    def qlora_8b(self) -> Iterator[Row]:
        actor = with_adapter(Actor(llama_8b(quantized=True), **LORA))
        config, loads = actor.model.config, [LOADS["64 rows"]._replace(new=16), LOADS["64 rows"]]
        yield {"load": "64 rows", **ours(actor, config, loads)}
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(min(1.0, SMALL_CARD / torch.cuda.mem_get_info()[1]))
        try:  # too little for unpacked copies of the weights
            yield {"load": "64 rows, in 24 GiB", **ours(actor, config, loads)}
            if self.profiles:
                profile(actor, config, loads[1])
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)


CASES = ["plain", "lora", "generate_batch", "qlora_8b", "zero3"]  # DeepSpeed keeps its memory, so it comes last


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--rounds", type=int, default=3, help="timed calls, for the 1.5B model")
    parser.add_argument("--profile", action="store_true", help="print the kernels of a decode step, and the log")
    parser.add_argument("--out", type=Path, default=RESULTS / "rollout.json")
    args = parser.parse_args()
    if args.profile:
        logging.getLogger("openrlhf_actor").setLevel(logging.INFO)
        logging.getLogger("openrlhf_actor").addHandler(logging.StreamHandler())
    cases, rows, failed = Cases(args.rounds, args.profile), [], []
    for name in args.cases:
        try:
            for row in getattr(cases, name)():
                rows.append({"case": name, **row})
                print(rows[-1], flush=True)
                packages = ["transformers", "peft", "liger-kernel", "bitsandbytes", "deepspeed"]
                record(args.out, rows, packages, rounds=args.rounds, n=N)
        except Exception:
            traceback.print_exc()
            failed.append(name)
        gc.collect()
        torch.cuda.empty_cache()
    if failed:
        raise SystemExit(f"These cases failed: {failed}")


if __name__ == "__main__":
    main()
