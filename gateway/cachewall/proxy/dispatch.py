"""Trying replicas and then fallbacks, until one begins to answer."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from hashlib import blake2b

from cachewall.dialects.base import Envelope, UpstreamSaidError
from cachewall.proxy.exchange import Exchange
from cachewall.proxy.outbound import Outbound
from cachewall.proxy.relay import Ending, relay, tenant_error
from cachewall.telemetry.report import Attempt
from cachewall.upstreams.fleet import Affinity, Fleet, Replica
from cachewall.upstreams.routes import Route
from cachewall.upstreams.transport import TimedOutError, Transport, UnreachableError
from cachewall_wire.errors import ApiError

Prepare = Callable[[Exchange, Route], Awaitable[Outbound]]

_BACKOFF_S = 0.1
_PREFIX_CHARACTERS = 1024


class Dispatcher:
    def __init__(self, fleet: Fleet, transport: Transport, prepare: Prepare) -> None:
        self._fleet = fleet
        self._transport = transport
        self._prepare = prepare

    async def send(self, exchange: Exchange, outbound: Outbound) -> Ending:
        """If all fail, the tenant gets the error of the model that it asked for."""
        try:
            return await self._send_to_route(exchange, outbound)
        except ApiError as error:
            if not _may_go_elsewhere(exchange, error):
                raise
            failure = error
        for route in exchange.rules.fallbacks(exchange.caller.policy, outbound.route):
            try:
                other = await self._prepare(exchange, route)
            except ApiError:
                continue  # A wall keeps this request from that model.
            try:
                return await self._send_to_route(exchange, other)
            except ApiError:
                if exchange.first_byte:
                    raise
        exchange.model = outbound.route.model
        raise failure

    async def _send_to_route(self, exchange: Exchange, outbound: Outbound) -> Ending:
        """A replica that cannot be reached has seen nothing of the request, and uses up no retry."""
        route, replicas = outbound.route, self._fleet.replicas(outbound.route)
        exchange.model = route.model
        exchange.reply.set_or_clear("x-cachewall-dropped", outbound.dropped)
        untried = deque(self._fleet.order(replicas, _affinity(exchange, outbound)) if replicas[1:] else replicas)
        again: deque[Replica] = deque()
        retries, failure = 0, ApiError("upstream_unavailable", "No replica is left for this model.")
        while (untried or again) and retries <= route.upstream.retries:
            if not untried:
                await asyncio.sleep(_BACKOFF_S * retries)
            replica = (untried or again).popleft()
            try:
                return await self._attempt(exchange, outbound, replica)
            except UnreachableError as error:
                replica.mark(healthy=False)
                failure = failure if retries else error
            except ApiError as error:
                if not _may_go_elsewhere(exchange, error):
                    raise
                retries, failure = retries + 1, error
                if error.status == 502 and not isinstance(error, TimedOutError) and not error.headers:
                    again.append(replica)
        raise failure

    async def _attempt(self, exchange: Exchange, outbound: Outbound, replica: Replica) -> Ending:
        route = outbound.route
        builder = exchange.dialect.builder(exchange.request, Envelope(exchange.id, int(exchange.arrived), route.model))
        attempt = Attempt(
            route.kind.provider or route.upstream.kind, route.upstream_model, replica.name, replica.endpoint.url
        )
        exchange.attempts.append(attempt)
        request = "POST", outbound.path, outbound.headers, outbound.body, route.upstream.timeouts
        try:
            with replica.busy():
                async with self._transport.send(replica.endpoint, *request) as response:
                    return await relay(response, builder, exchange)
        except UpstreamSaidError as said:
            attempt.error = str(said.status or "upstream_error")
            raise tenant_error(said, outbound.injected) from None
        except ApiError as error:
            attempt.error = "timeout" if isinstance(error, TimedOutError) else error.code
            raise
        finally:
            attempt.ended, attempt.usage = time.time(), builder.usage


def _may_go_elsewhere(exchange: Exchange, error: ApiError) -> bool:
    return exchange.first_byte is None and (error.status in (408, 429) or error.code.startswith("upstream_"))


def _affinity(exchange: Exchange, outbound: Outbound) -> Affinity:
    system, first = exchange.dialect.opening(exchange.request)
    start = repr(
        (
            exchange.partition.name,
            outbound.route.model,
            (system[:_PREFIX_CHARACTERS] + first[:_PREFIX_CHARACTERS])[:_PREFIX_CHARACTERS],
        )
    )
    prefix = blake2b(start.encode(), digest_size=16).digest()
    return Affinity(prefix, blake2b(prefix + first[:_PREFIX_CHARACTERS].encode(), digest_size=16).digest())
