"""Trying replicas and then fallbacks, until one begins to answer."""

import asyncio
import time
from collections import deque
from functools import partial
from hashlib import blake2b

from cachewall.dialects.base import UpstreamSaidError
from cachewall.proxy.exchange import Exchange
from cachewall.proxy.outbound import Outbound
from cachewall.proxy.outlet import Ending, Outlet
from cachewall.proxy.prepare import Preparer
from cachewall.proxy.relay import AccountRefusedError, builder_for, relay, tenant_error
from cachewall.telemetry.report import Attempt
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.fleet import Affinity, Fleet, Replica
from cachewall.upstreams.transport import TimedOutError, UnreachableError
from cachewall_wire.errors import ApiError

_BACKOFF_S = 0.1
_PREFIX_CHARACTERS = 1024


class Dispatcher:
    def __init__(self, fleet: Fleet, client: UpstreamClient, preparer: Preparer) -> None:
        self._fleet = fleet
        self._client = client
        self._preparer = preparer

    async def send(self, exchange: Exchange, outbound: Outbound) -> Ending:
        """If all fail, the tenant gets the error of the model that it asked for."""
        try:
            return await self._send_to_route(exchange, outbound)
        except ApiError as error:
            if exchange.first_byte or not _is_transient(error) or not exchange.dialect.runs_model:
                raise
            failure = error
        for route in exchange.rules.fallbacks(exchange.caller.policy, outbound.route):
            if outbound.account_bound and route.upstream_name != outbound.route.upstream_name:
                continue
            try:
                return await self._send_to_route(exchange, await self._preparer.prepare(exchange, route))
            except ApiError as error:  # A wall may keep this request from that model, too.
                if exchange.first_byte or error.code == "cross_tenant_leak":
                    raise
        exchange.model = outbound.route.model
        raise failure

    async def _send_to_route(self, exchange: Exchange, outbound: Outbound) -> Ending:
        exchange.model = outbound.route.model
        exchange.reply.set_or_clear("x-cachewall-dropped", outbound.dropped)
        outlet = Outlet(exchange)
        ending = await outlet.deliver(partial(self._try_replicas, outlet, outbound))
        exchange.release(exchange.builder.output_tokens if exchange.builder else 0)
        return ending

    async def _try_replicas(self, outlet: Outlet, outbound: Outbound) -> Ending:
        """A replica that cannot be reached has seen nothing of the request, and uses up no retry."""
        replicas = self._preparer.replicas(outbound)
        affinity = _affinity(outlet.exchange, outbound) if replicas[1:] else None
        untried = deque(self._fleet.order(replicas, affinity) if affinity else replicas)
        again: deque[Replica] = deque()
        retries, failure = 0, ApiError("upstream_unavailable", "No replica is left for this model.")
        while (untried or again) and retries <= outbound.route.upstream.retries:
            if not untried:
                await asyncio.sleep(_BACKOFF_S * retries)
            replica = (untried or again).popleft()
            if affinity:
                self._fleet.remember(affinity, replica)
            try:
                return await self._attempt(outlet, outbound, replica)
            except UnreachableError as error:
                replica.mark(healthy=False)
                failure = failure if retries else error
            except ApiError as error:
                if outlet.begun or not _is_transient(error):
                    raise
                retries, failure = retries + 1, error
                if (
                    error.status == 502
                    and not isinstance(error, TimedOutError | AccountRefusedError)
                    and not error.headers
                ):
                    again.append(replica)
        raise failure

    async def _attempt(self, outlet: Outlet, outbound: Outbound, replica: Replica) -> Ending:
        exchange, route = outlet.exchange, outbound.route
        builder = builder_for(exchange.dialect, exchange.request, outbound, replica.name, exchange.id, exchange.arrived)
        provider = route.kind.provider or route.upstream.kind
        attempt = Attempt(provider, route.model, route.upstream_model, replica.name, replica.endpoint.url)
        exchange.builder = builder
        exchange.attempts.append(attempt)
        try:
            async with (
                replica.serving(lambda: not outlet.begun),
                self._client.send(route, replica.endpoint, outbound.call) as response,
            ):
                last = await relay(response, outbound, builder, attempt, outlet.write)
        except UpstreamSaidError as said:
            attempt.error = str(said.status or "upstream_error")
            raise tenant_error(said, outbound, builder.screen) from None
        except ApiError as error:
            attempt.error = "timeout" if isinstance(error, TimedOutError) else error.code
            raise
        finally:
            attempt.ended = time.time()
            if exchange.dialect.runs_model and builder.usage and builder.usage.prompt:  # Some upstreams send zeros.
                attempt.usage = builder.usage
        return (
            partial(exchange.reply.events, last, last=True)
            if isinstance(last, bytes)
            else partial(exchange.reply.json, last)
        )


def _is_transient(error: ApiError) -> bool:
    return error.status in (408, 429) or error.code.startswith("upstream_")


def _affinity(exchange: Exchange, outbound: Outbound) -> Affinity:
    system, first = (text[:_PREFIX_CHARACTERS] for text in exchange.dialect.opening(exchange.request))
    start = repr((exchange.partition.name, outbound.route.model, (system + first)[:_PREFIX_CHARACTERS]))
    prefix = blake2b(start.encode(), digest_size=16).digest()
    return Affinity(prefix, blake2b(prefix + first.encode(), digest_size=16).digest())
