"""Trains for 200 steps of varying shapes, watching memory, compilation and the loss: `python -m benchmarks.soak`.

Both Actors start from the same weights, four layers of the 1.5B shape, and see the same batches.
"""

import argparse
import os
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import triton
from torch import nn
from torch._dynamo.utils import counters

from .actors import PACKAGES, Baseline, ours
from .measure import GIB, RESULTS, record
from .models import qwen_1_5b
from .workloads import Batch, backward, rollouts

WARM_UP, STEPS, WORDS = 13, 200, 2000


def shapes(rng: random.Random) -> Iterator[tuple[int, list[int], int, bool]]:
    """Prompt length, response lengths, rows to a prompt, and whether half of the advantages are 0.

    Warm-up reaches each kernel once: a batch that exceeds the head's budget, the token counts for which Triton
    specialises Liger's norm, and a batch of each kind.
    """
    yield 1000, [1400] * 12, 4, False
    even = 16 * torch.cuda.get_device_properties().multi_processor_count
    for tokens in even - 1, even, even + 1, even + 16:
        yield 100, [500, tokens - 700], 1, False
    for kind in [*range(8), *(rng.randrange(8) for _ in range(STEPS))]:
        longest, group = (2000 if kind & 1 else 200), (rng.randint(2, 4) if kind & 2 else 1)
        rows, prompt = group * rng.randint(2, 3), rng.randint(longest // 4, longest // 2)
        yield prompt, [rng.randint(longest // 4, longest) for _ in range(rows)], group, bool(kind & 4)


def batches() -> Iterator[Batch]:
    """Text that can be learnt: each token is its predecessor plus 1, 2, 3 or 4."""
    torch.manual_seed(0)
    for prompt, responses, group, idle in shapes(random.Random(0)):
        batch = rollouts(prompt, responses, group, WORDS)
        sequences = (batch.sequences[:, :1] + (batch.sequences % 4 + 1).cumsum(1)) % WORDS
        advantages = torch.ones_like(batch.advantages)
        advantages[: len(responses) // 2 * idle] = 0
        yield batch._replace(sequences=sequences, advantages=advantages)


class Compilations:
    """Notes what Triton, flash-attn 4 and torch.compile build in this process."""

    def __init__(self) -> None:
        import cutlass.cute

        self.names: list[str] = []
        self.graphs = 0
        triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: self.names.append(fn.name)
        compile_cute = cutlass.cute.compile

        def noted(kernel: Any, *args: Any, **options: Any) -> Any:
            self.names.append(type(kernel).__name__)
            return compile_cute(kernel, *args, **options)

        cutlass.cute.compile = noted

    def take(self) -> list[str]:
        """Those since the last call."""
        graphs = counters["stats"]["unique_graphs"]
        names, self.names, self.graphs = self.names + ["torch.compile"] * (graphs - self.graphs), [], graphs
        return names


def run(actor: nn.Module, compilations: Compilations) -> list[dict[str, Any]]:
    optimizer, rows = torch.optim.AdamW(actor.parameters(), lr=1e-4, fused=True), []
    for batch in batches():
        start = time.perf_counter()
        loss = float(backward(actor, batch))
        seconds = round(time.perf_counter() - start, 3)
        torch.nn.utils.clip_grad_norm_(actor.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        share = float((batch.action_mask * batch.advantages).sum() / batch.action_mask.sum())
        rows.append(
            {"tokens": int(batch.attention_mask.sum()), "loss": round(loss / share, 4), "seconds": seconds}
            | {"compiled": compilations.take(), "held_gib": round(torch.cuda.memory_allocated() / GIB, 3)}
            | {"reserved_gib": round(torch.cuda.memory_reserved() / GIB, 2)}
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "soak.json")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as empty:  # so that the first step is a new machine's
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=empty, TRITON_CACHE_DIR=empty)
        compilations = Compilations()
        mine, theirs = (run(wrap(qwen_1_5b(num_hidden_layers=4)), compilations) for wrap in (ours, Baseline))
    rows = [row | {"baseline_loss": other["loss"]} for row, other in zip(mine, theirs, strict=True)]
    print(*rows[:: STEPS // 10], sep="\n")
    print("compiled after warm-up:", [name for row in rows[WARM_UP:] for name in row["compiled"]])
    record(args.out, rows, PACKAGES, warm_up=WARM_UP)


if __name__ == "__main__":
    main()
