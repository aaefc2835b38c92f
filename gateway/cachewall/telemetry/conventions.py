"""What metrics and traces share of OpenTelemetry's conventions."""

import os
from functools import lru_cache
from importlib import import_module
from importlib.metadata import version
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import Resource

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


def call_attributes(operation: str, provider: str, model: str, error: str | None) -> Attributes:
    named: Attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": model,
    }
    return named | {"error.type": error} if error else named


def client_attributes(operation: str, provider: str, model: str, url: str, error: str | None) -> Attributes:
    return call_attributes(operation, provider, model, error) | _server(url)


@lru_cache(maxsize=4096)
def _server(url: str) -> Attributes:
    parts = urlsplit(url)
    return {
        "server.address": parts.hostname or "",
        "server.port": parts.port or (443 if parts.scheme == "https" else 80),
    }
