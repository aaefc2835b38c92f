"""Reading an upstream's error in any of the forms that providers, routers and validators give it."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from cachewall.dialects.error_statuses import status_by_name, status_by_number
from cachewall.dialects.json_values import Json
from cachewall.dialects.upstream_errors import MAX_ERROR_BYTES, RawUpstreamError
from cachewall_wire.large_json.decode import decode_json
from cachewall_wire.long_job import checkpoint

_MAX_NESTING = 4  # of routers that each wrap the error of the one behind them
_MAX_PROBLEMS = 10  # of a validator's list
_MAX_CHOICES = 128
_MAX_PATH_STEPS = 16
_MAX_PREFIX_CHARACTERS = 500  # ahead of the JSON in a message
_MAX_REASON_CHARACTERS = 8000
_SALVAGED_BYTES = 16 * 1024

_MESSAGE_KEYS = ("message", "Message", "msg", "detail", "error_message", "description", "error")
_PROBLEM_LIST_KEYS = ("detail", "errors", "details", "fieldViolations", "issues")
_NUMBER_KEYS = ("code", "status", "status_code", "statusCode", "http_status", "http_status_code")
_NAME_KEYS = ("code", "error_type", "type", "status", "__type")
_REPLY_KEYS = frozenset(["choices", "output", "content", "delta", "response", "item", "index"])

_MAY_BE_ERROR = re.compile(rb'"errors?"\s*:\s*[{\["]|[eE]rror"\s*[,}]|"(?:message|msg)"\s*:\s*"|"detail"')
_NAMES_AN_ERROR = re.compile(rb'rror"(?!\s*:\s*null)')
_FRAMED_JSON = re.compile(rb"^(?:data|error): ?(\{.*)", re.MULTILINE)
_FIRST_MESSAGE = re.compile(rb'"(?:msg|message)"\s*:\s*"((?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*)')


class ErrorText(NamedTuple):
    """What an error's body says. Each text is None unless the body has it as a string."""

    message: str | None = None
    code: str | None = None
    param: str | None = None
    type: str | None = None
    status: int | None = None  # that the body names, by a number or by a known code or type
    inner_message: str | None = None  # the reason, where the body has one further in than its message
    members: Mapping[str, Any] = {}  # all of the error's object, as it came

    @property
    def reason(self) -> str:
        """The start of the message and of the reason further in, to look for words in."""
        texts = filter(None, (self.message, self.inner_message))
        return "\n".join(text[:_MAX_REASON_CHARACTERS] for text in texts)


def error_text(body: bytes) -> ErrorText:
    """Read an error's body: nested, flat, in an array, in a choice, framed as an event, cut short or plain text."""
    value = _decoded(body)
    if value is None:
        return _undecodable_error_text(body)
    return _read(value, _MAX_NESTING)


def names_an_error(body: bytes) -> bool:
    """Return whether a key or a value ends in "error". It is a quick test of what otherwise reads as a reply."""
    return len(body) <= MAX_ERROR_BYTES and _NAMES_AN_ERROR.search(body) is not None


def raise_if_error(body: bytes) -> None:
    """Raise `RawUpstreamError` if an event's data, or a body that came under status 200, is an error."""
    if _is_error(body):
        raise RawUpstreamError(body)


def _is_error(body: bytes) -> bool:
    if len(body) > MAX_ERROR_BYTES or not _MAY_BE_ERROR.search(body):
        return False
    value = _unwrapped(_decoded(body))
    if not isinstance(value, dict) or "output" in value:  # A stored response that failed is a reply all the same.
        return False
    if value.get("type") == "error" or value.get("object") == "error" or _error_inside(value):
        return True
    if not _REPLY_KEYS.isdisjoint(value):
        return False
    if value.get("detail") or value.get("errors"):
        return True
    return isinstance(value.get("message", value.get("msg")), str) and _own_status(value) is not None


def split_json(text: str) -> tuple[str, Any]:
    """Split a text that ends in a JSON object or array into what precedes that, and its value, which may be None."""
    if text[-_MAX_PREFIX_CHARACTERS:].rstrip().endswith(("}", "]")):
        head = text[:_MAX_PREFIX_CHARACTERS]
        for start in sorted({head.find("["), head.find("{")} - {-1}):
            value = _json_or_none(text[start:].encode())
            if isinstance(_unwrapped(value), dict):
                return text[:start], value
    return text, None


