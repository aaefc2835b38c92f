"""The same exchange, directly and through the gateway. `tests/support/transparency.py` lists what may differ.

`ROUNDS=50 pytest tests/gateway/transparency/test_differential.py` tries more cases.
"""

import asyncio
import json
import os
from random import Random

import pytest
from aiohttp import web

from tests.gateway.transparency import generated_replies, generated_requests
from tests.gateway.transparency.framing import loosely_framed
from tests.gateway.transparency.generated_replies import QUIRKS, TIDY
from tests.support.deployment import key_of
from tests.support.sdk_readings import read_with_sdk, sdk_for
from tests.support.standin import json_route, open_stream
from tests.support.transparency import reply_differences, request_differences

pytestmark = pytest.mark.held_and_unheld

ROUNDS = int(os.environ.get("ROUNDS", 1))
ROUTES = [
    ("chat", "openai"),
    ("chat", "vllm"),
    ("completions", "vllm"),
    ("responses", "openai"),
    ("messages", "anthropic"),
    ("messages", "vllm"),
]

ERROR = {"type": "invalid_request_error", "code": 400, "message": "The grammar cannot be compiled."}
ERROR_EVENTS = {
    "chat": [{"error": ERROR}],
    "completions": [{"error": ERROR}],
    "responses": [
        {"type": "error", "error": ERROR},
        {"type": "error", "code": "invalid_prompt", "message": ERROR["message"]},
        {"type": "response.failed", "response": {"id": "resp_1", "error": ERROR | {"code": "invalid_prompt"}}},
    ],
    "messages": [{"type": "error", "error": {"type": ERROR["type"], "message": ERROR["message"]}}],
}
ERROR_POSITIONS = {"an error at once": 0, "an error later": 3}  # in events from the start


class Pair:
    """One stand-in, with an SDK that calls it directly and one that calls it through a gateway."""

    def __init__(self, dialect, kind, upstream, deploy, cleanup):
        self._dialect = dialect
        self._kind = kind
        self._upstream = upstream
        upstream.side_routes["/v1/messages/count_tokens"] = json_route({"input_tokens": 100})
        upstream.side_routes["/v1/responses/input_tokens"] = json_route({"input_tokens": 100})
        gateway = deploy(upstream.root if kind == "anthropic" else upstream.url, kind=kind, model="chat")
        self._direct = cleanup.enter_context(sdk_for(dialect, upstream.root, "direct"))
        self._through_gateway = cleanup.enter_context(sdk_for(dialect, gateway.url, key_of("a")))

    def differences(self, seed, quirk, stream, corrupt=None):
        """Return what the gateway changed in one exchange. `corrupt` alters the JSON that only the gateway is sent."""
        request = getattr(generated_requests, self._dialect)(Random(seed), self._kind) | {"stream": stream}
        if not stream:
            request.pop("stream_options", None)
        seen_before = len(self._upstream.seen)
        direct = self._ask(self._direct, request, seed, quirk)
        relayed = self._ask(self._through_gateway, request, seed, quirk, corrupt)
        if len(self._upstream.seen) != seen_before + 2:
            return [f"The gateway made {len(self._upstream.seen) - seen_before - 1} calls, and answered {relayed}."]
        sent, arrived = self._upstream.seen[-2:]
        found = reply_differences(direct, relayed)
        if found and stream and quirk in QUIRKS[self._dialect]:
            # The SDK may make nonsense of a loose stream. The gateway need not do as badly, if it gets all of it right.
            tidy = self._ask(self._direct, request, seed, TIDY)
            if not reply_differences(tidy, relayed):
                found = []
        return request_differences(sent.body, arrived.body) + found

    def _ask(self, client, request, seed, quirk, corrupt=None):
        async def answer(http_request, body):
            rng = Random(seed)
            whole, events = getattr(generated_replies, self._dialect)(rng, body, quirk)
            if corrupt:
                whole, events = json.loads(corrupt(json.dumps([whole, events])))
            if quirk in ERROR_POSITIONS:
                events = [
                    *events[: min(ERROR_POSITIONS[quirk], len(events) - 3)],
                    rng.choice(ERROR_EVENTS[self._dialect]),
                ]
                if not body.get("stream"):
                    return web.json_response(ERROR_EVENTS[self._dialect][0], status=400)
            if not body.get("stream"):
                return web.json_response(whole)
            response = await open_stream(http_request)
            for piece in loosely_framed(rng, events):
                await response.write(piece)
                await asyncio.sleep(0.001)  # so that most pieces are read one by one
            return response

        self._upstream.handler = answer
        try:
            return read_with_sdk(self._dialect, client, request)
        except (LookupError, RuntimeError, TypeError, AssertionError) as error:  # as the SDKs fail on a loose stream
            if not request["stream"] or quirk not in QUIRKS[self._dialect]:
                raise
            return {"crash": type(error).__name__}


@pytest.mark.parametrize(("dialect", "kind"), ROUTES)
def test_the_gateway_changes_nothing_that_it_need_not(deploy, upstream, cleanup, dialect, kind):
    pair = Pair(dialect, kind, upstream, deploy, cleanup)
    failures = []
    for number, quirk in enumerate([TIDY, *QUIRKS[dialect], *ERROR_POSITIONS] * ROUNDS):
        for stream in (False, True):
            seed = f"{kind} {number} {stream}"
            failures += [f"{quirk}, seed {seed}: {found}" for found in pair.differences(seed, quirk, stream)]
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize(
    ("dialect", "kind", "old", "new"),
    [
        ("chat", "openai", '"finish_reason": "', '"finish_reason": "not_'),
        ("completions", "vllm", '"text": "', '"text": "!'),
        ("responses", "openai", '"reasoning_tokens": 1', '"reasoning_tokens": 0'),
        ("messages", "anthropic", '"cache_read_input_tokens": 64', '"cache_read_input_tokens": 0'),
    ],
)
def test_the_comparison_catches_a_corrupted_reply(deploy, upstream, cleanup, dialect, kind, old, new):
    pair = Pair(dialect, kind, upstream, deploy, cleanup)
    for stream in (False, True):
        assert pair.differences("control", TIDY, stream) == []
        assert pair.differences("control", TIDY, stream, corrupt=lambda reply: reply.replace(old, new)) != []
