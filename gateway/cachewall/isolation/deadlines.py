"""Which curve the hold uses on a route, from the configuration or from the stored cold probes."""

import statistics

from cachewall.isolation.engines import Engines, account_fingerprint, digest
from cachewall.state.facts import Calibration, Facts, Sample, key_of
from cachewall.upstreams.fleet import Fleet
from cachewall.upstreams.routes import Route
from cachewall.walls.curves import DEFAULT_TOKEN_S, LEAST_SAMPLES, UNCALIBRATED, Curve, Point, fit

_TOKEN_MARGIN = 1.5
_LEAST_TOKEN_S = 0.015  # A few tokens often arrive together, and so seem quicker than they are.
_CLEAR_PREFILL_S = 0.05


class Deadlines:
    def __init__(self, facts: Facts, fleet: Fleet, engines: Engines) -> None:
        self._facts = facts
        self._fleet = fleet
        self._engines = engines
        self._curves: dict[tuple[str, str | None, str, bool], tuple[Route, Curve | None]] = {}
        self._generation = -1

    def curve(self, route: Route, work: str, *, exact: bool) -> Curve:
        """With `exact`, it takes sizes as the upstream counts them, and otherwise as the gateway estimates them."""
        if route.deadlines:
            return Curve(tuple(sorted(Point(each.tokens, each.seconds) for each in route.deadlines)), "configuration")
        return self.calibrated(route, work, exact=exact) or UNCALIBRATED

    def calibrated(self, route: Route, work: str, *, exact: bool) -> Curve | None:
        generation = self._facts.calibrations.generation + self._facts.capacities.generation + self._fleet.generation
        if generation != self._generation:
            self._curves.clear()
            self._generation = generation
        key = route.model, route.owner, work, exact
        known = self._curves.get(key)
        if known is None or known[0] is not route:
            known = self._curves[key] = route, _fitted(self.samples(route, work), exact=exact)
        return known[1]

    def samples(self, route: Route, work: str) -> list[Sample]:
        stored = self._facts.calibrations.get(key_of(route.key, work))
        return stored.samples if stored and stored.fingerprint == self._fingerprint(route) else []

    def store(self, route: Route, work: str, samples: list[Sample]) -> None:
        self._facts.calibrations.put(key_of(route.key, work), Calibration(samples, self._fingerprint(route)))

    def _fingerprint(self, route: Route) -> str:
        """Another model has other times. A restart, or another replica of the same model, does not."""
        readings = [one for replica in self._fleet.replicas(route) for one in self._engines.readings(route, replica)]
        return digest(account_fingerprint(route), sorted({reading.model for reading in readings if reading.model}))


def _fitted(samples: list[Sample], *, exact: bool) -> Curve | None:
    curve = fit((one.step, one.exact_tokens if exact else one.estimated_tokens, one.seconds) for one in samples)
    if curve is None:
        return None
    return curve._replace(token_seconds=_token_seconds(samples), opens_late_on=_opens_late_on(samples, curve))


def _token_seconds(samples: list[Sample]) -> float:
    measured = [sample.token_seconds for sample in samples if sample.token_seconds]
    if len(measured) < LEAST_SAMPLES:
        return DEFAULT_TOKEN_S
    return max(_LEAST_TOKEN_S, _TOKEN_MARGIN * statistics.median(measured))


def _opens_late_on(samples: list[Sample], curve: Curve) -> str:
    """The probes' dialect, if every stream whose prefill clearly took time sent its first event only after that."""
    fixed_s = curve.points[0].seconds
    telling = [sample for sample in samples if sample.seconds > max(1.5 * fixed_s, fixed_s + _CLEAR_PREFILL_S)]
    dialects = {sample.dialect for sample in telling}
    if len(telling) < LEAST_SAMPLES or len(dialects) > 1:
        return ""
    is_late = all(one.seconds - one.opened_seconds < 0.1 * (one.seconds - fixed_s) for one in telling)
    return dialects.pop() if is_late else ""
