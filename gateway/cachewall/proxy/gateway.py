"""The request path."""

import time
from collections.abc import Callable

from cachewall.auth.jwks import KeySets
from cachewall.proxy.dispatch import Dispatcher
from cachewall.proxy.exchange import Exchange
from cachewall.proxy.metering import metered
from cachewall.proxy.outbound import Outbound
from cachewall.proxy.outlet import heartbeats
from cachewall.proxy.prepare import Preparer
from cachewall.proxy.rules import Rules
from cachewall.proxy.stored import stored_outbound
from cachewall.state.state import State
from cachewall.telemetry.telemetry import Telemetry
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.fleet import Fleet
from cachewall.upstreams.routes import Route
from cachewall.walls.partition import partition_of
from cachewall_wire.body import parse_object, read_body
from cachewall_wire.disconnect import cancel_on_disconnect
from cachewall_wire.errors import ApiError, invalid


class Gateway:
    def __init__(self, rules: Rules, state: State, client: UpstreamClient, telemetry: Telemetry) -> None:
        self.rules = rules  # replaced whole by a reload
        self.state = state
        self.telemetry = telemetry
        self.draining: Callable[[], bool] = lambda: False
        self.fleet = Fleet(client.transport)
        self.key_sets = KeySets(client.transport.fetch)
        self._preparer = Preparer(self.fleet)
        self._dispatcher = Dispatcher(self.fleet, client, self._preparer)

    async def generate(self, exchange: Exchange) -> None:
        await self.authenticate(exchange)
        exchange.body = await read_body(exchange.headers, exchange.receive, exchange.rules.settings.max_body_bytes)
        exchange.request = parse_object(exchange.body)
        route, caller = self._authorize(exchange), exchange.caller
        exchange.partition = partition_of(caller.policy, caller.subject, exchange.dialect.user(exchange.request))
        await self._forward(exchange, await self._preparer.first(exchange, route))

    async def recall(self, exchange: Exchange) -> None:
        await self.authenticate(exchange)
        await self._forward(exchange, self._preparer.addressed(exchange, stored_outbound(exchange)))

    async def authenticate(self, exchange: Exchange) -> None:
        exchange.caller = await exchange.rules.authenticator.authenticate(exchange.headers, self.key_sets)
        exchange.tenant = exchange.caller.policy.tenant

    def record(self, exchange: Exchange) -> None:
        exchange.ended, exchange.status = time.time(), exchange.reply.status
        self.telemetry.record(exchange)

    def _authorize(self, exchange: Exchange) -> Route:
        if deployment := exchange.scope["path_params"].get("deployment"):
            exchange.request["model"] = deployment
        if not isinstance(model := exchange.request.get("model"), str):
            raise invalid("`model` is required, and must be a string.", "model")
        route = exchange.rules.route(exchange.caller.policy, model)
        exchange.model = model
        return route

    async def _forward(self, exchange: Exchange, outbound: Outbound) -> None:
        if not self.state.ready:
            raise ApiError("upstream_unavailable", "The gateway is not ready.", headers={"retry-after": "1"})
        exchange.model = outbound.route.model
        exchange.streamed = exchange.dialect.streams and exchange.request.get("stream") is True
        async with metered(self.state, exchange, outbound), cancel_on_disconnect(exchange.receive, exchange.linger):
            with heartbeats(exchange):
                ending = await self._dispatcher.send(exchange, outbound)
        await ending()
