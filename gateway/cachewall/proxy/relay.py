"""Reading an upstream's reply and passing on its rebuilt form."""

import math
import re
import time
from collections.abc import Awaitable, Callable

from cachewall.dialects.base import Dialect, Envelope, ReplyBuilder, UpstreamSaidError, error_text
from cachewall.dialects.shapes import Json
from cachewall.dialects.sse import EventParser
from cachewall.dialects.walk import garbled
from cachewall.proxy.outbound import Outbound
from cachewall.telemetry.report import Attempt
from cachewall.upstreams.transport import MAX_REPLY_BYTES, Response
from cachewall.walls.canary import Screen
from cachewall.walls.ownership import Sealer, place_of
from cachewall.walls.scrub import scrub
from cachewall_wire.errors import ApiError

Write = Callable[[bytes, ReplyBuilder], Awaitable[None]]

RATE_LIMITED = "The upstream's rate limit is reached."

_MAX_ERROR_BYTES = 1024 * 1024
_TOO_LONG = re.compile(r"context (length|size|window)|maximum allowed length|prompt is too long", re.IGNORECASE)
_ACCOUNT_WORDS = re.compile(
    r"\b(organi[sz]ation|(your|the|this|for|in) (account|workspace|project|subscription|plan)|billing|credits?|quota"
    r"|balance|rate.?limit|pricing tier|(tokens|requests) per (min|day)|[TR]P[MD]\b"
    r"|(org|proj|wrkspc)[-_]\w|projects?[/ `]+\w*\d)",
    re.IGNORECASE,
)
_CODES = {404: "not_found", 413: "too_large", 429: "rate_limit_exceeded"}
_STREAM_STATUS = {
    "overloaded_error": 529,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "context_length_exceeded": 400,
}
_KEPT_CODES = (
    "content_filter",
    "invalid_encrypted_content",
    "unsupported_parameter",
    "unsupported_value",
)  # that clients act on


class UpstreamWordsError(ApiError):
    pass


class AccountRefusedError(ApiError):
    pass


def screen_for(outbound: Outbound) -> Screen:
    walls = outbound.walls
    return Screen(walls.keyring, walls.partition, outbound.call.body or b"", scan=walls.scan, history=outbound.refers)


def builder_for(
    dialect: Dialect, request: Json, outbound: Outbound, replica: str, request_id: str, arrived: float
) -> ReplyBuilder:
    route, walls = outbound.route, outbound.walls
    sealer = Sealer(walls.keyring, walls.partition.tenant)

    def seal(upstream_id: str, created: int) -> str:
        return sealer.seal(upstream_id, place_of(route.account, replica), route.model, created)

    screen = screen_for(outbound)
    envelope = Envelope(
        request_id, outbound.created or int(arrived), route.model, screen, seal, route.dedicated, walls.show_cache
    )
    envelope.assemble = bool(outbound.request.get("stream")) and (outbound.gathered or not request.get("stream"))
    envelope.prompt_tokens = outbound.own_count
    envelope.plain_reasoning = route.kind.plain_reasoning
    return dialect.builder(request, envelope)


async def relay(
    response: Response, outbound: Outbound, builder: ReplyBuilder, attempt: Attempt, write: Write
) -> object:
    """Returns a stream's last bytes, or a whole reply."""
    if not 200 <= response.status < 300:
        raise UpstreamSaidError(await response.body(_MAX_ERROR_BYTES), response.status, _retry_after(response))
    assemble = builder.envelope.assemble
    if not outbound.request.get("stream"):
        return builder.whole(await response.body())
    if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
        whole = builder.whole(await response.body())  # raises the upstream's error, if that is what it is
        if assemble and not builder.request.get("stream"):
            return whole
        raise garbled()
    parser, kept_bytes = EventParser(), 0
    while not builder.done and (chunk := await response.chunk()):
        rebuilt = []
        try:
            for event in parser.feed(chunk):
                if not builder.done:
                    builder.screen.check(encoded := builder.feed(event))
                    rebuilt.append(encoded)
        finally:  # What came before an error in the same read is still the tenant's.
            if events := b"".join(rebuilt):
                attempt.first_chunk = attempt.first_chunk or time.time()
                attempt.first_token = attempt.first_token or (time.time() if builder.generated else None)
                await write(events, builder)
                response.made_progress()
            elif builder.generated_unseen and not builder.generated:
                await write(b"", builder)
        if assemble and (kept_bytes := kept_bytes + len(events)) > MAX_REPLY_BYTES:
            raise ApiError("upstream_error", "The upstream sent a reply that is too large.")
    last = builder.finish()
    await response.read_trailer()
    return builder.assembled() if assemble else last


def tenant_error(said: UpstreamSaidError, outbound: Outbound, screen: Screen) -> ApiError:
    """The upstream's status and wording, less whatever the gateway added. Raises at a foreign canary."""
    text = error_text(said.body)
    status = said.status or _STREAM_STATUS.get(text.code or "") or _STREAM_STATUS.get(text.type or "", 502)

    def cleaned(words: str) -> str:
        # The key goes only whole: matching its pieces in text that a tenant wrote would let it be guessed.
        key = outbound.route.api_key
        return scrub(screen.whole(words.replace(key.value, "[hidden]") if key else words), outbound.injected)

    screen.whole(said.body.decode(errors="replace"))
    if status in (401, 402, 403, 407):
        refusal = AccountRefusedError("upstream_error", "The upstream refused the gateway's own account.")
        return refusal.because(f"it answered {status}; check its key, and that the account may use this model")
    message = cleaned(text.message) if text.message else f"The upstream failed with status {status}."
    too_long = text.code == "context_length_exceeded" or (status == 400 and _TOO_LONG.search(message))
    if not outbound.route.owner and (status == 429 or _ACCOUNT_WORDS.search(message)):  # Others use this account too.
        message = RATE_LIMITED if status == 429 else f"The upstream refused the request with status {status}."
    headers = {"retry-after": said.retry_after} if said.retry_after else {}
    if status in (503, 529):
        return UpstreamWordsError("upstream_unavailable", message, status=status, headers=headers)
    if not 400 <= status < 500:
        return UpstreamWordsError("upstream_error", message, headers=headers)
    if too_long:
        code = "context_length_exceeded"
    else:
        code = text.code if text.code and text.code in _KEPT_CODES else _CODES.get(status, "invalid_request")
    return UpstreamWordsError(
        code, message, status=status, param=cleaned(text.param) if text.param else None, headers=headers
    )


def _retry_after(response: Response) -> str | None:
    for header, per_second in (("retry-after", 1), ("retry-after-ms", 1000)):
        if re.fullmatch(r"[0-9]{1,8}(\.[0-9]+)?", value := response.headers.get(header, "")):
            return str(math.ceil(float(value) / per_second))
    return None
