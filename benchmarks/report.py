"""Writes the tables and the chart of docs/benchmarks.md from the results: `python -m benchmarks.report`."""

import re
from contextlib import suppress
from pathlib import Path

from .tables import TABLES, OutdatedError, rows

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
# Each bar's file of results, the column that tells the peer from ours, those two, and what selects their rows.
_ACTORS = "actor", ("OpenRLHF", "default")
_STEP = {"model": "1.5B", "workload": "grouped", "case": "train"}
_BARS = {
    "GRPO iteration, 1.5B (TRL)": ("iteration", "trainer", ("trl_generate_batch", "ours"), {"weights": "full"}),
    "Sampling 64 rows, 1.5B (generate_batch)": ("rollout", "case", ("generate_batch", "plain"), {"load": "64 rows"}),
    "Grouped step, 1.5B (OpenRLHF)": ("step", *_ACTORS, _STEP),
    "The same under ZeRO-3 (OpenRLHF)": ("step", *_ACTORS, _STEP | {"model": "1.5B, ZeRO-3"}),
    "Grouped step, Qwen3.5-2B (OpenRLHF)": ("hybrid", *_ACTORS, {"workload": "grouped"}),
    "Long step, 1.5B (OpenRLHF)": ("step", *_ACTORS, _STEP | {"workload": "long"}),
    "Long step, 8B LoRA (OpenRLHF)": ("step", *_ACTORS, _STEP | {"model": "8B, LoRA", "workload": "long"}),
}


def filled(page: str) -> str:
    """A comment such as `<!-- head 1024 -->` names the table that follows it."""

    def replace(match: re.Match[str]) -> str:
        try:
            heading, *body = TABLES[match[2]](*map(int, match[3].split()))
        except OutdatedError as notice:
            heading, body = [notice], []
        lines = [" | ".join(["", *map(str, row), ""]).strip() for row in [heading, ["---"] * len(heading), *body]]
        return "\n".join([match[1], *lines, ""])

    return re.sub(r"(<!-- (\w+)([ \d]*) -->)\n(?:\|.*\n)*", replace, page)


def draw(path: Path) -> None:
    from matplotlib.figure import Figure

    speedups = {}
    for label, (name, column, sides, wanted) in _BARS.items():
        with suppress(OutdatedError):
            peer, ours = (rows(name, **wanted, **{column: side})[0]["ms"] for side in sides)
            speedups[label] = peer / ours
    figure = Figure(figsize=(8, 2.9), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(speedups), list(speedups.values())), fmt="%.1fx", padding=3)
    axes.axvline(1, color="0.3", linewidth=0.8)
    axes.set_xlabel("Speed against the peer in brackets, on one H100")
    axes.invert_yaxis()
    axes.margins(x=0.08)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    PAGE.write_text(filled(PAGE.read_text()))
    draw(PAGE.with_suffix(".png"))
