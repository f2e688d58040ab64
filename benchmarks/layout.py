"""Times the layout of 64 rows of 8k tokens beside their forward on a 1.5B model: `python -m benchmarks.layout`."""

import argparse
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from openrlhf_actor import Actor
from openrlhf_actor.layers.metadata import AttentionMetadata
from openrlhf_actor.layout import pack, read_batch
from openrlhf_actor.layout.upload import upload
from openrlhf_actor.ops.attention.segments import decode_segments

from .measure import RESULTS, milliseconds, record
from .models import QWEN_1_5B, qwen_1_5b
from .ring import Replay

ROWS, WIDTH, PROMPT, GROUP = 64, 8192, 1024, 8


def lay_out(sequences: Tensor, attention_mask: Tensor, action_mask: Tensor, share: bool, ranks: int) -> None:
    """From the caller's tensors on the GPU to every index on the GPU."""
    batch = read_batch(sequences, attention_mask, action_mask)
    if ranks > 1:
        batch.digest()
    layout = pack(batch, share=share, ranks=ranks)
    metadata = AttentionMetadata(layout.segments, sequences.device, ring=Replay(None, 0, ranks))
    if layout.segments.kv_indices is not None:
        _ = decode_segments(*metadata.segments, sequences.device).kv_copies  # which backward would ask for
    for indices in layout.input_ids, layout.position_ids, layout.rows, layout.labels, layout.results, batch.columns:
        upload(indices, sequences.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "layout.json")
    args = parser.parse_args()
    actor = Actor(qwen_1_5b(), packing_samples=True, use_liger_kernel=True)
    sequences = torch.randint(QWEN_1_5B["vocab_size"], (ROWS, WIDTH), device="cuda")
    sequences[:, :PROMPT] = sequences[::GROUP, :PROMPT].repeat_interleave(GROUP, 0)
    mask = torch.ones_like(sequences)
    actions = mask[:, PROMPT:]
    rows = []
    for share in False, True:
        actor.share_prefixes = share
        with torch.no_grad():
            forward = milliseconds({"forward": partial(actor, sequences, actions, mask)}, 1, 1)["forward"]
        cases = {ranks: partial(lay_out, sequences, mask, actions, share, ranks) for ranks in (1, 8)}
        for ranks, ms in milliseconds(cases, 5, 1).items():
            rows.append({"shared": share, "ranks": ranks, "layout_ms": ms, "forward_ms": forward})
            print(*rows[-1].values(), f"{ms / forward:.2%}", flush=True)
    record(args.out, rows, ["transformers", "numpy", "flash-attn-4"], rows_of=[ROWS, WIDTH], prompt=PROMPT)


if __name__ == "__main__":
    main()
