"""The attributes of OpenTelemetry's semantic conventions that metrics and traces both use."""

import os
from functools import lru_cache
from importlib.metadata import version
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import Resource

from cachewall.config.values import port_of

Attributes = dict[str, str | int | float | bool]


def service_resource(instance: str) -> Resource:
    """Describe this process. The service is called `cachewall` unless the environment names it."""
    attributes = {"service.version": version("cachewall"), "service.instance.id": instance}
    if not _environment_names_service():
        attributes["service.name"] = "cachewall"
    return Resource.create(attributes)


def call_attributes(operation: str, provider: str, model: str, error: str | None) -> Attributes:
    """Describe a call to a model, whether the gateway served it or made it."""
    attributes: Attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": provider,
        "gen_ai.request.model": model,
    }
    if error:
        attributes["error.type"] = error
    return attributes


def client_attributes(operation: str, provider: str, model: str, url: str, error: str | None) -> Attributes:
    """Describe a call that the gateway made to the upstream at `url`."""
    return call_attributes(operation, provider, model, error) | _server_attributes(url)


def _environment_names_service() -> bool:
    if os.environ.get("OTEL_SERVICE_NAME"):
        return True
    return "service.name=" in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")


@lru_cache(maxsize=4096)
def _server_attributes(url: str) -> Attributes:
    parts = urlsplit(url)
    return {"server.address": parts.hostname or "", "server.port": port_of(parts)}
