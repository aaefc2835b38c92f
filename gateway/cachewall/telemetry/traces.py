"""Spans, written from a finished request's report: no context is kept that another request could pick up."""

from opentelemetry.context import Context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from cachewall.telemetry.conventions import Attributes, client_attributes, otlp_module, resource
from cachewall.telemetry.report import Attempt, Report

_METHODS = frozenset(["GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS", "PATCH"])


class Traces:
    def __init__(self, exporter: str, instance: str) -> None:
        self._provider = TracerProvider(resource=resource(instance), shutdown_on_exit=False)
        sink = (
            ConsoleSpanExporter()
            if exporter == "console"
            else otlp_module(exporter, "trace_exporter").OTLPSpanExporter()
        )
        self._provider.add_span_processor(BatchSpanProcessor(sink))
        self._tracer = self._provider.get_tracer("cachewall")
        self._propagator = TraceContextTextMapPropagator()

    def record(self, report: Report) -> str | None:
        """Returns the trace's id if it is sampled. `tracestate` and baggage are a tenant's text, and are not read."""
        parent = self._propagator.extract({"traceparent": report.traceparent} if report.traceparent else {}, Context())
        method = report.method if report.method in _METHODS else "_OTHER"
        name = f"{method} {report.http_route}" if report.http_route else method
        span = self._tracer.start_span(name, parent, SpanKind.SERVER, start_time=_nanos(report.arrived))
        if not span.is_recording():
            return None
        known = {
            "http.request.method": method,
            "http.route": report.http_route,
            "http.response.status_code": report.status,
            "error.type": None if report.outcome == "ok" else report.outcome,
            "cachewall.request.id": report.id,
            "cachewall.tenant": report.tenant,
            "cachewall.model": report.model,
            "cachewall.limit": report.limit,
            "cachewall.hold.seconds": report.held_seconds,
        }
        span.set_attributes({key: value for key, value in known.items() if value is not None})
        if report.outcome not in ("ok", "client_gone") and not 400 <= (report.status or 500) < 500:
            span.set_status(StatusCode.ERROR)
        for attempt in report.attempts:
            self._record_attempt(report, attempt, set_span_in_context(span))
        span.end(_nanos(report.ended))
        return format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        self._provider.shutdown()

    def _record_attempt(self, report: Report, attempt: Attempt, parent: Context) -> None:
        attributes: Attributes = client_attributes(
            report.operation, attempt.provider, attempt.upstream_model, attempt.url, attempt.error
        ) | {
            "gen_ai.request.stream": report.streamed,
            "cachewall.tenant": report.tenant or "",
            "cachewall.replica": attempt.replica,
        }
        if attempt.first_chunk:
            attributes["gen_ai.response.time_to_first_chunk"] = attempt.first_chunk - attempt.started
        if usage := attempt.usage:
            attributes |= {
                "gen_ai.usage.input_tokens": usage.prompt,
                "gen_ai.usage.output_tokens": usage.output,
                "gen_ai.usage.cache_read.input_tokens": usage.cache_read,
                "gen_ai.usage.cache_creation.input_tokens": usage.cache_write + usage.cache_write_long,
            }
        name = f"{report.operation} {attempt.upstream_model}"
        span = self._tracer.start_span(name, parent, SpanKind.CLIENT, attributes, start_time=_nanos(attempt.started))
        if attempt.error:
            span.set_status(StatusCode.ERROR)
        span.end(_nanos(attempt.ended))


def _nanos(seconds: float) -> int:
    return int(seconds * 1e9)
