"""Writes a request's spans once it has finished, so that no context is kept which another request could pick up."""

from opentelemetry.context import Context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from cachewall.telemetry.conventions import Attributes, client_attributes, service_resource
from cachewall.telemetry.exporters import import_otlp_module
from cachewall.telemetry.request_log import Attempt, RequestLog

_KNOWN_METHODS = frozenset(["GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS", "PATCH"])


class Traces:
    """Exports a server span for each request, with a client span inside it for each attempt."""

    def __init__(self, exporter: str, instance: str) -> None:
        self._provider = TracerProvider(resource=service_resource(instance), shutdown_on_exit=False)
        if exporter == "console":
            span_exporter = ConsoleSpanExporter()
        else:
            span_exporter = import_otlp_module(exporter, "trace_exporter").OTLPSpanExporter()
        self._provider.add_span_processor(BatchSpanProcessor(span_exporter))
        self._tracer = self._provider.get_tracer("cachewall")
        self._propagator = TraceContextTextMapPropagator()

    def record(self, request: RequestLog) -> str | None:
        """Write a finished request's spans. Returns the trace's id, or None if it is not sampled."""
        method = request.method
        if method not in _KNOWN_METHODS:
            method = "_OTHER"
        name = method
        if request.http_route:
            name = f"{method} {request.http_route}"

        span = self._tracer.start_span(
            name, context=self._caller_context(request), kind=SpanKind.SERVER, start_time=_nanoseconds(request.arrived)
        )
        if not span.is_recording():
            return None
        span.set_attributes(_request_attributes(request, method))
        if _is_server_error(request):
            span.set_status(StatusCode.ERROR)
        for attempt in request.attempts:
            self._record_attempt(request, attempt, parent=set_span_in_context(span))
        span.end(_nanoseconds(request.ended))
        return format_trace_id(span.get_span_context().trace_id)

    def close(self) -> None:
        """Export what is left, and stop. This blocks."""
        self._provider.shutdown()

    def _caller_context(self, request: RequestLog) -> Context:
        """Read the caller's `traceparent`. Its `tracestate` and baggage are a tenant's text, and are not read."""
        headers = {}
        if "traceparent" in request.client_ids:
            headers["traceparent"] = request.client_ids["traceparent"]
        return self._propagator.extract(headers, Context())

    def _record_attempt(self, request: RequestLog, attempt: Attempt, parent: Context) -> None:
        span = self._tracer.start_span(
            f"{request.operation} {attempt.upstream_model}",
            context=parent,
            kind=SpanKind.CLIENT,
            attributes=_attempt_attributes(request, attempt),
            start_time=_nanoseconds(attempt.started),
        )
        if attempt.error:
            span.set_status(StatusCode.ERROR, attempt.cause)
        span.end(_nanoseconds(attempt.ended))


def _request_attributes(request: RequestLog, method: str) -> Attributes:
    error = None if request.outcome == "ok" else request.outcome
    attributes = {
        "http.request.method": method,
        "http.route": request.http_route,
        "http.response.status_code": request.status,
        "error.type": error,
        "cachewall.request.id": request.id,
        "cachewall.tenant": request.tenant,
        "cachewall.model": request.model,
        "cachewall.limit": request.limit,
        "cachewall.hold.seconds": request.held_seconds,
    }
    return {name: value for name, value in attributes.items() if value is not None}


def _attempt_attributes(request: RequestLog, attempt: Attempt) -> Attributes:
    attributes = client_attributes(
        operation=request.operation,
        provider=attempt.provider,
        model=attempt.upstream_model,
        url=attempt.url,
        error=attempt.error,
    )
    attributes["gen_ai.request.stream"] = request.streamed
    attributes["cachewall.tenant"] = request.tenant or ""
    attributes["cachewall.replica"] = attempt.replica
    if attempt.first_chunk:
        attributes["gen_ai.response.time_to_first_chunk"] = attempt.first_chunk - attempt.started
    usage = attempt.usage
    if usage is not None:
        attributes["gen_ai.usage.input_tokens"] = usage.prompt
        attributes["gen_ai.usage.output_tokens"] = usage.output
        attributes["gen_ai.usage.cache_read.input_tokens"] = usage.cache_read
        attributes["gen_ai.usage.cache_creation.input_tokens"] = usage.cache_write + usage.cache_write_long
    return attributes


def _is_server_error(request: RequestLog) -> bool:
    """Say whether a request failed through no fault of its client's. A stream can fail under status 200."""
    if request.outcome in ("ok", "client_gone"):
        return False
    is_client_error = request.status is not None and 400 <= request.status < 500
    return not is_client_error


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
