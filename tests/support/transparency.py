"""Comparing a direct exchange with one through the gateway. Every difference that is allowed is listed here."""

import re
from typing import Any, NamedTuple

MARKER = re.compile(r"zqx[0-9a-z]{21}\n?")


class Difference(NamedTuple):
    path: str  # such as `messages.0.content`
    direct: Any
    gateway: Any


# What may differ in a request as the upstream receives it: a pattern for the path, and the reason.
# The other two differences are the marker and the billing block. See `without_marker` and `without_billing_block`.
ALLOWED_IN_REQUESTS = {
    r"cache_salt": "The salt partitions the cache.",
    r"n_cache_reuse|cache_prompt": "llama.cpp would reuse text that follows the marker, or a prompt that has none.",
    r"user|prompt_cache_key|safety_identifier|metadata\.user_id": "Routing hints are made the partition's own.",
    r"stream": "A held reply is streamed, so that its first token can be timed.",
    r"stream_options\.include_usage": "The ledger needs the counts of every stream.",
    r"input\.\d+\.id": "A sealed id is opened, and one that is not the tenant's is left out.",
}

# What may differ in a reply as the SDK has read it, or in one of its events.
# Messages also counts cached tokens into `input_tokens`. `with_whole_prompt_count` does the same to both sides.
ALLOWED_IN_REPLIES = {
    r"id|created|created_at|completed_at": "An upstream's ids and times could show when it began and ended.",
    r"(output\.\d+|item)\.id|item_id": "The ids of stored items are sealed.",
    r"sequence_number": "A gap in the upstream's numbers would show that an event was left out.",
    r"usage\.(prompt|input)_tokens_details|timings": "These are cache signals.",
    r"system_fingerprint": "It tells which machine answered, and so which cache.",
    r"x_unknown": "A field that the gateway does not know may be a cache signal.",
}

# What the gateway may add to a reply whose upstream left it out.
ADDED_TO_REPLIES = {
    r"tools|tool_choice|parallel_tool_calls|temperature|max_output_tokens": "A response repeats the settings.",
    r"model|output|usage\.output_tokens_details\.reasoning_tokens": "The SDKs' types require these.",
}


def differences(direct, gateway, allowed, path=""):
    """Yield each place where two JSON values differ and `allowed` does not cover it. Null counts as absent."""
    if any(re.fullmatch(pattern, path) for pattern in allowed):
        return
    if isinstance(direct, dict | None) and isinstance(gateway, dict | None):
        direct, gateway = direct or {}, gateway or {}
        children = [(key, direct.get(key), gateway.get(key)) for key in direct | gateway]
    elif isinstance(direct, list) and isinstance(gateway, list) and len(direct) == len(gateway):
        children = zip(range(len(direct)), direct, gateway, strict=True)
    else:
        if direct != gateway:
            yield Difference(path, direct, gateway)
        return
    for key, one, other in children:
        yield from differences(one, other, allowed, f"{path}.{key}".removeprefix("."))


def request_differences(direct, gateway, also_allowed=()):
    allowed = [*ALLOWED_IN_REQUESTS, *also_allowed]
    return list(differences(without_marker(direct), without_marker(gateway), allowed))


def reply_differences(direct, gateway):
    found = differences(
        with_whole_prompt_count(direct), with_whole_prompt_count(gateway), [_anywhere(ALLOWED_IN_REPLIES)]
    )
    added = re.compile(_anywhere(ADDED_TO_REPLIES))
    return [difference for difference in found if not (difference.direct is None and added.fullmatch(difference.path))]


def _anywhere(patterns):
    """Return a pattern for any of these paths: in a reply, in an event, or in an event's response."""
    return rf"(events\.\d+\.(response\.)?)?({'|'.join(patterns)})"


def with_whole_prompt_count(reply):
    if reply.get("type") != "message":
        return reply
    usage = dict(reply["usage"])
    for key in ("cache_read_input_tokens", "cache_creation_input_tokens"):
        usage["input_tokens"] += usage.pop(key, None) or 0
    return reply | {"usage": usage}


def without_billing_block(request):
    """Return a request without Claude Code's billing block, which defeats the cache of any kind but `anthropic`."""
    if not isinstance(request.get("system"), list):
        return request
    blocks = [block for block in request["system"] if not block["text"].startswith("x-anthropic-billing-header:")]
    return request | {"system": blocks}


def without_marker(value):
    """Return a request without the marker, and without the parts, messages and fields that were added to carry it."""
    if isinstance(value, str):
        return MARKER.sub("", value)
    if isinstance(value, list):
        return [without_marker(element) for element in value if not _only_carries_marker(element)]
    if not isinstance(value, dict):
        return value
    fields = {key: without_marker(field) for key, field in value.items()}
    for key in ("description", "instructions", "system"):
        if fields.get(key) in ("", []):
            del fields[key]
    if "input" in fields and "tools" in fields:  # In Responses, the tool that carries it moves ahead of built-in ones.
        fields["tools"].sort(key=lambda tool: tool["type"] not in ("function", "custom", "namespace"))
    system = fields.get("system")
    if isinstance(system, str):  # In Messages, the marker may be a block of its own.
        fields["system"] = [{"type": "text", "text": system}]
    return fields


def _only_carries_marker(element):
    if not isinstance(element, dict):
        return False
    text = element.get("text", element.get("content"))
    return isinstance(text, str) and MARKER.fullmatch(text) is not None
