"""A tenant's status on one model, in words, for `check`, the console and the metrics."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from cachewall.config.policy import Policy
from cachewall.dialects.forms import SHAPES, Form
from cachewall.dialects.table import PATHS
from cachewall.isolation.knowledge import Isolation
from cachewall.isolation.status import Decision, RouteStatus, decide
from cachewall.isolation.use import UsedForm
from cachewall.upstreams.routes import Route

Level = Literal["exposed", "held", "sharing", "apart"]

LEVELS: tuple[Level, ...] = ("exposed", "held", "sharing", "apart")  # worst first

_VERDICTS = ("broken", "none", "unproven", "not served", "operator's word", "proven")  # worst first
_MAX_NAMED = 20


class Wall(NamedTuple):
    state: str
    detail: str


class PartitionWall(NamedTuple):
    """Of one path, for the worst form that the tenant uses there."""

    state: str  # the mechanism, or `dedicated`
    detail: str
    verdict: str
    held: bool
    evidence: str
    checked_at: float | None
    reason: str
    in_use: bool  # It counts towards the tenant's level.


def report_of(policy: Policy, route: Route, isolation: Isolation, group: Sequence[str]) -> dict[str, Any]:
    """`group` has the members of the tenant's group, itself included."""
    partitions = partitions_of(policy, route, isolation)
    worst = _worst_in_use(partitions)
    level = _level(worst, route, isolation, group)
    others = [name for name in group[: _MAX_NAMED + 1] if name != policy.tenant][:_MAX_NAMED]
    label = _label(worst) if isolation.statuses.in_service(route) else "no replica in service"
    if others:
        unnamed = len(group) - 1 - len(others)
        label += f"; shares with {', '.join(others)}" + (f" and {unnamed} more" if unnamed else "")
    return {
        "level": level,
        "label": label,
        "reason": worst.reason,
        "shares_with": others,
        "checked_at": worst.checked_at,
        "partition": {name: wall._asdict() for name, wall in partitions.items()},
        "walls": {name: wall._asdict() for name, wall in _other_walls(policy, route, isolation).items()},
    }


def level_of(policy: Policy, route: Route, isolation: Isolation, group: Sequence[str]) -> Level:
    return _level(_worst_in_use(partitions_of(policy, route, isolation)), route, isolation, group)


def partitions_of(policy: Policy, route: Route, isolation: Isolation) -> dict[str, PartitionWall]:
    used = [one for one in isolation.use.of_tenant(policy.tenant, route.model) if one.path in PATHS]
    used = used or _likely_use(route, isolation)
    walls = {}
    for path, dialect in PATHS.items():
        forms = [one.form for one in used if one.path == path]
        if dialect.name in route.kind.dialects and (forms or path == dialect.name):
            status = isolation.statuses.of(route, dialect)
            decisions = [decide(policy, route, dialect, status, form) for form in forms or [plain_form(path)]]
            worst = min(decisions, key=lambda decision: _VERDICTS.index(decision.verdict))
            walls[path] = _partition(policy, route, status, worst, in_use=bool(forms))
    return walls


def plain_form(path: str) -> Form:
    return Form(("plain",), PATHS[path].layouts[0])


def _likely_use(route: Route, isolation: Isolation) -> list[UsedForm]:
    """For a tenant that has sent nothing lately: the dialects that others use, or else the first that is served."""
    statuses = {name: isolation.statuses.of(route, PATHS[name]) for name in route.kind.dialects}
    served = [name for name, status in statuses.items() if status.coverage["plain"].verdict != "not served"]
    served = served or list(statuses)
    names = [name for name in served if isolation.use.since(route, name, "plain")] or served[:1]
    return [UsedForm(name, plain_form(name)) for name in names]


def _worst_in_use(partitions: dict[str, PartitionWall]) -> PartitionWall:
    walls = [wall for wall in partitions.values() if wall.in_use] or list(partitions.values())
    return min(walls, key=lambda wall: _VERDICTS.index(wall.verdict))


