"""What can go wrong with an upstream's reply: it reports an error, cannot be read, or stops short."""

from typing import Any, NamedTuple

import msgspec

from cachewall_wire.errors import ApiError
from cachewall_wire.large_json.decode import decode_json

MAX_ERROR_BYTES = 1024 * 1024


class RawUpstreamError(Exception):
    """An error in the upstream's own words, which must be scrubbed before a tenant sees them."""

    def __init__(self, body: bytes, status: int | None = None, retry_after: str | None = None) -> None:
        super().__init__("the upstream reported an error")
        self.body = body
        self.status = status
        self.retry_after = retry_after


class ErrorText(NamedTuple):
    """The fields of an upstream's error body. Each is None unless the body has it as a string."""

    message: str | None = None
    code: str | None = None
    param: str | None = None
    type: str | None = None


def error_text(body: bytes) -> ErrorText:
    """Read an error body in any of the forms that upstreams use: nested, flat, in an array or as plain text."""
    try:
        error: Any = decode_json(body)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return _plain_error_text(body)
    if isinstance(error, list) and error:
        error = error[0]
    if isinstance(error, dict):
        error = error.get("error") or error.get("detail") or error
    if isinstance(error, str):
        return ErrorText(message=error)
    if not isinstance(error, dict):
        return ErrorText()
    return ErrorText(**{key: error[key] for key in ErrorText._fields if isinstance(error.get(key), str)})


def malformed_reply() -> ApiError:
    """Return the error for a reply that is not in the form of its dialect."""
    error = ApiError("upstream_error", "The upstream sent a reply that could not be read.")
    return error.because("its reply is not in the form of this API; check the URL and `kind`")


def incomplete_stream() -> ApiError:
    """Return the error for a stream that ended before its reply did."""
    error = ApiError("upstream_error", "The upstream ended its stream before the reply was complete.")
    return error.because("it ended its stream before the reply was complete")


def _plain_error_text(body: bytes) -> ErrorText:
    """Take a body that is not JSON as the message, unless it is HTML, broken JSON or more than one line."""
    text = body.decode(errors="replace").strip()
    if not text.isprintable() or text.startswith(("<", "{", "[")):
        return ErrorText()
    return ErrorText(message=text)
