"""Times a whole step, from a padded batch to finished gradients, beside OpenRLHF: `python -m benchmarks.step`."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .actors import PACKAGES, Baseline, ours
from .measure import RESULTS, busy_milliseconds, extra_gib, milliseconds, record
from .models import llama_8b, qwen_1_5b
from .workloads import Batch, score, train, workload

MODELS: dict[str, Callable[[], Any]] = {
    "1.5B": qwen_1_5b,
    "8B, LoRA": partial(llama_8b, quantized=False),
    "8B, QLoRA": partial(llama_8b, quantized=True),
}
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "fused head": {"share_prefixes": False, "attn_implementation": "sdpa"},
    "fused head, shared prefixes": {"attn_implementation": "sdpa"},
    "fused head, flash-attn 4": {"share_prefixes": False},
    "keep_layers=14": {"keep_layers": 14},
}
FEATURES = {  # on the 1.5B model, beside OpenRLHF and the default
    "grouped": ["fused head", "fused head, shared prefixes", "fused head, flash-attn 4"],
    "long": ["fused head", "keep_layers=14"],
    "small": [],
}


def cases_for(actors: dict[str, nn.Module], batch: Batch, features: list[str] | None) -> dict[Any, Callable[[], Any]]:
    names = ["OpenRLHF", "default", *(features or [])]
    cases = {(name, "train"): partial(train, actors[name], batch) for name in names}
    if features is not None:
        cases |= {(name, "score"): partial(score, actors[name], batch) for name in names if "keep" not in name}
    if features:
        idle = batch._replace(advantages=batch.advantages * (torch.arange(len(batch.advantages)) % 2).cuda()[:, None])
        cases["half the advantages 0", "train"] = partial(train, actors["default"], idle)
    return cases


def measure(name: str, rounds: int) -> list[dict[str, Any]]:
    model, rows = MODELS[name](), []
    variants = VARIANTS if name == "1.5B" else {"default": {}}
    actors = {"OpenRLHF": Baseline(model)} | {label: ours(model, **options) for label, options in variants.items()}
    for load, features in (FEATURES if name == "1.5B" else dict.fromkeys(["grouped", "long"])).items():
        torch.compiler.reset()  # OpenRLHF's entropy is compiled for each shape, at its fastest
        batch = workload(load, model.config.vocab_size)
        cases = cases_for(actors, batch, features)
        for case in cases.values():
            case()
        memory = {key: extra_gib(case) for key, case in cases.items()}
        # A small step is bound by the host, and so noisy; an 8B step is long and steady.
        effort = (3 * rounds, 3) if load == "small" else (rounds if features else 1, 1)
        times = milliseconds(cases, *effort)
        for key, case in cases.items():
            row = {"model": name, "workload": load, "actor": key[0], "case": key[1], "ms": times[key]}
            profiled = features is not None and key[0] in ("OpenRLHF", "default")
            rows.append(row | {"gib": memory[key]} | ({"busy_ms": busy_milliseconds(case)} if profiled else {}))
            print(*rows[-1].values(), flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=RESULTS / "step.json")
    args = parser.parse_args()
    rows = []
    for name in args.models:
        rows += measure(name, args.rounds)
        record(args.out, rows, PACKAGES, rounds=args.rounds)  # a later model may not fit a smaller card


if __name__ == "__main__":
    main()
