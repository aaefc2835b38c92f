"""Every probe, now, with what each found."""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from cachewall.probes import calibration
from cachewall.probes.budget import OutOfBudgetError
from cachewall.probes.prober import Prober
from cachewall.proxy.survey import findings
from cachewall.upstreams.fleet import Replica
from cachewall.upstreams.routes import Route
from cachewall.walls.timing import LEAST_SAMPLES

Row = dict[str, Any]

_CALIBRATION_S = 40.0  # for one route; the background goes on from there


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


async def probe_everything(prober: Prober, *, intrusive: bool) -> Results:
    gateway, results, by_upstream = prober.gateway, Results(), defaultdict(list)
    await gateway.fleet.discover(gateway.rules.all_routes)
    await gateway.survey.refresh(prober.routes(), known_too=True)
    for route in prober.routes():
        by_upstream[route.upstream_name].append(route)

    async def upstream(routes: list[Route]) -> None:
        """Proofs come first, since they have first call on the budget."""
        targets = [(route, replica) for route in routes for replica in gateway.fleet.replicas(route)]
        for route, replica in targets:
            _capacity(prober, route, replica, results)
            await _proofs(prober, route, replica, results)
        for route, replica in targets:
            await _faults(prober, route, replica, results, intrusive=intrusive)
        for route in routes:
            if prober.needs_calibration(route):
                await _calibrate(prober, route, results)

    await asyncio.gather(*map(upstream, by_upstream.values()))
    return results


def _where(route: Route, replica: Replica) -> Row:
    return {"model": route.model, "replica": replica.name, "account": route.owner or "shared"}


def _capacity(prober: Prober, route: Route, replica: Replica, results: Results) -> None:
    assessor, where = prober.gateway.assessor, _where(route, replica)
    readings, door = assessor.readings(route, replica), assessor.door(route, [replica])
    unread = 1 + len(replica.workers) - len(readings) if route.kind.capacity else 0
    servers = [msgspec.structs.asdict(reading) for reading in readings]
    results.capacity.append(
        where
        | {
            "door_tokens": door.total_tokens,
            "door_prompt_tokens": door.prompt_tokens,
            "servers": servers,
            "unread": unread,
        }
    )
    results.findings += [where | finding._asdict() for finding in findings(route, readings)]


async def _proofs(prober: Prober, route: Route, replica: Replica, results: Results) -> None:
    for subject in prober.subjects(route, replica) if not route.dedicated else ():
        proof, where = await prober.prove(subject), _where(route, replica)
        named = {"dialect": subject.dialect, "shape": subject.shape, "mechanism": subject.mechanism}
        results.proofs.append(where | named | {"verdict": proof.verdict, "evidence": proof.evidence, "fix": proof.fix})
        if proof.verdict == "broken":
            detail = f"on {subject.dialect} ({subject.shape}), {proof.evidence}"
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


async def _calibrate(prober: Prober, route: Route, results: Results) -> None:
    """Anew, since an operator may be asking because the upstream has changed."""
    assessor, started = prober.gateway.assessor, time.time()
    with suppress(OutOfBudgetError):
        for size in calibration.sizes_for(assessor.door(route, assessor.in_service(route))):
            needed_s = LEAST_SAMPLES * calibration.expected_seconds(size, prober.samples(route))
            if (
                time.time() - started + needed_s > _CALIBRATION_S
                or prober.budget(route, "asked").left < 2 * LEAST_SAMPLES * size
            ):
                break
            for taken in range(calibration.SAMPLES_PER_SIZE):
                if (taken >= LEAST_SAMPLES and time.time() - started > _CALIBRATION_S) or not await prober.calibrate(
                    route, size, "asked"
                ):
                    break
            prober.forget_samples(route, size, before=started)
    curve = assessor.calibrated(route, exact=True)
    points = (
        [
            {
                "tokens": round(p.tokens),
                "cold_seconds": round(p.seconds, 4),
                "deadline_seconds": round(curve.deadline(p.tokens), 4),
            }
            for p in curve.points
        ]
        if curve
        else []
    )
    results.calibration.append(
        {
            "model": route.model,
            "account": route.owner or "shared",
            "samples": len(prober.samples(route)),
            "points": points,
        }
    )
