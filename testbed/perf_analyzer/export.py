"""Figures from perf_analyzer's profile export.

Its own summary counts responses, which can hold several tokens, and divides by whole seconds. The export has
each response's time and the server's token counts.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from triton_tally.runtime.errors import TallyError


@dataclass(frozen=True)
class Spread:
    p50: float
    p99: float


@dataclass(frozen=True)
class Point:
    """One concurrency. Token counts are means over the requests."""

    concurrency: int
    requests: int
    prompt_tokens: float
    cached_tokens: float
    output_tokens: float
    requests_per_second: float
    tokens_per_second: float
    first_token_ms: Spread
    per_token_ms: Spread
    request_ms: Spread


def read(export: dict[str, Any], sent: int) -> Point:
    (experiment,) = export["experiments"]
    requests = [request for request in experiment["requests"] if _finished(request)]
    if len(requests) < sent:
        raise TallyError(f"{sent - len(requests)} of {sent} requests failed")
    stamps = np.array([[r["timestamp"], *(r["response_timestamps"][i] for i in (0, -1))] for r in requests])
    start, first, last = (stamps - stamps.min()).T / 1e6
    seconds = last.max() / 1e3
    tokens = _column(requests, -1, "output_token_len")
    later_tokens = tokens - _column(requests, 0, "output_token_len")
    return Point(
        concurrency=experiment["experiment"]["value"],
        requests=len(requests),
        prompt_tokens=_column(requests, -1, "input_token_len").mean(),
        cached_tokens=_column(requests, -1, "cached_token_len").mean(),
        output_tokens=tokens.mean(),
        requests_per_second=len(requests) / seconds,
        tokens_per_second=tokens.sum() / seconds,
        first_token_ms=_spread(first - start),
        per_token_ms=_spread((last - first) / np.maximum(later_tokens, 1)),
        request_ms=_spread(last - start),
    )


def _finished(request: dict[str, Any]) -> bool:
    outputs = request["response_outputs"]
    return bool(outputs) and outputs[-1].get("finish_reason") in ("length", "stop")


def _column(requests: list[dict[str, Any]], response: int, name: str) -> np.ndarray:
    return np.array([request["response_outputs"][response][name] for request in requests])


def _spread(values: np.ndarray) -> Spread:
    return Spread(*np.percentile(values, [50, 99]).tolist())
