"""The engine step's metrics, on Triton's own `/metrics`."""

from typing import Any

import triton_python_backend_utils as pb

from triton_tally.generate.metrics import BUCKETS, COUNTERS, GAUGES, HISTOGRAMS, OUTCOMES, REQUESTS


class TritonMeters:
    def __init__(self, model: str) -> None:
        self._labels = {"model": model}
        self._metrics: dict[str, Any] = {}
        self._families: list[Any] = []  # a metric dies with its family
        kinds = pb.MetricFamily
        try:
            requests = self._family(REQUESTS, "Admitted requests that have ended", kinds.COUNTER)
        except pb.TritonModelException:  # the server runs with --allow-metrics=false
            return
        self._metrics |= {
            outcome: requests.Metric(labels=self._labels | {"finish_reason": outcome}) for outcome in OUTCOMES
        }
        for declared, kind in ((COUNTERS, kinds.COUNTER), (HISTOGRAMS, kinds.HISTOGRAM)):
            extra = {"buckets": BUCKETS} if declared is HISTOGRAMS else {}
            for name, description in declared.items():
                self._metrics[name] = self._family(name, description, kind).Metric(labels=self._labels, **extra)

    def add(self, name: str, amount: int) -> None:
        if self._metrics:
            self._metrics[name].increment(amount)

    def set(self, name: str, value: int) -> None:
        """A gauge appears with its first value, so one that the engine cannot give is absent and not 0."""
        if self._metrics:
            if name not in self._metrics:
                self._metrics[name] = self._family(name, GAUGES[name], pb.MetricFamily.GAUGE).Metric(
                    labels=self._labels
                )
            self._metrics[name].set(value)

    def observe(self, name: str, seconds: float) -> None:
        if self._metrics:
            self._metrics[name].observe(seconds)

    def _family(self, name: str, description: str, kind: Any) -> Any:
        self._families.append(pb.MetricFamily(name=name, description=description, kind=kind))
        return self._families[-1]
