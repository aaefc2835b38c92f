"""Every field and type that the installed SDKs know is passed on, or is listed in `sdk_fields.yaml` with a reason."""

import json
import re
from pathlib import Path
from typing import Literal

import pytest
import yaml
from anthropic import types as anthropic_types
from anthropic.types import beta as anthropic_beta
from openai import types as openai_types
from openai.types import beta as openai_beta
from openai.types import chat, responses
from openai.types.beta import response_create_params as beta_response_params
from openai.types.chat import completion_create_params as chat_params
from openai.types.responses import response_create_params as response_params
from typing_extensions import TypedDict

from cachewall.calls.outbound import Walls, build_call
from cachewall.calls.relay import builder_for
from cachewall.dialects.sse import Event
from cachewall.dialects.table import DIALECTS, SECONDARY_PATHS
from cachewall.dialects.upstream_errors import RawUpstreamError
from cachewall.walls.ownership import Sealer, origin_of
from cachewall_wire.errors import ApiError
from tests.support.rebuilding import KEYRING, OWN, route_of
from tests.support.requests import plain
from tests.support.sdk_types import examples_of
from tests.support.standin import events_of

CLASSES = yaml.safe_load(Path(__file__).with_name("sdk_fields.yaml").read_text())
BY_PATH = {dialect.path: dialect for dialect in (*DIALECTS.values(), *SECONDARY_PATHS)}
WALLS = Walls(KEYRING, OWN, salt=False, marker=False)
MISSING = object()

# The sections of `sdk_fields.yaml`, each with the paths and the types that it covers.
REQUESTS = {
    "chat requests": [
        ("/chat/completions", chat_params.CompletionCreateParamsStreaming),
        ("/completions", openai_types.completion_create_params.CompletionCreateParamsStreaming),
        ("/embeddings", openai_types.EmbeddingCreateParams),
    ],
    "responses requests": [
        ("/responses", response_params.ResponseCreateParamsStreaming),
        ("/responses", beta_response_params.ResponseCreateParamsStreaming),
        ("/responses/compact", responses.ResponseCompactParams),
        ("/responses/input_tokens", responses.InputTokenCountParams),
    ],
    "messages requests": [
        ("/messages", anthropic_types.message_create_params.MessageCreateParamsStreaming),
        ("/messages", anthropic_beta.message_create_params.MessageCreateParamsStreaming),
        ("/messages/count_tokens", anthropic_beta.MessageCountTokensParams),
    ],
}
WHOLE_REPLIES = {
    "chat replies": [
        ("/chat/completions", chat.ChatCompletion),
        ("/completions", openai_types.Completion),
        ("/embeddings", openai_types.CreateEmbeddingResponse),
    ],
    "responses replies": [
        ("/responses", responses.Response),
        ("/responses", openai_beta.BetaResponse),
        ("/responses/compact", responses.CompactedResponse),
        ("/responses/input_tokens", responses.InputTokenCountResponse),
    ],
    "messages replies": [
        ("/messages", anthropic_types.Message),
        ("/messages", anthropic_beta.BetaMessage),
        ("/messages/count_tokens", anthropic_beta.BetaMessageTokensCount),
    ],
}
EVENTS = {
    "chat events": [("/chat/completions", chat.ChatCompletionChunk)],
    "responses events": [
        ("/responses", responses.ResponseStreamEvent),
        ("/responses", openai_beta.BetaResponseStreamEvent),
    ],
    "messages events": [
        ("/messages", anthropic_types.RawMessageStreamEvent),
        ("/messages", anthropic_beta.BetaRawMessageStreamEvent),
    ],
}

# The same code rebuilds these as it does a whole reply, and the SDKs give them the same type.
WHOLE_REPLY_IN_EVENT = re.compile(r"\[[\w.]+\]\.(response|message)\b")


def route_for(dialect):
    return route_of("anthropic" if dialect.name == "messages" else "openai")


def sent(dialect, request):
    """The request as it goes upstream, and whether only the default for unknown types let it."""
    call = build_call(dialect, plain(dialect.name) | request, route_for(dialect), WALLS)
    return json.loads(call.http.body), call.has_unknown


