"""The walls stage: deciding which walls a request gets on one route, and building the call that has them."""

from functools import partial

from msgspec import Struct

from cachewall.calls.additions import NO_FIELDS, STREAM_OPTIONS, Fields
from cachewall.calls.outbound import RebuiltRequest, WalledCall, Walls, apply_walls, rebuild
from cachewall.calls.public_part import PublicPart
from cachewall.config.policy import Policy
from cachewall.isolation.openings import LeadingText
from cachewall.isolation.status import Decision, Protection, RouteStatus, decide, shows_cache
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.hit_monitor import Watch
from cachewall.proxy.public_prefix import choose_public_part
from cachewall.proxy.request import ApiVersion, ValidatedRequest
from cachewall.proxy.translating import is_long_to_translate, translate_for
from cachewall.proxy.watching import watch_for
from cachewall.sharing.resources import Use
from cachewall.tenants.snapshot import ConfigSnapshot
from cachewall.translate.translation import Translation
from cachewall.upstreams.replicas import Replica
from cachewall.upstreams.routes import Route
from cachewall.walls.ownership import WrongReplicaError, origin_of
from cachewall.walls.partition import Partition
from cachewall.walls.redaction import redactor_for
from cachewall_wire.errors import ApiError, invalid

NO_LOGPROBS = "Log probabilities can show a cache hit, so they are available only while your cache is proven apart."

_CAPACITY_WAIT_S = 2
_MAX_HELD_STOP_BYTES = 1024
_MAX_HELD_CHOICES = 128


class Plan(Struct, frozen=True, kw_only=True):
    """A walled call, the replicas that it may go to, and how its reply must be treated."""

    call: WalledCall
    replicas: list[Replica]
    status: RouteStatus
    left_out: Fields = NO_FIELDS  # the gateway's own fields that the upstream refuses
    held: bool = False
    proven: bool = False
    protection: Protection | None = None  # None if it runs no model
    hides_counts: bool = False  # The upstream's count of the prompt may show a hit, so the client gets our own.
    watch: Watch | None = None  # for unexplained hits
    leading_text: LeadingText | None = None  # for finding common prefixes


async def make_first_plan(gateway: Gateway, request: ValidatedRequest) -> Plan:
    """Plan for the model that was asked for, or for its fallback if that made the response which this continues."""
    try:
        return await make_plan(gateway, request, request.route)
    except WrongReplicaError as error:
        for fallback in request.snapshot.fallbacks(request.policy, request.route):
            if _replicas_at(error.origin, fallback, gateway.replica_pool.replicas(fallback)):
                return await make_plan(gateway, request, fallback)
        raise


async def make_plan(gateway: Gateway, request: ValidatedRequest, route: Route, left_out: Fields = NO_FIELDS) -> Plan:
    """Apply every wall that acts on a request, but for the door. Raises `ApiError` if one refuses it.

    Of the gateway's own fields, it leaves out `left_out` and those that the upstream has lately refused this tenant.
    """
    isolation = gateway.isolation
    resources = request.resources
    check_has_prices(request.snapshot, request.policy, route)
    rebuilt, translation = await rebuild_for(gateway, request, route)
    dialect = rebuilt.dialect  # the upstream's
    version = version_for(request, route, rebuilt)

    status = isolation.statuses.of(route, dialect)
    decision = decide(request.policy, route, dialect, status, rebuilt.form)
    held = dialect.runs_model and decision.held
    if dialect.runs_model:
        isolation.forms_in_use.note(request.policy.status_name, route, dialect.proof_path, rebuilt.form)
        request.log.held_reason = decision.reason
    if held:
        _refuse_what_cannot_be_held(rebuilt, decision)

    request.log.public_prefix = request.log.public_prefix_miss = None  # of the model that was tried before
    public = None
    if route.public_prefixes:
        public = await choose_public_part(gateway, request, route, rebuilt, status, decision)
    walls = _choose_walls(request, route, rebuilt, decision, public, held=held)
    needs_first_token = held or status.disaggregated  # Only a stream shows when that comes.
    force_stream = needs_first_token and dialect.streams and not rebuilt.request.get("background")
    left_out |= gateway.upstream_client.refused_fields.recall(
        request.policy.tenant, route, dialect.name, request.fields
    )
    walling = partial(apply_walls, rebuilt, route, walls, force_stream=force_stream, left_out=left_out)
    call = await resources.run(walling, is_long=request.is_large)
    growth_bytes = len(call.http.body or b"") - request.size_bytes  # Redaction can make a text longer.
    growth_bytes += sum(map(len, call.reasoning_texts))
    resources.add_memory(Use.CALL, 2 * max(0, growth_bytes))
    if route.kind.is_cloud:  # It is sent a copy of the body, in its own form.
        resources.add_memory(Use.CALL, len(call.http.body or b""))
    watch = leading_text = None
    if dialect.runs_model and dialect.work == "generation":
        watching = partial(watch_for, request, call, rebuilt.form, decision)
        watch, leading_text = await resources.run(watching, is_long=request.is_large)
    call = call.with_translation(translation)
    if STREAM_OPTIONS in call.additions:
        version = version.with_stream_options()
    return Plan(
        call=call.with_http(version.apply_to(call.http)),
        replicas=allowed_replicas(gateway, call, status),
        status=status,
        left_out=left_out,
        held=held,
        proven=decision.proven,
        protection=decision.protection if dialect.runs_model else None,
        hides_counts=dialect.runs_model and must_hide_counts(call, status, decision),
        watch=watch,
        leading_text=leading_text,
    )


