"""Reading, cancelling and deleting a stored response, for its owner alone."""

from urllib.parse import quote

from starlette.datastructures import QueryParams

from cachewall.dialects.shapes import Json
from cachewall.proxy.exchange import Exchange
from cachewall.proxy.outbound import Outbound, Walls
from cachewall.upstreams.client import Call
from cachewall.walls.ownership import Sealer, model_tag, not_found
from cachewall.walls.partition import Partition
from cachewall_wire.errors import invalid

_PLAIN_QUERY = ("include", "include[]", "limit", "order")


def stored_outbound(exchange: Exchange) -> Outbound:
    rules, policy = exchange.rules, exchange.caller.policy
    sealed, sealer = exchange.scope["path_params"]["id"], Sealer(rules.keyring, policy.tenant)
    opened = sealer.open(sealed)
    model = opened and next((name for name in rules.models_of(policy) if model_tag(name) == opened.model_tag), None)
    if not opened or not model:
        raise not_found()
    given = QueryParams(exchange.scope["query_string"])
    query = [(key, value) for key, value in given.multi_items() if key in _PLAIN_QUERY]
    request: Json = {"id": sealed, "stream": exchange.method == "GET" and given.get("stream") == "true"}
    injected = [opened.upstream_id]
    if request["stream"]:
        query.append(("stream", "true"))
    if after := given.get("after"):
        if (item := sealer.open(after)) is None or item.place != opened.place:
            raise not_found("after")
        query.append(("after", item.upstream_id))
        injected.append(item.upstream_id)
    if skipped := given.get("starting_after"):  # The numbers are the gateway's own, so it skips the events itself.
        if not (skipped.isascii() and skipped.isdigit() and len(skipped) < 10):
            raise invalid("`starting_after` must be a sequence number.", "starting_after")
        request["starting_after"] = int(skipped)
    exchange.request, exchange.partition = request, Partition.widest(policy)
    route, action = rules.route(policy, model), (exchange.http_route or "").partition("{id}")[2]
    call = Call(f"/responses/{quote(opened.upstream_id, safe='')}{action}", None, exchange.method, query=query)
    walls = Walls(rules.keyring, exchange.partition, salt=False, marker=False, scan=policy.canaries != "off")
    return Outbound(
        route,
        walls,
        call,
        request,
        injected,
        refers=True,
        account_bound=True,
        place=opened.place,
        created=opened.created,
    )
