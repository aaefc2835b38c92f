"""Applying every wall to a request, for one route."""

import asyncio
import re
from functools import partial

from starlette.datastructures import QueryParams

from cachewall.proxy.exchange import Exchange
from cachewall.proxy.outbound import Outbound, Walls, build_outbound
from cachewall.proxy.posture import mechanism_of
from cachewall.upstreams.fleet import Fleet, Replica
from cachewall.upstreams.routes import Route
from cachewall.walls.ownership import not_found, place_of
from cachewall.walls.redaction import redactor_for
from cachewall_wire.errors import ApiError, invalid

_LARGE_BODY_BYTES = 512 * 1024  # rebuilt on a thread, so that other streams go on
_HEADER_VALUE = re.compile(r"[ -~]{1,4096}")
_API_VERSION = re.compile(r"\d{4}-\d\d-\d\d(-preview)?", re.ASCII)


class Preparer:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    async def first(self, exchange: Exchange, route: Route) -> Outbound:
        """For the model asked for, unless the request continues something that one of its fallbacks made."""
        try:
            return await self.prepare(exchange, route)
        except _ElsewhereError as error:
            for other in exchange.rules.fallbacks(exchange.caller.policy, route):
                if self._replicas_at(other, error.place):
                    return await self.prepare(exchange, other)
            raise not_found() from None

    async def prepare(self, exchange: Exchange, route: Route) -> Outbound:
        policy, dialect = exchange.caller.policy, exchange.dialect
        mechanism = mechanism_of(policy, route, dialect)
        walls = Walls(
            exchange.rules.keyring,
            exchange.partition,
            salt=policy.cache.partition != "none",
            marker=mechanism == "marker",
            plant=policy.canaries == "plant" and policy.cache.partition != "none",
            scan=policy.canaries != "off",
            redactor=redactor_for(policy.redact),
        )
        build = partial(build_outbound, dialect, exchange.request, route, walls)
        return self.addressed(
            exchange, await asyncio.to_thread(build) if len(exchange.body) > _LARGE_BODY_BYTES else build()
        )

    def addressed(self, exchange: Exchange, outbound: Outbound) -> Outbound:
        """With the few headers and parameters of the tenant's that choose an API's version."""
        if outbound.place and not self._replicas_at(outbound.route, outbound.place):
            raise _ElsewhereError(outbound.place)
        call = outbound.call
        if exchange.dialect.headers:
            call = call._replace(headers=_headers(exchange))
        if exchange.scope["query_string"]:
            query = QueryParams(exchange.scope["query_string"])
            if _API_VERSION.fullmatch(version := query.get("api-version", "")):
                call = call._replace(api_version=version)
            if exchange.dialect.headers and query.get("beta") == "true":
                call = call._replace(query=[("beta", "true")])
        outbound.call = call
        return outbound

    def replicas(self, outbound: Outbound) -> list[Replica]:
        if outbound.place:
            return self._replicas_at(outbound.route, outbound.place)
        return self._fleet.replicas(outbound.route)

    def _replicas_at(self, route: Route, place: bytes) -> list[Replica]:
        own = route.owner is not None
        return [replica for replica in self._fleet.replicas(route) if place_of(replica.name, own_account=own) == place]


class _ElsewhereError(ApiError):
    def __init__(self, place: bytes) -> None:
        super().__init__("not_found", not_found().message)
        self.place = place


def _headers(exchange: Exchange) -> dict[str, str]:
    headers = {}
    for name, default in exchange.dialect.headers.items():
        if value := ",".join(exchange.headers.getlist(name)) or default:
            if not _HEADER_VALUE.fullmatch(value):
                raise invalid(f"The header {name} must be at most 4096 characters of ASCII.")
            headers[name] = value
    return headers
