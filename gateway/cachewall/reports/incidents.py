"""An incident as the commands, the API and the console show it: with its state, its history and what to do next."""

import shlex
import sys
from collections.abc import Container
from pathlib import Path

import msgspec

from cachewall.dialects.json_values import Json
from cachewall.probes.handling import RETESTED_KINDS
from cachewall.state.incidents import LEAK_KINDS, QUARANTINE_KINDS, Incident
from cachewall.state.probe_results import ProbeResults

STATES = ("open", "acknowledged", "resolved")
COLUMNS = (*Incident.__struct_fields__, "state", "next_step", "steps")

_TITLES = {
    "canary_crossed": "A replica mixed up two replies",
    "foreign_canary": "A reply held another tenant's canary",
    "short_prompt_count": "A replica answered without reading the whole prompt",
    "boundary": "A replica does not read long prompts",
    "broken_salt": "A replica ignores the salt",
    "broken_marker": "The marker does not keep caches apart",
    "broken_public": "A cache is shared beyond its public prefix",
    "short_pool": "A replica's context is longer than its KV pool",
    "silent_truncation": "A replica cuts long prompts short",
    "known_fault": "A replica has a setup that is known to leak",
    "unread_workers": "A router's workers cannot be read",
    "fast_first_token": "A reply began too soon for its prompt",
    "overruns": "Held replies often miss their deadline",
    "quarantine": "An operator quarantined a replica",
}


def describe_incident(
    probe_results: ProbeResults, incident: Incident, config_path: Path, replicas: Container[str] | None = None
) -> Json:
    """Return an incident's `COLUMNS`. Its `command` can be pasted into any shell on this machine.

    `replicas` are the names of those that the gateway has, if that is known.
    """
    state = probe_results.incidents.state_of(incident)
    next_step = ""
    arguments: list[str] = []
    if state != "resolved":
        next_step, arguments = _next_step(
            incident,
            is_quarantined=incident.replica in probe_results.quarantines,
            is_gone=replicas is not None and incident.replica not in replicas,
        )
    steps = [step.as_json() for step in probe_results.incidents.steps_of(incident)]
    detail = incident.detail.removesuffix("; the replica is quarantined")  # An earlier release stored these words.
    return msgspec.structs.asdict(incident) | {
        "detail": detail,
        "command": command_line(config_path, *arguments) if arguments else "",
        "state": state,
        "next_step": next_step,
        "steps": steps,
    }


def by_urgency(probe_results: ProbeResults) -> list[Incident]:
    """List all incidents: first the leaks that are not resolved, then by state, and the newest first."""

    def rank(incident: Incident) -> tuple[bool, int]:
        state = probe_results.incidents.state_of(incident)
        is_unresolved_leak = incident.kind in LEAK_KINDS and state != "resolved"
        return not is_unresolved_leak, STATES.index(state)

    return sorted(probe_results.incidents.newest_first(), key=rank)


def title_of(kind: str) -> str:
    """Say in plain words what a kind of incident is."""
    return _TITLES.get(kind, kind)


def command_line(config_path: Path, *arguments: str) -> str:
    """Return a command for this gateway, which depends on neither the shell's folder nor its `PATH`."""
    script = Path(sys.executable).with_name("cachewall")
    program = [str(script)] if script.exists() else [sys.executable, "-m", "cachewall"]
    return shlex.join([*program, *arguments, "-c", str(config_path.absolute())])


def _next_step(incident: Incident, *, is_quarantined: bool, is_gone: bool) -> tuple[str, list[str]]:
    """Return the next step in words, and the arguments of the command for it."""
    replica, resolve = incident.replica, ["resolve", incident.id]
    fix = incident.fix[:1].upper() + incident.fix[1:]
    if incident.kind == "overruns":  # It is of an upstream, and not of a replica.
        return f"{fix}. Then resolve this.", resolve
    if is_gone and is_quarantined:
        return "The gateway no longer has the replica. Release it by force.", ["release", replica, "--force"]
    if is_gone:
        return "The gateway no longer has the replica. Resolve this once you have dealt with it.", resolve
    if is_quarantined and incident.kind in (*QUARANTINE_KINDS, "foreign_canary"):
        return "The replica is out of service. Mend it, and then release it.", ["release", replica]
    if incident.kind == "foreign_canary":
        return "The replica is not in quarantine. Put it there, unless you know the cause.", ["quarantine", replica]
    if incident.kind == "boundary":
        return f"{fix}, and then lift the cap.", ["release", replica, "--lift-cap"]
    if incident.kind.startswith(RETESTED_KINDS):
        return f"{fix}. Then probe again.", ["probe"]
    return f"{fix}. Then resolve this.", resolve
