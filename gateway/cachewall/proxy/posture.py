"""What holds for each tenant and model, what does not, and why."""

from collections.abc import Iterator
from typing import NamedTuple

from cachewall.config.load import Config
from cachewall.config.policy import Policy
from cachewall.upstreams.routes import Route

NOT_ENFORCED = "not enforced"


class Wall(NamedTuple):
    state: str
    detail: str


def walls_of(policy: Policy, route: Route) -> dict[str, Wall]:
    return {
        "partition": _partition(policy, route),
        "signals": Wall("hidden", "replies are rebuilt without cache counts or timings"),
        "timing": Wall(NOT_ENFORCED, "replies are not held"),
        "door": Wall(NOT_ENFORCED, "only the upstream checks a prompt's length"),
        "canary": Wall(NOT_ENFORCED, "no canary is planted or scanned for"),
        "ownership": Wall("enforced", "references to stored objects are refused"),
        "redaction": Wall(NOT_ENFORCED, "prompts go upstream as they are"),
    }


def unenforced(config: Config) -> Iterator[str]:
    """The settings that are read and validated, and have no effect in this release."""
    yield "the timing, door, canary and redaction walls are not enforced, and no partition is probed"
    yield "`limits.max_prompt_tokens` and `previous_secrets` are not enforced"
    if config.settings.issuers:
        yield "`issuers` is not enforced: JWTs are refused"
    if any(policy.cache.signals == "show" for policy in config.policies.values()):
        yield "`signals: show` is not enforced: it needs a proven partition, so counts stay hidden"


def _partition(policy: Policy, route: Route) -> Wall:
    if not route.kind.salt_fields:
        return Wall("not served", f"this release sends nothing to the kind {route.upstream.kind}")
    if policy.cache.partition == "none":
        return Wall("none", "the policy turns it off")
    return Wall("salt", f"per {policy.cache.scope}; on the upstream's word")
