"""Flattening a raw reply into a table of its headers and fields, and finding the server's times in it."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice

import msgspec

from cachewall.dialects.sse import EventParser
from cachewall.probes.client import ProbeReply

Fields = dict[str, str]  # by names such as `usage.prompt_tokens` and `header x-cache`

_MAX_FIELDS = 2000
_MAX_CHARACTERS = 120
_MAX_DEPTH = 12
_DAY_S = 86400
_GENERATED_KEYS = ("content", "text", "logprobs", "reasoning", "reasoning_content", "thinking", "refusal")
_TIME_WORD = re.compile(r"(?<![a-z])(ms|millis\w*|seconds|ttft|time|timings?|latency|duration|elapsed|second)(?![a-z])")
_LIMIT_WORD = re.compile(r"ratelimit|rate-limit|retry|reset|timeout|expir|ttl")  # a time that was not spent
_NUMBER = re.compile(r"(?:^|dur=)(-?\d{1,18}(?:\.\d+)?(?:e-?\d{1,2})?) ?(?:[mnuµ]?s)?(?:$|[,;])")


def fields_of(reply: ProbeReply, hide_keys: Callable[[str], str]) -> Fields:
    """Return all of a reply but its generated text and the time of day. In a stream, a field's last value counts."""
    pairs = [(f"header {name}", value) for name, value in _split_headers(reply.headers) if name != "date"]
    for document in _json_documents(reply):
        room = max(0, _MAX_FIELDS - len(pairs))
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            pairs += islice(_leaves(msgspec.json.decode(document), path=()), room)
    return {
        hide_keys(name)[:_MAX_CHARACTERS]: hide_keys(value)[:_MAX_CHARACTERS]
        for name, value in pairs
        if not _is_time_of_day(value)
    }


def server_times(headers: Mapping[str, str]) -> dict[str, float]:
    """Return the headers that say how long the server took, as numbers."""
    times = {}
    for name, value in _split_headers(headers):
        number = number_in(value)
        if number is not None and is_server_time(name, value):
            times[name] = number
    return times


def is_server_time(name: str, value: str | None) -> bool:
    """Return whether a field looks like the time that the server spent on a request."""
    if value is None or number_in(value) is None or _is_time_of_day(value):
        return False
    snake_case = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if _LIMIT_WORD.search(snake_case):
        return False
    _, _, last_key = snake_case.rpartition(".")
    return bool(_TIME_WORD.search(last_key))


def number_in(value: str | None) -> float | None:
    """Read a number, which may have a unit as in `12ms`, or be the duration of a Server-Timing metric."""
    match = _NUMBER.search(value or "")
    if match is None:
        return None
    return float(match[1])


def _json_documents(reply: ProbeReply) -> list[bytes]:
    body = bytes(reply.body)
    if "event-stream" in reply.headers.get("content-type", ""):
        return [event.data for event in EventParser().feed(body)]
    return [body]


def _split_headers(headers: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Yield the headers, with each metric of Server-Timing as a header of its own."""
    for name, value in headers.items():
        if name.lower() != "server-timing":
            yield name.lower(), value
            continue
        for metric in value.split(","):
            metric_name = metric.partition(";")[0].strip().replace(".", "_")
            yield f"server-timing {metric_name}", metric.strip()


def _is_time_of_day(value: str) -> bool:
    """Return whether a value is an ISO time, or about the present in Unix seconds or milliseconds."""
    if re.match(r"\d{4}-\d\d-\d\dT", value):
        return True
    number = number_in(value) or 0
    now = time.time()
    return abs(number - now) < _DAY_S or abs(number / 1000 - now) < _DAY_S


def _leaves(value: object, path: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Yield each scalar in a JSON value with its dotted path."""
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        if value is not None:
            yield ".".join(path), str(value)
    elif len(path) < _MAX_DEPTH:
        for key, child in value.items():
            if key not in _GENERATED_KEYS:
                yield from _leaves(child, (*path, str(key)))
