"""Running one proof, and storing and reporting its result."""

import time
from functools import partial

from cachewall.probes import proof_probe
from cachewall.probes.budget import Purpose
from cachewall.probes.client_factory import ProbeClientFactory
from cachewall.probes.proof_planner import ProofPlanner, ProofTarget
from cachewall.probes.proof_probe import ProofResult
from cachewall.proxy.gateway import Gateway
from cachewall.state.probe_results import Proof
from cachewall.telemetry.logs import fields, log

_HOUR_S = 3600
_DAY_S = 86400
_TRANSIENT_RETRY_S = 30.0  # It doubles with each failure in a row, up to an hour.
_MAX_DOUBLINGS = 10
_CONCLUSIVE_VERDICTS = ("proven", "broken")


class ProofRunner:
    """Runs the proof probe on a target, and decides whether its result replaces the stored one, and for how long."""

    def __init__(self, gateway: Gateway, planner: ProofPlanner, clients: ProbeClientFactory) -> None:
        self._probe_results = gateway.probe_results
        self._engines = gateway.isolation.engines
        self._proof_log = gateway.state.proof_log
        self._planner = planner
        self._clients = clients
        self._failures_in_a_row: dict[str, int] = {}  # by target key

    async def prove(self, target: ProofTarget) -> Proof:
        """Run a proof and return its result, whether or not that was stored."""
        proof, result = await self._run_probe(target, "proof")
        previous = self._probe_results.proofs.get(target.key)
        if previous is not None and self._previous_stands(target, previous, result):
            self._planner.postpone(target, until=proof.expires)
        else:
            self._probe_results.proofs.put(target.key, proof)
            self._planner.cancel_postponement(target)
        self._report(target, proof, previous)
        return proof

    async def recheck(self, target: ProofTarget) -> Proof:
        """Run a proof again ahead of its time. A tenant can cause that, so only a conclusive result is stored."""
        proof, _ = await self._run_probe(target, "recheck")
        previous = self._probe_results.proofs.get(target.key)
        if proof.verdict in _CONCLUSIVE_VERDICTS:
            self._probe_results.proofs.put(target.key, proof)
        self._report(target, proof, previous)
        return proof

    async def _run_probe(self, target: ProofTarget, purpose: Purpose) -> tuple[Proof, ProofResult]:
        # The fingerprint is taken first, so that an engine which changes during the trials does not inherit the proof.
        fingerprint = self._engines.fingerprint(target.route, target.replica)
        client = self._clients.create(target.route, target.replica, target.path, purpose, report_canaries=True)
        engine_lock = partial(self._clients.engine_lock, target.route, target.replica)
        result = await proof_probe.prove(client, target.mechanism, target.shape, engine_lock)
        if result.verdict == "proven" and fingerprint is None:
            result = proof_probe.transient_failure("the engine could not be read", "check the replica's URL")

        now = time.time()
        earlier_failures = self._failures_in_a_row.pop(target.key, 0)
        if result.transient:
            self._failures_in_a_row[target.key] = earlier_failures + 1
        proof = Proof(
            verdict=result.verdict,
            evidence=result.evidence,
            fix=result.fix,
            at=now,
            expires=now + self._lifetime_s(target, result, earlier_failures),
            fingerprint=fingerprint or "",
            layouts=result.layouts,
            steady_counts=result.steady_counts,
        )
        self._proof_log.add(target.key, proof)
        return proof, result

    def _previous_stands(self, target: ProofTarget, previous: Proof, result: ProofResult) -> bool:
        """Return whether the stored proof is kept in place of a new result.

        Only a conclusive result replaces a broken proof, and a passing failure does not end a current one.
        """
        if result.verdict in _CONCLUSIVE_VERDICTS:
            return False
        if previous.verdict == "broken":
            return True
        return result.transient and previous.verdict == "proven" and self._planner.is_current(target, previous)

    def _lifetime_s(self, target: ProofTarget, result: ProofResult, earlier_failures: int) -> float:
        """Return how long a proof stands or, for any other result, the time until the next try."""
        if result.transient:  # A path that always fails must not use up the account's budget.
            backoff: int = 2 ** min(earlier_failures, _MAX_DOUBLINGS)
            return min(_HOUR_S, _TRANSIENT_RETRY_S * backoff)
        is_conclusive = result.verdict in _CONCLUSIVE_VERDICTS
        if not target.route.kind.self_hosted:
            if is_conclusive:
                return 7 * _DAY_S
            return _DAY_S
        # An engine that gives no version could be replaced with no sign of it.
        gives_version = any(reading.version for reading in self._engines.readings(target.route, target.replica))
        if is_conclusive and gives_version:
            return _DAY_S
        return _HOUR_S

    def _report(self, target: ProofTarget, proof: Proof, previous: Proof | None) -> None:
        """Record an incident for a broken proof, and log an inconclusive one unless its reason is the stored one's."""
        replica_name = target.replica.name
        model = target.route.model
        if proof.verdict == "broken":
            kind = f"broken_{target.mechanism}"
            detail = describe_break(target, proof)
            self._probe_results.incidents.record(kind, replica_name, model, detail, proof.fix, subject=target.path)
        elif proof.verdict == "inconclusive" and (previous is None or previous.evidence != proof.evidence):
            where = {"replica": replica_name, "model": model, "path": target.path, "shape": target.shape}
            log.warning("a proof is inconclusive", extra=fields(**where, reason=proof.evidence, fix=proof.fix))


def describe_break(target: ProofTarget, proof: Proof) -> str:
    """Say where a broken proof found its leak, and what the evidence was."""
    return f"on {target.path} ({target.shape}), {proof.evidence}"
