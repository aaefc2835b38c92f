"""Raising incidents from live traffic. None of them quarantines a replica, since a tenant can cause them all."""

import time
from collections import defaultdict, deque

from cachewall.calls.outbound import WalledCall
from cachewall.config.policy import name_in
from cachewall.state.probe_results import ProbeResults, Suspicion
from cachewall.telemetry.logs import fields, log
from cachewall.telemetry.request_log import Attempt, RequestLog
from cachewall.tenants.snapshot import ConfigSnapshot
from cachewall.upstreams.routes import Route
from cachewall.walls.canary import CanaryMatch
from cachewall.walls.curves import Curve
from cachewall.walls.door import is_far_below
from cachewall.walls.partition import Partition
from cachewall_wire.errors import ApiError

_SUSPICION_EVERY_S = 3600  # how often one tenant's replies can start a canary probe
_OVERRUN_WINDOW_REPLIES = 200
_OVERRUN_LEAST_REPLIES = 50
_MOST_OVERRUN_SHARE = 0.1
_TOO_FAST_SHARE = 0.1  # of the cold time
_TOO_FAST_LEAST_TOKENS = 4096


class ShortCountError(ApiError):
    """The upstream reported far fewer tokens than the prompt has."""


class Alarms:
    """Checks replies for signs of a faulty upstream, and records an incident for each."""

    def __init__(self, probe_results: ProbeResults) -> None:
        self._probe_results = probe_results
        self._overruns: dict[str, deque[bool]] = defaultdict(lambda: deque(maxlen=_OVERRUN_WINDOW_REPLIES))
        self._extrapolated_routes: set[str] = set()

    def report_foreign_canary(
        self, snapshot: ConfigSnapshot, request_id: str, call: WalledCall, replica: str, match: CanaryMatch
    ) -> None:
        """Record that a reply held another partition's canary, and ask the probes to look at the replica."""
        tenant = name_in(call.walls.partition.tenant)
        if match.from_probe:
            source = "a probe"
            owners = []
        else:
            source = "another partition"
            policies = snapshot.config.policies.values()
            owners = match.owners(Partition.widest(policy) for policy in policies)
        self._probe_results.incidents.record(
            "foreign_canary",
            replica,
            call.route.model,
            f"a reply held a canary of {source}, and was stopped",
            "probes follow, and quarantine the replica if they confirm it; you need not wait for them",
            request_id=request_id,
            receiver=tenant,
            owners=owners,
        )
        earlier = self._probe_results.suspicions.get(tenant)
        if earlier is None or time.time() - earlier.at > _SUSPICION_EVERY_S:
            suspicion = Suspicion(call.route.key, replica, call.dialect.name, time.time())
            self._probe_results.suspicions.put(tenant, suspicion)

    def check_count(self, request_log: RequestLog, attempt: Attempt, counted_tokens: int, *, fail: bool) -> None:
        """Record an incident if the upstream answered from much less than the prompt. With `fail`, raise too."""
        if not attempt.usage or not is_far_below(attempt.usage.prompt, counted_tokens):
            return
        detail = f"it reported {attempt.usage.prompt} tokens of a prompt that has {counted_tokens}"
        self._record_unread_prompt("short_prompt_count", request_log, attempt, detail)
        if fail:
            raise ShortCountError("upstream_error", "The upstream did not read the whole prompt, so its reply is void.")

    def check_speed(self, request_log: RequestLog, attempt: Attempt, curve: Curve, tokens: int) -> None:
        """Record an incident if a long prompt with no hit was answered too soon to have been read.

        The reply does not fail, since that would show hits.
        """
        if not attempt.first_token or not attempt.usage or attempt.usage.cache_read or tokens < _TOO_FAST_LEAST_TOKENS:
            return
        seconds = attempt.first_token - attempt.started
        cold_seconds = curve.cold_seconds(tokens)
        if seconds < _TOO_FAST_SHARE * cold_seconds:
            detail = f"{tokens} tokens began in {seconds:.3f} s with no reported hit; cold is {cold_seconds:.3f} s"
            self._record_unread_prompt("fast_first_token", request_log, attempt, detail)

    def check_overruns(self, route: Route, overran: bool) -> None:
        """Count a held reply, and record an incident if too many on its route began after their deadline."""
        recent = self._overruns[route.key]
        recent.append(overran)
        if not overran or len(recent) < _OVERRUN_LEAST_REPLIES:
            return
        share = sum(recent) / len(recent)
        if share > _MOST_OVERRUN_SHARE:
            self._probe_results.incidents.record(
                "overruns",
                route.upstream_name,
                route.model,
                f"{share:.0%} of the last {len(recent)} held replies began after their deadline, which can show a miss",
                "calibrate again, or give the model longer `deadlines`",
            )
            recent.clear()

    def warn_of_extrapolation(self, route: Route, curve: Curve, tokens: int) -> None:
        """Tell the operator, once for each route, that a deadline rests on a guess."""
        if route.key in self._extrapolated_routes:
            return
        self._extrapolated_routes.add(route.key)
        log.warning(
            "a held prompt is far longer than any that was probed, so its deadline is a generous guess; "
            "if this lasts, raise probe_tokens_per_day or give the model `deadlines`",
            extra=fields(model=route.model, tokens=tokens, probed_tokens=round(curve.points[-1].tokens)),
        )

    def _record_unread_prompt(self, kind: str, request_log: RequestLog, attempt: Attempt, detail: str) -> None:
        fix = "check the engine's context length and pool"
        self._probe_results.incidents.record(
            kind, attempt.replica, attempt.model, detail, fix, request_id=request_log.id, receiver=request_log.tenant
        )
