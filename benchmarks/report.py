"""Writes the tables and the chart of docs/benchmarks.md from the results: `python -m benchmarks.report`."""

import json
import re
from pathlib import Path

from .measure import RESULTS
from .tables import TABLES, rows

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def is_outdated(name: str) -> bool:
    """Whether someone has marked that file of results as being of earlier code. A new run drops the mark."""
    path = RESULTS / f"{name}.json"
    return path.exists() and json.loads(path.read_text()).get("outdated", False)


def filled(page: str) -> str:
    """A comment such as `<!-- head 1024 -->` names the table that follows it."""

    def replace(match: re.Match[str]) -> str:
        if is_outdated(match[2]):
            notice = f"Not measured on the current code. `benchmarks/results/{match[2]}.json` has an earlier run."
            return f"{match[1]}\n| {notice} |\n| --- |\n"
        heading, *body = TABLES[match[2]](*map(int, match[3].split()))
        lines = [" | ".join(["", *map(str, row), ""]).strip() for row in [heading, ["---"] * len(heading), *body]]
        return "\n".join([match[1], *lines, ""])

    return re.sub(r"(<!-- (\w+)([ \d]*) -->)\n(?:\|.*\n)*", replace, page)


def draw(path: Path) -> None:
    from matplotlib.figure import Figure

    def training(model: str, workload: str) -> list[float]:
        load = {"model": model, "workload": workload, "case": "train"}
        return [rows("step", actor=actor, **load)[0]["ms"] for actor in ("OpenRLHF", "default")]

    iteration = [rows("iteration", trainer=name, weights="full")[0]["ms"] for name in ("trl_generate_batch", "ours")]
    sampling = [rows("rollout", case=name, load="64 rows")[0]["ms"] for name in ("generate_batch", "plain")]
    hybrid = [rows("hybrid", actor=actor, workload="grouped")[0]["ms"] for actor in ("OpenRLHF", "default")]
    pairs = {
        "GRPO iteration, 1.5B (TRL)": iteration,
        "Sampling 64 rows, 1.5B (generate_batch)": sampling,
        "Grouped step, 1.5B (OpenRLHF)": training("1.5B", "grouped"),
        "The same under ZeRO-3 (OpenRLHF)": training("1.5B, ZeRO-3", "grouped"),
        **({} if is_outdated("hybrid") else {"Grouped step, Qwen3.5-2B (OpenRLHF)": hybrid}),
        "Long step, 1.5B (OpenRLHF)": training("1.5B", "long"),
        "Long step, 8B LoRA (OpenRLHF)": training("8B, LoRA", "long"),
    }
    figure = Figure(figsize=(8, 2.9), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(pairs), [peer / ours for peer, ours in pairs.values()]), fmt="%.1fx", padding=3)
    axes.axvline(1, color="0.3", linewidth=0.8)
    axes.set_xlabel("Speed against the peer in brackets, on one H100")
    axes.invert_yaxis()
    axes.margins(x=0.08)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text()))
    draw(PAGE.with_suffix(".png"))
