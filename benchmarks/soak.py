"""Trains for 200 steps of varying shapes, watching memory, compilation and the loss: `python -m benchmarks.soak`.

Both Actors start from the same weights, four layers of the 1.5B shape, and see the same batches.
"""

import argparse
import random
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

WARM_UP, STEPS, WORDS = 8, 200, 2000


def batches() -> Iterator[Batch]:
    """Text that can be learnt: each token is its predecessor plus 1, 2, 3 or 4.

    Warm-up has one batch of each kind: short or long, with or without common prompts and zero advantages.
    """
    rng = random.Random(0)
    torch.manual_seed(0)
    for step in range(WARM_UP + STEPS):
        kind = step if step < WARM_UP else rng.randrange(8)
        longest, group = (2000 if kind & 1 else 200), (rng.randint(2, 4) if kind & 2 else 1)
        rows, prompt = group * rng.randint(2, 3), rng.randint(longest // 4, longest // 2)
        batch = rollouts(prompt, [rng.randint(longest // 4, longest) for _ in range(rows)], group, WORDS)
        sequences = (batch.sequences[:, :1] + (batch.sequences % 4 + 1).cumsum(1)) % WORDS
        advantages = torch.ones_like(batch.advantages)
        advantages[: rows // 2 if kind & 4 else 0] = 0
        yield batch._replace(sequences=sequences, advantages=advantages)


class Compilations:
    """Counts what Triton, flash-attn 4 and torch.compile have built in this process."""

    def __init__(self) -> None:
        self.built = 0
        triton.knobs.runtime.jit_post_compile_hook = self._note
        import cutlass.cute

        compile_cute = cutlass.cute.compile
        cutlass.cute.compile = lambda *args, **options: (self._note(), compile_cute(*args, **options))[1]

    def _note(self, **_: Any) -> None:
        self.built += 1

    def total(self) -> int:
        return self.built + counters["stats"]["unique_graphs"]


def run(actor: nn.Module, compilations: Compilations) -> list[dict[str, Any]]:
    optimizer, rows = torch.optim.AdamW(actor.parameters(), lr=1e-4, fused=True), []
    for batch in batches():
        before = compilations.total()
        loss = float(backward(actor, batch))
        torch.nn.utils.clip_grad_norm_(actor.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        share = float((batch.action_mask * batch.advantages).sum() / batch.action_mask.sum())
        rows.append(
            {"tokens": int(batch.attention_mask.sum()), "loss": round(loss / share, 4)}
            | {"compiled": compilations.total() - before, "held_gib": round(torch.cuda.memory_allocated() / GIB, 3)}
            | {"reserved_gib": round(torch.cuda.memory_reserved() / GIB, 2)}
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "soak.json")
    args = parser.parse_args()
    compilations = Compilations()
    mine, theirs = (run(wrap(qwen_1_5b(num_hidden_layers=4)), compilations) for wrap in (ours, Baseline))
    rows = [row | {"baseline_loss": other["loss"]} for row, other in zip(mine, theirs, strict=True)]
    print(*rows[:: STEPS // 10], sep="\n")
    print("compiled after warm-up:", sum(row["compiled"] for row in rows[WARM_UP:]))
    record(args.out, rows, PACKAGES, warm_up=WARM_UP)


if __name__ == "__main__":
    main()
