"""Writes the tables and the chart of docs/benchmarks.md from the results: `python -m benchmarks.report`."""

import json
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .measure import RESULTS

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
CASES = {"no grad": "No gradient", "frozen": "Frozen head", "trained": "Trained head", "entropy": "+ entropy gradient"}
Row = dict[str, Any]
Table = list[list[object]]  # the first row is the heading


def rows(name: str, **wanted: object) -> list[Row]:
    found = json.loads((RESULTS / f"{name}.json").read_text())["rows"]
    return [row for row in found if wanted.items() <= row.items()]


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
    return [["Workload", "", "", "Products", "Attention", "Other kernels", "The rest"]] + [
        [row["workload"], row["case"], row["actor"], busy["products"], busy["attention"], busy["other"], f"{rest:.1f}"]
        for row in rows("step")
        if (busy := row.get("busy_ms"))
        for rest in [row["ms"] - sum(busy.values())]
    ]


def longest() -> Table:
    return [["", "Tokens", "Extra GiB"]] + [
        [r["actor"], f"{r['tokens']:,}", f"{r['gib']:.1f}"] for r in rows("longest")
    ]


def soak() -> Table:
    steps = rows("soak")[json.loads((RESULTS / "soak.json").read_text())["warm_up"] :]

    def span(key: str) -> str:
        return f"{min(row[key] for row in steps):,} to {max(row[key] for row in steps):,}"

    return [
        [f"Over {len(steps)} steps", ""],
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


TABLES: dict[str, Callable[..., Table]] = {
    table.__name__: table for table in (head, errors, step, profile, longest, soak, ring, layout)
}


def filled(page: str) -> str:
    """A comment such as `<!-- head 1024 -->` names the table that follows it."""

    def replace(match: re.Match[str]) -> str:
        heading, *body = TABLES[match[2]](*map(int, match[3].split()))
        lines = [" | ".join(["", *map(str, row), ""]).strip() for row in [heading, ["---"] * len(heading), *body]]
        return "\n".join([match[1], *lines, ""])

    return re.sub(r"(<!-- (\w+)([ \d]*) -->)\n(?:\|.*\n)*", replace, page)


def draw(path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    loads = [key for key in distinct(rows("step"), "model", "workload") if key["workload"] != "small"]
    panels = {"ms": "Training step, ms", "gib": "Extra memory, GiB"}
    for axes, (field, title) in zip(figure.subplots(1, 2, sharey=True), panels.items(), strict=True):
        for offset, actor, label, colour in (-0.2, "OpenRLHF", "OpenRLHF", "0.7"), (0.2, "default", "ours", "C0"):
            values = [rows("step", actor=actor, case="train", **load)[0][field] for load in loads]
            bars = axes.barh([at + offset for at in range(len(loads))], values, 0.4, label=label, color=colour)
            axes.bar_label(bars, fmt="%.0f" if field == "ms" else "%.1f", padding=2, fontsize=8)
        axes.set(title=title, yticks=range(len(loads)), yticklabels=[", ".join(load.values()) for load in loads])
        axes.set_ylim(len(loads) - 0.4, -0.6)
        axes.margins(x=0.12)
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text()))
    draw(PAGE.with_suffix(".png"))
