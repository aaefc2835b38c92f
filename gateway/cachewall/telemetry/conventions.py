"""What metrics and traces share of OpenTelemetry's conventions."""

import os
from functools import lru_cache
from importlib import import_module
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import Resource

from cachewall.telemetry.report import Attempt, Report

Attributes = dict[str, str | int | float | bool]

_PACKAGES = {
    "grpc": "opentelemetry.exporter.otlp.proto.grpc",
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http",
}


def resource(instance: str) -> Resource:
    own = {"service.version": version("cachewall"), "service.instance.id": instance}
    named = os.environ.get("OTEL_SERVICE_NAME") or "service.name=" in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
    return Resource.create(own if named else own | {"service.name": "cachewall"})


def otlp_module(protocol: str, name: str) -> Any:
    return import_module(f"{_PACKAGES[protocol]}.{name}")


def client_attributes(report: Report, attempt: Attempt) -> Attributes:
    attributes: Attributes = {
        "gen_ai.operation.name": report.operation,
        "gen_ai.provider.name": attempt.provider,
        "gen_ai.request.model": attempt.upstream_model,
        **_server(attempt.url),
    }
    return attributes | {"error.type": attempt.error} if attempt.error else attributes


@lru_cache(maxsize=4096)
def _server(url: str) -> Attributes:
    parts = urlsplit(url)
    return {
        "server.address": parts.hostname or "",
        "server.port": parts.port or (443 if parts.scheme == "https" else 80),
    }
