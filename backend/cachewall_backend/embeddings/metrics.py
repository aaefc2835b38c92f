"""An embedding model's metrics. None names a tenant."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_GAUGES = {
    "waiting": "Requests for embeddings that wait for a turn",
    "request_bytes": "Host memory that open requests for embeddings hold",
}
COUNTERS = {
    "inputs": "Inputs embedded",
    "tokens": "Tokens of the inputs embedded",
    "refused_too_long": "Requests with an input beyond the model's length",
    "refused_queue_full": "Requests whose owner had too many open",
    "refused_over_budget": "Requests that needed more CPU time or memory than one may have",
    "refused_memory_full": "Requests that gave way when the memory for open requests was full",
}


def prometheus_text(stats: dict[str, int]) -> bytes:
    """Return the values of the gauges and the counters in Prometheus's format."""
    return generate_latest(_StatsCollector(stats))


class _StatsCollector(Collector):
    def __init__(self, stats: dict[str, int]) -> None:
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        for name, description in _GAUGES.items():
            yield GaugeMetricFamily(f"cachewall_backend_embedding_{name}", description, self._stats[name])
        for name, description in COUNTERS.items():
            yield CounterMetricFamily(f"cachewall_backend_embedding_{name}", description, self._stats[name])
