"""A raw reply as a flat table of its headers and fields."""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice

import msgspec

from cachewall.dialects.sse import EventParser
from cachewall.probes.sender import Answer

Fields = dict[str, str]

_MOST_FIELDS, _MOST_CHARACTERS, _MOST_DEPTH = 2000, 120, 12
_GENERATED = ("content", "text", "logprobs", "reasoning", "reasoning_content", "thinking", "refusal")
_TIME = re.compile(r"(?<![a-z])(ms|millis\w*|seconds|ttft|time|timings?|latency|duration|elapsed|second)(?![a-z])")
_NOT_SPENT = re.compile(r"ratelimit|rate-limit|retry|reset|timeout|expir|ttl")
_NUMBER = re.compile(r"(?:^|dur=)(-?\d{1,18}(?:\.\d+)?(?:e-?\d{1,2})?) ?(?:[mnuµ]?s)?(?:$|[,;])")
_DAY_S = 86400


def fields_of(answer: Answer, hide: Callable[[str], str]) -> Fields:
    """All but the generated text and the time of day. In a stream, a field's last value counts."""
    documents = [bytes(answer.body)]
    if "event-stream" in answer.headers.get("content-type", ""):
        documents = [event.data for event in EventParser().feed(documents[0])]
    pairs = [(f"header {name}", value) for name, value in _each(answer.headers) if name != "date"]
    for document in documents:
        with suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            pairs += islice(_leaves(msgspec.json.decode(document), ()), max(0, _MOST_FIELDS - len(pairs)))
    kept = ((name, value) for name, value in pairs if not _is_time_of_day(value))
    return {hide(name)[:_MOST_CHARACTERS]: hide(value)[:_MOST_CHARACTERS] for name, value in kept}


def server_times(headers: Mapping[str, str]) -> dict[str, float]:
    timed = ((name, number_in(value)) for name, value in _each(headers) if is_server_time(name, value))
    return {name: value for name, value in timed if value is not None}


def is_server_time(name: str, value: str | None) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if value is None or number_in(value) is None or _is_time_of_day(value) or _NOT_SPENT.search(words):
        return False
    return bool(_TIME.search(words.rpartition(".")[2]))


def number_in(value: str | None) -> float | None:
    """Also of `12ms`, and of a Server-Timing metric."""
    return float(match[1]) if value and (match := _NUMBER.search(value)) else None


def _each(headers: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Each metric of Server-Timing counts as a header."""
    for name, value in headers.items():
        if name.lower() == "server-timing":
            yield from (
                (f"server-timing {part.partition(';')[0].strip()}".replace(".", "_"), part.strip())
                for part in value.split(",")
            )
        else:
            yield name.lower(), value


def _is_time_of_day(value: str) -> bool:
    number, now = number_in(value) or 0, time.time()
    return any(abs(number / scale - now) < _DAY_S for scale in (1, 1e3)) or bool(re.match(r"\d{4}-\d\d-\d\dT", value))


def _leaves(value: object, path: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    if not isinstance(value, dict | list):
        if value is not None:
            yield ".".join(path), str(value)
    elif len(path) < _MOST_DEPTH:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in _GENERATED:
                yield from _leaves(item, (*path, str(key)))
