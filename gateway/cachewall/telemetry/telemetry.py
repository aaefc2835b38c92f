"""Where every request's report goes: the log and, if they are wanted, metrics and traces."""

import asyncio
import logging
import os
from typing import TYPE_CHECKING

from cachewall.config.problems import SetupError
from cachewall.telemetry.history import History
from cachewall.telemetry.logs import log, log_request
from cachewall.telemetry.report import Readings, Report

if TYPE_CHECKING:
    from cachewall.telemetry.metrics import Metrics
    from cachewall.telemetry.traces import Traces


class Telemetry:
    """The OpenTelemetry SDK is imported only if something will read its output."""

    def __init__(self, *, scraped: bool, instance: str, worker: int | None = None, exports: bool = True) -> None:
        self.metrics: Metrics | None = None
        self.history = History()
        self._traces: Traces | None = None
        metrics_to, traces_to = (exporter_of(signal) if exports else None for signal in ("METRICS", "TRACES"))
        self.exports_metrics = metrics_to is not None
        if scraped or metrics_to:
            from cachewall.telemetry import metrics

            self.metrics = metrics.Metrics(metrics_to, instance, worker)
        if traces_to:
            from cachewall.telemetry import traces

            self._traces = traces.Traces(traces_to, instance)

    def gauge(self, name: str, description: str, readings: Readings) -> None:
        """`readings` is called on another thread."""
        if self.metrics:
            self.metrics.gauge(name, description, readings)

    def record(self, report: Report) -> None:
        trace_id = self._traces.record(report) if self._traces else None
        if self.metrics:
            self.metrics.record(report)
            self.history.record(report)
        if log.isEnabledFor(logging.INFO):
            log_request(report.ended, _line(report, trace_id))

    async def aclose(self) -> None:
        await asyncio.gather(*(asyncio.to_thread(part.close) for part in (self.metrics, self._traces) if part))


def exporter_of(signal: str) -> str | None:
    """`grpc`, `http/protobuf` or `console`. With no variable set, nothing is exported."""

    def variable(name: str) -> str:
        return os.environ.get(f"OTEL_{name}", "").strip().lower()

    def otlp(name: str) -> str:
        return variable(f"EXPORTER_OTLP_{signal}_{name}") or variable(f"EXPORTER_OTLP_{name}")

    named = {name.strip() for name in variable(f"{signal}_EXPORTER").split(",")} - {""}
    chosen = (named or ({"otlp"} if otlp("ENDPOINT") else set())) - {"none", "prometheus"}
    if variable("SDK_DISABLED") == "true" or not chosen:
        return None
    if chosen == {"console"}:
        return "console"
    if chosen != {"otlp"}:
        raise SetupError(f"OTEL_{signal}_EXPORTER must be one of otlp, console and none")
    if (protocol := otlp("PROTOCOL") or "http/protobuf") not in ("grpc", "http/protobuf"):
        raise SetupError("OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf")
    return protocol


def _line(report: Report, trace_id: str | None) -> dict[str, object]:
    line: dict[str, object] = {
        "request_id": report.id,
        "route": report.http_route,
        "tenant": report.tenant,
        "model": report.model,
        "status": report.status,
        "outcome": report.outcome,
        "seconds": round(report.ended - report.arrived, 4),
        "held": report.held_seconds is not None,
    }
    if report.held_reason:
        line["held_reason"] = report.held_reason
    if report.attempts:
        line["replica"] = report.attempts[-1].replica
    if failed := [f"{attempt.replica}: {attempt.error}" for attempt in report.attempts if attempt.error]:
        line["failed_attempts"] = failed
    if usage := report.usage:
        line["tokens"] = usage._asdict()
    if report.held_seconds is not None:
        line |= {"held_seconds": round(report.held_seconds, 4), "overran": report.overran}
        line |= {"deadline_seconds": round(report.deadline_seconds or 0, 4), "deadline_source": report.deadline_source}
    if report.limit:
        line["limit"] = report.limit
    if trace_id:
        line["trace_id"] = trace_id
    return line
