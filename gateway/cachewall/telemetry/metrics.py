"""Metrics, for Prometheus and over OTLP. Counters name the tenant; histograms, which are large, do not."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.metrics import CallbackOptions, Observation
from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider, ObservableCounter, ObservableGauge
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, MetricReader, PeriodicExportingMetricReader
from prometheus_client import CollectorRegistry, generate_latest

from cachewall.dialects.usage import Usage
from cachewall.telemetry.conventions import Attributes, call_attributes, client_attributes, service_resource
from cachewall.telemetry.exporters import import_otlp_module
from cachewall.telemetry.histograms import HistogramProducer
from cachewall.telemetry.request_log import Attempt, Readings, RequestLog

_MAX_SERIES = 500_000  # The SDK's own limit of 2,000 would merge tenants.
_CARDINALITY_LIMITS: dict[type, int] = {ObservableCounter: _MAX_SERIES, ObservableGauge: _MAX_SERIES}

_DURATION_BOUNDS_S = [0.01 * 2**power for power in range(14)]
_FIRST_TOKEN_BOUNDS_S = [0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10]
_TOKEN_BOUNDS = [4**power for power in range(14)]

# The keys of series are plain tuples, since every request builds several.
_Counter = dict[tuple[str, ...], float]  # sums, by the values of the labels
_ServerKey = tuple[str, str, str, str]  # operation, provider, model, outcome
_ClientKey = tuple[str, str, str, str, str | None]  # operation, provider, upstream model, URL, error


class Metrics:
    """Counts finished requests. `exporter` names where the metrics are pushed, if anywhere."""

    def __init__(self, exporter: str | None, instance: str, worker: int | None) -> None:
        self._registry = CollectorRegistry()
        histograms = HistogramProducer()
        readers = [_prometheus_reader(self._registry, histograms)]
        if exporter:
            readers.append(_exporting_reader(exporter, histograms))
        with _sdk_enabled():
            self._provider = MeterProvider(
                metric_readers=readers,
                resource=service_resource(instance),
                exemplar_filter=AlwaysOffExemplarFilter(),
                shutdown_on_exit=False,
            )
        self._meter = self._provider.get_meter("cachewall")
        self._worker_label: Attributes = {}
        if worker is not None:
            self._worker_label["worker"] = worker
        self._create_counters()
        self._create_histograms(histograms)

    def gauge(self, name: str, description: str, readings: Readings) -> None:
        """Add a gauge, whose `readings` are called on another thread at each collection."""
        self._meter.create_observable_gauge(f"cachewall.{name}", [self._callback(readings)], description=description)

    def record(self, request: RequestLog) -> None:
        """Count a finished request."""
        tenant = request.tenant or ""
        model = request.model or ""
        self._requests[tenant, model, request.outcome] += 1
        if request.limit:
            self._limited[tenant, request.limit] += 1
        if request.overran is not None:
            self._holds[model, str(request.overran).lower()] += 1
        if request.held_seconds is not None:
            self._hold_delay.record(model, request.held_seconds)
        if request.queued_seconds:
            self._queue_wait.record(model, request.queued_seconds)
        if request.cost_nanos:
            self._cost[tenant, model] += request.cost_nanos / 1e9

        usage = request.usage
        if usage is not None:
            for token_type, tokens in zip(Usage._fields, usage, strict=True):
                if tokens:
                    self._tokens[tenant, model, token_type] += tokens

        if request.attempts:
            for attempt in request.attempts:
                self._record_attempt(request.operation, attempt)
            self._record_server_times(request, model)

    def exposition(self) -> bytes:
        """Return all metrics in Prometheus's text format."""
        return generate_latest(self._registry)

    def close(self) -> None:
        """Export once more and stop. This blocks."""
        self._provider.shutdown()

    def _create_counters(self) -> None:
        counter = self._create_counter
        self._requests = counter("requests", "Requests, by how they ended", ["tenant", "model", "outcome"])
        self._limited = counter("limited", "Requests that a limit refused", ["tenant", "limit"])
        self._tokens = counter("tokens", "Tokens, as the upstreams counted them", ["tenant", "model", "type"])
        self._cost = counter("cost", "Cost at the configured prices", ["tenant", "model"])
        self._failures = counter("upstream.failures", "Attempts that failed", ["replica", "error"])
        self._holds = counter("hold.requests", "Held requests, by whether they overran", ["model", "overran"])

    def _create_histograms(self, histograms: HistogramProducer) -> None:
        self._hold_delay = histograms.add("cachewall.hold.delay", "s", _DURATION_BOUNDS_S, self._model_attributes)
        self._queue_wait = histograms.add("cachewall.queue.wait", "s", _DURATION_BOUNDS_S, self._model_attributes)
        self._server_duration = histograms.add(
            "gen_ai.server.request.duration", "s", _DURATION_BOUNDS_S, self._server_attributes
        )
        self._server_first_token = histograms.add(
            "gen_ai.server.time_to_first_token", "s", _FIRST_TOKEN_BOUNDS_S, self._server_attributes
        )
        self._client_duration = histograms.add(
            "gen_ai.client.operation.duration", "s", _DURATION_BOUNDS_S, self._client_attributes
        )
        self._client_first_chunk = histograms.add(
            "gen_ai.client.operation.time_to_first_chunk", "s", _DURATION_BOUNDS_S, self._client_attributes
        )
        self._client_tokens = histograms.add(
            "gen_ai.client.token.usage", "{token}", _TOKEN_BOUNDS, self._token_attributes
        )

    def _record_attempt(self, operation: str, attempt: Attempt) -> None:
        key: _ClientKey = (operation, attempt.provider, attempt.upstream_model, attempt.url, attempt.error)
        self._client_duration.record(key, attempt.ended - attempt.started)
        if attempt.error:
            self._failures[attempt.replica, attempt.error] += 1
        if attempt.first_chunk:
            self._client_first_chunk.record(key, attempt.first_chunk - attempt.started)
        if attempt.usage:
            self._client_tokens.record((key, "input"), attempt.usage.prompt)
            self._client_tokens.record((key, "output"), attempt.usage.output)

    def _record_server_times(self, request: RequestLog, model: str) -> None:
        """Record the times that the tenant saw."""
        operation = request.operation
        provider = request.attempts[-1].provider
        if request.streamed and request.first_byte:
            # The first token did arrive, however the request ended.
            self._server_first_token.record((operation, provider, model, "ok"), request.first_byte - request.arrived)
        self._server_duration.record((operation, provider, model, request.outcome), request.ended - request.arrived)

    def _model_attributes(self, model: str) -> Attributes:
        return {"model": model, **self._worker_label}

    def _server_attributes(self, key: _ServerKey) -> Attributes:
        operation, provider, model, outcome = key
        error = None if outcome == "ok" else outcome
        return call_attributes(operation, provider, model, error) | self._worker_label

    def _client_attributes(self, key: _ClientKey) -> Attributes:
        return client_attributes(*key) | self._worker_label

    def _token_attributes(self, key: tuple[_ClientKey, str]) -> Attributes:
        client_key, token_type = key
        return self._client_attributes(client_key) | {"gen_ai.token.type": token_type}

    def _create_counter(self, name: str, description: str, labels: list[str]) -> _Counter:
        """Make a counter as a plain dictionary that the SDK reads when it collects. That costs a request far less."""
        sums: _Counter = defaultdict(int)

        def readings() -> Iterator[tuple[float, Mapping[str, str]]]:
            for label_values, total in dict(sums).items():  # a copy, since this runs on another thread
                yield total, dict(zip(labels, label_values, strict=True))

        self._meter.create_observable_counter(f"cachewall.{name}", [self._callback(readings)], description=description)
        return sums

    def _callback(self, readings: Readings) -> Callable[[CallbackOptions], Iterable[Observation]]:
        """Wrap `readings` as a callback for the SDK, and add the worker's label to each."""

        def observe(_: CallbackOptions) -> list[Observation]:
            return [Observation(value, {**labels, **self._worker_label}) for value, labels in readings()]

        return observe


def _prometheus_reader(registry: CollectorRegistry, histograms: HistogramProducer) -> MetricReader:
    reader = PrometheusMetricReader(
        disable_target_info=True, scope_info_enabled=False, registry=registry, cardinality_limits=_CARDINALITY_LIMITS
    )
    reader._metric_producers = (histograms,)  # Its constructor does not pass them on.
    return reader


def _exporting_reader(exporter: str, histograms: HistogramProducer) -> MetricReader:
    if exporter == "console":
        metric_exporter = ConsoleMetricExporter()
    else:
        metric_exporter = import_otlp_module(exporter, "metric_exporter").OTLPMetricExporter()
    return PeriodicExportingMetricReader(
        metric_exporter, cardinality_limits=_CARDINALITY_LIMITS, metric_producers=[histograms]
    )


@contextmanager
def _sdk_enabled() -> Iterator[None]:
    """Hide `OTEL_SDK_DISABLED` from the SDK. It stops the exporters, and should not empty `/metrics` as well."""
    disabled = os.environ.pop("OTEL_SDK_DISABLED", None)
    try:
        yield
    finally:
        if disabled is not None:
            os.environ["OTEL_SDK_DISABLED"] = disabled
