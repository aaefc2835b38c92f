"""Passing a planned call through the door. Counting may call the upstream, so this comes after admission."""

import math
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from cachewall.calls.errors import tenant_error
from cachewall.calls.measure import measure
from cachewall.calls.outbound import WalledCall
from cachewall.calls.output_limits import largest_limit, least_limit, with_output_cut
from cachewall.calls.overflow import refusal
from cachewall.calls.size import PromptSize, estimate, is_large
from cachewall.dialects.upstream_errors import RawUpstreamError
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.plan import Plan
from cachewall.proxy.request import ValidatedRequest
from cachewall.sharing.memory import MemoryFullError
from cachewall.sharing.resources import Resources, Use
from cachewall.walls.door import Door, PromptRange, most_tokens
from cachewall_wire.errors import ApiError

MAX_TOKENS_HEADER = "x-cachewall-max-tokens"

_ESTIMATE_MARGIN = 1.2  # by which the true count of prose, code or JSON may exceed the likely one


class PromptCount(Struct, frozen=True):
    """What is known of the size of a prompt that has passed the door."""

    size: PromptSize | None = None  # None if nothing needed it
    own_tokens: int | None = None  # for the client to see, and be charged, in place of the upstream's count


class PassedCall(Struct, frozen=True):
    """A planned call as the door lets it through."""

    plan: Plan
    prompt: PromptCount
    max_tokens: int | None = None  # the limit on its output, if the door has shortened that


async def pass_door(gateway: Gateway, request: ValidatedRequest, plan: Plan) -> PassedCall:
    """Shorten the call's output to what fits, or raise `ApiError` if the upstream or the policy has no room for it."""
    models_limit = plan.call.route.max_output_tokens
    if models_limit is None or largest_limit(plan.call) <= models_limit:
        return await _fit_context(gateway, request, plan)
    call = await _cut_output(request, plan.call, max(models_limit, least_limit(plan.call)))
    passed = await _fit_context(gateway, request, replace(plan, call=call))
    return replace(passed, max_tokens=largest_limit(passed.plan.call))


async def _fit_context(gateway: Gateway, request: ValidatedRequest, plan: Plan) -> PassedCall:
    """Fit the prompt and the output into the context.

    The prompt is counted only if its bytes do not settle that, or if the hold or the reply's usage needs the count.
    """
    call = plan.call
    if not call.dialect.runs_model:
        if plan.hides_counts:  # A stored response was counted when it was made, and nothing here can count it again.
            return PassedCall(plan, PromptCount(own_tokens=0))
        return PassedCall(plan, PromptCount())

    door = plan.status.door.narrowed(request.policy.limits.max_prompt_tokens)
    if call.client_dialect is not call.dialect:  # The client's limit was chosen for another API's models, or by us.
        door = door._replace(refused_beyond=None)
    surely_fits = _surely_fits(door, call)
    if surely_fits and not plan.held and not plan.hides_counts:
        return PassedCall(plan, PromptCount())

    size = await measure_prompt(gateway, request.resources, plan, must_count=not surely_fits)
    # On a held route, show our own exact count unless a probe has seen that the upstream's is the same on a hit.
    prefers_own = plan.held and size.exact and plan.status.steady_counts is not True and not call.walls.show_cache
    count = PromptCount(size)
    if plan.hides_counts or prefers_own:
        count = PromptCount(size, own_tokens=size.best_estimate)
    if surely_fits:
        return PassedCall(plan, count)

    shortened = await _fit_output(door, request, call, _prompt_range(door, call, size))
    if shortened is call:
        return PassedCall(plan, count)
    return PassedCall(replace(plan, call=shortened), count, largest_limit(shortened))


def expected_output_tokens(plan: Plan) -> int:
    """Return the most output that a call can have, as far as that is known before its prompt is counted."""
    total_tokens = plan.status.door.total_tokens
    if total_tokens is None:
        return plan.call.output_tokens
    return min(plan.call.output_tokens, total_tokens)


def _surely_fits(door: Door, call: WalledCall) -> bool:
    """Whether the call passes the door as it is, even if each of its bytes were a token."""
    if door.total_tokens is None and door.prompt_tokens is None:
        return True
    if call.media or call.refers_to_stored:
        return False
    upper_bound = most_tokens(call.http.body or b"", has_tools=bool(call.request.get("tools")))
    return door.admits(upper_bound, largest_limit(call))


def _prompt_range(door: Door, call: WalledCall, size: PromptSize) -> PromptRange:
    """Choose the figures that the door goes by. The worse an upstream takes a long prompt, the higher they are."""
    kind = call.route.kind
    text = size.text_estimates
    if text is None or kind.self_hosted or door.is_capped:
        is_known = size.counted and size.high_estimate == size.best_estimate  # No bound for media is in it.
        return PromptRange(size.longest_prompt, size.longest_prompt, is_known)

    least = text.low
    if not kind.refuses_long_prompt:
        least = max(least, (text.low + text.likely) // 2)
    most = max(least, math.ceil(_ESTIMATE_MARGIN * text.likely))
    beside_text = size.longest_prompt - text.high
    return PromptRange(least + beside_text, most + beside_text)


async def _fit_output(door: Door, request: ValidatedRequest, call: WalledCall, prompt: PromptRange) -> WalledCall:
    """Return the call with an output that fits beside its prompt. Raises `ApiError` if there is none."""
    least_output = least_limit(call)
    overflow = door.overflow(prompt, call.output_tokens, least_output)
    if overflow:
        raise refusal(overflow, request.dialect.name, is_known=prompt.is_known)
    room = door.output_room(prompt)
    if room is None:
        return call
    room = max(room, least_output)
    if largest_limit(call) <= room:
        return call
    return await _cut_output(request, call, room)


async def _cut_output(request: ValidatedRequest, call: WalledCall, most_output_tokens: int) -> WalledCall:
    request.resources.add_memory(Use.CALL, len(call.http.body or b""))
    return await request.resources.run(partial(with_output_cut, call, most_output_tokens), is_long=is_large(call))


async def measure_prompt(gateway: Gateway, resources: Resources, plan: Plan, *, must_count: bool) -> PromptSize:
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
