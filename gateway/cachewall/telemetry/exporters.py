"""Chooses where metrics and traces are exported, from OpenTelemetry's environment variables.

An exporter is named `grpc`, `http/protobuf` or `console`. Importing this module does not import the SDK.
"""

import os
from importlib import import_module
from typing import Any, Literal

from cachewall.config.problems import SetupError

Signal = Literal["METRICS", "TRACES"]

_OTLP_PACKAGES = {
    "grpc": "opentelemetry.exporter.otlp.proto.grpc",
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http",
}


def configured_exporter(signal: Signal) -> str | None:
    """Return the name of a signal's exporter. With no variable set, there is none. Raises `SetupError`."""
    if _variable("OTEL_SDK_DISABLED") == "true":
        return None

    names = {name.strip() for name in _variable(f"OTEL_{signal}_EXPORTER").split(",")}
    names.discard("")
    if not names and _otlp_setting(signal, "ENDPOINT"):
        names.add("otlp")
    names -= {"none", "prometheus"}  # Prometheus is served by the admin port.
    if not names:
        return None
    if names == {"console"}:
        return "console"
    if names != {"otlp"}:
        raise SetupError(f"OTEL_{signal}_EXPORTER must be one of otlp, console and none")

    protocol = _otlp_setting(signal, "PROTOCOL") or "http/protobuf"
    if protocol not in _OTLP_PACKAGES:
        raise SetupError("OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf")
    return protocol


def import_otlp_module(protocol: str, name: str) -> Any:
    """Import a module, such as `trace_exporter`, from the OTLP package of one protocol."""
    return import_module(f"{_OTLP_PACKAGES[protocol]}.{name}")


def _otlp_setting(signal: Signal, name: str) -> str:
    """Read a signal's own OTLP setting, or else the one for all signals."""
    return _variable(f"OTEL_EXPORTER_OTLP_{signal}_{name}") or _variable(f"OTEL_EXPORTER_OTLP_{name}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
