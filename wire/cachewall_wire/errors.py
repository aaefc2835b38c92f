"""The one exception that becomes an error reply, and the one that stops a start."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import TypeVar

Error = TypeVar("Error", bound=BaseException)

STATUS = {
    "invalid_request": 400,
    "context_length_exceeded": 400,
    "invalid_credential": 401,
    "forbidden": 403,
    "model_not_found": 404,
    "not_found": 404,
    "too_large": 413,
    "rate_limit_exceeded": 429,
    "internal_error": 500,
    "kv_ownership_violation": 500,
    "upstream_error": 502,
    "cross_tenant_leak": 502,
    "upstream_unavailable": 503,
    "overloaded": 503,
    "kv_transfer_failed": 503,
}

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """A failure whose message may be shown to the caller. The status follows from the code unless given."""

    cause = ""  # what went wrong upstream, for the operator only

    # What an upstream said of a client's error. The log and the metrics know the error only by `code`.
    shown_code: str | None = None
    shown_type: str | None = None
    details: Mapping[str, object] = {}  # more members for the error's object

    def __init__(
        self,
        code: str,
        message: str,
        *,
        status: int | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.message = message
        self.status = status or STATUS[code]
        self.param = param
        self.headers = dict(headers or {})

    def because(self, cause: str) -> "ApiError":
        """Note the cause, which only the operator sees, and return this error."""
        self.cause = cause
        return self


class UnsupportedLibraryError(Exception):
    """A wall needs a part of a library that the installed release lacks, so the server must not start."""

    def __init__(self, library: str, reason: str) -> None:
        super().__init__(
            f"{library} {version(library)} cannot be used: {reason}. Install the release that constraints.txt names"
        )


def invalid(message: str, param: str | None = None) -> ApiError:
    """Return the 400 for a bad request. `param` names the field that is at fault."""
    return ApiError("invalid_request", message, param=param)


def openai_error(error: ApiError) -> dict[str, object]:
    """Return the body of an error reply in OpenAI's format."""
    fallback = "server_error" if error.status >= 500 else "invalid_request_error"
    return {
        "error": {
            "message": error.message,
            "type": error.shown_type or _OPENAI_TYPES.get(error.status, fallback),
            "param": error.param,
            "code": error.shown_code or error.code,
            **error.details,
        }
    }


def detached(error: Error) -> Error:
    """Return the error without its traceback and its context, which keep every frame and its buffers alive."""
    error.__context__ = None
    return error.with_traceback(None)
