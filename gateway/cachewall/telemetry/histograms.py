"""Histograms kept as plain counts, which the OpenTelemetry SDK reads when it collects.

The SDK's own histograms cost a request more than all the walls do.
"""

import time
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from opentelemetry.sdk.metrics import export
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from cachewall.telemetry.conventions import Attributes

AttributesOfKey = Callable[[Any], Attributes]


class Histogram:
    """A histogram with one series for each key. Keys are turned into attributes only when it is collected."""

    def __init__(self, name: str, unit: str, bounds: Iterable[float], attributes_of: AttributesOfKey) -> None:
        self._name = name
        self._unit = unit
        self._bounds = list(bounds)
        self._attributes_of = attributes_of
        # A series is the count in each bucket and then the sum, in one list so that another thread copies it whole.
        self._series: dict[Hashable, list[float]] = {}
        self._started_ns = time.time_ns()

    def record(self, key: Hashable, value: float) -> None:
        """Add a value to a key's series."""
        series = self._series.get(key)
        if series is None:
            bucket_count = len(self._bounds) + 1
            series = [0] * (bucket_count + 1)
            self._series[key] = series
        series[bisect_left(self._bounds, value)] += 1
        series[-1] += value

    def collect(self) -> export.Metric | None:
        """Return all series in the SDK's form, or None if there are none. This is called on another thread."""
        now_ns = time.time_ns()
        points = [self._data_point(key, series, now_ns) for key, series in dict(self._series).items()]
        if not points:
            return None
        data = export.Histogram(points, export.AggregationTemporality.CUMULATIVE)
        return export.Metric(name=self._name, description="", unit=self._unit, data=data)

    def _data_point(self, key: Hashable, series: list[float], now_ns: int) -> export.HistogramDataPoint:
        *buckets, total = series
        bucket_counts = [int(count) for count in buckets]
        return export.HistogramDataPoint(
            attributes=self._attributes_of(key),
            start_time_unix_nano=self._started_ns,
            time_unix_nano=now_ns,
            count=sum(bucket_counts),
            sum=total,
            bucket_counts=bucket_counts,
            explicit_bounds=self._bounds,
            min=None,
            max=None,
        )


class HistogramProducer(export.MetricProducer):
    """Hands a set of histograms to the SDK's readers."""

    def __init__(self) -> None:
        self._histograms: list[Histogram] = []

    def add(self, name: str, unit: str, bounds: Iterable[float], attributes_of: AttributesOfKey) -> Histogram:
        """Create a histogram whose buckets end at `bounds`, with one more above the last."""
        histogram = Histogram(name, unit, bounds, attributes_of)
        self._histograms.append(histogram)
        return histogram

    def produce(self, timeout_millis: float = 10_000) -> list[export.ScopeMetrics]:
        """Collect every histogram that has a value."""
        collected = [histogram.collect() for histogram in self._histograms]
        metrics = [metric for metric in collected if metric is not None]
        # The name differs from the meter's, as the OTLP encoder keeps only one of two scopes with the same name.
        scope = InstrumentationScope("cachewall.histograms")
        return [export.ScopeMetrics(scope=scope, metrics=metrics, schema_url="")]
