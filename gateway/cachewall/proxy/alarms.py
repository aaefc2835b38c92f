"""What live traffic can show to be wrong with an upstream. None of it quarantines: a tenant can cause all of it."""

import time
from collections import defaultdict, deque

from cachewall.proxy.exchange import Exchange
from cachewall.state.facts import Facts, Suspicion
from cachewall.telemetry.logs import fields, log
from cachewall.telemetry.report import Attempt
from cachewall.upstreams.routes import Route
from cachewall.walls.canary import Found
from cachewall.walls.curves import Curve
from cachewall.walls.door import is_far_below
from cachewall.walls.partition import Partition
from cachewall_wire.errors import ApiError

_PROBE_EVERY_S = 3600  # for one tenant
_HOLD_WINDOW, _HOLD_LEAST, _OVERRUN_SHARE = 200, 50, 0.1
_TOO_FAST_SHARE, _TOO_FAST_TOKENS = 0.1, 4096


class Alarms:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._overruns: dict[str, deque[bool]] = defaultdict(lambda: deque(maxlen=_HOLD_WINDOW))
        self._extrapolated: set[str] = set()

    def foreign_canary(self, exchange: Exchange, route: Route, replica: str, found: Found) -> None:
        tenant = exchange.caller.policy.tenant
        owners = (
            [] if found.from_probe else found.owners(map(Partition.widest, exchange.rules.config.policies.values()))
        )
        detail = f"a reply held a canary of {'a probe' if found.from_probe else 'another partition'}, and was stopped"
        fix = "probes follow, and quarantine the replica if they confirm it; you need not wait for them"
        self._facts.incidents.record(
            "foreign_canary", replica, route.model, detail, fix, request_id=exchange.id, receiver=tenant, owners=owners
        )
        earlier = self._facts.suspicions.get(tenant)
        if earlier is None or time.time() - earlier.at > _PROBE_EVERY_S:
            self._facts.suspicions.put(tenant, Suspicion(route.key, replica, exchange.dialect.name, time.time()))

    def check_count(self, exchange: Exchange, attempt: Attempt, counted_tokens: int, *, fail: bool) -> None:
        """Record an incident if the upstream answered from much less than the prompt. With `fail`, raise too."""
        if attempt.usage and is_far_below(attempt.usage.prompt, counted_tokens):
            detail = f"it reported {attempt.usage.prompt} tokens of a prompt that has {counted_tokens}"
            self._record("short_prompt_count", exchange, attempt, detail, "check the engine's context length and pool")
            if fail:
                message = "The upstream did not read the whole prompt, so its reply is void."
                raise ShortCountError("upstream_error", message)

    def check_speed(self, exchange: Exchange, attempt: Attempt, curve: Curve, tokens: int) -> None:
        """Only the operator is told, since failing the reply would show hits."""
        if attempt.first_token and attempt.usage and not attempt.usage.cache_read and tokens >= _TOO_FAST_TOKENS:
            seconds, cold = attempt.first_token - attempt.started, curve.cold_seconds(tokens)
            if seconds < _TOO_FAST_SHARE * cold:
                detail = f"{tokens} tokens began in {seconds:.3f} s with no reported hit; cold is {cold:.3f} s"
                self._record(
                    "fast_first_token", exchange, attempt, detail, "check the engine's context length and pool"
                )

    def far_beyond_calibration(self, route: Route, curve: Curve, tokens: int) -> None:
        """Tell the operator, once for each route, that a deadline rests on a guess."""
        if route.key not in self._extrapolated:
            self._extrapolated.add(route.key)
            log.warning(
                "a held prompt is far longer than any that was probed, so its deadline is a generous guess; "
                "if this lasts, raise probe_tokens_per_day or give the model `deadlines`",
                extra=fields(model=route.model, tokens=tokens, probed_tokens=round(curve.points[-1].tokens)),
            )

    def held(self, route: Route, overran: bool) -> None:
        recent = self._overruns[route.key]
        recent.append(overran)
        if overran and len(recent) >= _HOLD_LEAST and (share := sum(recent) / len(recent)) > _OVERRUN_SHARE:
            detail = (
                f"{share:.0%} of the last {len(recent)} held replies began after their deadline, which can show a miss"
            )
            fix = "calibrate again, or give the model longer `deadlines`"
            self._facts.incidents.record("overruns", route.upstream_name, route.model, detail, fix)
            recent.clear()

    def _record(self, kind: str, exchange: Exchange, attempt: Attempt, detail: str, fix: str) -> None:
        self._facts.incidents.record(
            kind, attempt.replica, attempt.model, detail, fix, request_id=exchange.id, receiver=exchange.tenant
        )


class ShortCountError(ApiError):
    pass
