"""The longest single sequence that trains on one card, on an 8B model with LoRA: `python -m benchmarks.longest`.

Peak memory at two shorter lengths gives an upper bound, and real steps are tried from there downwards. With
`offload=True` host memory is the limit, and running out of that ends a process, so one given length is tried.
"""

import argparse
import gc
import os
import resource
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"  # or fragmentation decides; read once, by PyTorch

import torch
from torch import nn

from .actors import PACKAGES, Baseline, ours
from .measure import GIB, RESULTS, extra_gib, milliseconds_once, record
from .models import LLAMA_8B, llama_8b
from .workloads import Batch, backward, rollouts, train

STRIDE, PROMPT, TIMED = 4096, 256, 65_536
CASES = ["offload=True", "cost", "OpenRLHF", "default"]


def one_sequence(tokens: int) -> Batch:
    return rollouts(PROMPT, [tokens - PROMPT], 1, LLAMA_8B["vocab_size"])


def step(actor: nn.Module, tokens: int) -> Callable[[], None]:
    return partial(train, actor, one_sequence(tokens))


def longest(actor: nn.Module, yardstick: nn.Module) -> dict[str, Any]:
    """`yardstick` takes the memory for each token at short lengths that `actor` takes at the longest."""
    short, twice = (extra_gib(step(yardstick, n * STRIDE)) for n in (2, 4))
    torch.cuda.empty_cache()
    bound = 4 + int((torch.cuda.mem_get_info()[0] / GIB - twice) / (twice - short) * 2)
    for tokens in range(bound * STRIDE, 0, -STRIDE):
        try:
            return {"tokens": tokens, "gib": extra_gib(step(actor, tokens))}
        except torch.OutOfMemoryError:
            print(tokens, "does not fit", flush=True)
        actor.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
    raise RuntimeError(f"Not even {STRIDE} tokens fit on this card.")


def offloaded(model: nn.Module, tokens: int) -> dict[str, Any]:
    actor = ours(model, lora=True, offload=True)
    gib = extra_gib(partial(backward, actor, one_sequence(tokens)))
    if not torch.nn.utils.get_total_norm([p.grad for p in actor.parameters() if p.requires_grad]).isfinite():
        raise RuntimeError(f"The gradients of {tokens} tokens are not finite.")
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / GIB
    return {"tokens": tokens, "gib": gib, "host_gib": round(host, 1)}


def cost_of_offload(model: nn.Module) -> dict[str, Any]:
    """One step of each is timed, after one that compiles and pins the host's memory."""
    plain, offloading = (step(ours(model, lora=True, offload=offload), TIMED) for offload in (False, True))
    row = {"tokens": TIMED, "gib": extra_gib(offloading), "ms": milliseconds_once(offloading)}
    return row | {"plain_gib": extra_gib(plain), "plain_ms": milliseconds_once(plain)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--offloaded-tokens", type=int, default=350_000, help="each takes 256 KiB on the host")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--out", type=Path, default=RESULTS / "longest.json")
    args = parser.parse_args()
    model, rows = llama_8b(quantized=False), []
    cases: dict[str, Callable[[], dict[str, Any]]] = {
        "offload=True": lambda: offloaded(model, args.offloaded_tokens),
        "cost": lambda: cost_of_offload(model),
        "OpenRLHF": lambda: longest(*2 * [Baseline(model, lora=True)]),
        "default": lambda: longest(ours(model, lora=True), ours(model, lora=True, compile_layers=False)),
    }
    for name in args.cases:
        rows.append({"actor": name} | cases[name]())
        print(*rows[-1].values(), flush=True)
        record(args.out, rows, PACKAGES, stride=STRIDE)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
