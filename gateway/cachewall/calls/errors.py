"""Turning an upstream's error into one that a tenant may see."""

import re
from functools import partial

from cachewall.calls.additions import NO_FIELDS, AdditionRefusedError, Fields, refused_additions
from cachewall.calls.error_details import ErrorScrubber
from cachewall.calls.outbound import WalledCall
from cachewall.calls.overflow import anthropic_message, overflow_in
from cachewall.dialects.error_bodies import ErrorText, error_text
from cachewall.dialects.upstream_errors import RawUpstreamError
from cachewall.sharing.resources import Resources
from cachewall.walls.canary_scanner import CanaryScanner
from cachewall.walls.scrub import MAX_CHARACTERS
from cachewall_wire.errors import STATUS, ApiError

RATE_LIMITED = "The upstream's rate limit is reached."

_SHORT_ERROR_BYTES = 512  # Work on a larger one is long work, since its details are cleared value by value.
_MANY_SECRETS = 10  # to scrub, as a request with many sealed ids has
_TOO_LONG = re.compile(
    r"context (length|size|window|limit)|maximum (allowed|model|prompt) length|(prompt|input) is too long"
    r"|exceeds the maximum number of tokens",
    re.IGNORECASE,
)
_TOO_LONG_NAMES = ("context_length_exceeded", "exceed_context_size_error")
_BAD_KEY = re.compile(r"API key (not valid|expired)")  # Google says so with status 400.
_CODE_BY_STATUS = {404: "not_found", 413: "too_large", 429: "rate_limit_exceeded"}
_CODES_THAT_CLIENTS_ACT_ON = (
    "content_filter",
    "invalid_encrypted_content",
    "unsupported_parameter",
    "unsupported_value",
)
_NAME = re.compile(r"[A-Za-z][\w.-]{0,63}", re.ASCII)  # of a code or a type


class ForwardedUpstreamError(ApiError):
    """An error that has the upstream's own status and, scrubbed, its words."""


class AccountRefusedError(ApiError):
    """The upstream refused the gateway's credential, which is no fault of the tenant's."""


async def tenant_error(
    raw: RawUpstreamError, call: WalledCall, scanner: CanaryScanner, resources: Resources, additions: Fields = NO_FIELDS
) -> ApiError:
    """Return the upstream's error, less what the gateway added. Raises `LeakError` if it has a foreign canary.

    `additions` are the fields that the caller could leave out. Blaming one gives an `AdditionRefusedError`.
    """
    is_long = len(raw.body) > _SHORT_ERROR_BYTES or len(call.injected) > _MANY_SECRETS
    return await resources.run(partial(reworded, raw, call, scanner, additions), is_long=is_long)


def reworded(
    raw: RawUpstreamError, call: WalledCall, scanner: CanaryScanner, additions: Fields = NO_FIELDS
) -> ApiError:
    """Do the work of `tenant_error`, for a caller that has its tenant's turn already."""
    text = error_text(raw.body)
    status = _status_of(raw, text)
    scanner.whole(raw.body.decode(errors="replace"))  # It raises at a foreign canary, even in a part that is not shown.
    answered = _what_it_answered(raw, status)
    refused = refused_additions(text, status, additions)
    if refused and not _TOO_LONG.search(text.reason):
        names = " and ".join(sorted(refused))
        return AdditionRefusedError(refused).because(f"{answered} to {names}, which the gateway had added")
    if _refuses_the_account(status, text):
        refusal = AccountRefusedError("upstream_error", "The upstream refused the gateway's own account.")
        return refusal.because(f"{answered}; check its key, and that the account may use this model")

    error = _forwarded(text, status, call, ErrorScrubber(call, scanner))
    if raw.retry_after:
        error.headers["retry-after"] = raw.retry_after
    return error.because(answered + _advice(status, error.code))


