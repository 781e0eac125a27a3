"""Plots of a concurrency sweep."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure


def plot_sweep(
    file: Path, title: str, concurrency: Sequence[int], panels: Mapping[str, Sequence[Sequence[float]]]
) -> None:
    """Each panel has the repeats at each concurrency. It shows their median and their range."""
    figure = Figure(figsize=(4 * len(panels), 3.4), layout="constrained")
    for axes, (label, repeats) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        axes.plot(concurrency, [median(values) for values in repeats], marker="o")
        axes.fill_between(concurrency, list(map(min, repeats)), list(map(max, repeats)), alpha=0.2)
        axes.set_xscale("log", base=2)
        axes.set_xticks(concurrency, list(map(str, concurrency)))
        axes.set(xlabel="concurrent requests", ylabel=label, ylim=(0, None))
        axes.grid(alpha=0.3)
    figure.suptitle(title, parse_math=False)
    figure.savefig(file, dpi=110)
