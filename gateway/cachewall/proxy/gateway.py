"""The request path."""

import itertools
import time

from cachewall.auth.authenticator import Authenticator
from cachewall.config.load import Config
from cachewall.dialects.base import Envelope, UpstreamSaidError
from cachewall.proxy.exchange import Exchange
from cachewall.proxy.outbound import build_outbound
from cachewall.proxy.relay import Ending, relay, tenant_error
from cachewall.telemetry.logs import fields, log
from cachewall.upstreams.routes import Route, route_for
from cachewall.upstreams.transport import Transport
from cachewall.walls.keyring import Keyring
from cachewall.walls.partition import Partition, partition_of
from cachewall_wire.body import parse_object, read_body
from cachewall_wire.disconnect import cancel_on_disconnect
from cachewall_wire.errors import ApiError, invalid


class Gateway:
    def __init__(self, config: Config, transport: Transport) -> None:
        self.config = config
        self._transport = transport
        self._authenticator = Authenticator(config)
        self._keyring = Keyring(config.settings.secret.value)
        self._turn = itertools.count()

    async def generate(self, exchange: Exchange) -> None:
        self.authenticate(exchange)
        body = await read_body(exchange.headers, exchange.receive, self.config.settings.max_body_bytes)
        exchange.request = parse_object(body)
        route = self._authorize(exchange)
        partition = partition_of(exchange.caller.policy, exchange.dialect.user(exchange.request))
        async with cancel_on_disconnect(exchange.receive):
            ending = await self._send(exchange, route, partition)
        await ending()

    def authenticate(self, exchange: Exchange) -> None:
        exchange.caller = self._authenticator.authenticate(exchange.headers)
        exchange.tenant = exchange.caller.policy.tenant

    def models_of(self, exchange: Exchange) -> list[str]:
        return [name for name in self.config.settings.models if exchange.caller.policy.allows(name)]

    def record(self, exchange: Exchange) -> None:
        line = fields(
            request_id=exchange.id,
            tenant=exchange.tenant,
            model=exchange.model,
            status=exchange.reply.status,
            outcome=exchange.outcome,
            seconds=round(time.time() - exchange.arrived, 4),
        )
        log.info("request", extra=line)

    def _authorize(self, exchange: Exchange) -> Route:
        model, policy = exchange.request.get("model"), exchange.caller.policy
        if not isinstance(model, str):
            raise invalid("`model` is required, and must be a string.", "model")
        if model not in self.config.settings.models or not policy.allows(model):
            raise model_not_found()
        exchange.model = model
        return route_for(self.config.settings, policy, model)

    async def _send(self, exchange: Exchange, route: Route, partition: Partition) -> Ending:
        outbound = build_outbound(exchange, route, partition, self._keyring)
        envelope = Envelope(exchange.id, int(exchange.arrived), route.model)
        builder = exchange.builder = exchange.dialect.builder(exchange.request, envelope)
        url = route.replicas[next(self._turn) % len(route.replicas)].url.rstrip("/") + outbound.path
        timeouts = route.upstream.timeouts
        try:
            async with self._transport.send("POST", url, outbound.headers, outbound.body, timeouts) as response:
                return await relay(response, builder, exchange.reply)
        except UpstreamSaidError as said:
            raise tenant_error(said, outbound.injected) from None


def model_not_found() -> ApiError:
    """The same answer for another tenant's model as for one that does not exist."""
    return ApiError("model_not_found", "There is no such model. GET /v1/models lists yours.", param="model")
