"""Times a whole step, from a padded batch to finished gradients, beside its peers: `python -m benchmarks.step`."""

import argparse
import gc
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .actors import PACKAGES, Baseline, ours
from .engines import in_engine
from .measure import RESULTS, busy_milliseconds, extra_gib, milliseconds, record
from .models import llama_8b, qwen_1_5b
from .workloads import score, train, workload

VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    "share_prefixes=False": {"share_prefixes": False},
    "compile_layers=False": {"compile_layers": False},
    "keep_layers=20": {"keep_layers": 20},
}


class Setting(NamedTuple):
    model: Callable[[], Any]
    workloads: dict[str, list[str]]  # and the actors that each times beside OpenRLHF and the default
    lora: bool = False
    zero_stage: int | None = None


SETTINGS = {
    "1.5B": Setting(
        qwen_1_5b,
        {
            "grouped": ["TRL", "share_prefixes=False", "compile_layers=False"],
            "long": ["keep_layers=20"],
            "small": [],
        },
    ),
    "1.5B, ZeRO-2": Setting(qwen_1_5b, {"grouped": []}, zero_stage=2),
    "8B, LoRA": Setting(partial(llama_8b, quantized=False), {"grouped": [], "long": []}, lora=True),
    "8B, QLoRA": Setting(partial(llama_8b, quantized=True), {"long": []}, lora=True),
    # Last: it replaces `torch.nn.functional.linear` for the rest of the process.
    "1.5B, ZeRO-3": Setting(qwen_1_5b, {"grouped": []}, zero_stage=3),
}


def build(name: str, model: Any, setting: Setting) -> Any:
    if name == "TRL":
        from .tree import TreePacked

        return TreePacked(model)
    model = model if setting.zero_stage is None else setting.model()  # an engine takes the weights for itself
    actor = Baseline(model, setting.lora) if name == "OpenRLHF" else ours(model, setting.lora, **VARIANTS[name])
    return actor if setting.zero_stage is None else in_engine(actor, setting.zero_stage)


def measure(label: str, rounds: int) -> list[dict[str, Any]]:
    setting, rows, actors = SETTINGS[label], [], {}
    model = setting.model()
    for load, others in setting.workloads.items():
        batch, cases = workload(load, model.config.vocab_size), {}
        for name in "OpenRLHF", "default", *others:
            actor = actors[name] = actors.get(name) or build(name, model, setting)
            if name == "TRL":
                actor.collate(batch)
            cases[name, "train"] = partial(train, actor, batch)
            if label == "1.5B" and name in ("OpenRLHF", "default", "TRL"):
                cases[name, "score"] = partial(score, actor, batch)
        for key, case in cases.items():
            start = time.perf_counter()
            for _ in range(3 if setting.zero_stage == 3 else 1):  # it records one step, and then prefetches
                case()
            print(label, load, *key, f"warmed up in {time.perf_counter() - start:.1f} s", flush=True)
        memory = {key: extra_gib(case) for key, case in cases.items()}
        # A small step is bound by the host, and so noisy; a long one is steady.
        effort = min(rounds, 3) if setting.lora or load == "long" else rounds * (3 if load == "small" else 1)
        times = milliseconds(cases, effort, calls=2 if load == "small" else 1, settle=not setting.lora)
        for (name, kind), case in cases.items():
            row = {"model": label, "workload": load, "actor": name, "case": kind}
            row |= {"ms": times[name, kind], "gib": memory[name, kind]}
            profiled = kind == "train" and load != "small" and name in ("default", "keep_layers=20")
            rows.append(row | ({"busy_ms": busy_milliseconds(case)} if profiled else {}))
            print(*rows[-1].values(), flush=True)
    for actor in actors.values() if setting.zero_stage else []:
        actor.model.destroy()
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=RESULTS / "step.json")
    args = parser.parse_args()
    rows, Baseline.exact_shapes = [], True
    torch._dynamo.config.recompile_limit = 64
    for label in args.models:
        rows += measure(label, args.rounds)
        record(args.out, rows, PACKAGES, rounds=args.rounds)  # a later model may not fit a smaller card
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
