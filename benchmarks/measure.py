"""Timing, memory and the record of a run, shared by the benchmarks."""

import importlib.metadata
import json
import platform
import random
import re
import statistics
from collections.abc import Callable, Hashable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch

Key = TypeVar("Key", bound=Hashable)
RESULTS = Path(__file__).with_name("results")
GIB = 1 << 30
_KINDS = {  # of GPU kernel, by name; the first match counts
    "attention": "flash|Flash",
    "products": "nvjet|gemm|cutlass|cublas|^sweep|^label_scores",
    "other": "",
}


def milliseconds(
    cases: Mapping[Key, Callable[[], object]], rounds: int, calls: int, settle: bool = True
) -> dict[Key, float]:
    """Each case's median over shuffled rounds, so that heat and clock drift fall on all alike. Warm them up first."""
    times: dict[Key, list[float]] = {key: [] for key in cases}
    order, shuffler = list(cases), random.Random(0)
    for _ in range(rounds):
        shuffler.shuffle(order)
        for key in order:
            if settle:  # the allocator, after the previous case; that is nothing beside a call of seconds
                cases[key]()
            times[key].append(milliseconds_once(cases[key], calls))
    return {key: round(statistics.median(values), 3) for key, values in times.items()}


def milliseconds_once(case: Callable[[], object], calls: int = 1) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda.synchronize()
    start.record()
    for _ in range(calls):
        case()
    end.record()
    end.synchronize()
    return round(start.elapsed_time(end) / calls, 3)


def extra_gib(case: Callable[[], object]) -> float:
    """Peak allocated memory over what was held before, results and gradients included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    case()
    return round((torch.cuda.max_memory_allocated() - before) / GIB, 3)


def busy_milliseconds(case: Callable[[], object]) -> dict[str, float]:
    """The GPU's time in one call, by kind of kernel. The rest of the call's time it waits for the host."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        case()
        torch.cuda.synchronize()
    busy = dict.fromkeys(_KINDS, 0.0)
    for kernel in profile.key_averages():
        busy[next(kind for kind, name in _KINDS.items() if re.search(name, kernel.key))] += (
            kernel.self_device_time_total
        )
    return {kind: round(microseconds / 1000, 1) for kind, microseconds in busy.items()}


def record(path: Path, rows: list[dict[str, Any]], packages: list[str], **method: object) -> None:
    """Writes the rows, one a line, under the hardware and versions."""
    found = list(importlib.metadata.distributions())[::-1]  # the first on the path is the one in use
    installed = {d.name.lower().replace("_", "-"): d.version for d in found}
    header = {
        "gpu": torch.cuda.get_device_name(),
        "cuda": torch.version.cuda,
        "python": platform.python_version(),
        "versions": {name: installed.get(name) for name in ["torch", "triton", *packages]},
        **method,
    }
    lines = [f" {json.dumps(key)}: {json.dumps(value)}," for key, value in header.items()]
    body = ",\n".join(f"  {json.dumps(row)}" for row in rows)
    path.write_text("\n".join(["{", *lines, ' "rows": [', body, " ]", "}", ""]))
