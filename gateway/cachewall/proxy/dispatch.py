"""Trying replicas and then fallbacks, until one begins to answer."""

import asyncio
import time
from collections import deque
from functools import partial
from hashlib import blake2b

import msgspec

from cachewall.dialects.base import ReplyBuilder, UpstreamSaidError
from cachewall.isolation.deadlines import Deadlines
from cachewall.proxy.alarms import Alarms, ShortCountError
from cachewall.proxy.exchange import Exchange
from cachewall.proxy.hold import HoldFullError, Holds
from cachewall.proxy.hold_terms import terms_for
from cachewall.proxy.measure import Size
from cachewall.proxy.outbound import Outbound
from cachewall.proxy.outlet import Ending, Outlet
from cachewall.proxy.prepare import Plan, Preparer
from cachewall.proxy.relay import AccountRefusedError, builder_for, relay, tenant_error
from cachewall.telemetry.report import Attempt
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.connection import TimedOutError
from cachewall.upstreams.fleet import Affinity, Fleet, Replica, Serving
from cachewall.upstreams.transport import UnreachableError
from cachewall.walls.canary import LeakError
from cachewall_wire.errors import ApiError

_BACKOFF_S = 0.1
_PREFIX_CHARACTERS = 1024


class Dispatcher:
    def __init__(
        self, fleet: Fleet, client: UpstreamClient, preparer: Preparer, deadlines: Deadlines, alarms: Alarms
    ) -> None:
        self.holds = Holds()
        self._fleet = fleet
        self._client = client
        self._preparer = preparer
        self._deadlines = deadlines
        self._alarms = alarms

    async def send(self, exchange: Exchange, plan: Plan) -> Ending:
        """If all fail, the tenant gets the error of the model that it asked for."""
        outbound = plan.outbound
        try:
            return await self._send_to_route(exchange, plan)
        except ApiError as error:
            if exchange.first_byte or not _is_transient(error) or not exchange.dialect.runs_model:
                raise
            failure = error.with_traceback(None)
        for route in exchange.rules.fallbacks(exchange.caller.policy, outbound.route):
            if outbound.account_bound and route.upstream_name != outbound.route.upstream_name:
                continue
            try:
                return await self._send_to_route(exchange, await self._preparer.prepare(exchange, route))
            except ApiError as error:  # A wall may keep this request from that model, too.
                if exchange.first_byte or isinstance(error, LeakError):
                    raise
        exchange.model = outbound.route.model
        try:
            raise failure
        finally:
            del failure  # Its traceback leads back here, and a cycle would wait for the collector.

    async def _send_to_route(self, exchange: Exchange, plan: Plan) -> Ending:
        if not plan.replicas:
            raise _no_replica()
        await self._preparer.admit(exchange, plan)
        route, outlet = plan.outbound.route, Outlet(exchange)
        exchange.model = route.model
        exchange.reply.set_or_clear("x-cachewall-dropped", plan.outbound.dropped)
        if plan.held:
            outlet = self._held_outlet(exchange, plan)
        # Cancelling during the hand-off from prefill to decode is what trips SGLang's late writes.
        exchange.on_leaving = partial(outlet.linger, for_first_token=plan.status.disaggregated)
        try:
            ending = await outlet.deliver(partial(self._try_replicas, outlet, plan))
        finally:
            exchange.on_leaving = None
        exchange.release(exchange.builder.output_tokens if exchange.builder else 0)
        return ending

    def _held_outlet(self, exchange: Exchange, plan: Plan) -> Outlet:
        outbound, size, dialect = plan.outbound, plan.size, exchange.dialect
        if size is None or plan.decision is None:
            raise RuntimeError("a held request has not been measured")
        route = outbound.route
        curve = self._deadlines.curve(route, dialect.work, exact=size.counted)
        if curve.source != "calibration":  # No probe has tied the close estimate to this curve, so the high one counts.
            size = size._replace(most=max(size.most, size.total))
        terms = terms_for(dialect, outbound, size, plan.status.door, curve, proven=plan.decision.proven)
        outbound.gathered = terms.gathered == "yes"
        exchange.deadline_seconds = terms.deadline + terms.stop_seconds
        exchange.deadline_source = curve.source
        if curve.is_far_beyond(size.most):
            exchange.deadline_source = "extrapolation"
            self._alarms.far_beyond_calibration(route, curve, size.most)
        curve_key = route.model, dialect.work, curve.source
        return self.holds.outlet(exchange, curve_key, terms, partial(self._alarms.held, route))

    async def _try_replicas(self, outlet: Outlet, plan: Plan) -> Ending:
        """A replica that cannot be reached has seen nothing of the request, and uses up no retry."""
        affinity = _affinity(outlet.exchange, plan.outbound) if plan.replicas[1:] else None
        untried = deque(self._fleet.order(plan.replicas, affinity) if affinity else plan.replicas)
        again: deque[Replica] = deque()
        retries = 0
        failure: ApiError | None = None
        while (untried or again) and retries <= plan.outbound.route.upstream.retries:
            if not untried:
                await asyncio.sleep(_BACKOFF_S * retries)
            replica = (untried or again).popleft()
            if affinity:
                self._fleet.remember(affinity, replica)
            try:
                return await self._attempt(outlet, plan, replica)
            except UnreachableError as error:
                replica.mark_unreachable(error)
                failure = failure if retries else error.with_traceback(None)
            except ApiError as error:
                if outlet.begun or not _is_transient(error):
                    raise
                retries, failure = retries + 1, error.with_traceback(None)
                if (
                    error.status == 502
                    and not isinstance(error, TimedOutError | AccountRefusedError)
                    and not error.headers
                ):
                    again.append(replica)
        try:
            raise failure or _no_replica()
        finally:
            del failure

    async def _attempt(self, outlet: Outlet, plan: Plan, replica: Replica) -> Ending:
        exchange, outbound, route = outlet.exchange, plan.outbound, plan.outbound.route
        builder = builder_for(exchange.dialect, exchange.request, outbound, replica.name, exchange.id, exchange.arrived)
        provider = route.kind.provider or route.upstream.kind
        attempt = Attempt(provider, route.model, route.upstream_model, replica.name, replica.endpoint.url)
        exchange.builder = builder
        exchange.own_count = outbound.own_count
        exchange.attempts.append(attempt)
        try:
            with Serving(replica, lambda: not outlet.begun):
                last = await self._relay(outlet, outbound, replica, builder, attempt)
            body = last if isinstance(last, bytes) else msgspec.json.encode(last)
            builder.screen.check(body)
            if plan.size:
                self._check(exchange, outbound, attempt, plan.size)
        except ApiError as error:
            attempt.error = attempt.error or ("timeout" if isinstance(error, TimedOutError) else error.code)
            if isinstance(error, LeakError):
                self._alarms.foreign_canary(exchange, route, replica.name, error.found)
            raise
        if isinstance(last, bytes):
            return partial(exchange.reply.events, body, last=True)
        outlet.keep(0 if builder.envelope.assemble else len(body))
        return partial(exchange.reply.json, msgspec.Raw(body))

    async def _relay(
        self, outlet: Outlet, outbound: Outbound, replica: Replica, builder: ReplyBuilder, attempt: Attempt
    ) -> object:
        try:
            async with self._client.send(outbound.route, replica.endpoint, outbound.call) as response:
                return await relay(response, outbound, builder, attempt, outlet.write)
        except UpstreamSaidError as said:
            attempt.error = str(said.status or "upstream_error")
            raise tenant_error(said, outbound, builder.screen) from None
        finally:
            attempt.ended = time.time()
            if outlet.exchange.dialect.runs_model and builder.usage and builder.usage.prompt:  # Some send zeros.
                attempt.usage = builder.usage

    def _check(self, exchange: Exchange, outbound: Outbound, attempt: Attempt, size: Size) -> None:
        if size.exact and (outbound.own_count is None or outbound.route.kind.steady_counts):
            # A count that may be short only because of a hit must not fail the reply.
            self._alarms.check_count(exchange, attempt, size.total, fail=outbound.own_count is None)
        if curve := self._deadlines.calibrated(outbound.route, exchange.dialect.work, exact=size.counted):
            self._alarms.check_speed(exchange, attempt, curve, size.likely)


def _no_replica() -> ApiError:
    return ApiError("upstream_unavailable", "No replica is left for this model.")


def _is_transient(error: ApiError) -> bool:
    if isinstance(error, ShortCountError | HoldFullError):
        return False
    return error.status in (408, 429) or error.code.startswith("upstream_")


def _affinity(exchange: Exchange, outbound: Outbound) -> Affinity:
    system, first = (text[:_PREFIX_CHARACTERS] for text in exchange.dialect.opening(exchange.request))
    start = repr((exchange.partition.name, outbound.route.model, (system + first)[:_PREFIX_CHARACTERS]))
    prefix = blake2b(start.encode(), digest_size=16).digest()
    return Affinity(prefix, blake2b(prefix + first.encode(), digest_size=16).digest())
