"""Passing a planned call through the door. Counting may call the upstream, so this comes after admission."""

from msgspec import Struct

from cachewall.calls.errors import tenant_error
from cachewall.calls.measure import measure
from cachewall.calls.size import PromptSize, estimate
from cachewall.dialects.upstream_errors import RawUpstreamError
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.plan import Plan
from cachewall.proxy.request import ValidatedRequest
from cachewall.sharing.memory import MemoryFullError
from cachewall.sharing.resources import Resources
from cachewall.walls.door import Door, most_tokens
from cachewall_wire.errors import ApiError


class PromptCount(Struct, frozen=True):
    """What is known of the size of a prompt that has passed the door."""

    size: PromptSize | None = None  # None if nothing needed it
    own_tokens: int | None = None  # for the client to see, and be charged, in place of the upstream's count


async def pass_door(gateway: Gateway, request: ValidatedRequest, plan: Plan) -> PromptCount:
    """Raise `ApiError` if the prompt is longer than the upstream holds or the policy allows.

    It is counted only if its bytes do not settle that, or if the hold or the reply's usage needs the count.
    """
    call = plan.call
    if not call.dialect.runs_model:
        # A stored response was counted when it was made, and nothing here can count it again.
        return PromptCount(own_tokens=0) if plan.hides_counts else PromptCount()

    door = plan.status.door.narrowed(request.policy.limits.max_prompt_tokens)
    surely_fits = _surely_fits(door, plan)
    if surely_fits and not plan.held and not plan.hides_counts:
        return PromptCount()

    size = await _measure(gateway, request.resources, plan, must_count=not surely_fits)
    if not surely_fits:
        door.check(size.longest_prompt, call.output_tokens, exact=size.counted and not call.media)
    # On a held route, show our own exact count unless a probe has seen that the upstream's is the same on a hit.
    prefers_own = plan.held and size.exact and plan.status.steady_counts is not True and not call.walls.show_cache
    if plan.hides_counts or prefers_own:
        return PromptCount(size, own_tokens=size.best_estimate)
    return PromptCount(size)


def _surely_fits(door: Door, plan: Plan) -> bool:
    """Whether the call passes the door even if each of its bytes were a token."""
    call = plan.call
    if not any(door):
        return True
    if call.media or call.refers_to_stored:
        return False
    upper_bound = most_tokens(call.http.body or b"", has_tools=bool(call.request.get("tools")))
    return door.admits(upper_bound, call.output_tokens)


async def _measure(gateway: Gateway, resources: Resources, plan: Plan, *, must_count: bool) -> PromptSize:
    """Count the prompt, or estimate it if counting fails and an estimate is safe."""
    call = plan.call
    endpoints = gateway.isolation.engines.counting_endpoints(call.route, plan.replicas)
    try:
        return await measure(
            gateway.upstream_client,
            call,
            endpoints,
            resources,
            router=plan.status.router,
            ask_history=not plan.hides_counts,
        )
    except MemoryFullError:
        raise  # Else a tenant could have its prompt estimated, by filling its own share.
    except RawUpstreamError as raw:
        error = await tenant_error(raw, call, call.new_scanner(), resources)
    except ApiError as failure:
        error = failure
    # An estimate can be too low, and an engine must never get more than it holds.
    if error.code == "context_length_exceeded" or (call.route.kind.self_hosted and must_count):
        raise error
    return await estimate(call, resources)
