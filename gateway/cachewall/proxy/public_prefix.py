"""Choosing the public prefix that a request shares, and logging why one that it comes close to is not shared."""

from functools import partial

from cachewall.calls.outbound import RebuiltRequest
from cachewall.calls.public_part import PublicPart, match_prefix, needs_only_turns_marked
from cachewall.dialects.public.matching import NearMiss
from cachewall.isolation.status import Decision, RouteStatus, may_mark_only_turns, why_not_public
from cachewall.proxy.gateway import Gateway
from cachewall.proxy.request import ValidatedRequest
from cachewall.upstreams.routes import Route


async def choose_public_part(
    gateway: Gateway,
    request: ValidatedRequest,
    route: Route,
    rebuilt: RebuiltRequest,
    status: RouteStatus,
    decision: Decision,
) -> PublicPart | None:
    """Return the public part of a request on a route that has public prefixes, if it has one and may share it."""
    dialect = rebuilt.dialect
    fields = rebuilt.request
    form = rebuilt.form
    matching = partial(match_prefix, dialect, fields, form, route, route.public_prefixes)
    found = await request.resources.run(matching, is_long=request.is_large)
    if found is None:
        return None

    policy = request.policy
    if isinstance(found, NearMiss):
        reason = found.reason
    else:
        reason = why_not_public(policy, status, decision, form)
        if not reason and decision.held and dialect.logprobs_field(fields):
            reason = "a held request with log probabilities must not hit"
        if dialect.runs_model and decision.salt and policy.cache.public == "share":
            gateway.isolation.forms_in_use.note_public(route, dialect.proof_path, form)
    if reason or isinstance(found, NearMiss):
        request.log.public_prefix_miss = f"{found.prefix.name}: {reason}"
        return None

    request.log.public_prefix = found.prefix.name
    marks_only_turns = may_mark_only_turns(status, form) and needs_only_turns_marked(dialect, fields, found)
    return PublicPart(found.prefix, marks_only_turns)
