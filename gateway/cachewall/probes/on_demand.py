"""Running every probe now, for `cachewall probe`, and collecting what each found."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from cachewall.isolation.engine_findings import Finding, findings_of
from cachewall.probes import calibration
from cachewall.probes.budget import OutOfBudgetError, account_name
from cachewall.probes.calibrator import WORKS
from cachewall.probes.fault_runner import describe_cap
from cachewall.probes.prober import Prober
from cachewall.probes.proof_runner import describe_break
from cachewall.state.probe_results import Sample
from cachewall.upstreams.replicas import Replica
from cachewall.upstreams.routes import Route
from cachewall.walls.curve_fitting import LEAST_SAMPLES
from cachewall.walls.curves import Curve

Row = dict[str, Any]
Progress = Callable[[str], None]

_CALIBRATION_S = 60.0  # for one route; the background goes on from there
_READING_TICK_S = 1.0
_SUMMED_UP_FINDINGS = 3


@dataclass
class Results:
    """What the probes found. It is printed as it stands by `cachewall probe --json`."""

    capacity: list[Row] = field(default_factory=list)
    proofs: list[Row] = field(default_factory=list)
    boundary: list[Row] = field(default_factory=list)
    canary: list[Row] = field(default_factory=list)
    calibration: list[Row] = field(default_factory=list)
    findings: list[Row] = field(default_factory=list)

    @property
    def status(self) -> int:
        """The exit status: 1 for a finding, 3 if some partition could not be tested or some server read, or else 0."""
        if self.findings:
            return 1
        if self._has_unsettled_replica() or any(row["unread"] for row in self.capacity):
            return 3
        return 0

    @property
    def summary(self) -> str:
        """The outcome, in a sentence or two."""
        if self.findings:
            details = [finding["detail"] for finding in self.findings[:_SUMMED_UP_FINDINGS]]
            return f"It found: {'; '.join(details)}."
        if self.status:
            return "Some things could not be tested. What is unproven stays held."
        return "Nothing was found."

    def of_replica(self, name: str) -> "Results":
        """Return the results that are about one replica."""
        tables = {table: [row for row in rows if row.get("replica") == name] for table, rows in vars(self).items()}
        return Results(**tables)

    def _has_unsettled_replica(self) -> bool:
        """Return whether some model on some replica has an inconclusive proof, or none that holds."""
        by_replica = defaultdict(set)
        for proof in self.proofs:
            by_replica[proof["replica"], proof["model"]].add(proof["verdict"])
        return any("inconclusive" in verdicts or "proven" not in verdicts for verdicts in by_replica.values())


async def probe_everything(
    prober: Prober, progress: Progress, *, intrusive: bool, replica: str | None = None
) -> Results:
    """Run every probe on every replica, with the accounts side by side. `progress` is given a line for each step.

    With `replica`, it probes only the one of that name, and does not calibrate.
    """
    gateway = prober.gateway
    progress("reading the engines")
    await gateway.replica_pool.discover(gateway.snapshot.all_routes)
    await gateway.isolation.engines.read_due(prober.routes())

    routes_by_account = defaultdict(list)
    for route in prober.routes():
        routes_by_account[account_name(route)].append(route)
    run = _OnDemandRun(prober, progress, replica, intrusive=intrusive)
    reading_task = asyncio.create_task(_keep_reading_engines(prober))
    try:
        await asyncio.gather(*map(run.probe_account, routes_by_account.values()))
    finally:
        reading_task.cancel()
    return run.results


async def _keep_reading_engines(prober: Prober) -> None:
    """Keep the readings recent, as a serving gateway does. Without that, no proof would count after a while."""
    while True:
        await asyncio.sleep(_READING_TICK_S)
        prober.gateway.isolation.engines.start_due(prober.routes())


class _OnDemandRun:
    """Runs the probes, and adds a row to `results` for each."""

    def __init__(self, prober: Prober, progress: Progress, only_replica: str | None, *, intrusive: bool) -> None:
        self._only_replica = only_replica
        self.results = Results()
        self._prober = prober
        self._isolation = prober.gateway.isolation
        self._progress = progress
        self._intrusive = intrusive

    async def probe_account(self, routes: list[Route]) -> None:
        """Probe the routes of one account. Proofs come first, since they have first call on the budget."""
        targets = [
            (route, replica)
            for route in routes
            for replica in self._prober.gateway.replica_pool.replicas(route)
            if self._only_replica in (None, replica.name)
        ]
        for route, replica in targets:
            self._report_capacity(route, replica)
            await self._run_proofs(route, replica)
        for route, replica in targets:
            await self._run_fault_probes(route, replica)
        if self._only_replica:
            return
        for route in routes:
            for work in WORKS:
                if self._prober.calibrator.is_needed(route, work, asked=True):
                    await self._calibrate(route, work)

    def _report_capacity(self, route: Route, replica: Replica) -> None:
        capacity = self._isolation.engines.capacity(route, replica)
        door = self._isolation.engines.door(route, [replica])
        unread_servers = 0
        if route.kind.capacity:
            worker_count = len(capacity.workers or replica.workers)
            unread_servers = 1 + worker_count - len(capacity.readings)
        row = _row(
            route,
            replica,
            door_tokens=door.total_tokens,
            door_prompt_tokens=door.prompt_tokens,
            servers=[msgspec.structs.asdict(reading) for reading in capacity.readings.values()],
            unread=unread_servers,
        )
        self.results.capacity.append(row)
        for finding in findings_of(route, capacity):
            self._add_finding(route, replica, finding)

    async def _run_proofs(self, route: Route, replica: Replica) -> None:
        if not self._prober.planner.needs_proofs(route):
            return
        for target in self._prober.planner.targets(route, replica, include_common=True):
            proof = await self._prober.proofs.prove(target)
            what = f"{target.mechanism}, {target.path}, {target.shape}"
            self._progress(f"{route.model} on {replica.name}: {what}: {proof.verdict}")
            row = _row(
                route,
                replica,
                dialect=target.path,
                shape=target.shape,
                mechanism=target.mechanism,
                layouts=proof.layouts,
                verdict=proof.verdict,
                evidence=proof.evidence,
                fix=proof.fix,
            )
            self.results.proofs.append(row)
            if proof.verdict == "broken":
                finding = Finding(f"broken_{target.mechanism}", describe_break(target, proof), proof.fix)
                self._add_finding(route, replica, finding)

    async def _run_fault_probes(self, route: Route, replica: Replica) -> None:
        self._progress(f"{route.model} on {replica.name}: the canary and boundary probes")
        canary = await self._prober.faults.probe_canaries(route, replica, "asked", intrusive=self._intrusive)
        self.results.canary.append(_row(route, replica, result=canary.result, evidence=canary.evidence))
        if canary.result == "crossed":
            self._add_finding(route, replica, Finding("canary", canary.evidence, "cachewall incidents"))
            return  # The boundary probe would take its mixed replies for a limit on size.

        boundary = await self._prober.faults.probe_boundary(route, replica, "asked", intrusive=self._intrusive)
        row = _row(route, replica, result=boundary.result, evidence=boundary.evidence, cap_tokens=boundary.cap_tokens)
        self.results.boundary.append(row)
        if boundary.cap_tokens:
            fix = f"mend it, then: cachewall release {replica.name} --lift-cap"
            self._add_finding(route, replica, Finding("boundary", describe_cap(boundary), fix))

    async def _calibrate(self, route: Route, work: str) -> None:
        """Calibrate from nothing, since an operator may be asking because the upstream has changed."""
        deadlines = self._isolation.deadlines
        samples = await self._take_samples(route, work)
        if len(samples) >= LEAST_SAMPLES:
            deadlines.store(route, work, samples)
        row = {
            "model": route.model,
            "account": _account(route),
            "work": work,
            "samples": len(deadlines.samples(route, work)),
            "points": _points_of(deadlines.calibrated(route, work, counted=True)),
        }
        self.results.calibration.append(row)

    async def _take_samples(self, route: Route, work: str) -> list[Sample]:
        """Take samples until none is due, or the time, the budget or the healthy replicas have run out."""
        calibrator = self._prober.calibrator
        started_at = time.time()
        samples: list[Sample] = []
        with suppress(OutOfBudgetError):
            while time.time() - started_at < _CALIBRATION_S:
                size = calibration.next_size(samples, calibrator.limits(route, work, "asked"))
                if size is None:
                    break
                if all(sample.step != size for sample in samples):
                    self._progress(f"{route.model}: timing cold prompts of {size} tokens for {work}")
                sample = await calibrator.take_sample(route, work, size, "asked")
                if sample is not None:
                    samples.append(sample)
                elif not calibrator.healthy_replicas(route):
                    break
        return samples

    def _add_finding(self, route: Route, replica: Replica, finding: Finding) -> None:
        self.results.findings.append(_row(route, replica, **finding._asdict()))


def _account(route: Route) -> str:
    return route.owner or "shared"


def _row(route: Route, replica: Replica, **columns: object) -> Row:
    """Return a row that starts by saying which model, replica and account it is about."""
    return {"model": route.model, "replica": replica.name, "account": _account(route), **columns}


def _points_of(curve: Curve | None) -> list[Row]:
    if curve is None:
        return []
    return [
        {
            "tokens": round(point.tokens),
            "cold_seconds": round(point.seconds, 4),
            "deadline_seconds": round(curve.deadline(point.tokens), 4),
        }
        for point in curve.points
    ]
