"""Clearing the words and the details of an upstream's error of all that its tenant must not see."""

import re
from collections.abc import Mapping
from itertools import islice
from typing import Any

import msgspec

from cachewall.calls.outbound import WalledCall
from cachewall.dialects.error_bodies import split_json
from cachewall.dialects.json_values import Json
from cachewall.walls.canary_scanner import CanaryScanner
from cachewall.walls.field_names import is_hidden_in_error
from cachewall.walls.scrub import HIDDEN, MAX_CHARACTERS, scrub
from cachewall_wire.long_job import checkpoint

_MAX_VALUES = 200
_MAX_DETAIL_CHARACTERS = 8000
_MAX_DEPTH = 8
_MAX_KEYS = 64  # that are looked at in one object
_LEFT_OUT: Any = object()

# The members of an error in which providers, routers and validators put the reason.
_DETAIL_KEYS = """innererror inner_error metadata detail details errors issues violations reason reasons cause data
    status hint failed_generation content_filter_result content_filter_results provider_specific_fields misalignment
    n_ctx n_prompt_tokens""".split()  # noqa: SIM905

# Any other number may be a time or a count that depends on the cache.
_NUMBER_KEYS = frozenset(
    """code status status_code loc path index line column n_ctx n_prompt_tokens ge gt le lt min max minimum maximum
    min_length max_length actual_length multiple_of expected""".split()  # noqa: SIM905
)
_KEY = re.compile(r"[\w@$.\[\]-]{1,64}", re.ASCII)

_ABOUT_THE_ACCOUNT = re.compile(
    r"\b(organi[sz]ation|(your|the|this|for|in) (account|workspace|project|subscription|plan)|billing|credits?|quota"
    r"|balance|rate.?limit|pricing tier|(tokens|requests) per (min|day)|[TR]P[MD]\b"
    r"|(org|proj|wrkspc)[-_]\w|projects?[/ `]+\w*\d|subscriptions/|arn:aws|account\D{0,6}\d{12}|gserviceaccount)",
    re.IGNORECASE,
)
_CACHE_COUNT = re.compile(
    r"(?P<name>(cached|cache[_ ](read|hit|miss|write|creation|n\b))[a-z_ ]{0,24}+[\\\"':= ]{0,6})\d[\d,]*(?<!,)"
    r"|(?<![\d,])\d[\d,]{0,12}+(?=[a-z ]{0,24}\b((un)?cached|from (the )?cache)\b)",
    re.IGNORECASE,
)


class ErrorScrubber:
    """Makes the parts of one error fit for its tenant. Raises `LeakError` at another partition's canary."""

    def __init__(self, call: WalledCall, scanner: CanaryScanner) -> None:
        self._call = call
        self._secrets = call.secrets()
        self._scanner = scanner
        self._values_left = _MAX_VALUES
        self._characters_left = _MAX_DETAIL_CHARACTERS

    def shows_shared_account(self, words: str) -> bool:
        """Return whether scrubbed words speak of an account that other tenants use too."""
        return not self._call.route.owner and _ABOUT_THE_ACCOUNT.search(words) is not None

    def is_clean(self, name: str) -> bool:
        """Return whether a name, which is of no use if it is altered, may be shown as it is."""
        return self.words(name) == name and not self.shows_shared_account(name)

    def words(self, text: str) -> str:
        """Return the start of a text, without the account's key, cache counts and what the gateway had added."""
        text = self._secrets.hide_key_in(text)
        text = self._scanner.whole(text)
        text = text[: 2 * MAX_CHARACTERS]
        if not self._call.walls.show_cache and "cache" in text.lower():
            text = _CACHE_COUNT.sub(_with_number_hidden, text)
        return scrub(text, self._secrets.injected)

    def message(self, text: str, depth: int = 0) -> str:
        """Scrub a text. If it ends in JSON, as a router's copy of another error does, that is cleared as details."""
        prefix, nested = split_json(text)
        if nested is not None:
            cleared = self._value(nested, "", depth + 1)
            text = prefix
            if cleared is not _LEFT_OUT:
                text += msgspec.json.encode(cleared).decode()
        return self.words(text)

    def details(self, members: Mapping[str, Any]) -> Json:
        """Return the members of an error that give its reason, cleared and within bounds."""
        details = {}
        for key in _DETAIL_KEYS:
            value = self._value(members.get(key), key, 0)
            if value is not _LEFT_OUT and value not in (None, {}, []):
                details[key] = value
        return details

    def _value(self, value: Any, key: str, depth: int) -> Any:
        """Clear the value that stands under `key`, or return `_LEFT_OUT`."""
        checkpoint()
        if value is None:
            return None
        if isinstance(value, int | float) and not isinstance(value, bool) and key not in _NUMBER_KEYS:
            return _LEFT_OUT
        if depth > _MAX_DEPTH or self._values_left <= 0 or self._characters_left <= 0:
            return _LEFT_OUT
        self._values_left -= 1
        if isinstance(value, dict):
            return self._object(value, depth)
        if isinstance(value, list):
            items = [self._value(item, key, depth + 1) for item in value[:_MAX_VALUES]]
            return [item for item in items if item is not _LEFT_OUT and item is not None]
        if isinstance(value, str):
            text = self.message(value, depth)
            self._characters_left -= len(text)
            return HIDDEN if self.shows_shared_account(text) else text
        return value

    def _object(self, members: Json, depth: int) -> Json:
        cleared = {}
        for key, member in islice(members.items(), _MAX_KEYS):
            if member is None or not _KEY.fullmatch(key) or is_hidden_in_error(key):
                continue
            value = self._value(member, key, depth + 1)
            if value is not _LEFT_OUT and self.is_clean(key):
                cleared[key] = value
        return cleared


def _with_number_hidden(count: re.Match[str]) -> str:
    name = count["name"] or ""
    return name + HIDDEN
