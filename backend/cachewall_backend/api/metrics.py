"""The engine's figures, for `/stats` and for Prometheus. None names a tenant."""

from collections.abc import Iterator
from importlib.metadata import version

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
    "zeroed_pages": "Pages zeroed before reuse",
    "expired_pages": "Cached pages that outlived --cache-seconds",
    "transfers": "Prompts ordered from a prefill worker",
    "failed_transfers": "Those of them that failed their request",
    "transferred_tokens": "Tokens whose KV came from a prefill worker",
    "prompt_tokens": "Prompt tokens of the sequences that started",
    "cached_tokens": "Those of them that came from the cache",
    "generated_tokens": "Tokens generated",
}


def stats_of(engine: Engine) -> dict[str, object]:
    return {
        "version": version("cachewall"),
        "kernels": engine.model.kernels,
        "pages": engine.scheduler.pool.counts()._asdict(),
        **_figures(engine),
    }


def exposition(engine: Engine) -> bytes:
    class Figures(Collector):
        def collect(self) -> Iterator[Metric]:
            for name, value in _figures(engine).items():
                family = GaugeMetricFamily if name in _GAUGES else CounterMetricFamily
                yield family(f"cachewall_backend_{name}", (_GAUGES | _COUNTERS)[name], value)
            pages = GaugeMetricFamily("cachewall_backend_pages", "Pages, by state", labels=["state"])
            for state, count in list(engine.scheduler.pool.counts()._asdict().items())[1:]:
                pages.add_metric([state], count)
            yield pages

    return generate_latest(Figures())


def _figures(engine: Engine) -> dict[str, int]:
    scheduler = engine.scheduler
    counts = engine.counts + scheduler.counts + scheduler.pool.events
    gauges = {
        "running": len(scheduler.running),
        "waiting": len(scheduler.waiting),
        "kv_tokens": engine.capacity.kv_tokens,
    }
    return gauges | {name: counts[name] for name in _COUNTERS}
