"""Logs, metrics and traces, as a real receiver or scraper gets them."""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from aiohttp import web
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
    ExportTraceServiceResponse,
)
from prometheus_client.parser import text_string_to_metric_families

from cachewall.telemetry.metrics import Metrics
from cachewall.telemetry.request_log import RequestLog
from tests.support.deployment import ADMIN, ADMIN_TOKEN, SECRET, UPSTREAM_KEY, key_of
from tests.support.servers import cachewall
from tests.support.standin import StandIn

TRACE_ID = "4bf92f3577b34da6a3ce929d0e0e4736"
PROMPT = [{"role": "user", "content": "the-private-prompt"}]


def spans_of(export_requests):
    spans = []
    for export_request in export_requests:
        for resource in export_request.resource_spans:
            for scope in resource.scope_spans:
                spans += scope.spans
    return spans


def metric_names_of(export_request):
    names = set()
    for resource in export_request.resource_metrics:
        for scope in resource.scope_metrics:
            names.update(metric.name for metric in scope.metrics)
    return names


def attributes(span):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes}


def test_an_otlp_receiver_gets_spans_and_metrics_and_nothing_private_is_anywhere(write, upstream, cleanup):
    async def accept(request, body):
        return web.Response(content_type="application/x-protobuf")

    receiver = cleanup.enter_context(StandIn(accept))
    env = {
        "OTEL_EXPORTER_OTLP_ENDPOINT": receiver.root,
        "OTEL_SERVICE_NAME": "edge",
        "OTEL_EXPORTER_OTLP_HEADERS": "k=v",
    }
    with write(upstream.url, settings={"admin": ADMIN}).serving(env=env) as gateway:
        headers = {"traceparent": f"00-{TRACE_ID}-00f067aa0ba902b7-01", "tracestate": "k=the-private-state"}
        reply = gateway.chat(headers=headers, messages=PROMPT, stream=True, user="the-private-user")
        salt = upstream.seen[0].body["cache_salt"]
        upstream.replies({"error": {"message": f"Bad: the-private-prompt {salt}"}}, 400)
        gateway.chat(messages=PROMPT)
        gateway.chat(model="the-private-model")
        gateway.post("/the-private-path", json={})
        gateway.chat("the-private-key")
        metrics_page = gateway.admin("/metrics").content

    traces = [ExportTraceServiceRequest.FromString(seen.raw) for seen in receiver.seen if seen.path == "/v1/traces"]
    client, server = (span for span in spans_of(traces) if span.trace_id.hex() == TRACE_ID)
    assert server.name == "POST /v1/chat/completions"
    assert client.name == "chat served"
    assert client.parent_span_id == server.span_id
    assert attributes(server)["cachewall.request.id"] == reply.headers["x-request-id"]
    assert attributes(client).items() >= {
        ("gen_ai.operation.name", "chat"),
        ("gen_ai.provider.name", "vllm"),
        ("gen_ai.usage.input_tokens", 100),
        ("gen_ai.usage.cache_read.input_tokens", 64),
    }
    assert attributes(traces[0].resource_spans[0].resource)["service.name"] == "edge"
    assert receiver.seen[0].headers["k"] == "v"

    exported = next(seen.raw for seen in receiver.seen if seen.path == "/v1/metrics")
    names = metric_names_of(ExportMetricsServiceRequest.FromString(exported))
    assert names >= {"gen_ai.client.token.usage", "gen_ai.server.time_to_first_token", "cachewall.tokens"}

    lines = [json.loads(line) for line in gateway.log.read_text().splitlines()]
    assert [line["trace_id"] for line in lines if line.get("request_id") == reply.headers["x-request-id"]] == [TRACE_ID]

    stored = b"".join(path.read_bytes() for path in (gateway.deployment.folder / "state").glob("cachewall*"))
    stored = stored.replace(b"the-private-user", b"")  # The ledger counts spend by user. Nothing else names one.
    everything = b"".join([metrics_page, stored, gateway.log.read_bytes(), *(seen.raw for seen in receiver.seen)])
    for private in ("the-private", "Ready.", salt, key_of("a"), UPSTREAM_KEY, SECRET, ADMIN_TOKEN):
        assert private.encode() not in everything


def test_otlp_over_grpc(write, upstream):
    received = []

    class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            received.append(request)
            return ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Receiver(), server)
    endpoint = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    env = {"OTEL_EXPORTER_OTLP_TRACES_ENDPOINT": endpoint, "OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}
    with write(upstream.url).serving(env=env) as gateway:
        gateway.chat()
    server.stop(0)
    assert len(spans_of(received)) == 2


def test_an_unknown_exporter_is_not_silently_ignored(write, upstream):
    done = cachewall("serve", "-c", write(upstream.url).path, env={"OTEL_TRACES_EXPORTER": "zipkin"})
    assert done.returncode == 2
    assert "OTEL_TRACES_EXPORTER" in done.stderr


@pytest.mark.parametrize("disabled", ["", "true"])
def test_metrics_are_on_the_admin_port_only_and_behind_its_token(deploy, upstream, monkeypatch, disabled):
    monkeypatch.setenv("OTEL_SDK_DISABLED", disabled)
    gateway = deploy(upstream.url, settings={"admin": ADMIN})
    gateway.chat()
    tokens = {}
    for family in text_string_to_metric_families(gateway.admin("/metrics").text):
        for sample in family.samples:
            if sample.name == "cachewall_tokens_total" and sample.labels["tenant"] == "a":
                tokens[sample.labels["type"]] = sample.value
    assert tokens == {"uncached": 36, "cache_read": 64, "output": 2}
    assert gateway.http.get("/metrics", headers={"authorization": f"Bearer {ADMIN_TOKEN}"}).status_code == 404
    for headers in ({}, gateway.auth("a")):
        assert gateway.http.get(gateway.admin_url + "/metrics", headers=headers).status_code == 401


def test_thousands_of_tenants_each_keep_their_own_series():
    metrics = Metrics(exporter=None, instance="test", worker=None)
    for tenant in range(5000):
        request = RequestLog("GET", "/v1/models", "chat")
        request.tenant = str(tenant)
        metrics.record(request)
    assert metrics.exposition().count(b"cachewall_requests_total{") == 5000
    metrics.close()
