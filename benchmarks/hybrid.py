"""Times a training step in Qwen3.5-2B's shape, beside the peers' recipes: `python -m benchmarks.hybrid`.

It needs fla-core, whose kernels every contender uses. They take some minutes to tune themselves on their first call.
"""

import argparse
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from fla.modules.causal_conv1d import causal_conv1d
from torch import Tensor, nn
from transformers import Qwen3_5TextConfig
from transformers.models.qwen3_5 import modeling_qwen3_5

from openrlhf_actor import Actor

from .actors import PACKAGES, Baseline, _twin, ours
from .measure import RESULTS, extra_gib, milliseconds, record
from .models import _random
from .workloads import Batch, train, workload

QWEN3_5_2B = {
    "vocab_size": 248_320,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}


def _give_the_peers_a_packed_convolution() -> None:
    """They would install causal-conv1d, which needs a CUDA compiler. Without one, samples would leak."""
    stock = modeling_qwen3_5.causal_conv1d_fn

    def convolve(x: Tensor, weight: Tensor, bias: Any = None, activation: Any = None, **given: Any) -> Tensor:
        if "cu_seq_lens_q" not in given:
            return stock(x, weight, bias, activation=activation, **given)
        return causal_conv1d(x.mT, weight, bias, activation=activation, cu_seqlens=given["cu_seq_lens_q"])[0].mT

    modeling_qwen3_5.causal_conv1d_fn = convolve


def tree_packed(model: nn.Module, batch: Batch) -> nn.Module:
    from .tree import TreePacked, trl

    actor = TreePacked(model)
    trl.patch_tree_ops(actor.model, "linear_attention")
    actor.collate(batch)
    return actor


def padded(model: nn.Module) -> Actor:
    actor = Actor(_twin(model), use_liger_kernel=True).train()
    actor.gradient_checkpointing_enable()
    return actor


def measure(model: nn.Module, load: str, rounds: int, save: Callable[[dict[str, Any]], None]) -> None:
    """`difference` is the mean distance of a contender's log-probs from the first's, which shows a wrong set-up."""
    batch = workload(load, model.config.vocab_size)
    contenders: dict[str, Callable[[], nn.Module]] = {
        "default": partial(ours, model),  # first, so that the kernels are tuned as they are for a user
        **({"share_prefixes=False": partial(ours, model, share_prefixes=False)} if load == "grouped" else {}),
        "compile_layers=False": partial(ours, model, compile_layers=False),
        "packing_samples=False": partial(padded, model),
        "OpenRLHF": partial(Baseline, model),
        "TRL": partial(tree_packed, model, batch),
    }
    cases, rows, first = {}, {}, None
    for name, build in contenders.items():
        row: dict[str, Any] = {"workload": load, "actor": name}
        try:
            actor = build()
            with torch.no_grad():
                log_probs = actor(*batch[:3])
            first = log_probs if first is None else first
            case = partial(train, actor, batch)
            case()
            row |= {"difference": round(float((log_probs - first)[batch.action_mask].abs().mean()), 4)}
            rows[name], cases[name] = row | {"gib": extra_gib(case)}, case
            print(rows[name], flush=True)
        except Exception as error:
            traceback.print_exc()
            model.zero_grad()
            save(row | {"error": repr(error)[:200]})
    for name, ms in milliseconds(cases, rounds, 1).items():
        save(rows[name] | {"ms": ms})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=["grouped", "long"], default=["grouped", "long"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=RESULTS / "hybrid.json")
    args = parser.parse_args()
    rows = []

    def save(row: dict[str, Any]) -> None:
        print(row, flush=True)
        rows.append(row)
        record(args.out, rows, [*PACKAGES, "fla-core"], rounds=args.rounds)

    _give_the_peers_a_packed_convolution()
    model = _random(Qwen3_5TextConfig(**QWEN3_5_2B))
    for load in args.workloads:
        measure(model, load, args.rounds, save)


if __name__ == "__main__":
    main()