def _json_or_none(body: bytes) -> Any:
    try:
        return decode_json(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def _decoded(body: bytes) -> Any:
    """Decode a body, or its first event if it is framed as a stream. Returns None if neither is JSON."""
    value = _json_or_none(body)
    if value is None and (framed := _FRAMED_JSON.search(body, 0, _SALVAGED_BYTES)):
        return _json_or_none(framed[1])
    return value


def _unwrapped(value: Any) -> Any:
    """Take an error out of the array that Google puts it in."""
    if isinstance(value, list) and value:
        return value[0]
    return value


def _error_inside(value: Json) -> Any:
    """Return the `error` of a body, or of its choice, its response or Groq's extension. None if it has none."""
    holders = [value, value.get("response"), value.get("x_groq")]
    if isinstance(value.get("choices"), list):
        holders += value["choices"][:_MAX_CHOICES]
    for holder in holders:
        if isinstance(holder, dict) and holder.get("error"):
            return holder["error"]
    return None


def _read(value: Any, nesting: int) -> ErrorText:
    checkpoint()
    outer = _unwrapped(value)
    if isinstance(outer, str):
        outer = {"message": outer}
    if not outer or not isinstance(outer, dict):
        return ErrorText()
    members = _members_of(outer)
    message = _first_string(members, *_MESSAGE_KEYS)
    inner = ErrorText()
    if nesting:
        inner = _inner_error(members, message, nesting - 1)

    error_type = _first_string(members, "type", "error_type")
    if error_type == "error":  # That is the type of the event.
        error_type = None
    return ErrorText(
        message=message,
        code=_first_string(members, "code") or inner.code,
        param=_first_string(members, "param", "field") or _path_of(members) or inner.param,
        type=error_type,
        status=_own_status(members, outer) or inner.status,
        inner_message=inner.inner_message or inner.message,
        members=members,
    )


def _members_of(body: Json) -> Json:
    """Return the object that describes the error, which may be the body itself."""
    for _ in range(_MAX_NESTING):
        inside = _unwrapped(_error_inside(body))
        if isinstance(inside, str):
            return body | {"error": inside}
        if not isinstance(inside, dict) and not body.get("message"):
            inside = body.get("detail")
        if not isinstance(inside, dict):
            break
        if isinstance(body.get("message"), str) and not _first_string(inside, *_MESSAGE_KEYS):
            return body | inside
        body = inside
    message = body.get("message")
    if isinstance(message, dict):  # Mistral puts the validator's whole answer there.
        return body | {"message": None} | message
    return body


def _inner_error(members: Json, message: str | None, nesting: int) -> ErrorText:
    """Read the error that this one wraps, or the problems that it lists."""
    metadata = members.get("metadata")
    wrapped = metadata.get("raw") if isinstance(metadata, dict) else None  # OpenRouter
    if isinstance(wrapped, str):
        wrapped = split_json(wrapped)[1] or wrapped
    if not wrapped and message and (quoted := split_json(message)[1]):
        inner = _read(quoted, nesting)
        # The message may be quoting the request, and a 429 would slow other tenants.
        return inner._replace(status=None) if inner.status == 429 else inner
    for candidate in (wrapped, members.get("innererror"), members.get("inner_error")):
        if candidate:
            return _read(candidate, nesting)
    for key in (*_PROBLEM_LIST_KEYS, "message"):
        if isinstance(members.get(key), list):
            return _joined([_read(problem, nesting) for problem in members[key][:_MAX_PROBLEMS]])
    return ErrorText()


def _joined(problems: list[ErrorText]) -> ErrorText:
    """Sum up a validator's list in one message, with each problem after the name of its field."""
    lines = []
    for problem in problems:
        if problem.message and problem.param:
            lines.append(f"{problem.param}: {problem.message}")
        elif problem.reason:
            lines.append(problem.reason)
    params = [problem.param for problem in problems if problem.param]
    statuses = [problem.status for problem in problems if problem.status]
    if params:  # Only a request has fields that can be wrong.
        statuses.append(400)
    return ErrorText("; ".join(lines) or None, param=next(iter(params), None), status=next(iter(statuses), None))


def _own_status(*objects: Json) -> int | None:
    """Return the status that these objects name. A number counts for more than a name."""
    numbers = [members[key] for members in objects for key in _NUMBER_KEYS if key in members]
    names = [members[key] for members in objects for key in _NAME_KEYS if key in members]
    return status_by_number(numbers) or status_by_name(names)


def _first_string(members: Json, *keys: str) -> str | None:
    for key in keys:
        value = members.get(key)
        if value and isinstance(value, str):
            return value
    return None


def _path_of(problem: Json) -> str | None:
    """Return the field that pydantic's `loc` or zod's `path` names."""
    steps = problem.get("loc") or problem.get("path")
    if not isinstance(steps, list):
        return None
    names = [str(step) for step in steps[:_MAX_PATH_STEPS] if isinstance(step, str | int)]
    return ".".join(names).removeprefix("body.") or None


def _undecodable_error_text(body: bytes) -> ErrorText:
    """Take plain text as the message, or the first message in JSON that is cut short. HTML gives none."""
    start = body[:_SALVAGED_BYTES].strip()
    if start.startswith((b"{", b"[")):
        found = _FIRST_MESSAGE.search(body, 0, 2 * _SALVAGED_BYTES)
        if found is None or found.start() > _SALVAGED_BYTES:  # A secret that is cut in two would not be scrubbed.
            return ErrorText()
        return ErrorText(message=_json_or_none(b'"%b"' % found[1]))
    text = start.decode(errors="replace")
    if not "".join(text.split()).isprintable() or text.startswith("<"):
        return ErrorText()
    if not text.isprintable():  # Several lines are a validator's reason under a 4xx, and a stack trace under a 5xx.
        return ErrorText(inner_message=text)
    return _read(text, _MAX_NESTING)