def builder_and_encoder(dialect, **settings):
    call = build_call(dialect, plain(dialect.name), route_for(dialect), WALLS)
    request = plain(dialect.name) | settings
    builder = builder_for(call, request, "r", "id", 1)
    return builder, dialect.encoder(request, builder.context)


def used_default(builder):
    return getattr(builder, "_visitor", None) is not None and builder._visitor.has_unknown


def received_whole(dialect, reply):
    builder, encoder = builder_and_encoder(dialect, **reply)  # A response repeats its request's settings.
    return json.loads(encoder.encode([builder.whole(json.dumps(reply).encode())])), used_default(builder)


def received_event(dialect, event):
    builder, encoder = builder_and_encoder(dialect, stream=True, stream_options={"include_usage": True})
    if dialect.name == "messages" and event["type"] != "message_start":
        builder.feed(Event(b"", b'{"type": "message_start", "message": {"content": []}}'))
    rebuilt = builder.feed(Event(b"", json.dumps(event).encode()))
    if builder.done:
        rebuilt += builder.finish()
    return next(iter(events_of(encoder.encode(rebuilt).decode())), MISSING), used_default(builder)


def at(value, path):
    for step in path:
        try:
            value = value[step]
        except (KeyError, IndexError, TypeError):
            return MISSING
    return value


def outcome_of(carry, dialect, example):
    try:
        carried, is_unknown = carry(dialect, example.value)
    except (ApiError, RawUpstreamError):
        return "refused"
    before, after = at(example.value, example.path), at(carried, example.path)
    if after is MISSING or after is None:
        return "dropped"
    if is_unknown:
        return "unknown"
    if type(before) is dict and type(after) is dict and "key" not in before:  # Each of its fields has an example.
        return "passed"
    return "passed" if after == before else "rewritten"


def exceptions(carry, path, sdk_type):
    """Each field that is not simply passed, with what becomes of it. One that is lost stands for all inside it."""
    dialect = BY_PATH[path]
    an_id = Sealer(KEYRING, OWN.tenant).seal("raw_1", origin_of(route_for(dialect).account, "r"), "chat", 1)
    found = {}
    lost_prefixes = ()
    for example in examples_of(sdk_type, an_id):
        if not example.name.startswith(lost_prefixes) and not WHOLE_REPLY_IN_EVENT.match(example.name):
            outcome = outcome_of(carry, dialect, example)
            if outcome != "passed":
                found[example.name] = outcome
            if outcome in ("dropped", "refused", "unknown"):
                lost_prefixes = (example.name + ".", example.name + "[")
    return found


def unexplained(found, classes):
    """The exceptions that no entry explains, and the entries that explain none."""
    left, unused = dict(found), []
    for outcome, patterns_by_reason in classes.items():
        for patterns in patterns_by_reason.values():
            for pattern in patterns.split():
                matcher = re.compile(re.escape(pattern).replace(r"\*", ".*"))
                names = [name for name in found if found[name] == outcome and matcher.fullmatch(name)]
                if not names:
                    unused.append(pattern)
                for name in names:
                    left.pop(name, None)
    return left, unused


@pytest.mark.parametrize(
    ("section", "carry", "roots"),
    [
        pytest.param(section, carry, roots, id=section)
        for carry, sections in ((sent, REQUESTS), (received_whole, WHOLE_REPLIES), (received_event, EVENTS))
        for section, roots in sections.items()
    ],
)
def test_every_field_of_the_sdks_is_passed_or_has_a_reason(section, carry, roots):
    found = {}
    for path, sdk_type in roots:
        found |= exceptions(carry, path, sdk_type)
    new, unused = unexplained(found, CLASSES[section])
    assert not new, "Declare these, or class them in sdk_fields.yaml:\n" + yaml.safe_dump(new)
    assert not unused, "These entries of sdk_fields.yaml no longer apply"


def test_a_new_field_and_a_new_type_would_be_noticed():
    class NewItem(TypedDict):
        type: Literal["hologram"]

    class NextRelease(TypedDict, total=False):
        temperature: float
        mood: str
        input: list[NewItem]

    found = exceptions(sent, "/responses", NextRelease)
    new, _ = unexplained(found, CLASSES["responses requests"])
    assert new == {".mood": "dropped", ".input[hologram]": "unknown"}
