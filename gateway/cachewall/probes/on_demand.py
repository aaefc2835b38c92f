"""Every probe, now, with what each found."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from cachewall.isolation.engines import findings
from cachewall.probes import calibration
from cachewall.probes.budget import OutOfBudgetError, account_name
from cachewall.probes.calibrator import WORKS, Calibrator
from cachewall.probes.prober import Prober
from cachewall.state.facts import Sample
from cachewall.upstreams.fleet import Replica
from cachewall.upstreams.routes import Route
from cachewall.walls.curves import LEAST_SAMPLES

Row = dict[str, Any]
Progress = Callable[[str], None]

_CALIBRATION_S = 60.0  # for one route; the background goes on from there


@dataclass
class Results:
    capacity: list[Row] = field(default_factory=list)
    proofs: list[Row] = field(default_factory=list)
    boundary: list[Row] = field(default_factory=list)
    canary: list[Row] = field(default_factory=list)
    calibration: list[Row] = field(default_factory=list)
    findings: list[Row] = field(default_factory=list)

    @property
    def status(self) -> int:
        """1 for a finding, and 3 if some partition could not be tested or some capacity read."""
        verdicts = defaultdict(set)
        for proof in self.proofs:
            verdicts[proof["replica"], proof["model"]].add(proof["verdict"])
        unsettled = any("inconclusive" in each or "proven" not in each for each in verdicts.values())
        return 1 if self.findings else 3 if unsettled or any(one["unread"] for one in self.capacity) else 0


async def probe_everything(prober: Prober, progress: Progress, *, intrusive: bool) -> Results:
    """`progress` is given a line for each step."""
    gateway, results, by_account = prober.gateway, Results(), defaultdict(list)
    engines, calibrator = gateway.isolation.engines, Calibrator(prober)
    progress("reading the engines")
    await gateway.fleet.discover(gateway.rules.all_routes)
    await engines.read_due(prober.routes())
    for route in prober.routes():
        by_account[account_name(route)].append(route)

    async def keep_reading() -> None:
        while True:
            await asyncio.sleep(1)
            engines.start_due(prober.routes())

    async def account(routes: list[Route]) -> None:
        """Proofs come first, since they have first call on the budget."""
        targets = [(route, replica) for route in routes for replica in gateway.fleet.replicas(route)]
        for route, replica in targets:
            _capacity(prober, route, replica, results)
            await _proofs(prober, route, replica, results, progress)
        for route, replica in targets:
            progress(f"{route.model} on {replica.name}: the canary and boundary probes")
            await _faults(prober, route, replica, results, intrusive=intrusive)
        for route in routes:
            for work in WORKS:
                if calibrator.is_needed(route, work, asked=True):
                    await _calibrate(prober, calibrator, route, work, results, progress)

    reading = asyncio.create_task(keep_reading())
    try:
        await asyncio.gather(*map(account, by_account.values()))
    finally:
        reading.cancel()
    return results


def _where(route: Route, replica: Replica) -> Row:
    return {"model": route.model, "replica": replica.name, "account": route.owner or "shared"}


def _capacity(prober: Prober, route: Route, replica: Replica, results: Results) -> None:
    engines, where = prober.gateway.isolation.engines, _where(route, replica)
    capacity, door = engines.capacity(route, replica), engines.door(route, [replica])
    unread = 1 + len(capacity.workers or replica.workers) - len(capacity.readings) if route.kind.capacity else 0
    servers = [msgspec.structs.asdict(reading) for reading in capacity.readings.values()]
    results.capacity.append(
        where
        | {
            "door_tokens": door.total_tokens,
            "door_prompt_tokens": door.prompt_tokens,
            "servers": servers,
            "unread": unread,
        }
    )
    results.findings += [where | finding._asdict() for finding in findings(route, capacity)]


async def _proofs(prober: Prober, route: Route, replica: Replica, results: Results, progress: Progress) -> None:
    for subject in prober.subjects(route, replica, common_too=True) if prober.needs_proofs(route) else ():
        proof, where = await prober.prove(subject), _where(route, replica)
        progress(
            f"{route.model} on {replica.name}: {subject.mechanism}, {subject.path}, {subject.shape}: {proof.verdict}"
        )
        named = {
            "dialect": subject.path,
            "shape": subject.shape,
            "mechanism": subject.mechanism,
            "layouts": proof.layouts,
        }
        results.proofs.append(where | named | {"verdict": proof.verdict, "evidence": proof.evidence, "fix": proof.fix})
        if proof.verdict == "broken":
            detail = f"on {subject.path} ({subject.shape}), {proof.evidence}"
            results.findings.append(where | {"kind": f"broken_{subject.mechanism}", "detail": detail, "fix": proof.fix})


async def _faults(prober: Prober, route: Route, replica: Replica, results: Results, *, intrusive: bool) -> None:
    where = _where(route, replica)
    crossed = await prober.cross(route, replica, "asked", intrusive=intrusive)
    results.canary.append(where | {"result": crossed.result, "evidence": crossed.evidence})
    if crossed.result == "crossed":
        results.findings.append(where | {"kind": "canary", "detail": crossed.evidence, "fix": "cachewall incidents"})
        return  # A sweep would take its mixed replies for a limit on size.
    swept = await prober.sweep(route, replica, "asked", intrusive=intrusive)
    results.boundary.append(
        where | {"result": swept.result, "evidence": swept.evidence, "cap_tokens": swept.cap_tokens}
    )
    if swept.cap_tokens:
        detail = f"{swept.evidence}; the door is capped at {swept.cap_tokens}"
        results.findings.append(
            where
            | {
                "kind": "boundary",
                "detail": detail,
                "fix": f"mend it, then: cachewall release {replica.name} --lift-cap",
            }
        )


async def _calibrate(
    prober: Prober, calibrator: Calibrator, route: Route, work: str, results: Results, progress: Progress
) -> None:
    """From nothing, since an operator may be asking because the upstream has changed."""
    deadlines, started = prober.gateway.isolation.deadlines, time.time()
    samples: list[Sample] = []
    with suppress(OutOfBudgetError):
        while time.time() - started < _CALIBRATION_S:
            size = calibration.next_size(samples, calibrator.means(route, work, "asked"))
            if size is None:
                break
            if all(sample.step != size for sample in samples):
                progress(f"{route.model}: timing cold prompts of {size} tokens for {work}")
            if sample := await calibrator.probe(route, work, size, "asked"):
                samples.append(sample)
            elif not any(replica.healthy for replica in prober.gateway.isolation.statuses.in_service(route)):
                break
    if len(samples) >= LEAST_SAMPLES:
        deadlines.store(route, work, samples)
    curve = deadlines.calibrated(route, work, exact=True)
    points = [
        {
            "tokens": round(point.tokens),
            "cold_seconds": round(point.seconds, 4),
            "deadline_seconds": round(curve.deadline(point.tokens), 4),
        }
        for point in (curve.points if curve else ())
        if curve
    ]
    where = {"model": route.model, "account": route.owner or "shared", "work": work}
    results.calibration.append(where | {"samples": len(deadlines.samples(route, work)), "points": points})
