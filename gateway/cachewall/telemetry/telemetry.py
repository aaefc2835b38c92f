"""Hands each finished request to the log and, if they are wanted, to metrics and traces."""

import asyncio
import logging
from typing import TYPE_CHECKING

from cachewall.telemetry.exporters import configured_exporter
from cachewall.telemetry.logs import log, log_request
from cachewall.telemetry.request_log import Readings, RequestLog
from cachewall.telemetry.traffic import Traffic

if TYPE_CHECKING:
    from cachewall.telemetry.metrics import Metrics
    from cachewall.telemetry.traces import Traces


class Telemetry:
    """The one object through which a gateway reports. It imports the SDK only if something will read its output.

    `scraped` says that an admin port serves the metrics. Without `exports`, the `OTEL_*` variables start no exporter.
    """

    def __init__(self, *, scraped: bool, instance: str, worker: int | None = None, exports: bool = True) -> None:
        metrics_exporter = None
        traces_exporter = None
        if exports:
            metrics_exporter = configured_exporter("METRICS")
            traces_exporter = configured_exporter("TRACES")
        self.exports_metrics = metrics_exporter is not None
        self.traffic = Traffic()

        self.metrics: Metrics | None = None
        if scraped or metrics_exporter:
            from cachewall.telemetry import metrics

            self.metrics = metrics.Metrics(metrics_exporter, instance, worker)

        self._traces: Traces | None = None
        if traces_exporter:
            from cachewall.telemetry import traces

            self._traces = traces.Traces(traces_exporter, instance)

    def gauge(self, name: str, description: str, readings: Readings) -> None:
        """Add a gauge, if there are metrics. `readings` is called on another thread."""
        if self.metrics:
            self.metrics.gauge(name, description, readings)

    def record(self, request: RequestLog) -> None:
        """Report a finished request."""
        trace_id = None
        if self._traces:
            trace_id = self._traces.record(request)
        if self.metrics:
            self.metrics.record(request)
        self.traffic.record(request)
        if log.isEnabledFor(logging.INFO):
            log_request(request.ended, _log_fields(request, trace_id))

    async def aclose(self) -> None:
        """Export what is left, and stop the exporters."""
        closers = []
        if self.metrics:
            closers.append(asyncio.to_thread(self.metrics.close))
        if self._traces:
            closers.append(asyncio.to_thread(self._traces.close))
        await asyncio.gather(*closers)


def _log_fields(request: RequestLog, trace_id: str | None) -> dict[str, object]:
    line: dict[str, object] = {
        "request_id": request.id,
        "route": request.http_route,
        "tenant": request.tenant,
        "model": request.model,
        "status": request.status,
        "outcome": request.outcome,
        "seconds": round(request.ended - request.arrived, 4),
        "held": request.held_seconds is not None,
    }
    if request.client_ids:
        line.update(request.client_ids)
    if request.cause:
        line["cause"] = request.cause
    if request.held_reason:
        line["held_reason"] = request.held_reason
    if request.public_prefix:
        line["public_prefix"] = request.public_prefix
    if request.public_prefix_miss:
        line["public_prefix_miss"] = request.public_prefix_miss
    if request.queued_seconds:
        line["queued_seconds"] = round(request.queued_seconds, 4)
    if request.attempts:
        line["replica"] = request.attempts[-1].replica

    failed_attempts = [attempt for attempt in request.attempts if attempt.error]
    if failed_attempts:
        line["failed_attempts"] = [f"{attempt.replica}: {attempt.error}" for attempt in failed_attempts]
        line["failure_causes"] = [attempt.cause or attempt.error for attempt in failed_attempts]
    usage = request.usage
    if usage is not None:
        line["tokens"] = usage._asdict()

    if request.held_seconds is not None:
        line["held_seconds"] = round(request.held_seconds, 4)
        line["overran"] = request.overran
        line["deadline_seconds"] = round(request.deadline_seconds or 0, 4)
        line["deadline_source"] = request.deadline_source
    if request.limit:
        line["limit"] = request.limit
    if trace_id:
        line["trace_id"] = trace_id
    return line
