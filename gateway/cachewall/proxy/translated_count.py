"""Counting a request's tokens for a model that is served in another dialect, or whose own count may be refused."""

from functools import partial

from cachewall.calls.outbound import Walls, apply_walls
from cachewall.calls.relay import Ending
from cachewall.proxy.door import measure_prompt
from cachewall.proxy.downstream import Downstream
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.plan import Plan, rebuild_for, version_for
from cachewall.proxy.request import ValidatedRequest
from cachewall.proxy.translating import TRANSLATED_HEADER
from cachewall_wire.large_json.encode import encode_json


def needs_translated_count(request: ValidatedRequest) -> bool:
    """Return whether a request is to a counting route that its model lacks, or that refuses some models."""
    kind = request.route.kind
    return not request.dialect.runs_model and (request.dialect.name not in kind.dialects or kind.counts_only_some)


async def count_translated(gateway: Gateway, client: Downstream, request: ValidatedRequest) -> Ending:
    """Measure the request's translation as the door would: by the upstream's count, a tokenizer or an estimate."""
    route = request.route
    request.log.model = route.model
    rebuilt, translation = await rebuild_for(gateway, request, route)
    walls = Walls(request.snapshot.keyring, request.partition, salt=False, marker=False, scan=True)
    version = version_for(request, route, rebuilt)
    walling = partial(apply_walls, rebuilt, route, walls, force_stream=False)
    call = await request.resources.run(walling, is_long=request.is_large)
    call = call.with_translation(translation)
    call = call.with_http(version.apply_to(call.http))

    status = gateway.isolation.statuses.of(route, call.dialect)
    plan = Plan(call=call, replicas=status.replicas, status=status)
    size = await measure_prompt(gateway, request.resources, plan, must_count=False)
    translated_to = "" if call.dialect is request.dialect else call.dialect.name
    client.reply.set_or_clear(TRANSLATED_HEADER, translated_to)
    client.reply.set_or_clear("x-cachewall-dropped", call.dropped)
    count: dict[str, object] = {"input_tokens": size.best_estimate}
    if request.dialect.name == "responses":
        count["object"] = "response.input_tokens"
    return Ending(encode_json(count), is_stream=False)
