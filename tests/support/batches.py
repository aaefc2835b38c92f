"""Batches as a tenant writes and runs them."""

import json

from tests.support.deployment import HELLO

CHAT = "/v1/chat/completions"
FILE_PATHS = [("GET", "/v1/files/{}"), ("GET", "/v1/files/{}/content"), ("DELETE", "/v1/files/{}")]
ANTHROPIC = {"anthropic-version": "2023-06-01"}


def line(custom_id, url=CHAT, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "chat", "messages": HELLO, **body}}


def saying(text):
    return [{"role": "user", "content": text}]


def jsonl(*lines):
    return b"".join((each if isinstance(each, bytes) else json.dumps(each).encode()) + b"\n" for each in lines)


def entry(custom_id, **params):
    return {"custom_id": custom_id, "params": {"model": "claude", "messages": HELLO, "max_tokens": 9, **params}}


def upload(gateway, data, tenant="a", purpose="batch", **fields):
    return gateway.post("/v1/files", tenant, files={"file": ("mine.jsonl", data)}, data={"purpose": purpose, **fields})


def start_openai(gateway, *lines, tenant="a"):
    client = gateway.sdk(tenant)
    file = client.files.create(file=("mine.jsonl", jsonl(*lines)), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=lines[0]["url"], completion_window="24h")


def run_openai(gateway, account, *lines, tenant="a"):
    """The ended batch, and the lines of both of its files by `custom_id`."""
    started = start_openai(gateway, *lines, tenant=tenant)
    account.finish()
    client = gateway.sdk(tenant)
    batch = client.batches.retrieve(started.id)
    text = "".join(client.files.content(file).text for file in (batch.output_file_id, batch.error_file_id) if file)
    return batch, {each["custom_id"]: each for each in map(json.loads, text.splitlines())}


def run_anthropic(gateway, account, *entries, tenant="a"):
    batches = gateway.anthropic(tenant).messages.batches
    started = batches.create(requests=entries)
    account.finish()
    return batches.retrieve(started.id), {each.custom_id: each.result for each in batches.results(started.id)}


def assert_nobody_else_reaches(gateway, paths, sealed_id, raw_id, headers=None):
    """To the tenant `b`, another's id, its upstream's own and a made-up one all give the very same answer."""
    for method, path in paths:
        replies = [
            gateway.http.request(method, path.format(each), headers=gateway.auth("b") | (headers or {}))
            for each in (sealed_id, raw_id, "file-nothing")
        ]
        assert {(reply.status_code, reply.text) for reply in replies} == {(404, replies[0].text)}
