"""Histograms as plain counts that the SDK reads when it collects. Its own cost a request more than all the walls do."""

import time
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from opentelemetry.sdk.metrics import export
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from cachewall.telemetry.conventions import Attributes


class Histogram:
    def __init__(self, name: str, unit: str, bounds: Iterable[float], attributes: Callable[[Any], Attributes]) -> None:
        self._name, self._unit, self._bounds, self._attributes = name, unit, list(bounds), attributes
        self._series: dict[Hashable, list[float]] = {}  # the count in each bucket, and last the sum
        self._started = time.time_ns()

    def record(self, key: Hashable, value: float) -> None:
        if (series := self._series.get(key)) is None:
            series = self._series[key] = [0] * (len(self._bounds) + 2)
        series[bisect_left(self._bounds, value)] += 1
        series[-1] += value

    def metric(self) -> export.Metric | None:
        """It is called on another thread."""
        points, now = [], time.time_ns()
        for key, (*buckets, total) in dict(self._series).items():
            counts, times = list(map(int, buckets)), (self._started, now)
            points.append(
                export.HistogramDataPoint(
                    self._attributes(key), *times, sum(counts), total, counts, self._bounds, None, None
                )
            )
        data = export.Histogram(points, export.AggregationTemporality.CUMULATIVE)
        return export.Metric(self._name, "", self._unit, data) if points else None


class Histograms(export.MetricProducer):
    def __init__(self) -> None:
        self._all: list[Histogram] = []

    def add(self, name: str, unit: str, bounds: Iterable[float], attributes: Callable[[Any], Attributes]) -> Histogram:
        self._all.append(Histogram(name, unit, bounds, attributes))
        return self._all[-1]

    def produce(self, timeout_millis: float = 10_000) -> list[export.ScopeMetrics]:
        metrics = [metric for histogram in self._all if (metric := histogram.metric())]
        # The OTLP encoder keeps only one of two scopes with the same name.
        return [export.ScopeMetrics(InstrumentationScope("cachewall.histograms"), metrics, "")]
