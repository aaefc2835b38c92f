"""Running again the proofs that a request with an unexplained hit relied on."""

import time
from collections.abc import Iterator
from itertools import product

from msgspec.structs import replace

from cachewall.dialects.table import PATHS
from cachewall.probes.prober import Prober
from cachewall.probes.proof_planner import ProofTarget
from cachewall.state.probe_results import UnexplainedHit, Verdict
from cachewall.upstreams.routes import Route

_MAX_TRIES = 3
_RETRY_S = 20


async def follow_up_hits(prober: Prober, route: Route) -> None:
    """Recheck the proofs behind each of a route's unexplained hits. One recheck serves all the hits before it."""
    hits = prober.gateway.probe_results.unexplained_hits
    for key, hit in list(hits.items()):
        if hit.route != route.key or hit.probed or time.time() < hit.retry_at:
            continue
        verdict = await _recheck(prober, route, hit)
        tries = hit.tries + 1
        if verdict == "inconclusive" and tries < _MAX_TRIES:
            hits.put(key, replace(hit, tries=tries, retry_at=time.time() + _RETRY_S))
        else:
            hits.put(key, replace(hit, tries=tries, probed=True, was_harmless=verdict == "proven"))


async def _recheck(prober: Prober, route: Route, hit: UnexplainedHit) -> Verdict:
    """Run the likeliest proof to have failed, and return its verdict.

    The others are run only if it is broken. So a hit that a tenant has staged costs one proof.
    """
    verdicts: list[Verdict] = []
    for target in _targets(prober, route, hit):
        proof = prober.gateway.probe_results.proofs.get(target.key)
        if proof is None:
            continue
        if proof.verdict == "proven" and proof.at < hit.at:
            proof = await prober.proofs.recheck(target)
        verdicts.append(proof.verdict)
        if verdicts[0] != "broken":
            break
    return verdicts[0] if verdicts else "not served"


def _targets(prober: Prober, route: Route, hit: UnexplainedHit) -> Iterator[ProofTarget]:
    """Yield the proofs that covered a request, the likeliest to have failed first."""
    statuses = prober.gateway.isolation.statuses
    mechanisms: list[str] = [statuses.of(route, PATHS[hit.path]).mechanism]
    if hit.is_public:
        mechanisms.insert(0, "public")
    for replica in statuses.in_service(route):
        if replica.name == hit.replica:
            for mechanism, shape in product(mechanisms, reversed(hit.shapes)):
                yield ProofTarget(route, replica, hit.path, mechanism, shape)
