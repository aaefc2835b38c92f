"""The fields that the gateway adds to a request for its own purposes, and recognising an upstream's refusal of them.

None of them is a wall, as the salt and the marker are, so a request can go again without them.
"""

import re
from collections.abc import Collection

from cachewall.dialects.base import Dialect
from cachewall.dialects.error_bodies import ErrorText
from cachewall.dialects.json_values import Json, object_at
from cachewall.providers.kinds import Kind
from cachewall_wire.errors import ApiError

Fields = frozenset[str]

NO_FIELDS: Fields = frozenset()
STREAM = "stream"
STREAM_OPTIONS = "stream_options"

_REFUSAL_STATUSES = (400, 403, 422)
_SERVER_REFUSAL_STATUSES = (500, 501)  # llama.cpp answers so to what it does not support.
_MAX_KEYS = 64

_REFUSES = re.compile(
    r"support|allow|permit|accept|unknown|unrecogni|unexpected|invalid|extra|additional|forbid|verif|must|can ?not"
    r"|can't|available|disabled|enabled|only|implemented|compatible|should be|false",
    re.IGNORECASE,
)
_SERVER_REFUSES = re.compile(r"unsupported|not (\w+ )?(support|implemented)|cannot use|unknown (param|field)", re.I)
_PATTERNS = {
    STREAM: re.compile(r"(?<![\w-])stream(ing|ed)?(?![\w-])", re.IGNORECASE),
    STREAM_OPTIONS: re.compile(r"stream[_ ]?options|include_?usage", re.IGNORECASE),
}
# A key of an object that an error repeats, as JSON or as Python writes it.
_ECHOED_KEY = re.compile(r"""[{,]\s*\\*["']\w+\\*["']\s*:""")


class AdditionRefusedError(ApiError):
    """The upstream refused fields that the gateway had added. The caller sends the request again without them."""

    def __init__(self, fields: Fields) -> None:
        super().__init__("invalid_request", "The upstream refused the request.")
        self.fields = fields


def add_stream_fields(dialect: Dialect, request: Json, kind: Kind, *, force_stream: bool, left_out: Fields) -> Fields:
    """Have a rebuilt request ask for a stream if one is forced, and for a stream's usage. Returns the fields added.

    A stream without its usage would lose the counts that the whole reply has, so then none is forced.
    """
    added = []
    own_options = request.get(STREAM_OPTIONS) if request.get(STREAM) else None
    may_force = force_stream and STREAM not in left_out and STREAM_OPTIONS not in left_out
    if may_force and not request.get(STREAM) and _can_stream(request, kind):
        request[STREAM] = True
        added.append(STREAM)
    options_before = request.get(STREAM_OPTIONS)
    dialect.add_gateway_fields(request)
    if not own_options and request.get(STREAM_OPTIONS) not in (None, options_before):
        if STREAM_OPTIONS in left_out:
            del request[STREAM_OPTIONS]
        else:
            added.append(STREAM_OPTIONS)
    return frozenset(added)


def refused_additions(text: ErrorText, status: int, additions: Fields) -> Fields:
    """Return those of a call's additions that an upstream's error names as the reason."""
    if status in _REFUSAL_STATUSES:
        refuses = _REFUSES
    elif status in _SERVER_REFUSAL_STATUSES:
        refuses = _SERVER_REFUSES
    else:
        return NO_FIELDS
    words = _ECHOED_KEY.sub(" ", text.reason)
    if not refuses.search(words):
        words = ""
    named = " ".join([text.param or "", *_fields_with_complaints(text), words])
    return frozenset(field for field in additions if _names(named, field))


def _can_stream(request: Json, kind: Kind) -> bool:
    """Return whether a request is not among those that its upstream is known to serve only whole."""
    if request.get("audio") and object_at(request, "audio").get("format") != "pcm16":
        return False
    if (request.get("best_of") or 1) > (request.get("n") or 1):
        return False
    return kind.streams_schemas or object_at(request, "response_format").get("type", "text") == "text"


def _fields_with_complaints(text: ErrorText) -> Collection[str]:
    """Return the keys of an error such as `{"stream": ["Unknown field."]}`."""
    by_field = text.members
    for key in ("errors", "detail", "details"):
        if isinstance(text.members.get(key), dict):
            by_field = text.members[key]
    if len(by_field) > _MAX_KEYS:
        return ()
    return [key for key, complaint in by_field.items() if isinstance(complaint, list)]


def _names(words: str, field: str) -> bool:
    if field in _PATTERNS:
        return _PATTERNS[field].search(words) is not None
    return field in words
