"""The same request to a real llama-server, directly and through the gateway.

The marker is part of the prompt, and may change what the model says. So the direct request is the one that the gateway
sent, which is first compared with the tenant's own.
"""

import aiohttp
import pytest
from aiohttp import web

from tests.support.deployment import key_of
from tests.support.requests import GENERATIVE, plain
from tests.support.sdk_readings import read_with_sdk, sdk_for
from tests.support.standin import open_stream
from tests.support.transparency import reply_differences, request_differences

pytestmark = [pytest.mark.slow, pytest.mark.without("probes")]


def requests_in(dialect):
    limit = "max_output_tokens" if dialect == "responses" else "max_tokens"
    yield plain(dialect, "The capital of Japan, 東京, is", temperature=0, **{limit: 4})
    if dialect == "chat":
        schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": {"enum": ["Kōbe"]}}}
        yield plain(dialect, "Name a city.", temperature=0, max_tokens=16, response_format=schema)
    if dialect in ("completions", "messages"):
        stop = "stop" if dialect == "completions" else "stop_sequences"
        yield plain(dialect, "Count: 1, 2, 3,", temperature=0, max_tokens=4, **{stop: [","]})


def relaying_to(llama):
    async def relay(request, body):
        async with aiohttp.ClientSession() as session:
            reply = await session.post(llama.removesuffix("/v1") + request.path, json=body)
            if reply.content_type != "text/event-stream":
                return web.json_response(await reply.json(), status=reply.status)
            response = await open_stream(request)
            async for piece in reply.content.iter_any():
                await response.write(piece)
            return response

    return relay


@pytest.mark.parametrize("dialect", GENERATIVE)
@pytest.mark.parametrize(("timing", "stream"), [("off", False), ("always", False), ("always", True)])
def test_the_gateway_changes_nothing_that_it_need_not(deploy, upstream, llama, cleanup, dialect, timing, stream):
    upstream.handler = relaying_to(llama)
    settings = {"models": {"served": {"upstream": "pool"}}}
    gateway = deploy(upstream.url, kind="llamacpp", tenants={"a": {"timing": timing}}, settings=settings)
    direct = cleanup.enter_context(sdk_for(dialect, llama.removesuffix("/v1"), "direct"))
    through_gateway = cleanup.enter_context(sdk_for(dialect, gateway.url, key_of("a")))

    for request in requests_in(dialect):
        sent = request | {"model": "served", "stream": stream}
        if stream and dialect in ("chat", "completions"):
            sent["stream_options"] = {"include_usage": True}
        relayed = read_with_sdk(dialect, through_gateway, sent)
        arrived = upstream.seen[-1].body
        assert not relayed.get("error")
        assert request_differences(sent, arrived) == []
        # If the first token is part of a character, llama.cpp leaves out `message_start`, which the SDK needs.
        repeated = read_with_sdk(dialect, direct, arrived | {"stream": stream and dialect != "messages"})
        assert reply_differences(repeated, relayed) == []
