"""Metrics, for Prometheus and over OTLP. Counters name the tenant; histograms, which are large, do not."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import compress

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider, ObservableCounter, ObservableGauge
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, MetricReader, PeriodicExportingMetricReader
from prometheus_client import CollectorRegistry, generate_latest

from cachewall.dialects.base import Usage
from cachewall.telemetry.conventions import Attributes, call_attributes, client_attributes, otlp_module, resource
from cachewall.telemetry.histograms import Histograms
from cachewall.telemetry.report import Readings, Report

_MAX_SERIES = 500_000  # the SDK's own 2,000 would merge tenants
_SECONDS = [0.01 * 2**i for i in range(14)]
_FIRST_TOKEN_SECONDS = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10]
_TOKENS = [4**i for i in range(14)]


class Metrics:
    def __init__(self, exporter: str | None, instance: str, worker: int | None) -> None:
        self._registry = CollectorRegistry()
        series: dict[type, int] = dict.fromkeys([ObservableCounter, ObservableGauge], _MAX_SERIES)
        histograms = Histograms()
        scraped = PrometheusMetricReader(
            True, scope_info_enabled=False, registry=self._registry, cardinality_limits=series
        )
        scraped._metric_producers = (histograms,)  # Its constructor does not pass them on.
        readers: list[MetricReader] = [scraped]
        if exporter:
            sink = (
                ConsoleMetricExporter
                if exporter == "console"
                else otlp_module(exporter, "metric_exporter").OTLPMetricExporter
            )
            readers.append(
                PeriodicExportingMetricReader(sink(), cardinality_limits=series, metric_producers=[histograms])
            )
        with _sdk_enabled():
            self._provider = MeterProvider(readers, resource(instance), AlwaysOffExemplarFilter(), False)
        self._meter = self._provider.get_meter("cachewall")
        self._worker: Attributes = {} if worker is None else {"worker": worker}

        self._requests = self._counter("requests", "Requests, by how they ended", "tenant", "model", "outcome")
        self._limited = self._counter("limited", "Requests that a limit refused", "tenant", "limit")
        self._tokens = self._counter("tokens", "Tokens, as the upstreams counted them", "tenant", "model", "type")
        self._cost = self._counter("cost", "Cost at the configured prices", "tenant", "model")
        self._failures = self._counter("upstream.failures", "Attempts that failed", "replica", "error")
        self._holds = self._counter("hold.requests", "Held requests, by whether they overran", "model", "overran")
        self._delay = histograms.add(
            "cachewall.hold.delay", "s", _SECONDS, lambda name: {"model": name, **self._worker}
        )
        server, client = self._of_served, self._of_attempt
        self._server_duration = histograms.add("gen_ai.server.request.duration", "s", _SECONDS, server)
        self._server_first = histograms.add("gen_ai.server.time_to_first_token", "s", _FIRST_TOKEN_SECONDS, server)
        self._client_duration = histograms.add("gen_ai.client.operation.duration", "s", _SECONDS, client)
        self._client_first = histograms.add("gen_ai.client.operation.time_to_first_chunk", "s", _SECONDS, client)
        self._client_tokens = histograms.add(
            "gen_ai.client.token.usage", "{token}", _TOKENS, lambda key: client(key[0]) | {"gen_ai.token.type": key[1]}
        )

    def gauge(self, name: str, description: str, readings: Readings) -> None:
        self._meter.create_observable_gauge(f"cachewall.{name}", [self._observer(readings)], description=description)

    def record(self, report: Report) -> None:
        tenant, model = report.tenant or "", report.model or ""
        self._requests[tenant, model, report.outcome] += 1
        if report.limit:
            self._limited[tenant, report.limit] += 1
        if report.overran is not None:
            self._holds[model, str(report.overran).lower()] += 1
        if report.held_seconds is not None:
            self._delay.record(model, report.held_seconds)
        if report.cost_nanos:
            self._cost[tenant, model] += report.cost_nanos / 1e9
        if usage := report.usage:
            for kind, tokens in compress(zip(Usage._fields, usage, strict=True), usage):
                self._tokens[tenant, model, kind] += tokens
        if report.attempts:
            self._record_attempts(report)
            self._record_served(report)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)

    def close(self) -> None:
        self._provider.shutdown()

    def _record_attempts(self, report: Report) -> None:
        for attempt in report.attempts:
            key = report.operation, attempt.provider, attempt.upstream_model, attempt.url, attempt.error
            self._client_duration.record(key, attempt.ended - attempt.started)
            if attempt.error:
                self._failures[attempt.replica, attempt.error] += 1
            if attempt.first_chunk:
                self._client_first.record(key, attempt.first_chunk - attempt.started)
            if attempt.usage:
                self._client_tokens.record((key, "input"), attempt.usage.prompt)
                self._client_tokens.record((key, "output"), attempt.usage.output)

    def _record_served(self, report: Report) -> None:
        key = report.operation, report.attempts[-1].provider, report.model or ""
        if report.streamed and report.first_byte:
            self._server_first.record((*key, "ok"), report.first_byte - report.arrived)
        self._server_duration.record((*key, report.outcome), report.ended - report.arrived)

    def _of_attempt(self, key: tuple[str, str, str, str, str | None]) -> Attributes:
        return client_attributes(*key) | self._worker

    def _of_served(self, key: tuple[str, str, str, str]) -> Attributes:
        operation, provider, model, outcome = key
        return call_attributes(operation, provider, model, None if outcome == "ok" else outcome) | self._worker

    def _counter(self, name: str, description: str, *labels: str) -> dict[tuple[str, ...], float]:
        """A plain dictionary that the SDK reads when it collects, which costs a request far less."""
        sums: dict[tuple[str, ...], float] = defaultdict(int)
        observer = self._observer(lambda: ((n, dict(zip(labels, key, strict=True))) for key, n in dict(sums).items()))
        self._meter.create_observable_counter(f"cachewall.{name}", [observer], description=description)
        return sums

    def _observer(self, readings: Readings) -> Callable[[CallbackOptions], Iterable[Observation]]:
        return lambda _: [Observation(value, {**labels, **self._worker}) for value, labels in readings()]


@contextmanager
def _sdk_enabled() -> Iterator[None]:
    """`OTEL_SDK_DISABLED` stops the exporters, and should not empty `/metrics` as well."""
    disabled = os.environ.pop("OTEL_SDK_DISABLED", None)
    try:
        yield
    finally:
        if disabled is not None:
            os.environ["OTEL_SDK_DISABLED"] = disabled