def check_has_prices(snapshot: ConfigSnapshot, policy: Policy, route: Route) -> None:
    """Refuse a model whose cost a tenant's budget in money could not be charged."""
    if policy.limits.counts_cost and not snapshot.settings.models[route.model].prices:
        raise ApiError("forbidden", "This tenant has a budget in money, and the model has no prices to spend it by.")


async def rebuild_for(
    gateway: Gateway, request: ValidatedRequest, route: Route
) -> tuple[RebuiltRequest, Translation | None]:
    """Translate the request if the route needs that, and rebuild it in the dialect that goes upstream."""
    translation = await translate_for(request, route)
    dialect, fields = request.dialect, request.fields
    if translation:
        dialect, fields = translation.target.dialect, translation.fields
    if gateway.isolation.statuses.of(route, dialect).capacity_unknown:
        await gateway.isolation.engines.read_due([route], _CAPACITY_WAIT_S)

    redactor = redactor_for(request.policy.redact)
    rebuilding = partial(
        rebuild,
        dialect,
        fields,
        route,
        request.snapshot.keyring,
        request.partition,
        redactor,
        keeps_hints=request.policy.is_observed,
    )
    expected_bytes = request.memory_bytes + request.size_bytes  # for a copy of the fields, and their encoding
    request.resources.add_memory(Use.CALL, expected_bytes)
    is_long = request.is_large or (translation is not None and is_long_to_translate(request))
    rebuilt = await request.resources.run(rebuilding, is_long=is_long)
    if translation:
        rebuilt.visitor.dropped = dict.fromkeys(translation.dropped) | rebuilt.visitor.dropped
    return rebuilt, translation


def version_for(request: ValidatedRequest, route: Route, rebuilt: RebuiltRequest) -> ApiVersion:
    """Return the version of the API to ask the upstream for, and note the betas that it is not sent as dropped."""
    if rebuilt.dialect is not request.dialect:  # The client's headers are of another API.
        return ApiVersion({}, request.version.azure_version)
    version, dropped_betas = request.version.with_betas_among(route.betas)
    rebuilt.visitor.dropped.update(dict.fromkeys(dropped_betas))
    return version


def allowed_replicas(gateway: Gateway, call: WalledCall, status: RouteStatus) -> list[Replica]:
    """Return the replicas that a call may go to. One that refers to a stored object goes only where that is."""
    if not call.origin:
        return status.replicas
    if not _replicas_at(call.origin, call.route, gateway.replica_pool.replicas(call.route)):
        raise WrongReplicaError(call.origin)
    return _replicas_at(call.origin, call.route, status.replicas)


def must_hide_counts(call: WalledCall, status: RouteStatus, decision: Decision) -> bool:
    """Whether the upstream's count of the prompt may leave out a hit, while the tenant must not learn of one."""
    if call.walls.show_cache or decision.verdict == "operator's word":
        return False
    if status.steady_counts is None:
        return not call.route.kind.steady_counts
    return not status.steady_counts


def _choose_walls(
    request: ValidatedRequest,
    route: Route,
    rebuilt: RebuiltRequest,
    decision: Decision,
    public: PublicPart | None,
    *,
    held: bool,
) -> Walls:
    policy = request.policy
    # Log probabilities differ in their last digits after a hit, so a held request that has them must never hit.
    must_miss = held and rebuilt.dialect.logprobs_field(rebuilt.request) is not None
    partition = request.partition
    if must_miss and decision.marker:
        partition = Partition.single_use(policy.identity)
    return Walls(
        request.snapshot.keyring,
        partition,
        salt=decision.salt,
        marker=decision.marker or (public is not None and public.needs_marker(route)),
        plant=policy.plants_canaries,
        scan=policy.canaries != "off",
        show_cache=shows_cache(policy, decision),
        single_use_salt=must_miss,
        public=public,
    )


def _refuse_what_cannot_be_held(rebuilt: RebuiltRequest, decision: Decision) -> None:
    if rebuilt.request.get("background"):
        raise invalid("`background` is not available while this model's replies are held.", "background")
    logprobs_field = rebuilt.dialect.logprobs_field(rebuilt.request)
    if logprobs_field and not decision.proven:
        raise invalid(NO_LOGPROBS, logprobs_field)
    options = rebuilt.dialect.generation_options(rebuilt.request)
    if options.choices > _MAX_HELD_CHOICES:
        raise invalid(f"While this model's replies are held, a request has at most {_MAX_HELD_CHOICES} choices.", "n")
    if options.stop_bytes > _MAX_HELD_STOP_BYTES:
        raise invalid(f"While this model's replies are held, a stop string has at most {_MAX_HELD_STOP_BYTES} bytes.")


def _replicas_at(origin: bytes, route: Route, replicas: list[Replica]) -> list[Replica]:
    return [replica for replica in replicas if origin_of(route.account, replica.name) == origin]
