"""Keeping a route's curves calibrated: whether one is needed, and taking its next cold probe."""

import itertools
import time

from cachewall.dialects.forms import Form
from cachewall.dialects.table import DIALECTS, PATHS
from cachewall.isolation.report import plain_form
from cachewall.isolation.status import decide
from cachewall.probes import calibration
from cachewall.probes.budget import Purpose, models_on, share_of
from cachewall.probes.prober import Prober
from cachewall.probes.sender import why_not
from cachewall.state.facts import Sample
from cachewall.telemetry.logs import fields, log
from cachewall.upstreams.fleet import Replica
from cachewall.upstreams.routes import Route
from cachewall_wire.errors import ApiError

WORKS = ("generation", "embeddings")

_AFTER_FAILURE_S, _AFTER_REFUSAL_S = 15, 3600


class Calibrator:
    """Nothing here depends on what a tenant has sent, but for whether to calibrate at all."""

    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._isolation = prober.gateway.isolation
        self._turn = itertools.count()
        self._not_before: dict[tuple[str, str, int], float] = {}  # by route, work and the least size that failed

    def is_needed(self, route: Route, work: str, *, asked: bool = False) -> bool:
        """Whether some tenant's replies for this work are held by a curve that probes decide."""
        if route.deadlines:
            return False
        forms = self._forms_in_use(route, work)
        if work == "generation" and (asked or route.kind.self_hosted):  # so that it is ready for the first request
            replicas = self._isolation.statuses.in_service(route)
            forms += [(name, plain_form(name)) for one in replicas[:1] for name in self._dialects(route, one, work)[:1]]
        policies = {(policy.timing, policy.cache): policy for policy in self._prober.gateway.rules.users(route)}
        for path, form in forms:
            status = self._isolation.statuses.of(route, PATHS[path])
            is_tried = self._isolation.use.since(route, path, "plain") or status.coverage["plain"].proof
            for policy in policies.values():
                if decide(policy, route, PATHS[path], status, form).held and (is_tried or policy.timing == "always"):
                    return True
        return False

    def means(self, route: Route, work: str, purpose: Purpose) -> calibration.Means:
        door = self._isolation.engines.door(route, self._isolation.statuses.in_service(route))
        now = time.time()
        failed = [size for (*own, size), at in self._not_before.items() if own == [route.key, work] and now < at]
        sizes = [size for size in calibration.sizes_for(route.kind, door, work) if all(size < one for one in failed)]
        budget = self._prober.budget(route, purpose)
        models = len(models_on(self._prober.gateway.rules.settings, route.upstream_name))
        daily_tokens = budget.daily_tokens * share_of(route, "calibration") / models
        return calibration.Means(sizes, daily_tokens, budget.left, route.kind.self_hosted)

    async def probe(self, route: Route, work: str, size: int, purpose: Purpose) -> Sample | None:
        """One cold probe, on each replica in turn. Raises `OutOfBudgetError`."""
        replicas = [replica for replica in self._isolation.statuses.in_service(route) if replica.healthy]
        if not replicas:
            return None
        replica = replicas[next(self._turn) % len(replicas)]
        failure: ApiError | None = None
        for dialect in self._dialects(route, replica, work):
            sender = self._prober.sender(route, replica, dialect, purpose, watchful=True)
            async with self._prober.turn(route, replica):
                result = await calibration.sample(sender, size)
            if isinstance(result, Sample):
                return result
            failure = result
            if failure.code not in ("invalid_request", "not_found"):  # Another dialect would fare no better.
                break
        is_refusal = failure is None or (400 <= failure.status < 500 and failure.status != 429)
        self._not_before[route.key, work, size] = time.time() + (_AFTER_REFUSAL_S if is_refusal else _AFTER_FAILURE_S)
        if failure:
            reason = why_not(failure)
            log.warning("a calibration probe failed", extra=fields(replica=replica.name, tokens=size, reason=reason))
        return None

    async def step(self, route: Route, work: str) -> bool:
        """Take and store the next probe. Returns whether one was due and answered. Raises `OutOfBudgetError`."""
        deadlines = self._isolation.deadlines
        size = calibration.next_size(deadlines.samples(route, work), self.means(route, work, "calibration"))
        if size is None or (sample := await self.probe(route, work, size, "calibration")) is None:
            return False
        deadlines.store(route, work, calibration.kept([*deadlines.samples(route, work), sample]))
        return True

    def _dialects(self, route: Route, replica: Replica, work: str) -> list[str]:
        return [name for name in self._prober.dialects(route, replica) if DIALECTS[name].work == work]

    def _forms_in_use(self, route: Route, work: str) -> list[tuple[str, Form]]:
        use = self._isolation.use
        paths = [path for path, dialect in PATHS.items() if dialect.work == work and use.since(route, path, "plain")]
        if not paths:
            return []
        names = self._prober.gateway.rules.names_of(route)
        return [used for name in names for used in use.of_model(name) if used.path in paths]
