"""Describing each of a tenant's walls in words for the operator.

The field names of these records appear in the JSON of `cachewall check` and of the admin API.
"""

from typing import NamedTuple

from cachewall.config.policy import Policy
from cachewall.dialects.base import Dialect
from cachewall.dialects.forms import SHAPES, SYSTEM_FIRST, Form, shapes_of
from cachewall.dialects.table import PATHS
from cachewall.isolation.isolation import Isolation
from cachewall.isolation.status import Decision, RouteStatus, decide, why_not_public
from cachewall.upstreams.routes import Route


class Wall(NamedTuple):
    """The state of one wall in a word, and what that means."""

    state: str
    detail: str


class PartitionWall(NamedTuple):
    """The partition on one path, for the worst form of request that the tenant sends there."""

    state: str  # the mechanism, or `dedicated`
    detail: str
    verdict: str
    held: bool
    evidence: str
    checked_at: float | None
    reason: str
    in_use: bool  # It counts towards the tenant's level.


def describe_partition(
    policy: Policy, route: Route, dialect: Dialect, status: RouteStatus, decision: Decision, *, in_use: bool
) -> PartitionWall:
    """Describe the partition that a decision gives a tenant on one path."""
    wall = _partition_wall(policy, route, status, decision)
    evidence = ""
    checked_at = None
    if decision.proof is not None:
        evidence = decision.proof.evidence
        if decision.proof.fix:
            evidence += f". Fix: {decision.proof.fix}"
        checked_at = decision.proof.at
    return PartitionWall(
        state=wall.state,
        detail="; ".join(filter(None, [wall.detail, _gaps_of(dialect)])),
        verdict=decision.verdict,
        held=decision.held,
        evidence=evidence,
        checked_at=checked_at,
        reason=decision.reason,
        in_use=in_use,
    )


def describe_other_walls(policy: Policy, route: Route, isolation: Isolation) -> dict[str, Wall]:
    """Describe every wall but the partition, by name."""
    walls = {
        "signals": _signals_wall(policy),
        "timing": _timing_wall(policy, route, isolation),
        "door": _door_wall(policy, route, isolation),
        "canary": _canary_wall(policy),
        "ownership": _ownership_wall(route),
        "redaction": _redaction_wall(policy),
    }
    if route.kind.stores:
        walls["batches"] = _batches_wall(policy, route)
    if route.public_prefixes:
        walls["public"] = _public_wall(policy, route, isolation)
    return walls


def _gaps_of(dialect: Dialect) -> str:
    """Say which of the other walls do not reach a route."""
    if not dialect.is_single_purpose:
        return ""
    return "; ".join(filter(None, ["no marker or canary goes into the request", dialect.gaps]))


def _partition_wall(policy: Policy, route: Route, status: RouteStatus, decision: Decision) -> Wall:
    cache_is_shared = f"the cache is shared by {route.kind.shared_by}"
    if decision.verdict == "operator's word":
        return Wall("dedicated", "on the operator's word that the account is this tenant's alone")
    if decision.verdict == "no cache":
        return Wall("not needed", "the bundled backend caches nothing of these requests; no probe tests that")
    if decision.verdict == "none":
        return Wall("none", f"{decision.reason}; {cache_is_shared}")

    basis = decision.reason
    if decision.proven:
        proven_shapes = [shape for shape in SHAPES if status.coverage[shape].verdict == "proven"]
        basis = f"by the gateway's probes, for {', '.join(proven_shapes)}"
    parts = [f"per {policy.cache.scope}, {basis}"]
    if status.mechanism == "salt" and decision.marker:
        parts.append("the marker goes beside the salt")
    if status.salt_broken:
        parts.append("the salt is broken")
    if status.mechanism == "marker" and not decision.proven:
        parts.append(cache_is_shared)
    return Wall(status.mechanism, "; ".join(parts))


