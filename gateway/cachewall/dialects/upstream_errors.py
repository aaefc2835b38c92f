"""What can go wrong with an upstream's reply: it reports an error, cannot be used, or stops short."""

from cachewall_wire.errors import ApiError

MAX_ERROR_BYTES = 1024 * 1024


class RawUpstreamError(Exception):
    """An error in the upstream's own words, which must be scrubbed before a tenant sees them.

    `status` is None for an error that came under status 200.
    """

    def __init__(self, body: bytes, status: int | None = None, retry_after: str | None = None) -> None:
        super().__init__("the upstream reported an error")
        self.body = body
        self.status = status
        self.retry_after = retry_after


class UnusableReplyError(ApiError):
    """The upstream sent a reply, and has presumably billed it, but the gateway cannot pass it on."""


class ReplyTooLargeError(UnusableReplyError):
    """A reply, or one of its events, is past the gateway's bound."""


def malformed_reply() -> ApiError:
    """Return the error for a reply that is not in the form of its dialect."""
    error = UnusableReplyError("upstream_error", "The upstream sent a reply that could not be read.")
    return error.because("its reply is not in the form of this API; check the URL and `kind`")


def too_large(what: str) -> ApiError:
    """Return the error for "a reply" or "an event" that is past its bound."""
    error = ReplyTooLargeError("upstream_error", f"The upstream sent {what} that is too large.")
    return error.because(f"it sent {what} that is too large")


def incomplete_stream() -> ApiError:
    """Return the error for a stream that ended before its reply did."""
    error = ApiError("upstream_error", "The upstream ended its stream before the reply was complete.")
    return error.because("it ended its stream before the reply was complete")