def _level(worst: PartitionWall, route: Route, isolation: Isolation, group: Sequence[str]) -> Level:
    if not isolation.statuses.in_service(route):
        return "held"
    if worst.verdict not in ("proven", "operator's word"):
        return "held" if worst.held else "exposed"
    return "sharing" if len(group) > 1 else "apart"


def _label(wall: PartitionWall) -> str:
    if wall.verdict in ("proven", "operator's word"):
        return f"{wall.state}, {wall.verdict}" + (", held" if wall.held else "")
    what = "no partition" if wall.state == "none" else f"{wall.state} {wall.verdict}"
    return f"{what}, held" if wall.held else f"{what}, not held"


def _partition(policy: Policy, route: Route, status: RouteStatus, decision: Decision, *, in_use: bool) -> PartitionWall:
    shared = f"the cache is shared by {route.kind.shared_by}"
    state: str = status.mechanism
    if decision.verdict == "operator's word":
        state, parts = "dedicated", ["on the operator's word that the account is this tenant's alone"]
    elif decision.verdict == "none":
        state, parts = "none", [decision.reason, shared]
    else:
        shapes = [shape for shape in SHAPES if status.coverage[shape].verdict == "proven"]
        basis = f"by the gateway's probes, for {', '.join(shapes)}" if decision.proven else decision.reason
        parts = [f"per {policy.cache.scope}, {basis}"]
        if status.mechanism == "salt" and decision.marker:
            parts.append("the marker goes beside the salt")
        if status.salt_broken:
            parts.append("the salt is broken")
        if status.mechanism == "marker" and not decision.proven:
            parts.append(shared)
    evidence, checked_at = "", None
    if proof := decision.proof:
        evidence, checked_at = proof.evidence + (f". Fix: {proof.fix}" if proof.fix else ""), proof.at
    detail = "; ".join(parts)
    return PartitionWall(state, detail, decision.verdict, decision.held, evidence, checked_at, decision.reason, in_use)


def _other_walls(policy: Policy, route: Route, isolation: Isolation) -> dict[str, Wall]:
    signals = Wall("hidden", "replies have no cache counts or timings, which by itself isolates nothing")
    if policy.cache.signals == "show":
        signals = Wall("shown", "only while the partition is proven")
    canary = Wall("off", "")
    if policy.canaries != "off":
        state = "scan" if policy.cache.partition == "none" else policy.canaries
        canary = Wall(state, "another partition's canary stops a reply; a clean run is no proof")
    redacted: list[str] = [*policy.redact.detect, *(["patterns"] if policy.redact.patterns else [])]
    files = "allowed" if route.dedicated else "refused"
    return {
        "signals": signals,
        "timing": _timing(policy, route, isolation),
        "door": _door(policy, route, isolation),
        "canary": canary,
        "ownership": Wall("enforced", f"ids are sealed to the tenant; files are {files}"),
        "redaction": Wall(policy.redact.action, ", ".join(redacted)) if redacted else Wall("off", ""),
    }


def _timing(policy: Policy, route: Route, isolation: Isolation) -> Wall:
    if policy.timing == "off":
        return Wall("off", "the tenant is trusted not to time its neighbours")
    when = "held" if policy.timing == "always" else "held wherever the partition is not proven"
    curve = isolation.deadlines.curve(route, "generation", exact=True)
    basis = {
        "configuration": "the configured deadlines",
        "calibration": f"calibration up to {curve.points[-1].tokens:.0f} tokens, and by extrapolation beyond",
        "the fixed curve": "a generous fixed curve until calibrated",
    }
    return Wall(policy.timing, f"{when}, by {basis[curve.source]}")


def _door(policy: Policy, route: Route, isolation: Isolation) -> Wall:
    door = isolation.engines.door(route, isolation.statuses.in_service(route)).narrowed(policy.limits.max_prompt_tokens)
    if not any(door):
        return Wall(
            "unknown", "read from the engine at start" if route.kind.capacity else "set context_tokens to have one"
        )
    limits = zip(("tokens in all", "in the prompt"), door, strict=True)
    return Wall("enforced", ", ".join(f"{tokens} {name}" for name, tokens in limits if tokens))
