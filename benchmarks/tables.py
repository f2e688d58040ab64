"""The tables of docs/benchmarks.md, each from a file of results."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from .measure import GIB, RESULTS

BYTES_A_MILLISECOND = 3e9  # of an H100's memory, in a large copy
CASES = {"no grad": "No gradient", "frozen": "Frozen head", "trained": "Trained head", "entropy": "+ entropy gradient"}
Row = dict[str, Any]
Table = list[list[object]]  # the first row is the heading


class OutdatedError(Exception):
    """A file of results is marked as being of earlier code. A new run drops the mark."""


def results(name: str) -> dict[str, Any]:
    found = json.loads((RESULTS / f"{name}.json").read_text())
    if found.get("outdated"):
        raise OutdatedError(f"Not measured on the current code. `benchmarks/results/{name}.json` has an earlier run.")
    return found


def rows(name: str, **wanted: object) -> list[Row]:
    return [row for row in results(name)["rows"] if wanted.items() <= row.items()]


def distinct(found: Iterable[Row], *keys: str) -> list[dict[str, Any]]:
    return [dict(zip(keys, values, strict=True)) for values in dict.fromkeys(tuple(r[k] for k in keys) for r in found)]


def cost(name: str, **wanted: object) -> str:
    return "".join(f"{row['ms']:.1f} ({row['gib']:.1f})" for row in rows(name, **wanted))


def head(tokens: int) -> Table:
    return [["Hidden size", "", *CASES.values()]] + [
        [*key.values(), *(cost("head", tokens=tokens, case=case, **key) for case in CASES)]
        for key in distinct(rows("head", tokens=tokens), "hidden", "head")
    ]


def errors() -> Table:
    names = "log_prob_error", "entropy_error", "hidden_grad_error", "weight_grad_error"
    return [["Hidden size", "", "Log-prob", "Entropy", "Gradient of `hidden`", "Gradient of `weight`"]] + [
        [row["hidden"], row["head"], *(f"{row[name]:.1e}" for name in names)] for row in rows("head", case="error")
    ]


def step() -> Table:
    table: Table = [["Model", "Workload", "", "Training", "Speed-up", "Scoring", "Speed-up"]]
    for key in distinct(rows("step"), "model", "workload", "actor"):
        table.append(list(key.values()))
        for case in "train", "score":
            pairs = zip(
                *(rows("step", case=case, **key | change) for change in ({}, {"actor": "OpenRLHF"})), strict=False
            )
            table[-1] += [cost("step", case=case, **key), "".join(f"{b['ms'] / a['ms']:.2f}x" for a, b in pairs)]
    return table


def profile() -> Table:
    return [["Model", "Workload", "", "Products", "Attention", "Other kernels", "The rest"]] + [
        [row["model"], row["workload"], row["actor"], busy["products"], busy["attention"], busy["other"], f"{rest:.1f}"]
        for row in rows("step")
        if (busy := row.get("busy_ms"))
        for rest in [row["ms"] - sum(busy.values())]
    ]


def longest() -> Table:
    return [["", "Tokens", "Extra GiB", "Host GiB"]] + [
        [r["actor"], f"{r['tokens']:,}", f"{r['gib']:.1f}", r.get("host_gib", "")]
        for r in rows("longest")
        if r["actor"] != "cost"
    ]


def offload() -> Table:
    return [["Tokens", "Default", "`offload=True`", "Cost"]] + [
        [f"{r['tokens']:,}", f"{plain:.0f} ({r['plain_gib']:.1f})", f"{r['ms']:.0f} ({r['gib']:.1f})", f"{cost:.1%}"]
        for r in rows("longest", actor="cost")
        for plain, cost in [(r["plain_ms"], r["ms"] / r["plain_ms"] - 1)]
    ]


def iteration() -> Table:
    table: Table = [["Weights", "", "Iteration", "Of that, sampling", "Peak GiB", "Speed-up"]]
    for key in distinct(rows("iteration"), "weights"):
        best = min(row["ms"] for row in rows("iteration", **key) if row["trainer"] != "ours")
        for r in rows("iteration", **key):
            times = f"{r['ms']:.0f}", f"{r['sample_ms']:.0f}"
            table.append([r["weights"], r["trainer"], *times, r["gib"], f"{best / r['ms']:.2f}x"])
    return table


def rollout() -> Table:
    names = {"plain": "1.5B", "lora": "1.5B, LoRA", "zero3": "1.5B, ZeRO-3", "qlora_8b": "8B, QLoRA"}
    table: Table = [["Model", "Batch", "Ours", "`generate_batch`", "Speed-up", "Floor", "Gap: mean, largest, bias"]]
    for case, name in names.items():
        for r in rows("rollout", case=case):
            peers = [p["ms"] for p in rows("rollout", case="generate_batch", load=r["load"]) if case == "plain"]
            beside = [f"{peers[0]:.0f}", f"{peers[0] / r['ms']:.2f}x"] if peers else ["", ""]
            gap = f"{r['gap_mean']:.3f}, {r['gap_max']:.2f}, {r['gap_bias']:+.4f}" if "gap_mean" in r else ""
            floor = r["read_gib"] * GIB / BYTES_A_MILLISECOND
            table.append([name, r["load"], f"{r['ms']:.0f} ({r['gib']:.1f})", *beside, f"{floor:.0f}", gap])
    return table


def hybrid() -> Table:
    table: Table = [["Workload", "", "Time", "Speed-up", "Distance of log-probs"]]
    for r in rows("hybrid"):
        [peer] = [p for p in rows("hybrid", workload=r["workload"]) if p["actor"] in ("OpenRLHF", "generate")]
        times = f"{r['ms']:.1f} ({r['gib']:.1f})", f"{peer['ms'] / r['ms']:.2f}x"
        distance = r.get("gap_mean") or r.get("difference")
        table.append([r["workload"], r["actor"], *times, f"{distance:.3f}" if distance else ""])
    return table


def readouts() -> Table:
    heads = [key["head"] for key in distinct(rows("readouts"), "head")]
    table: Table = [["", *heads, "Against the best peer"]]
    for key in distinct(rows("readouts"), "case"):
        times = {row["head"]: row["ms"] for row in rows("readouts", **key) if row["ms"]}
        cells = [cost("readouts", head=head, **key) if head in times else "" for head in heads]
        ours = times.pop("ours")
        table.append([key["case"], *cells, f"{min(times.values()) / ours:.2f}x"])
    return table


def readout_errors() -> Table:
    names = "value_error", "hidden_grad_error", "weight_grad_error"
    return [["", "", "Value", "Gradient of `hidden`", "Gradient of `weight`"]] + [
        [row["case"], row["head"], *(f"{row[name]:.1e}" if name in row else "" for name in names)]
        for row in rows("readouts")
        if row["ms"]
    ]


def soak() -> Table:
    steps = rows("soak")[results("soak")["warm_up"] :]

    def span(key: str) -> str:
        return f"{min(row[key] for row in steps):,} to {max(row[key] for row in steps):,}"

    return [
        [f"Over {len(steps)} steps", ""],
        ["Seconds for the first step of the warm-up", f"{rows('soak')[0]['seconds']:.0f}"],
        ["Tokens in a batch", span("tokens")],
        ["GiB allocated after a step", span("held_gib")],
        ["GiB in PyTorch's cache", span("reserved_gib")],
        ["Steps since the cache last grew", sum(row["reserved_gib"] == steps[-1]["reserved_gib"] for row in steps) - 1],
        ["Kernels compiled", ", ".join(name for row in steps for name in row["compiled"]) or "none"],
        ["Loss, first and last", f"{steps[0]['loss']:.3f}, {steps[-1]['loss']:.3f}"],
        ["Largest difference from OpenRLHF's loss", f"{max(abs(r['loss'] - r['baseline_loss']) for r in steps):.3f}"],
    ]


def ring() -> Table:
    return [["Kernel", "Batch", "Split", "Whole batch / 8", "Slowest rank", "Share of an even split"]] + [
        [
            r["kernel"],
            r["workload"],
            r["split"],
            f"{r['whole_ms'] / 8:.1f}",
            f"{slowest:.1f}",
            f"{r['share_of_even']:.1%}",
        ]
        for r in rows("ring")
        for slowest in [max(r["rank_ms"])]
    ]


def layout() -> Table:
    return [["Shared prefixes", "Ranks", "Layout", "Forward", "Share"]] + [
        ["yes" if r["shared"] else "no", r["ranks"], f"{ms:.1f}", f"{forward:.0f}", f"{ms / forward:.2%}"]
        for r in rows("layout")
        for ms, forward in [(r["layout_ms"], r["forward_ms"])]
    ]


_STEPS = iteration, rollout, step, profile, longest, offload, soak, hybrid
_PARTS = head, errors, readouts, readout_errors, ring, layout
TABLES: dict[str, Callable[..., Table]] = {table.__name__: table for table in (*_STEPS, *_PARTS)}