def _public_wall(policy: Policy, route: Route, isolation: Isolation) -> Wall:
    """Say on which paths a tenant's plainest request with a public prefix would share it."""
    names = ", ".join(sorted({prefix.name for prefix in route.public_prefixes}))
    has_tools = all(prefix.tools for prefix in route.public_prefixes)
    form = Form(shapes_of(has_tools=has_tools, has_schema=False, has_media=False), SYSTEM_FIRST)
    reasons_by_path = {}
    for path in route.kind.dialects:
        dialect = PATHS[path]
        if dialect.markable:
            status = isolation.statuses.of(route, dialect)
            reasons_by_path[path] = why_not_public(policy, status, decide(policy, route, dialect, status, form), form)
    paths = [path for path, reason in reasons_by_path.items() if not reason]
    if paths:
        return Wall("shared", f"{names}, on {', '.join(paths)}; other tenants can tell whether one was used lately")
    reason = next(iter(reasons_by_path.values()), "no dialect of this model has a system text")
    return Wall("private", f"{names}: {reason}")


def _signals_wall(policy: Policy) -> Wall:
    if policy.is_observed:
        return Wall("shown", "always, since the tenant is only observed")
    if policy.cache.signals != "hide":
        return Wall("shown", "only while the partition is proven")
    return Wall("hidden", "replies have no cache counts or timings, which by itself isolates nothing")


def _timing_wall(policy: Policy, route: Route, isolation: Isolation) -> Wall:
    if policy.timing == "off":
        return Wall("off", "the tenant is trusted not to time its neighbours")
    work = "embeddings" if route.kind.dialects.keys() == {"embeddings"} else "generation"
    curve = isolation.deadlines.curve(route, work, counted=True)
    basis_by_source = {
        "configuration": "the configured deadlines",
        "calibration": f"calibration up to {curve.points[-1].tokens:.0f} tokens, and by extrapolation beyond",
        "the fixed curve": "a generous fixed curve until calibrated",
    }
    basis = basis_by_source[curve.source]
    if policy.timing == "always":
        return Wall(policy.timing, f"held, by {basis}")
    return Wall(policy.timing, f"held wherever the partition is not proven, by {basis}")


def _door_wall(policy: Policy, route: Route, isolation: Isolation) -> Wall:
    route_door = isolation.engines.door(route, isolation.statuses.in_service(route))
    door = route_door.narrowed(policy.limits.max_prompt_tokens)
    limits = []
    if door.total_tokens:
        limits.append(f"{door.total_tokens} tokens in all")
    if door.prompt_tokens:
        limits.append(f"{door.prompt_tokens} in the prompt")
    if limits:
        return Wall("enforced", ", ".join(limits))
    if route.kind.capacity:
        return Wall("unknown", "read from the engine at start")
    return Wall("unknown", "set context_tokens to have one")


def _canary_wall(policy: Policy) -> Wall:
    if policy.canaries == "off":
        return Wall("off", "")
    detail = "another partition's canary stops a reply; a clean run is no proof"
    if policy.cache.partition == "none":  # Nothing is planted without a partition.
        return Wall("scan", detail)
    return Wall(policy.canaries, detail)


def _ownership_wall(route: Route) -> Wall:
    if route.dedicated:
        files = "files are allowed"
    elif route.kind.stores:
        files = "it may use only the files that it uploaded, whose content is neither redacted nor counted at the door"
    else:
        files = "files are refused"
    return Wall("enforced", f"ids are sealed to the tenant; {files}")


def _batches_wall(policy: Policy, route: Route) -> Wall:
    if not policy.storage.open_batches:
        return Wall("off", "the policy allows none")
    walls = "each line passes the walls of a live request, and each result is scrubbed"
    if route.dedicated and policy.cache.scope == "tenant":
        return Wall("dedicated", walls)
    gaps = "no probe tries a batch and no hold applies, so its times are only rounded"
    if route.kind.stores == "openai":
        gaps += "; only chat and Responses are partitioned in one"
    return Wall("unproven", f"{walls}; {gaps}")


def _redaction_wall(policy: Policy) -> Wall:
    detectors: list[str] = list(policy.redact.detect)
    if policy.redact.patterns:
        detectors.append("patterns")
    if not detectors:
        return Wall("off", "")
    return Wall(policy.redact.action, ", ".join(detectors))
