"""Applying every wall to a request, for one route."""

import asyncio
import re
from functools import partial

from msgspec import Struct
from starlette.datastructures import QueryParams

from cachewall.dialects.base import UpstreamSaidError
from cachewall.proxy.assessor import Assessment, Assessor, is_held
from cachewall.proxy.exchange import Exchange
from cachewall.proxy.measure import Size, estimate, measure
from cachewall.proxy.outbound import Outbound, Walls, build_outbound
from cachewall.proxy.relay import screen_for, tenant_error
from cachewall.proxy.survey import Survey
from cachewall.upstreams.client import Call, UpstreamClient
from cachewall.upstreams.fleet import Fleet, Replica
from cachewall.upstreams.routes import Route
from cachewall.walls.door import most_tokens
from cachewall.walls.ownership import ElsewhereError, place_of
from cachewall.walls.redaction import redactor_for
from cachewall_wire.body import LARGE_BODY_BYTES
from cachewall_wire.errors import ApiError, invalid

_HEADER_VALUE = re.compile(r"[ -~]{1,4096}")
_API_VERSION = re.compile(r"\d{4}-\d\d-\d\d(-preview)?", re.ASCII)
_FIRST_READING_S = 2


class Plan(Struct):
    outbound: Outbound
    assessment: Assessment
    replicas: list[Replica]
    held: bool = False
    size: Size | None = None  # if the door or the hold needed it


class Preparer:
    def __init__(self, assessor: Assessor, survey: Survey, fleet: Fleet, client: UpstreamClient) -> None:
        self._assessor = assessor
        self._survey = survey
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
        policy, dialect, request = exchange.caller.policy, exchange.dialect, exchange.request
        assessment, shapes = self._assessor.assess(route, dialect), dialect.shapes_of(request)
        if assessment.unread:
            await asyncio.wait(
                [asyncio.ensure_future(self._survey.refresh([route], known_too=False))], timeout=_FIRST_READING_S
            )
            assessment = self._assessor.assess(route, dialect)
        proven = assessment.is_proven(policy, route, shapes)
        held = dialect.runs_model and is_held(policy, proven=proven)
        walls = Walls(
            exchange.rules.keyring,
            exchange.partition,
            salt=policy.cache.partition != "none",
            marker=assessment.mechanism_for(policy) == "marker",
            plant=policy.canaries == "plant" and policy.cache.partition != "none",
            scan=policy.canaries != "off",
            show_cache=proven and policy.cache.signals == "show",
            redactor=redactor_for(policy.redact),
        )
        # Only a stream shows when the first token comes.
        watched = dialect.streams and (held or assessment.disaggregated) and not request.get("background")
        build = partial(build_outbound, dialect, request, route, walls, force_stream=watched)
        outbound = await asyncio.to_thread(build) if len(exchange.body) > LARGE_BODY_BYTES else build()
        if held and outbound.request.get("background"):
            raise invalid("`background` is not available while this model's replies are held.", "background")
        if dialect.runs_model:
            self._assessor.note_use(route, dialect, shapes)
        return self._plan(exchange, outbound, assessment, held=held)

    def stored(self, exchange: Exchange, outbound: Outbound) -> Plan:
        return self._plan(exchange, outbound, self._assessor.assess(outbound.route, exchange.dialect), held=False)

    async def admit(self, exchange: Exchange, plan: Plan) -> None:
        """The door. It counts only if the body's size does not settle the matter, or the hold needs the count."""
        outbound, dialect = plan.outbound, exchange.dialect
        door = plan.assessment.door.narrowed(exchange.caller.policy.limits.max_prompt_tokens)
        if not dialect.runs_model or not (any(door) or plan.held):
            return
        bound = most_tokens(outbound.call.body or b"", has_tools=bool(outbound.request.get("tools")))
        fits = not any(door) or (
            not (outbound.media_parts or outbound.refers) and door.admits(bound, outbound.output_tokens)
        )
        if fits and not plan.held:
            return
        try:
            plan.size = await measure(self._client, dialect, outbound, plan.replicas)
        except (UpstreamSaidError, ApiError) as failure:
            error = (
                tenant_error(failure, outbound, screen_for(outbound))
                if isinstance(failure, UpstreamSaidError)
                else failure
            )
            # An estimate can be too low, and an engine must never get more than it holds.
            if error.code == "context_length_exceeded" or (outbound.route.kind.self_hosted and not fits):
                raise error from None
            plan.size = await estimate(dialect, outbound)
        if not fits:
            door.check(plan.size.longest, outbound.output_tokens, exact=plan.size.counted)

    def _plan(self, exchange: Exchange, outbound: Outbound, assessment: Assessment, *, held: bool) -> Plan:
        route, replicas = outbound.route, assessment.replicas
        if outbound.place:
            if not _at(self._fleet.replicas(route), route, outbound.place):
                raise ElsewhereError(outbound.place)
            replicas = _at(replicas, route, outbound.place)
        outbound.call = _with_versions(outbound.call, exchange)
        return Plan(outbound, assessment, replicas, held)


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
