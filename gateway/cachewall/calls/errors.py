"""Turning an upstream's error into one that a tenant may see."""

import re
from functools import partial

from cachewall.calls.outbound import WalledCall
from cachewall.calls.relay import SHORT_REPLY_BYTES
from cachewall.dialects.upstream_errors import ErrorText, RawUpstreamError, error_text
from cachewall.sharing.resources import Resources
from cachewall.walls.canary_scanner import CanaryScanner
from cachewall.walls.scrub import scrub
from cachewall_wire.errors import ApiError

RATE_LIMITED = "The upstream's rate limit is reached."

_MANY_SECRETS = 100  # to scrub, as a request with many sealed ids has
_TOO_LONG = re.compile(r"context (length|size|window)|maximum allowed length|prompt is too long", re.IGNORECASE)
_ABOUT_THE_ACCOUNT = re.compile(
    r"\b(organi[sz]ation|(your|the|this|for|in) (account|workspace|project|subscription|plan)|billing|credits?|quota"
    r"|balance|rate.?limit|pricing tier|(tokens|requests) per (min|day)|[TR]P[MD]\b"
    r"|(org|proj|wrkspc)[-_]\w|projects?[/ `]+\w*\d)",
    re.IGNORECASE,
)
_CODE_BY_STATUS = {404: "not_found", 413: "too_large", 429: "rate_limit_exceeded"}
# An error inside a stream has no status of its own.
_STATUS_BY_NAME = {
    "overloaded_error": 529,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "context_length_exceeded": 400,
}
_CODES_THAT_CLIENTS_ACT_ON = (
    "content_filter",
    "invalid_encrypted_content",
    "unsupported_parameter",
    "unsupported_value",
)


class ForwardedUpstreamError(ApiError):
    """An error that has the upstream's own status and, scrubbed, its words."""


class AccountRefusedError(ApiError):
    """The upstream refused the gateway's credential, which is no fault of the tenant's."""


async def tenant_error(
    raw: RawUpstreamError, call: WalledCall, scanner: CanaryScanner, resources: Resources
) -> ApiError:
    """Return the upstream's error, less what the gateway added. Raises `LeakError` if it has a foreign canary."""
    is_long = len(raw.body) > SHORT_REPLY_BYTES or len(call.injected) > _MANY_SECRETS
    return await resources.run(partial(_reworded, raw, call, scanner), is_long=is_long)


def _reworded(raw: RawUpstreamError, call: WalledCall, scanner: CanaryScanner) -> ApiError:
    text = error_text(raw.body)
    status = _status_of(raw, text)
    scanner.whole(raw.body.decode(errors="replace"))
    if status in (401, 402, 403, 407):
        refusal = AccountRefusedError("upstream_error", "The upstream refused the gateway's own account.")
        return refusal.because(f"it answered {status}; check its key, and that the account may use this model")

    message = f"The upstream failed with status {status}."
    if text.message:
        message = _scrubbed(text.message, call, scanner)
    code = _client_error_code(status, text, message)
    if not call.route.owner:  # Other tenants use this account too, so nothing about it may show.
        if status == 429:
            message = RATE_LIMITED
        elif _ABOUT_THE_ACCOUNT.search(message):
            message = f"The upstream refused the request with status {status}."

    headers = {}
    if raw.retry_after:
        headers["retry-after"] = raw.retry_after
    if status in (503, 529):
        return ForwardedUpstreamError("upstream_unavailable", message, status=status, headers=headers)
    if not 400 <= status < 500:
        return ForwardedUpstreamError("upstream_error", message, headers=headers)
    param = _scrubbed(text.param, call, scanner) if text.param else None
    return ForwardedUpstreamError(code, message, status=status, param=param, headers=headers)


def _status_of(raw: RawUpstreamError, text: ErrorText) -> int:
    if raw.status:
        return raw.status
    for name in (text.code, text.type):
        if name in _STATUS_BY_NAME:
            return _STATUS_BY_NAME[name]
    return 502


def _client_error_code(status: int, text: ErrorText, message: str) -> str:
    """Return the code that the error gets if its status is a 4xx."""
    if text.code == "context_length_exceeded" or (status == 400 and _TOO_LONG.search(message)):
        return "context_length_exceeded"
    if text.code in _CODES_THAT_CLIENTS_ACT_ON:
        return text.code
    return _CODE_BY_STATUS.get(status, "invalid_request")


def _scrubbed(words: str, call: WalledCall, scanner: CanaryScanner) -> str:
    """Remove the account's key, the canary and all else that the gateway added from an upstream's words."""
    if call.route.api_key:
        # The key goes only whole: matching its pieces in text that a tenant wrote would let it be guessed.
        words = words.replace(call.route.api_key.value, "[hidden]")
    return scrub(scanner.whole(words), call.injected)
