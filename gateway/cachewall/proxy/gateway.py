"""The request path."""

import time
from collections import Counter
from collections.abc import Callable

from cachewall.auth.jwks import KeySets
from cachewall.isolation.knowledge import Isolation
from cachewall.proxy.alarms import Alarms
from cachewall.proxy.dispatch import Dispatcher
from cachewall.proxy.exchange import Exchange
from cachewall.proxy.intake import Intake
from cachewall.proxy.metering import Metered
from cachewall.proxy.outlet import Heartbeats
from cachewall.proxy.prepare import Plan, Preparer
from cachewall.proxy.rules import Rules
from cachewall.proxy.stored import stored_outbound
from cachewall.state.state import State
from cachewall.telemetry.telemetry import Telemetry
from cachewall.upstreams.client import UpstreamClient
from cachewall.upstreams.fleet import Fleet
from cachewall.upstreams.routes import Route
from cachewall.walls.partition import partition_of
from cachewall_wire.body import parse_in_turn, read_body
from cachewall_wire.disconnect import UntilClientLeaves
from cachewall_wire.errors import ApiError, invalid


class Gateway:
    def __init__(self, rules: Rules, state: State, client: UpstreamClient, telemetry: Telemetry) -> None:
        self.rules = rules  # replaced whole by a reload
        self.state = state
        self.telemetry = telemetry
        self.draining: Callable[[], bool] = lambda: False
        self.fleet = Fleet(client.transport)
        self.key_sets = KeySets(client.transport.fetch)
        self.client = client
        self.facts = state.facts
        self.isolation = Isolation(self.facts, self.fleet, client)
        self._arriving_bytes: Counter[str] = Counter()
        self._preparer = Preparer(self.isolation, self.fleet, client)
        self.dispatcher = Dispatcher(self.fleet, client, self._preparer, self.isolation.deadlines, Alarms(self.facts))

    async def generate(self, exchange: Exchange) -> None:
        await self.authenticate(exchange)
        limit_bytes, caller = exchange.rules.settings.max_body_bytes, exchange.caller
        with Intake(self._arriving_bytes, caller.policy.tenant, limit_bytes) as intake:
            exchange.body = await read_body(exchange.scope, exchange.receive, limit_bytes, intake.charge)
            exchange.request = await parse_in_turn(exchange.body)
            route = self._authorize(exchange)
            exchange.partition = partition_of(caller.policy, caller.subject, exchange.dialect.user(exchange.request))
            plan = await self._preparer.first(exchange, route)
        await self._forward(exchange, plan)

    async def recall(self, exchange: Exchange) -> None:
        await self.authenticate(exchange)
        await self._forward(exchange, self._preparer.stored(exchange, stored_outbound(exchange)))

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

    async def _forward(self, exchange: Exchange, plan: Plan) -> None:
        if not self.state.ready:
            raise ApiError("upstream_unavailable", "The gateway is not ready.", headers={"retry-after": "1"})
        exchange.model = plan.outbound.route.model
        exchange.streamed = exchange.dialect.streams and exchange.request.get("stream") is True
        async with Metered(self.state, exchange, plan.outbound):
            with UntilClientLeaves(exchange.scope, exchange.linger), Heartbeats(exchange):
                ending = await self.dispatcher.send(exchange, plan)
        await ending()
