"""The request path."""

import time

from cachewall.proxy.dispatch import Dispatcher
from cachewall.proxy.exchange import Exchange
from cachewall.proxy.metering import metered
from cachewall.proxy.outbound import Outbound, build_outbound
from cachewall.proxy.rules import Rules
from cachewall.state.state import State
from cachewall.telemetry.telemetry import Telemetry
from cachewall.upstreams.fleet import Fleet
from cachewall.upstreams.routes import Route
from cachewall.upstreams.transport import Transport
from cachewall.walls.partition import partition_of
from cachewall_wire.body import parse_object, read_body
from cachewall_wire.disconnect import cancel_on_disconnect
from cachewall_wire.errors import ApiError, invalid


class Gateway:
    def __init__(self, rules: Rules, state: State, transport: Transport, telemetry: Telemetry) -> None:
        self.rules = rules  # replaced whole by a reload
        self.state = state
        self.telemetry = telemetry
        self.fleet = Fleet(transport)
        self._dispatcher = Dispatcher(self.fleet, transport, self._prepare)

    async def generate(self, exchange: Exchange) -> None:
        self.authenticate(exchange)
        body = await read_body(exchange.headers, exchange.receive, exchange.rules.settings.max_body_bytes)
        exchange.request = parse_object(body)
        route = self._authorize(exchange)
        exchange.partition = partition_of(exchange.caller.policy, exchange.dialect.user(exchange.request))
        outbound = await self._prepare(exchange, route)
        async with metered(self.state, exchange, outbound), cancel_on_disconnect(exchange.receive):
            ending = await self._dispatcher.send(exchange, outbound)
        await ending()

    def authenticate(self, exchange: Exchange) -> None:
        exchange.caller = exchange.rules.authenticator.authenticate(exchange.headers)
        exchange.tenant = exchange.caller.policy.tenant

    def record(self, exchange: Exchange) -> None:
        exchange.ended, exchange.status = time.time(), exchange.reply.status
        self.telemetry.record(exchange)

    def _authorize(self, exchange: Exchange) -> Route:
        if not isinstance(model := exchange.request.get("model"), str):
            raise invalid("`model` is required, and must be a string.", "model")
        route = exchange.rules.route(exchange.caller.policy, model)
        exchange.model, exchange.streamed = model, exchange.request.get("stream") is True
        if not self.state.ready:
            raise ApiError("upstream_unavailable", "The gateway is not ready.", headers={"retry-after": "1"})
        return route

    async def _prepare(self, exchange: Exchange, route: Route) -> Outbound:
        return build_outbound(exchange, route)
