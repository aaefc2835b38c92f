"""Keeping the hold's curves calibrated: deciding whether a route needs one, and taking its next sample."""

import itertools
import time
from collections.abc import Iterable
from typing import NamedTuple

from cachewall.config.policy import Policy
from cachewall.dialects.table import DIALECTS, PATHS
from cachewall.isolation.forms_in_use import UsedForm
from cachewall.isolation.report import plain_form
from cachewall.isolation.status import decide
from cachewall.probes import calibration
from cachewall.probes.budget import Purpose, models_on, share_of
from cachewall.probes.calibration import CalibrationLimits
from cachewall.probes.client import why_not
from cachewall.probes.client_factory import ProbeClientFactory
from cachewall.proxy.gateway import Gateway
from cachewall.state.probe_results import Sample
from cachewall.telemetry.logs import fields, log
from cachewall.upstreams.replicas import Replica
from cachewall.upstreams.routes import Route
from cachewall_wire.errors import ApiError

WORKS = ("generation", "embeddings", "moderations", "rerank")  # Each has a curve. Sound and pictures cost too much.

_PAUSE_AFTER_FAILURE_S = 15
_PAUSE_AFTER_REFUSAL_S = 3600


class _FailedSize(NamedTuple):
    route_key: str
    work: str
    tokens: int


class Calibrator:
    """Takes and stores the cold samples from which the hold's deadlines follow.

    Nothing here depends on what a tenant has sent, but for whether to calibrate at all.
    """

    def __init__(self, gateway: Gateway, clients: ProbeClientFactory) -> None:
        self._gateway = gateway
        self._isolation = gateway.isolation
        self._clients = clients
        self._probe_numbers = itertools.count()
        self._paused_until: dict[_FailedSize, float] = {}  # Every larger size is paused with it.

    def is_needed(self, route: Route, work: str, *, asked: bool = False) -> bool:
        """Return whether some tenant's replies for this work are held by a curve that probes decide.

        On an engine, or with `asked`, a plain request counts before anyone has sent one, so that the curve is ready.
        """
        if route.deadlines:
            return False
        used_forms = self._forms_in_use(route, work)
        if work == "generation" and (asked or route.kind.self_hosted):
            used_forms += self._likely_first_forms(route)
        # One policy stands for all that have the same walls, since there may be thousands of tenants.
        policies = {(policy.timing, policy.cache): policy for policy in self._gateway.snapshot.users(route)}
        return any(self._is_held_for_any(policies.values(), route, used) for used in used_forms)

    def limits(self, route: Route, work: str, purpose: Purpose) -> CalibrationLimits:
        """Return the sizes that may be probed on a route now, and the tokens that there are for it."""
        door = self._isolation.engines.door(route, self._isolation.statuses.in_service(route))
        sizes = [size for size in calibration.sizes_for(route.kind, door, work) if self._may_try(route, work, size)]
        budget = self._clients.budget(route, purpose)
        model_count = len(models_on(self._gateway.snapshot.settings, route.upstream_name))
        return CalibrationLimits(
            sizes=sizes,
            daily_tokens=budget.daily_tokens * share_of(route, "calibration") / model_count,
            left_tokens=budget.left,
            self_hosted=route.kind.self_hosted,
        )

    async def store_next_sample(self, route: Route, work: str) -> bool:
        """Take and store the next sample, and return whether one was due and answered. Raises `OutOfBudgetError`."""
        deadlines = self._isolation.deadlines
        size = calibration.next_size(deadlines.samples(route, work), self.limits(route, work, "calibration"))
        if size is None:
            return False
        sample = await self.take_sample(route, work, size, "calibration")
        if sample is None:
            return False
        samples = [*deadlines.samples(route, work), sample]
        deadlines.store(route, work, calibration.newest_samples(samples))
        return True

    async def take_sample(self, route: Route, work: str, size: int, purpose: Purpose) -> Sample | None:
        """Time one cold prompt on the next healthy replica, or return None. Raises `OutOfBudgetError`."""
        replicas = self.healthy_replicas(route)
        if not replicas:
            return None
        replica = replicas[next(self._probe_numbers) % len(replicas)]
        failure = None
        for dialect in self._dialects(route, replica, work):
            client = self._clients.create(route, replica, dialect, purpose, report_canaries=True)
            async with self._clients.engine_lock(route, replica):
                result = await calibration.take_sample(client, size)
            if isinstance(result, Sample):
                return result
            failure = result
            if failure.code not in ("invalid_request", "not_found"):  # Another dialect would fare no better.
                break
        self._paused_until[_FailedSize(route.key, work, size)] = time.time() + _pause_after_s(failure)
        if failure is not None:
            reason = why_not(failure)
            log.warning("a calibration probe failed", extra=fields(replica=replica.name, tokens=size, reason=reason))
        return None

    def healthy_replicas(self, route: Route) -> list[Replica]:
        """Return the replicas on which a sample can be taken."""
        return [replica for replica in self._isolation.statuses.in_service(route) if replica.healthy]

    def _may_try(self, route: Route, work: str, size: int) -> bool:
        """Return whether neither this size nor a smaller one has failed lately."""
        now = time.time()
        for failed, until in self._paused_until.items():
            if failed.route_key == route.key and failed.work == work and failed.tokens <= size and now < until:
                return False
        return True

    def _is_held_for_any(self, policies: Iterable[Policy], route: Route, used: UsedForm) -> bool:
        """Return whether a form is held, and not merely because its path has yet to be used or probed."""
        dialect = PATHS[used.path]
        status = self._isolation.statuses.of(route, dialect)
        is_tried = (
            self._isolation.forms_in_use.is_used(route, used.path, "plain")
            or status.coverage["plain"].proof is not None
        )
        for policy in policies:
            is_held = decide(policy, route, dialect, status, used.form).held
            if is_held and (is_tried or policy.timing == "always"):
                return True
        return False

    def _dialects(self, route: Route, replica: Replica, work: str) -> list[str]:
        return [name for name in self._clients.dialects(route, replica) if DIALECTS[name].work == work]

    def _likely_first_forms(self, route: Route) -> list[UsedForm]:
        """Return a plain request in the route's best dialect for generation, if it has a replica and such a dialect."""
        replicas = self._isolation.statuses.in_service(route)
        if not replicas:
            return []
        dialects = self._dialects(route, replicas[0], "generation")
        if not dialects:
            return []
        return [UsedForm(dialects[0], plain_form(dialects[0]))]

    def _forms_in_use(self, route: Route, work: str) -> list[UsedForm]:
        """Return the forms that tenants have lately sent for this work, under any name of the route's model."""
        use = self._isolation.forms_in_use
        paths = [path for path, dialect in PATHS.items() if dialect.work == work and use.is_used(route, path, "plain")]
        if not paths:
            return []
        used_forms = []
        for model in self._gateway.snapshot.names_of(route):
            used_forms += [used for used in use.of_model(model) if used.path in paths]
        return used_forms


def _pause_after_s(failure: ApiError | None) -> float:
    """Return how long to leave a size alone. None means that there was no dialect to try."""
    if failure is None or (400 <= failure.status < 500 and failure.status != 429):
        return _PAUSE_AFTER_REFUSAL_S
    return _PAUSE_AFTER_FAILURE_S
