"""The validate and walls stages for a request to read, cancel or delete a stored response. Only its owner may."""

from typing import NamedTuple
from urllib.parse import quote

from starlette.datastructures import QueryParams

from cachewall.calls.outbound import WalledCall, Walls
from cachewall.dialects.json_values import Json
from cachewall.dialects.table import PATHS
from cachewall.isolation.report import plain_form
from cachewall.isolation.status import decide
from cachewall.proxy.downstream import Downstream
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.plan import NO_LOGPROBS, Plan, allowed_replicas, must_hide_counts
from cachewall.proxy.request import ValidatedRequest, read_api_version
from cachewall.tenants.authenticator import Caller
from cachewall.upstreams.http_call import HttpCall
from cachewall.upstreams.routes import Route
from cachewall.walls.ownership import Sealer, UnsealedId, model_tag, not_found
from cachewall.walls.partition import Partition
from cachewall_wire.errors import invalid

_FORWARDED_PARAMETERS = ("include", "include[]", "limit", "order")
_MAX_SEQUENCE_DIGITS = 9


class StoredRequest(NamedTuple):
    """A request about a stored response that its tenant owns."""

    request: ValidatedRequest  # Its fields come from the path and the query.
    response: UnsealedId
    after: UnsealedId | None  # the item that a page of input items starts after
    method: str
    action: str  # what follows the id in the path
    parameters: list[tuple[str, str]]  # those of the query that go upstream as they are


def validate_stored(client: Downstream, caller: Caller) -> StoredRequest:
    """Unseal the ids in the path and the query. Raises a 404 unless the tenant owns them."""
    sealer = Sealer(client.snapshot.keyring, caller.policy.identity)
    sealed_id = client.path_params["id"]
    response = sealer.open(sealed_id)
    if response is None:
        raise not_found()
    route = _route_that_made(response, client, caller)

    query = QueryParams(client.scope["query_string"])
    after = None
    if query.get("after"):
        after = sealer.open(query["after"])
        if after is None or after.origin != response.origin:
            raise not_found("after")
    fields: Json = {"id": sealed_id, "stream": client.method == "GET" and query.get("stream") == "true"}
    if query.get("starting_after"):  # The numbers are the gateway's own, so it skips the events itself.
        fields["starting_after"] = _sequence_number(query["starting_after"])

    request = ValidatedRequest(
        snapshot=client.snapshot,
        policy=caller.policy,
        partition=Partition.widest(caller.policy),
        route=route,
        dialect=client.dialect,
        fields=fields,
        version=read_api_version(client),
        log=client.log,
        resources=client.resources,
    )
    _, _, action = (client.http_route or "").partition("{id}")
    parameters = [(name, value) for name, value in query.multi_items() if name in _FORWARDED_PARAMETERS]
    return StoredRequest(request, response, after, client.method, action, parameters)


def make_stored_plan(gateway: Gateway, stored: StoredRequest) -> Plan:
    """Plan the call to the replica that has the response. It must not show what the first reply kept back."""
    request = stored.request
    dialect = PATHS["responses"]
    status = gateway.isolation.statuses.of(request.route, dialect)
    decision = decide(request.policy, request.route, dialect, status, plain_form("responses"))
    asks_for_logprobs = any("logprobs" in value for _, value in stored.parameters)
    if asks_for_logprobs and decision.held and not decision.proven:
        raise invalid(NO_LOGPROBS, "include")
    call = _build_call(stored)
    return Plan(
        call=call,
        replicas=allowed_replicas(gateway, call, status),
        status=status,
        hides_counts=must_hide_counts(call, status, decision),
    )


def _build_call(stored: StoredRequest) -> WalledCall:
    request = stored.request
    query = list(stored.parameters)
    upstream_ids = [stored.response.upstream_id]
    if request.fields["stream"]:
        query.append(("stream", "true"))
    if stored.after:
        query.append(("after", stored.after.upstream_id))
        upstream_ids.append(stored.after.upstream_id)
    path = f"/responses/{quote(stored.response.upstream_id, safe='')}{stored.action}"
    scan = request.policy.canaries != "off"
    return WalledCall(
        route=request.route,
        dialect=request.dialect,
        walls=Walls(request.snapshot.keyring, request.partition, salt=False, marker=False, scan=scan),
        http=request.version.apply_to(HttpCall(path, None, stored.method, query=query)),
        request=request.fields,
        injected=upstream_ids,
        refers_to_stored=True,
        account_bound=True,
        origin=stored.response.origin,
        stored_created_at=stored.response.created,
    )


def _route_that_made(response: UnsealedId, client: Downstream, caller: Caller) -> Route:
    for model in client.snapshot.models_of(caller.policy):
        if model_tag(model) == response.model_tag:
            return client.snapshot.route(caller.policy, model)
    raise not_found()


def _sequence_number(text: str) -> int:
    if not text.isascii() or not text.isdigit() or len(text) > _MAX_SEQUENCE_DIGITS:
        raise invalid("`starting_after` must be a sequence number.", "starting_after")
    return int(text)
