"""Replays each rank's attention, forward and backward, on one GPU: `python -m benchmarks.ring`.

Compute only: the collectives are replaced by buffers of the right size, and cost nothing.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from openrlhf_actor.distributed.group import Pending, Ring
from openrlhf_actor.layers.metadata import AttentionMetadata
from openrlhf_actor.layout import Batch, pack, read_batch
from openrlhf_actor.ops.attention import Options

from .measure import RESULTS, milliseconds, record

RANKS = 8
HEADS, KV_HEADS, HEAD_DIM = 32, 8, 128  # Llama 3 8B
WORKLOADS = {
    "one sequence": [65_536],
    "mixed": [32_768, 16_384, 12_000, 9000, 7000, 5000, 4096, 3000, 2500, 2048, 1500, 1000, 700, 512, 300, 128],
}
CALLS = {"one sequence": 2, "mixed": 8}  # in a row, as layers are, so that a rank is timed for 0.05 s or more


@cache
def noise(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


@dataclass(frozen=True)
class Replay(Ring):
    name = "replay"

    def start_gather(self, local: Tensor) -> Pending:
        return lambda: noise(self.size * len(local), *local.shape[1:])

    def start_scatter(self, whole: Tensor) -> Pending:
        return lambda: whole.chunk(self.size)[self.rank]


def attention_step(batch: Batch, kernel: str, rank: int, ranks: int, zigzag: bool) -> Callable[[], object]:
    layout = pack(batch, rank=rank, ranks=ranks, zigzag=zigzag)
    ring, tokens = Replay(None, rank, ranks) if ranks > 1 else None, layout.input_ids.size
    metadata = AttentionMetadata(layout.segments, noise(1).device, kernel, ring)

    def step() -> object:
        q, k, v = (noise(tokens, heads, HEAD_DIM).detach().requires_grad_() for heads in (HEADS, KV_HEADS, KV_HEADS))
        with mock.patch.object(Ring, "named", lambda name: ring):
            out = metadata.attend(q, k, v, Options(HEAD_DIM**-0.5))
            return torch.autograd.grad(out, (q, k, v), q.detach())

    step()
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernels", nargs="+", default=["sdpa", "flash_attention_4"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=RESULTS / "ring.json")
    args = parser.parse_args()
    rows = []
    for kernel in args.kernels:
        for name, lengths in WORKLOADS.items():
            batch = read_batch(torch.zeros(1, sum(lengths), dtype=torch.long), packed_seq_lens=lengths)
            cases = {("whole", 0): attention_step(batch, kernel, 0, 1, False)} | {
                (split, rank): attention_step(batch, kernel, rank, RANKS, split == "zigzag")
                for split in ("zigzag", "contiguous")
                for rank in range(RANKS)
            }
            times = milliseconds(cases, args.rounds, CALLS[name])
            for split in "zigzag", "contiguous":
                by_rank, whole = [times[split, rank] for rank in range(RANKS)], times["whole", 0]
                rows.append(
                    {"kernel": kernel, "workload": name, "split": split, "whole_ms": whole, "rank_ms": by_rank}
                    | {"share_of_even": round(whole / RANKS / max(by_rank), 3)}
                )
                print(*rows[-1].values(), flush=True)
    shape = {"heads": HEADS, "kv_heads": KV_HEADS, "head_size": HEAD_DIM}
    record(args.out, rows, ["flash-attn-4"], rounds=args.rounds, calls=CALLS, lengths=WORKLOADS, **shape)


if __name__ == "__main__":
    main()
