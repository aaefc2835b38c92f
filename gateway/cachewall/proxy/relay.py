"""Reading an upstream's reply and passing on its rebuilt form."""

import re
from collections.abc import Awaitable, Callable, Iterable
from functools import partial

from cachewall.dialects.base import ReplyBuilder, UpstreamSaidError, error_text, garbled
from cachewall.dialects.sse import EventParser
from cachewall.proxy.exchange import Exchange
from cachewall.upstreams.transport import Response
from cachewall.walls.scrub import scrub
from cachewall_wire.errors import ApiError

# Sends a reply's last bytes. It runs once all is given back, since the client may call again at once.
Ending = Callable[[], Awaitable[None]]

_MAX_ERROR_BYTES = 1024 * 1024
_TOO_LONG = re.compile(r"context length|maximum allowed length|prompt is too long|context size", re.IGNORECASE)
_CODES = {404: "not_found", 413: "too_large", 429: "rate_limit_exceeded"}


async def relay(response: Response, builder: ReplyBuilder, exchange: Exchange) -> Ending:
    reply, attempt = exchange.reply, exchange.attempts[-1]
    if response.status != 200:
        body = await response.body(_MAX_ERROR_BYTES)
        raise UpstreamSaidError(body, response.status, response.headers.get("retry-after"))
    if not builder.request.get("stream"):
        whole = builder.whole(await response.body())
        exchange.release(builder.output_tokens)
        return partial(reply.json, whole)
    if not response.headers.get("content-type", "").lower().startswith("text/event-stream"):
        builder.whole(await response.body())  # raises the upstream's error, if that is what it is
        raise garbled()
    parser = EventParser()
    while not builder.done and (chunk := await response.chunk()):
        rebuilt = []
        try:
            for event in parser.feed(chunk):
                if not builder.done:
                    rebuilt.append(builder.feed(event))
        finally:  # What came before an error in the same read is still the tenant's.
            if any(rebuilt):
                exchange.release(builder.output_tokens)
                attempt.first_chunk = exchange.first_byte
                await reply.events(b"".join(rebuilt))
                response.made_progress()
    await response.read_trailer()
    return partial(reply.events, builder.finish(), last=True)


def tenant_error(said: UpstreamSaidError, injected: Iterable[str]) -> ApiError:
    """The upstream's status and wording, less whatever the gateway added to the request."""
    status, text = said.status or 502, error_text(said.body)
    if status in (401, 402, 403, 407):
        return ApiError("upstream_error", "The upstream refused the gateway's own account.")
    message = scrub(text.message, injected) if text.message else f"The upstream failed with status {status}."
    headers = {}
    if said.retry_after and re.fullmatch(r"[0-9]{1,6}", said.retry_after):
        headers["retry-after"] = said.retry_after
    if status == 503:
        return ApiError("upstream_unavailable", message, headers=headers)
    if not 400 <= status < 500:
        return ApiError("upstream_error", message, headers=headers)
    too_long = text.code == "context_length_exceeded" or (status == 400 and _TOO_LONG.search(message))
    code = "context_length_exceeded" if too_long else _CODES.get(status, "invalid_request")
    param = scrub(text.param, injected) if text.param else None
    return ApiError(code, message, status=status, param=param, headers=headers)
