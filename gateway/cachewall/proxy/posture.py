"""What holds for each tenant, model and dialect, what does not, and on whose word."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from cachewall.config.load import Config
from cachewall.config.policy import Policy
from cachewall.dialects.base import Dialect
from cachewall.dialects.table import DIALECTS
from cachewall.upstreams.routes import Route

NOT_ENFORCED = "not enforced"

Mechanism = Literal["salt", "marker", "none"]


class Wall(NamedTuple):
    state: str
    detail: str


def mechanism_of(policy: Policy, route: Route, dialect: Dialect) -> Mechanism:
    if policy.cache.partition == "none":
        return "none"
    return "salt" if route.kind.dialects.get(dialect.name) else "marker" if dialect.markable else "none"


def partitions_of(policy: Policy, route: Route) -> dict[str, Wall]:
    return {name: _partition(policy, route, DIALECTS[name]) for name in route.kind.dialects}


def walls_of(policy: Policy, route: Route) -> dict[str, Wall]:
    redacted = [*policy.redact.detect, *["patterns"][: len(policy.redact.patterns)]]
    return {
        "signals": Wall(
            "hidden", "replies are rebuilt without cache counts or timings, which isolates nothing by itself"
        ),
        "timing": Wall(NOT_ENFORCED, "replies are not held"),
        "door": Wall(NOT_ENFORCED, "only the upstream checks a prompt's length"),
        "canary": Wall(policy.canaries, ""),
        "ownership": Wall(
            "enforced", "ids are sealed to the tenant; files are " + ("allowed" if route.dedicated else "refused")
        ),
        "redaction": Wall(policy.redact.action, ", ".join(redacted)) if redacted else Wall("off", ""),
    }


def unenforced(config: Config) -> Iterator[str]:
    """The settings that are read and validated, and have no effect in this release."""
    yield "the timing and door walls are not enforced, and no partition is probed"
    if any(policy.cache.signals == "show" for policy in config.policies.values()):
        yield "`signals: show` is not enforced: it needs a proven partition, so counts stay hidden"


def _partition(policy: Policy, route: Route, dialect: Dialect) -> Wall:
    mechanism, shared = mechanism_of(policy, route, dialect), f"the cache is shared by {route.kind.shared_by}"
    if route.dedicated:
        return Wall("dedicated", "on the operator's word that the account is this tenant's alone")
    if mechanism == "salt":
        return Wall("salt", f"per {policy.cache.scope}, on the upstream's word")
    if mechanism == "marker":
        return Wall("marker", f"per {policy.cache.scope}, on the gateway's reading of the prefix order; {shared}")
    why = "the policy turns it off" if policy.cache.partition == "none" else "it has no salt and cannot be marked"
    return Wall("none", f"{why}; {shared}")
