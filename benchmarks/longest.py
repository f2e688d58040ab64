"""Finds the longest single sequence that trains on one card, on an 8B model with LoRA: `python -m benchmarks.longest`.

Peak memory at two short lengths gives an upper bound, and real steps are tried from there downwards.
"""

import argparse
import gc
import os
from functools import partial
from pathlib import Path
from typing import Any

os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"  # or fragmentation decides; read once, by PyTorch

import torch
from torch import nn

from .actors import PACKAGES, Baseline, ours
from .measure import GIB, RESULTS, extra_gib, record
from .models import LLAMA_8B, llama_8b
from .workloads import rollouts, train

STRIDE, PROMPT = 4096, 256


def peak_gib(actor: nn.Module, tokens: int) -> float:
    return extra_gib(partial(train, actor, rollouts(PROMPT, [tokens - PROMPT], 1, LLAMA_8B["vocab_size"])))


def longest(actor: nn.Module) -> dict[str, Any]:
    short, twice = (peak_gib(actor, n * STRIDE) for n in (2, 4))
    torch.cuda.empty_cache()
    bound = 4 + int((torch.cuda.mem_get_info()[0] / GIB - twice) / (twice - short) * 2)
    for tokens in range(bound * STRIDE, 0, -STRIDE):
        try:
            return {"tokens": tokens, "gib": peak_gib(actor, tokens)}
        except torch.OutOfMemoryError:
            print(tokens, "does not fit", flush=True)
        actor.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()
    raise RuntimeError(f"Not even {STRIDE} tokens fit on this card.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "longest.json")
    args = parser.parse_args()
    model, rows = llama_8b(quantized=False), []
    for name, actor in {"OpenRLHF": Baseline(model), "default": ours(model)}.items():
        rows.append({"actor": name} | longest(actor))
        print(*rows[-1].values(), flush=True)
        record(args.out, rows, PACKAGES, stride=STRIDE)


if __name__ == "__main__":
    main()
