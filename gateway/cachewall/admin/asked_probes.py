"""Running in the background the probes of one replica that an operator asks for on the admin port."""

import asyncio
import time
from functools import partial

from msgspec.structs import replace

from cachewall.probes.handling import RefusedError, note_probe
from cachewall.probes.on_demand import Results, probe_everything
from cachewall.probes.prober import Prober
from cachewall.state.probe_results import AskedProbe, ProbeResults
from cachewall.telemetry.logs import fields, log
from cachewall.upstreams.tasks import BackgroundTasks

_TIMEOUT_S = 1800
_UNFINISHED = "It did not finish."


class AskedProbeRunner:
    """Starts such probes, and records how each replica's latest has gone."""

    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._probe_results = prober.gateway.probe_results
        self._tasks = BackgroundTasks()

    def start(self, replica: str, who: str) -> None:
        """Start all probes of a replica. Raises `RefusedError`."""
        latest = latest_asked_probe(self._probe_results, replica)
        if latest and latest.result == "running":
            raise RefusedError(f"{replica} is being probed already.")
        if self._tasks.start(replica, partial(self._run, replica, who)) is None:
            raise RefusedError(f"The last probe of {replica} has just failed; see the log.")
        self._probe_results.asked_probes.put(replica, AskedProbe(who, time.time(), "running"))
        log.info("a probe was asked for", extra=fields(replica=replica, who=who))

    async def aclose(self) -> None:
        """Stop the probes that are running."""
        await self._tasks.aclose()

    async def _run(self, replica: str, who: str) -> None:
        asked_probes = self._probe_results.asked_probes
        try:
            async with asyncio.timeout(_TIMEOUT_S):
                results = await probe_everything(self._prober, lambda _: None, intrusive=False, replica=replica)
            note_probe(self._probe_results, results, who)
        except BaseException:
            asked_probes.put(replica, AskedProbe(who, time.time(), "inconclusive", _UNFINISHED))
            raise
        asked_probes.put(replica, _outcome_of(results, who))


def latest_asked_probe(probe_results: ProbeResults, replica: str) -> AskedProbe | None:
    """Return a replica's latest asked probe. One that is overdue has not finished: its process may have been killed."""
    probe = probe_results.asked_probes.get(replica)
    if probe and probe.result == "running" and time.time() - probe.at >= _TIMEOUT_S:
        return replace(probe, result="inconclusive", summary=_UNFINISHED)
    return probe


def _outcome_of(results: Results, who: str) -> AskedProbe:
    now = time.time()
    if not results.capacity:
        return AskedProbe(who, now, "inconclusive", "It has no model that a probe can try.")
    if results.findings:
        return AskedProbe(who, now, "findings", results.summary)
    if results.status:
        return AskedProbe(who, now, "inconclusive", results.summary)
    return AskedProbe(who, now, "clean", results.summary)
