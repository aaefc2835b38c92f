"""The one judgement of whether a request's partition is proven, and of which walls the request gets.

The request path, the probes, `check`, the console and the metrics all ask `decide`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from msgspec import Struct

from cachewall.config.policy import Policy
from cachewall.dialects.base import Dialect
from cachewall.dialects.forms import DECLARED_SYSTEM, SYSTEM_FIRST, Form
from cachewall.state.probe_results import Proof
from cachewall.upstreams.replicas import Replica
from cachewall.upstreams.routes import Route
from cachewall.walls.door import Door

Mechanism = Literal["salt", "marker", "none"]
Verdict = Literal["proven", "no cache", "operator's word", "unproven", "not served", "broken", "none"]
Protection = Literal["exposed", "held", "dedicated", "uncached", "proven"]

PROTECTIONS: tuple[Protection, ...] = ("exposed", "held", "dedicated", "uncached", "proven")  # worst first
PROVEN_VERDICTS: tuple[Verdict, ...] = ("proven", "no cache", "operator's word")


class Coverage(NamedTuple):
    """What the proofs of one shape say, over all the replicas that a request could go to."""

    layouts: frozenset[str]  # that are proven on every replica
    verdict: Verdict
    reason: str  # why it is not proven, if it is not
    proof: Proof | None  # the one with the worst verdict, and of those the oldest


@dataclass(frozen=True, slots=True)
class RouteStatus:
    """What is known just now of one path of a route."""

    replicas: list[Replica]  # that this status holds for
    mechanism: Mechanism  # that must be proven for a request to count as proven
    salt_broken: bool
    coverage: Mapping[str, Coverage]  # by shape
    public_coverage: Mapping[str, Coverage]  # the same for public prefixes; empty if the route has none
    steady_counts: bool | None  # whether a hit leaves the reported count as it is; None if no probe has shown it
    door: Door
    router: bool  # Some replica is a router in front of workers.
    disaggregated: bool  # It is SGLang, and prefill and decode may run on different workers.
    capacity_unknown: bool  # Some healthy replica has not yet been asked for its limits.
    uncached: bool  # Every replica is the bundled backend, and says that it caches nothing on this path.


class Decision(Struct, frozen=True):
    """The walls that one request gets, and why."""

    verdict: Verdict
    reason: str  # in words for the operator; it holds nothing that a tenant chose
    salt: bool
    marker: bool
    held: bool
    proof: Proof | None = None

    @property
    def proven(self) -> bool:
        """Whether the partition is known to hold, by a proof, for want of a cache, or on the operator's word."""
        return self.verdict in PROVEN_VERDICTS

    @property
    def protection(self) -> Protection:
        """What the request's isolation rests on, as a tenant's evidence counts it."""
        if self.verdict == "proven":
            return "proven"
        if self.verdict == "operator's word":
            return "dedicated"
        if self.verdict == "no cache":
            return "uncached"
        return "held" if self.held else "exposed"


class _Judgement(Struct, frozen=True):
    """A verdict on a request's partition, with the proof that it rests on."""

    verdict: Verdict
    reason: str
    proof: Proof | None = None


def decide(policy: Policy, route: Route, dialect: Dialect, status: RouteStatus, form: Form) -> Decision:
    """Choose the walls for a tenant's request of this form. Whatever is not known to be proven is unproven."""
    is_partitioned = policy.cache.partition != "none"
    if route.dedicated and policy.cache.scope == "tenant":
        judgement = _Judgement("operator's word", "the account is dedicated")
    elif policy.is_observed:
        judgement = _Judgement("none", "the tenant is only observed")
    elif not is_partitioned:
        judgement = _Judgement("none", "the policy turns the partition off")
    elif status.uncached:
        judgement = _Judgement("no cache", "the bundled backend caches nothing of these requests")
    else:
        judgement = _judge_by_proofs(dialect, status, form)
    is_proven = judgement.verdict in PROVEN_VERDICTS

    reason = judgement.reason
    if is_proven and policy.timing == "always":
        reason = "the policy has `timing: always`"
    elif not is_proven and policy.timing == "off":
        reason += ", and the policy has `timing: off`"

    # A router decodes a request and encodes it again, and can lose the salt in ways that no probe has met.
    salt_suffices = status.mechanism == "salt" and is_proven and not status.router
    return Decision(
        judgement.verdict,
        reason,
        salt=is_partitioned,
        marker=is_partitioned and dialect.markable and not salt_suffices,
        held=policy.timing == "always" or (policy.timing == "auto" and not is_proven),
        proof=judgement.proof,
    )


def why_not_public(policy: Policy, status: RouteStatus, decision: Decision, form: Form) -> str:
    """Return why a request that starts with a public prefix may not share it, or an empty string if it may.

    Both its partition and the mechanism `public` must be proven for its form.
    """
    if policy.cache.public == "private":
        return "the policy has `public: private`"
    if decision.verdict != "proven":
        return decision.reason
    judgement = _judge_form(status.public_coverage, form, "")
    return judgement.reason


def may_mark_only_turns(status: RouteStatus, form: Form) -> bool:
    """Return whether a system text that is all declared is proven safe to leave unmarked, in a request of this form."""
    if form.shapes != ("plain", "tools") or form.layout != SYSTEM_FIRST:
        return False
    return DECLARED_SYSTEM in status.public_coverage["tools"].layouts


def shows_cache(policy: Policy, decision: Decision) -> bool:
    """Return whether a reply has its true cache counts."""
    return policy.is_observed or (decision.proven and policy.cache.signals != "hide")


def _judge_by_proofs(dialect: Dialect, status: RouteStatus, form: Form) -> _Judgement:
    """Call a request proven only if each of its shapes is proven in its layout, on every replica."""
    if status.mechanism == "none":
        return _Judgement("none", "this path has no working salt, and cannot be marked")
    if dialect.is_single_purpose:
        return _Judgement("unproven", "its replies report no cache counts, so no probe can prove the salt")
    if dialect.work != "generation":
        return _Judgement("unproven", "embeddings report no cache counts, so no probe can prove the salt")
    if form.uncovered and status.mechanism == "marker" and not _first_unproven(status.coverage, form):
        return _Judgement("unproven", f"{form.uncovered} may come ahead of the marker")
    return _judge_form(status.coverage, form, f"the {status.mechanism} is proven")


def _judge_form(coverages: Mapping[str, Coverage], form: Form, reason_if_proven: str) -> _Judgement:
    unproven = _first_unproven(coverages, form)
    if unproven:
        return _Judgement(unproven.verdict, unproven.reason, unproven.proof)
    for shape in form.shapes:
        coverage = coverages[shape]
        if form.layout not in coverage.layouts:
            reason = f"the proof for {shape} does not cover the layout `{form.layout}`"
            return _Judgement("unproven", reason, coverage.proof)
    return _Judgement("proven", reason_if_proven, coverages["plain"].proof)


def _first_unproven(coverages: Mapping[str, Coverage], form: Form) -> Coverage | None:
    for shape in form.shapes:
        if coverages[shape].verdict != "proven":
            return coverages[shape]
    return None
