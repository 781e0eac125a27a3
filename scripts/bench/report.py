"""The benchmark's table, JSON and plot."""

import dataclasses
import json
import os
import platform
import re
from pathlib import Path

from matplotlib.figure import Figure as Canvas

from scripts.bench.results import Figure

_COLOURS = {"met": "tab:green", "missed": "tab:red"}


def write_report(figures: list[Figure], folder: Path) -> str:
    """Writes targets.json, targets.md and targets.png, and gives the table."""
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    machine = {"cpu": names[0], "cores": len(os.sched_getaffinity(0)), "python": platform.python_version()}
    rows = [dataclasses.asdict(f) | {"median": f.median, "verdict": f.verdict} for f in figures]
    lines = ["| Measure | Median | Range | Target | |", "|---|---|---|---|---|"]
    for f in figures:
        spread = f"{number(min(f.values))} to {number(max(f.values))}" if len(f.values) > 1 else ""
        lines.append(f"| {f.name} | {number(f.median)} {f.unit} | {spread} | {f.target} | {f.verdict} |")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "targets.json").write_text(json.dumps({"machine": machine, "figures": rows}, indent=1))
    (folder / "targets.md").write_text("\n".join(lines) + "\n")
    _plot([f for f in figures if f.target], folder / "targets.png")
    return "\n".join(lines)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _plot(figures: list[Figure], file: Path) -> None:
    canvas = Canvas(figsize=(10, 1 + 0.27 * len(figures)), layout="constrained")
    axes = canvas.subplots()
    for row, f in enumerate(figures):
        margins = [v / f.at_least if f.at_least else (f.at_most or 0) / max(v, 1e-9) for v in (f.median, *f.values)]
        axes.plot([min(margins), max(margins)], [row, row], color=_COLOURS[f.verdict], alpha=0.5)
        axes.plot(margins[0], row, "o", color=_COLOURS[f.verdict])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(figures)), [f.name for f in figures], fontsize=8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="margin over the target: median and range", ylim=(len(figures), -1))
    axes.grid(alpha=0.3)
    canvas.savefig(file, dpi=100)