def _forwarded(text: ErrorText, status: int, call: WalledCall, scrubber: ErrorScrubber) -> ApiError:
    """Return the error with the upstream's status and its scrubbed words, and for a 4xx with its details too."""
    message = _message_of(text, status, scrubber) or f"The upstream failed with status {status}."
    may_explain = True
    if status == 429 and not call.route.owner:  # Other tenants use this account too, so nothing about it may show.
        message = RATE_LIMITED
        may_explain = False
    elif scrubber.shows_shared_account(message):
        message = f"The upstream refused the request with status {status}."
        may_explain = False

    if status in (503, 529):
        return ForwardedUpstreamError("upstream_unavailable", message, status=status)
    if not 400 <= status < 500:
        return ForwardedUpstreamError("upstream_error", message)
    if call.client_dialect.name == "messages" and may_explain and status in (400, 413, 422):
        overflow = overflow_in(message, text.members, call.output_tokens)
        if overflow:
            return ForwardedUpstreamError("context_length_exceeded", anthropic_message(overflow))
    error = ForwardedUpstreamError(_client_error_code(status, text), message, status=status)
    if text.param:
        param = scrubber.words(text.param)
        if not scrubber.shows_shared_account(param):
            error.param = param
    if may_explain:
        error.details = scrubber.details(text.members)
        _add_upstream_names(error, text, scrubber)
    return error


def _status_of(raw: RawUpstreamError, text: ErrorText) -> int:
    """Return the status that an error came with or, if that was 200, the one that its body stands for."""
    if raw.status:
        return raw.status
    if text.status:
        return text.status
    if _TOO_LONG.search(text.reason):
        return 400
    return 502


def _refuses_the_account(status: int, text: ErrorText) -> bool:
    if status == 403:  # OpenRouter's moderation answers so too, and that is about the tenant's own text.
        metadata = text.members.get("metadata")
        return not (isinstance(metadata, dict) and "flagged_input" in metadata)
    return status in (401, 402, 407) or _BAD_KEY.match(text.reason) is not None


def _message_of(text: ErrorText, status: int, scrubber: ErrorScrubber) -> str:
    """Return the error's message. That of a 4xx gains the reason further in, if it says nothing by itself."""
    message = scrubber.message(text.message or "")
    if not text.inner_message or not 400 <= status < 500:
        return message
    reason = scrubber.message(text.inner_message)
    if not message:
        return reason
    is_from_router = bool(text.members.get("metadata"))  # OpenRouter's own message is "Provider returned error".
    if reason in message or not is_from_router:
        return message
    return f"{message}: {reason}"[:MAX_CHARACTERS]


def _client_error_code(status: int, text: ErrorText) -> str:
    """Return the code that the error gets if its status is a 4xx."""
    if text.code in _TOO_LONG_NAMES or text.type in _TOO_LONG_NAMES:
        return "context_length_exceeded"
    if status in (400, 422) and _TOO_LONG.search(text.reason):
        return "context_length_exceeded"
    if text.code in _CODES_THAT_CLIENTS_ACT_ON:
        return text.code
    return _CODE_BY_STATUS.get(status, "invalid_request")


def _add_upstream_names(error: ApiError, text: ErrorText, scrubber: ErrorScrubber) -> None:
    """Show the upstream's own type and code. That code never hides one of the gateway's that says more."""

    def may_show(name: str | None) -> bool:
        return name is not None and _NAME.fullmatch(name) is not None and scrubber.is_clean(name)

    if error.status != 429 and may_show(text.type):
        error.shown_type = text.type
    if text.code == error.code or not may_show(text.code):
        return
    if error.code == "invalid_request" and text.code not in STATUS:
        error.shown_code = text.code
    else:
        error.details = {**error.details, "upstream_code": text.code}


def _what_it_answered(raw: RawUpstreamError, status: int) -> str:
    """Say, for the operator, how the error came. The upstream's words are left out, since they may quote a prompt."""
    if raw.status:
        return f"it answered {status}"
    return f"it answered 200, and then an error that stands for {status}"


def _advice(status: int, code: str) -> str:
    """Return what to add, for the operator, to the words of `_what_it_answered`."""
    if code == "context_length_exceeded":
        return ", since the prompt is longer than it takes"
    if 300 <= status < 400:
        return "; redirects are not followed, so give the final URL"
    if status == 404:
        return "; check the URL and the model's `name`"
    if status == 429:
        return "; the account's rate limit is reached"
    return ""
