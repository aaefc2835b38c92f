"""Choosing the curve of deadlines that the hold uses on a route: the configured one, or one fitted to cold probes."""

import statistics
from typing import NamedTuple

from cachewall.isolation.engines import EngineMonitor
from cachewall.isolation.fingerprints import account_fingerprint, digest
from cachewall.state.probe_results import Calibration, ProbeResults, Sample, key_of
from cachewall.upstreams.replicas import ReplicaPool
from cachewall.upstreams.routes import Route
from cachewall.walls.curve_fitting import LEAST_SAMPLES, fit
from cachewall.walls.curves import DEFAULT_TOKEN_S, UNCALIBRATED, Curve, Point

_TOKEN_TIME_MARGIN = 1.5
_MIN_TOKEN_S = 0.015  # A few tokens often arrive together, and so seem quicker than they are.
# A probe's prefill clearly took time if the probe exceeded the smallest size's time by both of these.
_CLEAR_PREFILL_FACTOR = 1.5
_CLEAR_PREFILL_S = 0.05
_LATE_OPENING_SHARE = 0.1  # A stream opened late if less than this share of its prefill was still to come.


class _CachedCurve(NamedTuple):
    route: Route  # A reload makes new routes, for which the old curves do not hold.
    curve: Curve | None


class DeadlineCurves:
    """Stores each route's calibration samples, and gives the curve that follows from them.

    `work` is that of a dialect, and each has a curve of its own. With `counted`, a curve takes sizes as the upstream
    counts them, and otherwise as the gateway estimates them.
    """

    def __init__(self, probe_results: ProbeResults, replica_pool: ReplicaPool, engines: EngineMonitor) -> None:
        self._probe_results = probe_results
        self._replica_pool = replica_pool
        self._engines = engines
        self._cache: dict[tuple[str, str | None, str, bool], _CachedCurve] = {}
        self._cache_generation = -1

    def curve(self, route: Route, work: str, *, counted: bool) -> Curve:
        """Return the configured curve, or else the calibrated one, or else a generous fixed one."""
        if route.deadlines:
            points = sorted(Point(deadline.tokens, deadline.seconds) for deadline in route.deadlines)
            return Curve(tuple(points), "configuration")
        calibrated = self.calibrated(route, work, counted=counted)
        if calibrated is None:
            return UNCALIBRATED
        return calibrated

    def calibrated(self, route: Route, work: str, *, counted: bool) -> Curve | None:
        """Return the curve that fits the stored samples, or None if there are too few."""
        generation = (
            self._probe_results.calibrations.generation
            + self._probe_results.capacities.generation
            + self._replica_pool.generation
        )
        if generation != self._cache_generation:
            self._cache.clear()
            self._cache_generation = generation
        key = (route.model, route.owner, work, counted)
        cached = self._cache.get(key)
        if cached is None or cached.route is not route:
            cached = _CachedCurve(route, _fit_curve(self.samples(route, work), counted=counted))
            self._cache[key] = cached
        return cached.curve

    def samples(self, route: Route, work: str) -> list[Sample]:
        """Return the stored samples, unless they were taken on another account or model."""
        calibration = self._probe_results.calibrations.get(key_of(route.key, work))
        if calibration is None or calibration.fingerprint != self._fingerprint(route):
            return []
        return calibration.samples

    def store(self, route: Route, work: str, samples: list[Sample]) -> None:
        """Replace the stored samples."""
        self._probe_results.calibrations.put(key_of(route.key, work), Calibration(samples, self._fingerprint(route)))

    def _fingerprint(self, route: Route) -> str:
        """Return a digest of the account and the models that are served.

        Another model has other times. A restart, or another replica of the same model, does not.
        """
        models: set[str] = set()
        for replica in self._replica_pool.replicas(route):
            models.update(reading.model for reading in self._engines.readings(route, replica) if reading.model)
        return digest(account_fingerprint(route), sorted(models))


def _fit_curve(samples: list[Sample], *, counted: bool) -> Curve | None:
    if counted:
        curve = fit((sample.step, sample.exact_tokens, sample.seconds) for sample in samples)
    else:
        curve = fit((sample.step, sample.estimated_tokens, sample.seconds) for sample in samples)
    if curve is None:
        return None
    return curve._replace(token_seconds=_token_seconds(samples), opens_late_on=_late_opening_dialect(samples, curve))


def _token_seconds(samples: list[Sample]) -> float:
    """Return a generous estimate of the time that the upstream takes to generate one token."""
    measured_s = [sample.token_seconds for sample in samples if sample.token_seconds]
    if len(measured_s) < LEAST_SAMPLES:
        return DEFAULT_TOKEN_S
    return max(_MIN_TOKEN_S, _TOKEN_TIME_MARGIN * statistics.median(measured_s))


def _late_opening_dialect(samples: list[Sample], curve: Curve) -> str:
    """Return the probes' dialect if its streams send nothing until the prefill has ended, and otherwise "".

    Only the probes whose prefill clearly took time can show that, and all of them must.
    """
    fixed_s = curve.points[0].seconds
    threshold_s = max(_CLEAR_PREFILL_FACTOR * fixed_s, fixed_s + _CLEAR_PREFILL_S)
    slow_samples = [sample for sample in samples if sample.seconds > threshold_s]
    dialects = {sample.dialect for sample in slow_samples}
    if len(slow_samples) < LEAST_SAMPLES or len(dialects) > 1:
        return ""
    for sample in slow_samples:
        prefill_s = sample.seconds - fixed_s
        after_opening_s = sample.seconds - sample.opened_seconds
        if after_opening_s >= _LATE_OPENING_SHARE * prefill_s:
            return ""
    return dialects.pop()
