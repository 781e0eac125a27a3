"""A sweep as a table and as a plot."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from testbed.perf_analyzer.export import Point

_LATENCIES = {"first_token_ms": "First token", "per_token_ms": "Each later token", "request_ms": "Whole request"}


def table(points: Sequence[Point]) -> str:
    """Markdown that also lines up in a terminal."""
    head = ["Streams", "Tokens in/cached/out", "Requests/s", "Tokens/s", *_LATENCIES.values()]
    rows = [head, *map(_row, points)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * (width - 1) + ":" for width in widths])
    lines = ["| " + " | ".join(map(str.rjust, row, widths)) + " |" for row in rows]
    return "\n".join([*lines, "", "Latencies are p50 / p99, in ms. Tokens/s counts output tokens."])


def _row(point: Point) -> list[str]:
    spreads = [getattr(point, name) for name in _LATENCIES]
    return [
        str(point.concurrency),
        f"{point.prompt_tokens:.0f}/{point.cached_tokens:.0f}/{point.output_tokens:.0f}",
        f"{point.requests_per_second:,.2f}",
        f"{point.tokens_per_second:,.1f}",
        *(f"{spread.p50:,.1f} / {spread.p99:,.1f}" for spread in spreads),
    ]


def plot(points: Sequence[Point], title: str, path: Path) -> None:
    figure = Figure(figsize=(10, 7), layout="constrained")
    figure.suptitle(title)
    throughput, *latencies = figure.subplots(2, 2).flat
    streams = [point.concurrency for point in points]
    throughput.plot(streams, [point.tokens_per_second for point in points], "o-")
    _label(throughput, "Throughput", "output tokens/s", streams)
    for axes, (name, heading) in zip(latencies, _LATENCIES.items(), strict=True):
        axes.plot(streams, [getattr(point, name).p50 for point in points], "o-", label="p50")
        axes.plot(streams, [getattr(point, name).p99 for point in points], "s--", label="p99")
        axes.legend()
        _label(axes, heading, "ms", streams)
    figure.savefig(path, dpi=110)


def _label(axes: Axes, heading: str, unit: str, streams: list[int]) -> None:
    axes.set_xscale("log", base=2)
    axes.set_xticks(streams, list(map(str, streams)))
    axes.minorticks_off()
    axes.set(title=heading, xlabel="concurrent streams", ylabel=unit, ylim=(0, axes.dataLim.y1 * 1.08 or 1))
    axes.grid(alpha=0.3)
