"""Applying every wall to a request, for one route."""

import asyncio
import re
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from msgspec import Struct
from starlette.datastructures import QueryParams

from cachewall.dialects.base import Dialect, UpstreamSaidError
from cachewall.dialects.shapes import Json
from cachewall.dialects.table import PATHS
from cachewall.isolation.knowledge import Isolation
from cachewall.isolation.report import plain_form
from cachewall.isolation.status import Decision, RouteStatus, decide
from cachewall.proxy.exchange import Exchange
from cachewall.proxy.measure import Size, estimate, measure
from cachewall.proxy.outbound import Outbound, Walls, apply_walls, rebuild
from cachewall.proxy.relay import screen_for, tenant_error
from cachewall.upstreams.client import Call, UpstreamClient
from cachewall.upstreams.fleet import Fleet, Replica
from cachewall.upstreams.routes import Route
from cachewall.walls.door import most_tokens
from cachewall.walls.ownership import ElsewhereError, place_of
from cachewall.walls.partition import Partition
from cachewall.walls.redaction import redactor_for
from cachewall_wire.body import LARGE_BODY_BYTES
from cachewall_wire.errors import ApiError, invalid

Result = TypeVar("Result")

_HEADER_VALUE = re.compile(r"[ -~]{1,4096}")
_API_VERSION = re.compile(r"\d{4}-\d\d-\d\d(-preview)?", re.ASCII)
_FIRST_READING_S = 2
_MAX_HELD_STOP_BYTES = 1024
_MAX_HELD_CHOICES = 128
_NO_LOGPROBS = "Log probabilities can show a cache hit, so they are available only while your cache is proven apart."


class Plan(Struct):
    outbound: Outbound
    status: RouteStatus
    replicas: list[Replica]
    decision: Decision | None = None  # for a request that runs the model
    size: Size | None = None  # if the door, the hold or the usage needed it

    @property
    def held(self) -> bool:
        return self.decision is not None and self.decision.held


class Preparer:
    def __init__(self, isolation: Isolation, fleet: Fleet, client: UpstreamClient) -> None:
        self._isolation = isolation
        self._fleet = fleet
        self._client = client

    async def first(self, exchange: Exchange, route: Route) -> Plan:
        """For the model asked for, unless the request continues something that one of its fallbacks made."""
        try:
            return await self.prepare(exchange, route)
        except ElsewhereError as error:
            for other in exchange.rules.fallbacks(exchange.caller.policy, route):
                if _at(self._fleet.replicas(other), other, error.place):
                    return await self.prepare(exchange, other)
            raise

    async def prepare(self, exchange: Exchange, route: Route) -> Plan:
        policy, dialect, keyring = exchange.caller.policy, exchange.dialect, exchange.rules.keyring
        if self._isolation.statuses.of(route, dialect).unread:
            await self._isolation.engines.read_due([route], _FIRST_READING_S)
        redactor = redactor_for(policy.redact)
        rebuilt = await _off_loop_if_large(
            exchange, partial(rebuild, dialect, exchange.request, route, keyring, exchange.partition, redactor)
        )
        status = self._isolation.statuses.of(route, dialect)
        decision = decide(policy, route, dialect, status, rebuilt.form)
        held = dialect.runs_model and decision.held
        if dialect.runs_model:
            self._isolation.use.note(policy.tenant, route, dialect.proof_path, rebuilt.form)
            exchange.held_reason = decision.reason
        if held:
            _refuse_what_cannot_be_held(dialect, rebuilt.request, decision)
        # Log probabilities differ in their last digits after a hit, so a held request that has them must have none.
        cold = held and dialect.logprobs_field(rebuilt.request) is not None
        walls = Walls(
            keyring,
            Partition.single_use(policy.tenant) if cold and decision.marker else exchange.partition,
            salt=decision.salt,
            marker=decision.marker,
            plant=policy.canaries == "plant" and policy.cache.partition != "none",
            scan=policy.canaries != "off",
            show_cache=decision.proven and policy.cache.signals == "show",
            cold=cold,
        )
        # Only a stream shows when the first token comes.
        watched = dialect.streams and (held or status.disaggregated) and not rebuilt.request.get("background")
        outbound = await _off_loop_if_large(
            exchange, partial(apply_walls, dialect, rebuilt, route, walls, force_stream=watched)
        )
        return self._plan(exchange, outbound, status, decision if dialect.runs_model else None)

    def stored(self, exchange: Exchange, outbound: Outbound) -> Plan:
        """A stored response must not show what was kept out of the reply that made it."""
        route, making = outbound.route, PATHS["responses"]
        status = self._isolation.statuses.of(route, making)
        decision = decide(exchange.caller.policy, route, making, status, plain_form("responses"))
        if decision.held and not decision.proven and any("logprobs" in value for _, value in outbound.call.query):
            raise invalid(_NO_LOGPROBS, "include")
        if _distrusts_counts(outbound, status, decision):
            outbound.own_count = 0
        return self._plan(exchange, outbound, status, None)

    async def admit(self, exchange: Exchange, plan: Plan) -> None:
        """Pass the door. The prompt is counted only if its bytes do not settle that, or something needs the count."""
        outbound, dialect = plan.outbound, exchange.dialect
        if not dialect.runs_model:
            return
        door = plan.status.door.narrowed(exchange.caller.policy.limits.max_prompt_tokens)
        bound = most_tokens(outbound.call.body or b"", has_tools=bool(outbound.request.get("tools")))
        fits = not any(door) or (not (outbound.media or outbound.refers) and door.admits(bound, outbound.output_tokens))
        outbound.distrusts_counts = _distrusts_counts(outbound, plan.status, plan.decision)
        if fits and not (plan.held or outbound.distrusts_counts):
            return
        size = plan.size = await self._measure(dialect, plan, must_count=not fits)
        if not fits:
            door.check(size.longest, outbound.output_tokens, exact=size.counted and not outbound.media)
        # With an exact count at hand, a held route need not take even the documents' word.
        unverified = plan.held and size.exact and plan.status.steady_counts is not True
        if outbound.distrusts_counts or (unverified and not outbound.walls.show_cache):
            outbound.own_count = size.likely

    async def _measure(self, dialect: Dialect, plan: Plan, *, must_count: bool) -> Size:
        outbound = plan.outbound
        endpoints = self._isolation.engines.counting_endpoints(outbound.route, plan.replicas)
        try:
            return await measure(self._client, dialect, outbound, endpoints, router=plan.status.router)
        except UpstreamSaidError as said:
            error = tenant_error(said, outbound, screen_for(outbound))
        except ApiError as failure:
            error = failure
        # An estimate can be too low, and an engine must never get more than it holds.
        if error.code == "context_length_exceeded" or (outbound.route.kind.self_hosted and must_count):
            raise error
        return await estimate(dialect, outbound)

    def _plan(self, exchange: Exchange, outbound: Outbound, status: RouteStatus, decision: Decision | None) -> Plan:
        route, replicas = outbound.route, status.replicas
        if outbound.place:
            if not _at(self._fleet.replicas(route), route, outbound.place):
                raise ElsewhereError(outbound.place)
            replicas = _at(replicas, route, outbound.place)
        outbound.call = _with_versions(outbound.call, exchange)
        return Plan(outbound, status, replicas, decision)


