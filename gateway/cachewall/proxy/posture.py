"""What holds for each tenant, model and dialect, what does not, and on whose word."""

from typing import NamedTuple

from cachewall.config.policy import Policy
from cachewall.dialects.base import Dialect
from cachewall.dialects.table import DIALECTS
from cachewall.proxy.assessor import SHAPES, Assessor, is_held
from cachewall.upstreams.routes import Route

_PLAIN = frozenset(["plain"])


class Wall(NamedTuple):
    state: str
    detail: str


class PartitionWall(NamedTuple):
    state: str  # the mechanism, or `dedicated`
    detail: str
    verdict: str  # `proven`, `broken`, `unproven`, `not served`, `none` or `operator's word`
    held: bool
    evidence: str = ""
    checked_at: float | None = None


def partitions_of(policy: Policy, route: Route, assessor: Assessor) -> dict[str, PartitionWall]:
    return {name: _partition(policy, route, DIALECTS[name], assessor) for name in route.kind.dialects}


def walls_of(policy: Policy, route: Route, assessor: Assessor) -> dict[str, Wall]:
    redacted = [*policy.redact.detect, *["patterns"][: len(policy.redact.patterns)]]
    signals = Wall("hidden", "replies have no cache counts or timings, which by itself isolates nothing")
    canary = "off" if policy.canaries == "off" else "scan" if policy.cache.partition == "none" else policy.canaries
    return {
        "signals": Wall("shown", "only while the partition is proven") if policy.cache.signals == "show" else signals,
        "timing": _timing(policy, route, assessor),
        "door": _door(policy, route, assessor),
        "canary": Wall(
            canary, "" if canary == "off" else "another partition's canary stops a reply; a clean run is no proof"
        ),
        "ownership": Wall(
            "enforced", f"ids are sealed to the tenant; files are {'allowed' if route.dedicated else 'refused'}"
        ),
        "redaction": Wall(policy.redact.action, ", ".join(redacted)) if redacted else Wall("off", ""),
    }


def _partition(policy: Policy, route: Route, dialect: Dialect, assessor: Assessor) -> PartitionWall:
    assessment = assessor.assess(route, dialect)
    mechanism, proven = assessment.mechanism_for(policy), assessment.is_proven(policy, route, _PLAIN)
    held, shared = is_held(policy, proven=proven), f"the cache is shared by {route.kind.shared_by}"
    if route.dedicated and policy.cache.scope == "tenant":
        return PartitionWall(
            "dedicated", "on the operator's word that the account is this tenant's alone", "operator's word", held
        )
    if mechanism == "none":
        why = (
            "the policy turns it off"
            if policy.cache.partition == "none"
            else "no working salt, and it cannot be marked"
        )
        return PartitionWall("none", f"{why}; {shared}", "none", held)
    found = [
        (shape, proof)
        for replica in assessment.replicas
        for shape in SHAPES
        if (proof := assessor.proof(route, replica, dialect.name, mechanism, shape))
    ]
    broken = [proof for _, proof in found if proof.verdict == "broken"]
    plain = sorted(
        (proof for shape, proof in found if shape == "plain"), key=lambda proof: (proof.verdict == "proven", proof.at)
    )
    telling = next(iter(broken + plain), None)
    verdict = (
        "broken"
        if broken
        else "proven"
        if proven
        else "not served"
        if telling and telling.verdict == "not served"
        else "unproven"
    )
    word = {"salt": "on the upstream's word", "marker": f"on the documented order of its prompt; {shared}"}[mechanism]
    basis = (
        f"by the gateway's probes, for {', '.join(shape for shape in SHAPES if shape in assessment.proven)}"
        if proven
        else word
    )
    detail = f"per {policy.cache.scope}, {basis}" + "; the salt is broken" * assessment.salt_broken
    evidence = telling.evidence + (f". Fix: {telling.fix}" if telling.fix else "") if telling else ""
    return PartitionWall(mechanism, detail, verdict, held, evidence, telling.at if telling else None)


def _timing(policy: Policy, route: Route, assessor: Assessor) -> Wall:
    if policy.timing == "off":
        return Wall("off", "the tenant is trusted not to time its neighbours")
    curve = "by calibration" if assessor.calibrated(route, exact=True) else "by a generous fixed curve until calibrated"
    when = "held" if policy.timing == "always" else "held wherever the partition is not proven"
    return Wall(policy.timing, f"{when}, {'by the configured deadlines' if route.deadlines else curve}")


def _door(policy: Policy, route: Route, assessor: Assessor) -> Wall:
    door = assessor.door(route, assessor.in_service(route)).narrowed(policy.limits.max_prompt_tokens)
    if not any(door):
        return Wall(
            "unknown", "read from the engine at start" if route.kind.capacity else "set context_tokens to have one"
        )
    parts = [
        f"{tokens} {name}" for name, tokens in zip(("tokens in all", "in the prompt"), door, strict=True) if tokens
    ]
    return Wall("enforced", ", ".join(parts))
