"""Reporting a tenant's isolation on one model, for `check`, the console and the metrics.

A report shows the worst of the forms of request that the tenant uses. Wherever a function takes `group`, that is the
members of the tenant's cache group, the tenant included.
"""

from collections.abc import Sequence
from typing import Any, Literal

from cachewall.config.policy import Policy
from cachewall.dialects.forms import Form
from cachewall.dialects.table import PATHS
from cachewall.isolation.descriptions import PartitionWall, describe_other_walls, describe_partition
from cachewall.isolation.forms_in_use import UsedForm
from cachewall.isolation.isolation import Isolation
from cachewall.isolation.status import PROVEN_VERDICTS, decide
from cachewall.upstreams.routes import Route

Level = Literal["exposed", "held", "sharing", "apart"]

LEVELS: tuple[Level, ...] = ("exposed", "held", "sharing", "apart")  # worst first

_VERDICTS = ("broken", "none", "unproven", "not served", "operator's word", "no cache", "proven")  # worst first
_MAX_NAMED_MEMBERS = 20


def report_of(policy: Policy, route: Route, isolation: Isolation, group: Sequence[str]) -> dict[str, Any]:
    """Return a tenant's level on a route and the state of each wall, as plain data for JSON."""
    partitions = _partitions_by_path(policy, route, isolation)
    worst = _worst_in_use(partitions)
    named_members = _named_members(policy.tenant, group)

    label = "no replica in service"
    if isolation.statuses.in_service(route):
        label = _label(worst)
    if named_members:
        label += f"; shares with {', '.join(named_members)}"
        unnamed_count = len(group) - 1 - len(named_members)
        if unnamed_count:
            label += f" and {unnamed_count} more"
    return {
        "level": _level(worst, route, isolation, group),
        "label": label,
        "reason": worst.reason,
        "shares_with": named_members,
        "checked_at": worst.checked_at,
        "partition": {path: wall._asdict() for path, wall in partitions.items()},
        "walls": {name: wall._asdict() for name, wall in describe_other_walls(policy, route, isolation).items()},
    }


def level_of(policy: Policy, route: Route, isolation: Isolation, group: Sequence[str]) -> Level:
    """Return a tenant's level on a route, without the rest of the report."""
    partitions = _partitions_by_path(policy, route, isolation)
    return _level(_worst_in_use(partitions), route, isolation, group)


def plain_form(path: str) -> Form:
    """Return the simplest form of request that a path takes."""
    return Form(("plain",), PATHS[path].layouts[0])


def _partitions_by_path(policy: Policy, route: Route, isolation: Isolation) -> dict[str, PartitionWall]:
    """Describe the partition on the main path of each dialect, and on any other path that the tenant uses."""
    used_forms = [
        used for used in isolation.forms_in_use.of_tenant(policy.status_name, route.model) if used.path in PATHS
    ]
    if not used_forms:
        used_forms = _likely_forms(route, isolation)

    partitions = {}
    for path, dialect in PATHS.items():
        if dialect.name not in route.kind.dialects:
            continue
        forms = [used.form for used in used_forms if used.path == path]
        in_use = bool(forms)
        if not in_use:
            if path != dialect.name:
                continue
            forms = [plain_form(path)]
        status = isolation.statuses.of(route, dialect)
        decisions = [decide(policy, route, dialect, status, form) for form in forms]
        worst = min(decisions, key=lambda decision: _VERDICTS.index(decision.verdict))
        partitions[path] = describe_partition(policy, route, dialect, status, worst, in_use=in_use)
    return partitions


def _likely_forms(route: Route, isolation: Isolation) -> list[UsedForm]:
    """Guess what a tenant that has sent nothing lately will send: what others use, or else the first dialect served."""
    served_paths = []
    for path in route.kind.dialects:
        status = isolation.statuses.of(route, PATHS[path])
        if status.coverage["plain"].verdict != "not served":
            served_paths.append(path)
    if not served_paths:
        served_paths = list(route.kind.dialects)
    paths = [path for path in served_paths if isolation.forms_in_use.is_used(route, path, "plain")]
    if not paths:
        paths = served_paths[:1]
    return [UsedForm(path, plain_form(path)) for path in paths]


def _worst_in_use(partitions: dict[str, PartitionWall]) -> PartitionWall:
    walls = [wall for wall in partitions.values() if wall.in_use]
    if not walls:
        walls = list(partitions.values())
    return min(walls, key=lambda wall: _VERDICTS.index(wall.verdict))


def _level(worst: PartitionWall, route: Route, isolation: Isolation, group: Sequence[str]) -> Level:
    if not isolation.statuses.in_service(route):
        return "held"
    if worst.verdict not in PROVEN_VERDICTS:
        if worst.held:
            return "held"
        return "exposed"
    if len(group) > 1:
        return "sharing"
    return "apart"


def _label(wall: PartitionWall) -> str:
    """Sum a partition up in a few words, such as "salt, proven" or "marker broken, held"."""
    if wall.verdict == "no cache":
        label = wall.verdict
    elif wall.verdict in PROVEN_VERDICTS:
        label = f"{wall.state}, {wall.verdict}"
    elif wall.state == "none":
        label = "no partition"
    else:
        label = f"{wall.state} {wall.verdict}"
    if wall.held:
        return f"{label}, held"
    if wall.verdict not in PROVEN_VERDICTS:
        return f"{label}, not held"
    return label


def _named_members(tenant: str, group: Sequence[str]) -> list[str]:
    """Return the first few other members of a tenant's group, which may have thousands."""
    first_members = group[: _MAX_NAMED_MEMBERS + 1]
    others = [member for member in first_members if member != tenant]
    return others[:_MAX_NAMED_MEMBERS]