async def _off_loop_if_large(exchange: Exchange, work: Callable[[], Result]) -> Result:
    return await asyncio.to_thread(work) if len(exchange.body) > LARGE_BODY_BYTES else work()


def _refuse_what_cannot_be_held(dialect: Dialect, request: Json, decision: Decision) -> None:
    if request.get("background"):
        raise invalid("`background` is not available while this model's replies are held.", "background")
    if (field := dialect.logprobs_field(request)) and not decision.proven:
        raise invalid(_NO_LOGPROBS, field)
    pacing = dialect.pacing(request)
    if pacing.choices > _MAX_HELD_CHOICES:
        raise invalid(f"While this model's replies are held, a request has at most {_MAX_HELD_CHOICES} choices.", "n")
    if pacing.stop_bytes > _MAX_HELD_STOP_BYTES:
        raise invalid(f"While this model's replies are held, a stop string has at most {_MAX_HELD_STOP_BYTES} bytes.")


def _distrusts_counts(outbound: Outbound, status: RouteStatus, decision: Decision | None) -> bool:
    """Whether the upstream's count of the prompt may leave out a hit, while the tenant must not learn of one."""
    if outbound.walls.show_cache or (decision and decision.verdict == "operator's word"):
        return False
    if status.steady_counts is None:
        return not outbound.route.kind.steady_counts
    return not status.steady_counts


def _at(replicas: list[Replica], route: Route, place: bytes) -> list[Replica]:
    return [replica for replica in replicas if place_of(route.account, replica.name) == place]


def _with_versions(call: Call, exchange: Exchange) -> Call:
    """The few headers and parameters of the tenant's that choose an API's version."""
    for name, default in exchange.dialect.headers.items():
        if value := exchange.header(name) or default:
            if not _HEADER_VALUE.fullmatch(value):
                raise invalid(f"The header {name} must be at most 4096 characters of ASCII.")
            call = call._replace(headers={**call.headers, name: value})
    if exchange.scope["query_string"]:
        query = QueryParams(exchange.scope["query_string"])
        if _API_VERSION.fullmatch(version := query.get("api-version", "")):
            call = call._replace(api_version=version)
        if exchange.dialect.headers and query.get("beta") == "true":
            call = call._replace(query=[("beta", "true")])
    return call
