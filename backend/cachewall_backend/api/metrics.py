"""The engine's metrics, for `/stats` and for Prometheus. None names a tenant."""

from collections.abc import Iterator

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from cachewall_backend.engine.engine import Engine

_GAUGES = {"running": "Sequences that hold pages", "waiting": "Sequences in the queue", "kv_tokens": "The pool's size"}
_COUNTERS = {
    "preemptions": "Sequences that gave up their pages",
    "ownership_violations": "Sequences stopped by the check of a page's stamp",
    "refused_too_long": "Requests beyond the advertised length",
    "refused_queue_full": "Requests that found the queue full",
    "refused_over_budget": "Requests that needed more CPU time or memory than one may have",
    "refused_memory_full": "Requests that gave way when the memory for open requests was full",
    "zeroed_pages": "Pages zeroed before reuse",
    "expired_pages": "Cached pages that outlived --cache-seconds",
    "transfers": "Prompts requested from a prefill worker",
    "failed_transfers": "Those of them that failed their request",
    "transferred_tokens": "Tokens whose KV came from a prefill worker",
    "prompt_tokens": "Prompt tokens of the sequences that started",
    "cached_tokens": "Those of them that came from the cache",
    "generated_tokens": "Tokens generated",
}


def engine_stats(engine: Engine) -> dict[str, object]:
    """Return the engine's part of `/stats`."""
    return {
        "kernels": engine.model.kernels,
        "pages": engine.scheduler.pool.counts()._asdict(),
        **_gauge_values(engine),
        **_counter_values(engine),
    }


def prometheus_text(engine: Engine) -> bytes:
    """Return the engine's part of `/metrics`."""
    return generate_latest(_EngineCollector(engine))


class _EngineCollector(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        for name, value in _gauge_values(self._engine).items():
            yield GaugeMetricFamily(f"cachewall_backend_{name}", _GAUGES[name], value)
        for name, value in _counter_values(self._engine).items():
            yield CounterMetricFamily(f"cachewall_backend_{name}", _COUNTERS[name], value)
        counts = self._engine.scheduler.pool.counts()
        pages = GaugeMetricFamily("cachewall_backend_pages", "Pages, by state", labels=["state"])
        pages.add_metric(["free"], counts.free)
        pages.add_metric(["cached"], counts.cached)
        pages.add_metric(["held"], counts.held)
        yield pages


def _gauge_values(engine: Engine) -> dict[str, int]:
    return {
        "running": len(engine.scheduler.running),
        "waiting": len(engine.scheduler.waiting),
        "kv_tokens": engine.capacity.kv_tokens,
    }


def _counter_values(engine: Engine) -> dict[str, int]:
    counts = engine.counts + engine.scheduler.counts + engine.scheduler.pool.events
    return {name: counts[name] for name in _COUNTERS}
