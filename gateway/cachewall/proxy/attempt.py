"""One attempt at a call on one replica: sending it, relaying the reply, and checking that reply."""

import time

from cachewall.calls.additions import NO_FIELDS
from cachewall.calls.errors import tenant_error
from cachewall.calls.outbound import WalledCall
from cachewall.calls.relay import Ending, Relay, builder_for
from cachewall.dialects.replies import ReplyBuilder, ReplyContext, ReplyEncoder
from cachewall.dialects.upstream_errors import RawUpstreamError, ReplyTooLargeError, UnusableReplyError
from cachewall.proxy.door import PromptCount
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.hold import HoldFullError
from cachewall.proxy.reply_writer import ReplyWriter
from cachewall.proxy.request import ValidatedRequest
from cachewall.sharing.memory import MemoryFullError
from cachewall.telemetry.request_log import Attempt
from cachewall.upstreams.replicas import OpenRequest, Replica
from cachewall.upstreams.transport import OwnTroubleError, TimedOutError
from cachewall.walls.canary_scanner import ScanLimitError
from cachewall_wire.errors import ApiError

_LARGE_REPLY_TOKENS = 32768  # charged for a reply that is too large to read, if its request set no limit


async def attempt_on(
    gateway: Gateway,
    request: ValidatedRequest,
    call: WalledCall,
    count: PromptCount,
    replica: Replica,
    writer: ReplyWriter,
) -> Ending:
    """Send the call to a replica, give the reply's events to `writer`, and return its ending. Raises `ApiError`."""
    route = call.route
    provider = route.kind.provider or route.upstream.kind
    attempt = Attempt(provider, route.model, route.upstream_model, replica.name, replica.endpoint.url)
    request.log.attempts.append(attempt)

    # The builder reads the upstream's dialect, and the encoder writes the client's.
    builder = builder_for(
        call,
        call.translation.fields if call.translation else request.fields,
        replica.name,
        request.log.id,
        request.log.arrived,
        own_prompt_tokens=count.own_tokens,
        gather=writer.gathers,
    )
    encoder = _encoder_for(request, call, count, builder.context)
    writer.start_attempt(builder, encoder)

    try:
        try:
            sending = gateway.upstream_client.send(call.connection_partition(), route, replica.endpoint, call.http)
            with OpenRequest(replica, lambda: not writer.begun):
                async with sending as response:
                    relay = Relay(
                        call,
                        builder,
                        encoder,
                        attempt,
                        writer.resources,
                        writer.wait_until_end_is_due,
                        delays_opening=writer.delays_opening,
                    )
                    ending = await relay.run(response, writer.write)
                    _note_end(attempt, call, builder)
                    _check_reply(gateway, request, call, count, attempt)  # here, so that a doubt ends the connection
            if relay.came_whole:
                writer.note_whole_reply(len(ending.body))
        except RawUpstreamError as raw:
            attempt.error = str(raw.status or "upstream_error")
            additions = NO_FIELDS if writer.begun else call.additions
            raise await tenant_error(raw, call, builder.scanner, writer.resources, additions) from None
        finally:
            _note_end(attempt, call, builder)
    except OwnTroubleError:
        request.log.attempts.pop()  # The replica had no part in it.
        raise
    except ApiError as error:
        if attempt.error is None:
            attempt.error = "timeout" if isinstance(error, TimedOutError) else error.code
        attempt.cause = error.cause
        if _is_lost_reply(error, call, attempt):
            attempt.lost_output_tokens = _lost_output_tokens(error, call, attempt, builder)
            if isinstance(error, UnusableReplyError):
                error.headers["x-should-retry"] = "false"  # The SDKs obey this, and so does `next_action`.
        raise
    finally:
        # The scanner is asked, since a failed or cancelled write may have taken the place of its `LeakError`.
        if builder.scanner.leaked:
            gateway.alarms.report_foreign_canary(
                request.snapshot, request.log.id, call, replica.name, builder.scanner.leaked
            )

    return ending


def _encoder_for(
    request: ValidatedRequest, call: WalledCall, count: PromptCount, context: ReplyContext
) -> ReplyEncoder:
    if call.translation is None:
        return request.dialect.encoder(request.fields, context)
    prompt_tokens = count.size.best_estimate if count.size else call.estimated_tokens
    return call.translation.encoder(request.fields, context, prompt_tokens)


def _is_lost_reply(error: ApiError, call: WalledCall, attempt: Attempt) -> bool:
    """Whether the upstream ran the model, and will bill for it, but its reply cannot be passed on."""
    is_unusable = isinstance(error, UnusableReplyError | HoldFullError | MemoryFullError | ScanLimitError)
    return is_unusable and attempt.accepted and call.dialect.runs_model


def _lost_output_tokens(error: ApiError, call: WalledCall, attempt: Attempt, builder: ReplyBuilder) -> int:
    """Estimate the output of a lost reply. It does not go by the reply's bytes, which depend on the cache."""
    if isinstance(error, ReplyTooLargeError) and call.dialect.work == "generation":
        return call.output_tokens or _LARGE_REPLY_TOKENS
    if builder.usage and attempt.first_chunk is None:  # It came whole, so its count is complete.
        return builder.usage.output
    return builder.output_tokens


def _note_end(attempt: Attempt, call: WalledCall, builder: ReplyBuilder) -> None:
    attempt.ended = time.time()
    attempt.units = builder.units
    if call.dialect.runs_model and builder.usage and builder.usage.prompt:  # Some upstreams send zeros.
        attempt.usage = builder.usage


def _check_reply(
    gateway: Gateway, request: ValidatedRequest, call: WalledCall, count: PromptCount, attempt: Attempt
) -> None:
    """Look for signs that the upstream answered without reading the whole prompt."""
    size = count.size
    if size is None:
        return
    shows_upstreams_count = count.own_tokens is None
    if size.exact and (shows_upstreams_count or call.route.kind.steady_counts):
        # A count that may be short only because of a hit must not fail the reply.
        gateway.alarms.check_count(request.log, attempt, size.high_estimate, fail=shows_upstreams_count)
    curve = gateway.isolation.deadlines.calibrated(call.route, call.dialect.work, counted=size.counted)
    if curve:
        gateway.alarms.check_speed(request.log, attempt, curve, size.best_estimate)
