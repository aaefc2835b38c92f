"""The one sentence at the top of the console, and all else that needs an operator."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple
from urllib.parse import urlencode

from cachewall.admin.figures import RECENT_MINUTES, Figures
from cachewall.admin.replicas import is_failing
from cachewall.dialects.json_values import Json
from cachewall.proxy.gateway import Gateway
from cachewall.state.incidents import LEAK_KINDS

Tone = Literal["bad", "warning", "good"]

_MAX_NAMED = 3


class Finding(NamedTuple):
    """Something that an operator should know."""

    tone: Tone
    text: str
    page: str  # of the console, that says more


def findings_of(gateway: Gateway, levels: dict[str, int], replicas: list[Json], figures: Figures) -> list[Finding]:
    """List what is wrong, worst first. If nothing is, the one finding says that."""
    findings = [
        *leaks_in(gateway, replicas),
        *_faults(gateway, levels, figures),
        *_warnings(gateway, levels, replicas, figures),
    ]
    if findings:
        return findings
    tenants = sum(levels.values())
    if not tenants:
        return [Finding("warning", "No tenant can call yet", "tenants")]
    if levels["sharing"]:
        return [Finding("good", "Every tenant is apart, or shares only with its own group", "tenants")]
    if tenants == 1:
        return [Finding("good", "The one tenant is apart", "tenants")]
    return [Finding("good", f"All {tenants:,} tenants are apart", "tenants")]


def leaks_in(gateway: Gateway, replicas: list[Json]) -> Iterator[Finding]:
    """Yield the signs that one tenant's text can reach another."""
    leaks = [incident for incident in gateway.probe_results.incidents.unresolved() if incident.kind in LEAK_KINDS]
    if leaks:
        names = _names([incident.replica for incident in leaks])
        page = f"incident?id={leaks[0].id}" if len(leaks) == 1 else "incidents"
        yield Finding("bad", f"Text may have crossed between tenants on {names}", page)
    in_service = [row for row in replicas if not row["quarantine"]]
    if mixing := [row["replica"] for row in in_service if row["canary"] and row["canary"]["result"] == "crossed"]:
        yield Finding(
            "bad", f"The last probe found replies mixed up on {_names(mixing)}, which is in service", "replicas"
        )


def _faults(gateway: Gateway, levels: dict[str, int], figures: Figures) -> Iterator[Finding]:
    if levels["exposed"]:
        yield Finding("bad", f"{_count(levels['exposed'], 'tenant')} exposed", "tenants?q=exposed")
    if gateway.state.failure or not gateway.state.ready:
        yield Finding("bad", "The state store is down, so this page may be stale", "./")
    if problems := gateway.snapshot.config.problems:
        tenants = [each.tenant for each in problems if each.tenant]
        subject = f"The policy of {_names(tenants)}" if len(tenants) == len(problems) else "The configuration"
        yield Finding("bad", f"{subject} is wrong, and not in force", "./")
    if failing := [model for model in gateway.snapshot.settings.models if is_failing(figures.recent(model))]:
        text = f"Many requests for {_names(failing)} have failed in the last {RECENT_MINUTES} minutes"
        yield Finding("bad", text, "model?" + urlencode({"name": failing[0]}))


def _warnings(gateway: Gateway, levels: dict[str, int], replicas: list[Json], figures: Figures) -> Iterator[Finding]:
    if crossed := [model for model, hits in figures.hits.items() if hits.unexplained_tokens]:
        text = f"Tenants had cache hits that were not their own today, on {_names(crossed)}"
        yield Finding("warning", text, "model?" + urlencode({"name": crossed[0]}))
    incidents = gateway.probe_results.incidents
    unresolved = incidents.unresolved()
    states = Counter(incidents.state_of(incident) for incident in unresolved if incident.kind not in LEAK_KINDS)
    subject = "incident" if states.total() == len(unresolved) else "other incident"
    if states["open"]:
        yield Finding("warning", f"{_count(states['open'], subject)} open", "incidents")
    for state in ("down", "failing", "quarantined"):
        if names := {row["replica"] for row in replicas if row["state"] == state}:
            yield Finding("warning", f"{_count(len(names), 'replica')} {state}", "replicas")
    if states["acknowledged"]:
        count = _count(states["acknowledged"], subject)
        yield Finding("warning", f"{count} acknowledged, but not resolved", "incidents")
    if levels["held"]:
        count = _count(levels["held"], "tenant")
        yield Finding("warning", f"{count} held: protected, but not proven apart", "tenants?q=held")


def _count(number: int, noun: str) -> str:
    return f"1 {noun} is" if number == 1 else f"{number:,} {noun}s are"


def _names(names: list[str]) -> str:
    unique = list(dict.fromkeys(names))
    more = f" and {len(unique) - _MAX_NAMED} more" if len(unique) > _MAX_NAMED else ""
    return ", ".join(unique[:_MAX_NAMED]) + more
